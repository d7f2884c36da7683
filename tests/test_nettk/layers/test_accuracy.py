"""In float32, every normalisation, activation and loss errs by at most four times what PyTorch does.

The truth is PyTorch in float64. An error is the largest difference, over the largest true value.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import host

import nettk as nt

FACTOR = 4
ROUNDING = np.finfo(np.float32).eps  # where PyTorch happens to be exact, one rounding is its due
TINY = 1e-36  # the smallest numbers are flushed to zero


def assert_as_accurate(ours, function, arrays):
    """`function` takes tensors of either type, and returns the results that `ours` lists."""
    single, double = (
        function(*(torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays))
        for dtype in (torch.float32, torch.float64)
    )
    for name, found in ours.items():
        theirs, truth = single[name].detach().numpy(), double[name].detach().numpy()
        if np.isfinite(theirs).all():
            allowed = FACTOR * max(abs(theirs - truth).max(), ROUNDING * abs(truth).max(), TINY)
            assert abs(host(found) - truth).max() <= allowed, name


def check_layer(layer, function, x, device, lowest_gradient=-1):
    rng = np.random.default_rng(1)
    net, x = nt.Net([layer], x.shape[1:], device=device), np.float32(x)
    for parameter in layer.params.values():
        parameter.value = rng.uniform(0.5, 1.5, parameter.value.shape)
    dy = np.float32(rng.uniform(lowest_gradient, 1, x.shape))

    def results(x, *params):
        found = function(x, *params)
        found = found if isinstance(found, dict) else {"y": found}
        gradients = torch.autograd.grad(found["y"], (x, *params), torch.tensor(dy, dtype=x.dtype))
        return found | dict(zip(["dx", *layer.params], gradients, strict=True))

    ours = {"y": net(x, training=True), "dx": net.backward(x, dy)}
    ours |= {name: p.grad for name, p in layer.params.items()}
    ours |= {name: buffer for name, buffer in layer.buffers.items() if buffer.ndim}
    assert_as_accurate(ours, results, [x, *(host(p.value) for p in layer.params.values())])


def batch_norm(x, weight, bias):
    mean, variance = torch.zeros_like(weight).detach(), torch.ones_like(weight).detach()
    y = F.batch_norm(x, mean, variance, weight, bias, True, 1.0)
    return {"y": y, "running_mean": mean, "running_var": variance}


NORMS = {
    "batch": (lambda: nt.BatchNorm(momentum=1), batch_norm),
    "layer": (nt.LayerNorm, lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias)),
    "rms": (nt.RMSNorm, lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5)),
    "softmax": (nt.Softmax, lambda x: x.softmax(1 if x.ndim > 3 else -1)),
}
AWKWARD = {
    "ordinary": lambda x: x,
    "offset": lambda x: x + 1e4,
    "small": lambda x: x * 1e-15,
    "large": lambda x: x * 1e15,
    "first value": lambda x: np.where(np.indices(x.shape)[[0, *range(2, x.ndim)]].any(0), x, -9999),
    "first feature": lambda x: np.where(np.indices(x.shape)[-1], x, -9999),
    "first sample": lambda x: np.where(np.indices(x.shape)[0], x, x + 1e3),
    "a middle value": lambda x: np.where(np.arange(x.size).reshape(x.shape) == x.size // 3, 1e6, x),
    "last value": lambda x: np.where(np.arange(x.size).reshape(x.shape) == x.size - 1, 1e6, x),
}


@pytest.mark.parametrize("shape", [(64, 200), (16, 4, 3000), (32, 16, 40, 40)], ids=str)
@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("norm", NORMS)
def test_normalisations(norm, data, shape):
    make, function = NORMS[norm]
    check_layer(make(), function, AWKWARD[data](np.random.default_rng(0).normal(size=shape)), "cpu")


@pytest.mark.parametrize("data", ["offset", "first value"])
@pytest.mark.parametrize("norm", NORMS)
def test_normalisations_on_every_back_end(norm, data, device):
    make, function = NORMS[norm]
    check_layer(make(), function, AWKWARD[data](np.random.default_rng(0).normal(size=(8, 3, 50))), device)


ACTIVATIONS = {
    nt.ReLU: F.relu,
    nt.LeakyReLU: F.leaky_relu,
    nt.PReLU: F.prelu,
    nt.ELU: F.elu,
    nt.GELU: F.gelu,
    nt.SiLU: F.silu,
    nt.Sigmoid: torch.sigmoid,
    nt.Tanh: torch.tanh,
}
SIZES = [1e-30, 1e-7, 1e-3, 0.2, 0.5, 1, 2, 4, 8, 15, 40, 100, 1e4, 2e7, 1e15]
SIGNED = [sign * size for size in SIZES for sign in (1, -1)]


@pytest.mark.parametrize("cls", ACTIVATIONS)
def test_activations(cls, device):
    for size in SIGNED:
        check_layer(
            cls(), ACTIVATIONS[cls], size * np.random.default_rng(0).uniform(1, 2, (4, 64)), device, 0
        )


LABELS = np.arange(32) % 5
HOT = np.eye(5)[LABELS]


def binary(pos_weight):
    def function(z, y):
        if z.dtype == torch.float64:  # PyTorch's own formula cancels for a confident "no", even here
            return -(pos_weight * y * F.logsigmoid(z) + (1 - y) * F.logsigmoid(-z)).mean()
        return F.binary_cross_entropy_with_logits(z, y, pos_weight=torch.tensor(pos_weight))

    return function


LOSSES = {
    "softmax": (nt.SoftmaxCrossEntropy(), LABELS, lambda z, y: F.cross_entropy(z, y.long())),
    "smoothed": (
        nt.SoftmaxCrossEntropy(label_smoothing=0.1),
        LABELS,
        lambda z, y: F.cross_entropy(z, y.long(), label_smoothing=0.1),
    ),
    "binary": (nt.BinaryCrossEntropy(), HOT, binary(1.0)),
    "weighted": (nt.BinaryCrossEntropy(pos_weight=3), HOT, binary(3.0)),
    "hinge": (nt.Hinge(), HOT, lambda z, y: F.relu(1 - (2 * y - 1) * z).mean()),
    "squares": (nt.MeanSquaredError(), HOT, F.mse_loss),
    "huber": (nt.Huber(), HOT, F.huber_loss),
}


class Offset(nt.Layer):
    """Its gradient is that of the loss by the outputs."""

    def build(self, shape):
        self.add_param("weight", HOT.shape, 0.0)
        return shape

    def forward(self, x, weight):
        return x + weight, lambda dy: (dy, dy)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, device):
    loss, y, function = LOSSES[name]
    net, noise = nt.Net([Offset()], 5, loss, device=device), np.random.default_rng(0).uniform(1, 2, HOT.shape)

    def results(z):
        value = function(z, torch.tensor(y, dtype=z.dtype))
        return {"loss": value, "gradient": torch.autograd.grad(value, z)[0]}

    outputs = [size * noise * (2 * HOT - 1) for size in SIGNED] + [noise + 1e4, noise + 1e6 * np.eye(32, 5)]
    if name == "softmax":
        outputs.append(3e38 * (2 * HOT - 1))
    for z in map(np.float32, outputs):
        ours = {
            "loss": np.float32(net.compute_gradients(z, y)),
            "gradient": net.params["offset1.weight"].grad,
        }
        assert_as_accurate(ours, results, [z])
