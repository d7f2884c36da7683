"""The nets that the benchmarks train, each described once and built for nettk, PyTorch or JAX."""

from typing import NamedTuple

import numpy as np

import nettk as nt
import solvers


class Workload(NamedTuple):
    input_shape: tuple
    layers: list  # of nettk layers, which are only read
    batch: int
    solver: solvers.Solver

    def net(self, device="cpu"):
        layers = [layer.clone() for layer in self.layers]
        return nt.Net(layers, self.input_shape, nt.SoftmaxCrossEntropy(), device=device)

    def trainer(self, device="cpu", **options):
        return nt.Trainer(self.net(device), self.solver, batch_size=self.batch, **options)

    def data(self, batches):
        """Noise around one pattern for each class, so that training is neither trivial nor hopeless."""
        rng, classes = np.random.default_rng(0), self.layers[-1].outputs
        y = rng.integers(classes, size=batches * self.batch)
        patterns = rng.standard_normal((classes, *self.input_shape), np.float32)
        return rng.standard_normal((len(y), *self.input_shape), np.float32) + 0.1 * patterns[y], y


def dense(*widths):
    return [layer for width in widths for layer in (nt.Dense(width), nt.ReLU())][:-1]


def conv_block(filters, pool=True):
    return [nt.Conv(filters, 3, padding=1, bias=False), nt.BatchNorm(), nt.ReLU(), *[nt.MaxPool(2)] * pool]


def transformer_block(width):
    return [
        nt.Residual([nt.LayerNorm(), nt.Attention(4, causal=True)]),
        nt.Residual([nt.LayerNorm(), nt.Dense(4 * width), nt.GELU(), nt.Dense(width)]),
    ]


LENET = [nt.Conv(6, 5, padding=2), nt.ReLU(), nt.MaxPool(2), nt.Conv(16, 5), nt.ReLU(), nt.MaxPool(2)]
VGG = [*conv_block(64), *conv_block(64, pool=False), *conv_block(128), *conv_block(128, pool=False)]
WORKLOADS = {
    "tiny": Workload((64,), dense(64, 10), 32, solvers.Adam()),
    "mlp": Workload((784,), dense(256, 128, 10), 128, solvers.Adam()),
    "lenet": Workload(
        (1, 28, 28), [*LENET, nt.Flatten(), *dense(120, 84, 10)], 128, solvers.SGD(momentum=0.9)
    ),
    "convbn": Workload(
        (1, 28, 28), [*conv_block(32), *conv_block(64), nt.Flatten(), *dense(128, 10)], 128, solvers.AdamW()
    ),
    "vgg": Workload((3, 32, 32), [*VGG, nt.GlobalAvgPool(), nt.Dense(10)], 32, solvers.AdamW()),
}
SEQUENCES = {
    "transformer": Workload(
        (32, 64),
        [*transformer_block(64), *transformer_block(64), nt.Flatten(), nt.Dense(10)],
        32,
        solvers.AdamW(),
    ),
    "gru": Workload((32, 8), [nt.GRU(64, sequence=False), nt.Dense(10)], 32, solvers.AdamW()),
    "lstm": Workload((32, 8), [nt.LSTM(64, sequence=False), nt.Dense(10)], 32, solvers.AdamW()),
}
COUNTS, SIZE, NUMBERS = (
    (4, 7, 12, 24, 50, 100, 300, 1000),
    8,
    6,
)  # a table's categories, their embeddings' size, and its other columns


def table_net():
    embedded = [[nt.Take(k), nt.Embedding(count, SIZE)] for k, count in enumerate(COUNTS)]
    columns = nt.Concat([*embedded, [nt.Take(slice(len(COUNTS), None))]])
    layers = [columns, nt.Dense(128), nt.ReLU(), nt.Dense(64), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, len(COUNTS) + NUMBERS, nt.SoftmaxCrossEntropy(), device="cpu")


def torch_model(net):
    """The same net in PyTorch, with the same weights."""
    import torch
    from torch import nn

    class Residual(nn.Module):
        def __init__(self, layers, shortcut):
            super().__init__()
            self.layers, self.shortcut = layers, shortcut

        def forward(self, x):
            return self.layers(x) + self.shortcut(x)

    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
            return super().forward(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)[0]

    class FinalState(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0][:, -1]

    def chain(layers, x):
        modules = nn.Sequential()
        for layer in layers:
            modules.append(module := convert(layer, x))
            x = module.eval()(x)
        return modules

    def convert(layer, x):
        dims = max(1, x.ndim - 2)
        match layer:
            case nt.Residual():
                return Residual(chain(layer.layers, x), chain(layer.shortcut or (), x))
            case nt.Sequential():
                return chain(layer.layers, x)
            case nt.Normalize():
                return nn.Identity()  # which can only favour PyTorch
            case nt.GRU(sequence=False) | nt.LSTM(sequence=False):
                module = getattr(nn, type(layer).__name__)(x.shape[-1], layer.size, batch_first=True)
                module.load_state_dict(
                    {f"{k}_l0": torch.tensor(arrays[f"{paths[layer]}.{k}"]) for k in layer.params}
                )
                return FinalState(module)
            case nt.Attention(causal=True):
                module = Attention(x.shape[-1], layer.heads, batch_first=True)
            case nt.LayerNorm():
                module = nn.LayerNorm(x.shape[-1])
            case nt.Dense():
                module = nn.Linear(x.shape[-1], layer.outputs, layer.bias)
            case nt.Conv():
                options = (layer.size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.bias)
                module = getattr(nn, f"Conv{dims}d")(x.shape[1], layer.filters, *options)
            case nt.BatchNorm():
                module = getattr(nn, f"BatchNorm{dims}d")(x.shape[1])
            case nt.MaxPool() | nt.AvgPool():
                module = getattr(nn, f"{type(layer).__name__}{dims}d")(
                    layer.size, layer.stride, layer.padding
                )
            case nt.GlobalAvgPool():
                module = nn.Sequential(getattr(nn, f"AdaptiveAvgPool{dims}d")(1), nn.Flatten())
            case _:
                module = getattr(nn, type(layer).__name__)()
        names = [*layer.params, *layer.buffers]
        state = {name.replace("out_proj_", "out_proj."): arrays[f"{paths[layer]}.{name}"] for name in names}
        module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
        return module.requires_grad_(not layer.frozen)

    arrays, paths = net.state_dict(), {layer: path for path, layer in net.select("*").items()}
    with torch.no_grad():
        return chain(net.layers, torch.zeros(1, *net.input_shape)).train()


def torch_solver(solver, parameters, **options):
    import torch

    names = ("lr", "momentum", "weight_decay")
    shared = {name: getattr(solver, name) for name in names if hasattr(solver, name)}
    return getattr(torch.optim, type(solver).__name__)(parameters, fused=True, **shared, **options)
