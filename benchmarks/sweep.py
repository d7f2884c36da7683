"""Twenty seeded random small nets, of shapes that nothing was tuned for."""

import numpy as np
from workloads import Workload

import nettk as nt
import solvers

KINDS = ("dense", "1-D conv", "2-D conv", "depthwise", "residual")
BATCHES = (1, 5, 16, 24, 37, 64, 100, 128, 250, 512)


def random_workload(rng, kind, batch):
    def number(low, high):
        return int(rng.integers(low, high + 1))

    def conv(filters, size=3, stride=1, groups=1):
        norm = [nt.BatchNorm()] * (batch > 1 and has_norm)
        return [nt.Conv(filters, size, stride, size // 2, groups=groups, bias=not norm), *norm, activation()]

    activation, has_norm = [nt.ReLU, nt.ReLU, nt.Tanh, nt.SiLU][number(0, 3)], bool(number(0, 1))
    shape, width = (number(1, 4), number(10, 26), number(10, 26)), number(5, 45)
    if kind == "dense":
        shape = (number(10, 500),)
        layers = [layer for _ in range(number(1, 4)) for layer in (nt.Dense(number(15, 300)), activation())]
    elif kind == "1-D conv":
        shape = (number(1, 9), number(50, 200))
        layers = [
            *conv(width, 2 * number(1, 4) + 1, number(1, 2)),
            nt.MaxPool(2),
            *conv(number(9, 60), 3),
            nt.Flatten(),
        ]
    elif kind == "2-D conv":
        layers = [*conv(width, 2 * number(1, 2) + 1), *conv(number(9, 60), 3, 2), nt.MaxPool(2), nt.Flatten()]
    elif kind == "depthwise":
        layers = [
            *conv(width),
            *conv(width, 3, number(1, 2), width),
            *conv(number(9, 70), 1),
            nt.GlobalAvgPool(),
        ]
    else:
        blocks = [nt.Residual([*conv(width), *conv(width)[:-1]]) for _ in range(number(1, 2))]
        layers = [*conv(width, 3, 2), *blocks, activation(), nt.GlobalAvgPool()]
    solver = [solvers.Adam(), solvers.AdamW(), solvers.SGD(1e-3, momentum=0.9)][number(0, 2)]
    return Workload(shape, [*layers, nt.Dense(number(2, 20))], batch, solver)


def sweep():
    rng = np.random.default_rng(0)
    batches = rng.permutation(BATCHES * 2).tolist()
    return [random_workload(rng, KINDS[k % len(KINDS)], batch) for k, batch in enumerate(batches)]
