"""Every layer beside its equal in PyTorch, and random nets."""

import torch
import torch.nn.functional as F

import nettk as nt

from .image_cases import IMAGE_CASES


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def conv(dims, **options):
    return lambda x, *params: getattr(F, f"conv{dims}d")(x, *params, **options)


def module(make, apply):
    """One of PyTorch's modules, run on the given parameters."""

    def function(x, *params):
        made = make().double()
        weights = dict(zip(dict(made.named_parameters()), params, strict=True))
        return apply(lambda *args, **options: torch.func.functional_call(made, weights, args, options)[0], x)

    return function


def recurrent(kind, features, size, sequence=True, reverse=False):
    def apply(run, x):
        y = run(x.flip(1) if reverse else x)
        return y[:, -1] if not sequence else y.flip(1) if reverse else y

    return module(lambda: getattr(torch.nn, kind)(features, size, batch_first=True), apply)


def attention(features, heads, causal=False):
    def apply(run, x):
        return run(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1]).triu(1) > 0 if causal else None)

    return module(lambda: torch.nn.MultiheadAttention(features, heads, batch_first=True), apply)


# name: (layers, the batch's shape, the same in PyTorch as a function of x and each parameter)
CASES = {
    "dense": (lambda: [nt.Dense(17)], (5, 23), F.linear),
    "dense_of_ones": (lambda: [nt.Dense(1, bias=False)], (1, 1), F.linear),
    "dense_on_sequences": (lambda: [nt.Dense(3)], (2, 7, 5), F.linear),
    "product_of_columns": (
        lambda: [nt.Multiply([[nt.Take([2, 0, 2])], [nt.From("input"), nt.Take(slice(1, None))]])],
        (5, 4),
        lambda x: x[:, [2, 0, 2]] * x[:, 1:],
    ),
    "conv": (lambda: [nt.Conv(16, 3, padding=1)], (2, 3, 7, 5), conv(2, padding=1)),
    "conv_relu_pool": (
        lambda: [nt.Conv(3, 2), nt.ReLU(), nt.MaxPool(2, 1, 1)],
        (4, 2, 6, 5),
        lambda x, *params: F.max_pool2d(F.conv2d(x, *params).relu(), 2, 1, 1),
    ),
    "pooled_relu_used_again": (
        lambda: [nt.Conv(3, 2), nt.ReLU(), nt.Residual([nt.MaxPool(3, 1, 1)])],
        (4, 2, 6, 5),
        lambda x, *params: F.max_pool2d(y := F.conv2d(x, *params).relu(), 3, 1, 1) + y,
    ),
    "conv_few_channels": (lambda: [nt.Conv(3, (2, 3))], (32, 2, 5, 6), conv(2)),
    "conv_ragged_batch": (lambda: [nt.Conv(2, 3, 2, 1)], (19, 1, 6, 7), conv(2, stride=2, padding=1)),
    "conv_strided": (
        lambda: [nt.Conv(5, (3, 2), (2, 3), (2, 0), bias=False)],
        (3, 4, 11, 13),
        conv(2, stride=(2, 3), padding=(2, 0)),
    ),
    "conv_pointwise": (lambda: [nt.Conv(7, 1, 2)], (2, 5, 4, 5), conv(2, stride=2)),
    "conv_wide_padding": (lambda: [nt.Conv(2, 2, padding=3)], (1, 1, 1, 2), conv(2, padding=3)),
    "conv_dilated": (
        lambda: [nt.Conv(4, 3, (2, 3), 1, (2, 2))],
        (2, 2, 9, 11),
        conv(2, stride=(2, 3), padding=1, dilation=2),
    ),
    "conv_groups": (lambda: [nt.Conv(6, 3, groups=2)], (3, 4, 5, 5), conv(2, groups=2)),
    "conv_depthwise": (
        lambda: [nt.Conv(19, 3, padding=1, groups=19)],
        (2, 19, 4, 5),
        conv(2, padding=1, groups=19),
    ),
    "conv_same": (
        lambda: [nt.Conv(3, (4, 3), padding="same")],
        (2, 2, 5, 6),
        lambda x, *p: F.conv2d(F.pad(x, (1, 1, 1, 2)), *p),
    ),
    "conv_1d": (lambda: [nt.Conv(5, 4, 3, 2, 2)], (3, 2, 29), conv(1, stride=3, padding=2, dilation=2)),
    "conv_causal": (
        lambda: [nt.Conv(4, 3, padding="causal", dilation=2)],
        (2, 3, 7),
        lambda x, *p: F.conv1d(F.pad(x, (4, 0)), *p, dilation=2),
    ),
    "conv_transpose": (
        lambda: [nt.ConvTranspose(3, (4, 3), 2, (1, 0), (0, 1))],
        (2, 5, 3, 4),
        lambda x, *p: F.conv_transpose2d(x, *p, 2, (1, 0), (0, 1)),
    ),
    "conv_transpose_1d": (
        lambda: [nt.ConvTranspose(2, 2, 3)],
        (16, 3, 5),
        lambda x, *p: F.conv_transpose1d(x, *p, 3),
    ),
    "max_pool": (lambda: [nt.MaxPool(2)], (3, 5, 6, 4), lambda x: F.max_pool2d(x, 2)),
    "max_pool_remainder": (lambda: [nt.MaxPool((2, 3))], (2, 3, 7, 7), lambda x: F.max_pool2d(x, (2, 3))),
    "max_pool_overlapping": (lambda: [nt.MaxPool(3, 2, 1)], (2, 3, 7, 8), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "max_pool_large": (lambda: [nt.MaxPool(4, 1, 2)], (2, 2, 5, 6), lambda x: F.max_pool2d(x, 4, 1, 2)),
    "max_pool_ties": (lambda: [nt.ReLU(), nt.MaxPool(2)], (4, 2, 10), lambda x: F.max_pool1d(F.relu(x), 2)),
    "max_pool_of_all": (lambda: [nt.MaxPool(2)], (1, 1, 2, 2), lambda x: F.max_pool2d(x, 2)),
    "avg_pool": (lambda: [nt.AvgPool(2)], (3, 5, 6, 4), lambda x: F.avg_pool2d(x, 2)),
    "avg_pool_overlapping": (lambda: [nt.AvgPool(5, 2, 2)], (2, 3, 7, 8), lambda x: F.avg_pool2d(x, 5, 2, 2)),
    "avg_pool_1d": (lambda: [nt.AvgPool(2, 3)], (2, 3, 13), lambda x: F.avg_pool1d(x, 2, 3)),
    "global_avg_pool": (lambda: [nt.GlobalAvgPool()], (3, 5, 7, 3), lambda x: x.mean((2, 3))),
    "upsample": (
        lambda: [nt.Upsample((2, 3))],
        (2, 3, 3, 5),
        lambda x: F.interpolate(x, scale_factor=(2, 3)),
    ),
    "batch_norm": (lambda: [nt.BatchNorm()], (3, 5, 7, 3), batch_norm),
    "batch_norm_features": (lambda: [nt.BatchNorm()], (5, 19), batch_norm),
    "layer_norm": (lambda: [nt.LayerNorm()], (3, 5, 19), lambda x, *p: F.layer_norm(x, (19,), *p)),
    "rms_norm": (lambda: [nt.RMSNorm()], (11, 7), lambda x, w: F.rms_norm(x, (7,), w, 1e-5)),
    "normalize": (
        lambda: [nt.Normalize([1, 2], [3, 0.5])],
        (3, 2, 2, 2),
        lambda x: (x - torch.tensor([[[1]], [[2]]])) / torch.tensor([[[3]], [[0.5]]]),
    ),
    "relu": (lambda: [nt.ReLU()], (3, 37), F.relu),
    "leaky_relu": (lambda: [nt.LeakyReLU(0.2)], (3, 37), lambda x: F.leaky_relu(x, 0.2)),
    "prelu": (lambda: [nt.PReLU()], (3, 37), F.prelu),
    "elu": (lambda: [nt.ELU()], (3, 37), F.elu),
    "gelu": (lambda: [nt.GELU()], (3, 37), F.gelu),
    "silu": (lambda: [nt.SiLU()], (3, 37), F.silu),
    "sigmoid": (lambda: [nt.Sigmoid()], (3, 37), torch.sigmoid),
    "tanh": (lambda: [nt.Tanh()], (3, 37), torch.tanh),
    "softmax": (lambda: [nt.Softmax()], (3, 2, 11), lambda x: x.softmax(-1)),
    "softmax_per_pixel": (lambda: [nt.Softmax()], (2, 3, 4, 5), lambda x: x.softmax(1)),
    "dropout_off": (lambda: [nt.Dropout(0)], (2, 3), lambda x: x * 1),
    "embedding": (lambda: [nt.Embedding(5, 19)], (4, 3), F.embedding),
    "reshape": (
        lambda: [nt.Conv(6, 1), nt.Reshape((5, -1, 2)), nt.MaxPool(2), nt.Flatten()],
        (2, 1, 5, 4),
        lambda x, *p: F.max_pool2d(F.conv2d(x, *p).reshape(2, 5, 12, 2), 2).flatten(1),
    ),
    "transpose": (
        lambda: [nt.Transpose((2, 0, 1)), nt.Conv(2, 3, padding="valid")],
        (2, 4, 5, 3),
        lambda x, *p: F.conv2d(x.permute(0, 3, 1, 2), *p),
    ),
    "residual": (
        lambda: [
            nt.Residual([nt.Conv(4, 3, 2, 1), nt.Sequential([nt.Tanh()])], [nt.Conv(4, 1, 2)]),
            nt.Residual([nt.SiLU()]),
        ],
        (2, 3, 5, 5),
        lambda x, a, b, c, d: (lambda y: F.silu(y) + y)(
            F.conv2d(x, a, b, 2, 1).tanh() + F.conv2d(x, c, d, 2)
        ),
    ),
    "concat": (
        lambda: [nt.Concat([[nt.Conv(3, 3, padding=1)], [], [nt.Tanh()]]), nt.Flatten(), nt.Dense(2)],
        (16, 2, 3, 3),
        lambda x, a, b, *p: F.linear(torch.cat([F.conv2d(x, a, b, 1, 1), x, x.tanh()], 1).flatten(1), *p),
    ),
    "positions": (lambda: [nt.Positions(9)], (3, 5, 4), lambda x, w: x + w[:5]),
    "attention": (lambda: [nt.Attention(2)], (3, 5, 6), attention(6, 2)),
    "attention_causal": (lambda: [nt.Attention(1, causal=True)], (2, 19, 3), attention(3, 1, causal=True)),
    "gru": (lambda: [nt.GRU(19)], (3, 6, 4), recurrent("GRU", 4, 19)),
    "gru_final": (lambda: [nt.GRU(4, False, True)], (2, 3, 5), recurrent("GRU", 5, 4, False, True)),
    "lstm": (lambda: [nt.LSTM(5, reverse=True)], (3, 7, 2), recurrent("LSTM", 2, 5, reverse=True)),
    "lstm_of_ones": (lambda: [nt.LSTM(1, sequence=False)], (1, 1, 1), recurrent("LSTM", 1, 1, False)),
    "features_last": (
        lambda: [
            nt.Positions(4),
            nt.Concat([[], [nt.Tanh()]]),
            nt.BatchNorm(),
            nt.SiLU(),
            nt.GlobalAvgPool(),
        ],
        (3, 4, 2),
        lambda x, w, *p: F.silu(batch_norm(torch.cat([x + w, (x + w).tanh()], 2).mT, *p)).mean(2),
    ),
    "norm_then_mean": (
        lambda: [nt.Conv(2, 1, bias=False), nt.LayerNorm(0.5), nt.GlobalAvgPool()],
        (32, 3, 9, 2),
        lambda x, w, *p: F.layer_norm(F.conv2d(x, w), (2,), *p, 0.5).mean((2, 3)),
    ),
    "fused_block": (
        lambda: [
            nt.Conv(16, 3, padding=1, bias=False),
            nt.BatchNorm(),
            nt.ReLU(),
            nt.MaxPool(2),
            nt.Flatten(),
            nt.Dense(3),
        ],
        (5, 2, 6, 6),
        lambda x, w, g, b, *p: F.linear(
            F.max_pool2d(batch_norm(F.conv2d(x, w, None, 1, 1), g, b).relu(), 2).flatten(1), *p
        ),
    ),
} | IMAGE_CASES


def random_net(rng):
    dims = int(rng.integers(1, 3))

    def pick(*choices):
        return tuple(rng.choice(choices, dims).tolist())

    layers = [
        nt.Conv(int(rng.choice([1, 3, 7, 17, 33])), pick(1, 2, 3, 5), pick(1, 2, 3), pick(1, 2)),
        [nt.BatchNorm(), nt.Dropout(0.3), nt.PReLU()][rng.integers(3)],
        nt.Tanh(),
        nt.Conv(int(rng.choice([1, 5, 16])), pick(1, 3), pick(1, 2), "same", bias=bool(rng.integers(2))),
        [nt.MaxPool, nt.AvgPool][rng.integers(2)](pick(2, 3), pick(1, 2), 1),
        nt.Flatten(),
        nt.Dense(int(rng.choice([2, 13, 67]))),
    ]
    return nt.Net(
        layers, (int(rng.choice([1, 2, 5])), *pick(3, 7, 11)), nt.SoftmaxCrossEntropy(), device="numpy"
    )
