"""Small nets, data and trainers that many tests share."""

import numpy as np

import nettk as nt
import solvers
from solvers import SGD, Adam

CLASSES = [
    x
    for name in solvers.__all__
    if isinstance(x := getattr(solvers, name), type)
    and x is not solvers.Solver
    and issubclass(x, solvers.Solver)
]


RNG = np.random.default_rng(0)


X, Y = RNG.normal(size=(103, 1, 6)).astype(np.float32), RNG.integers(3, size=103)


def conv_net(device="cpu", **options):
    layers = [
        nt.Conv(3, 3, name="conv", **options),
        nt.BatchNorm(name="norm", **options),
        nt.ReLU(),
        nt.Flatten(),
    ]
    return nt.Net(
        [*layers, nt.Dense(3, name="head", **options)], (1, 6), nt.SoftmaxCrossEntropy(), device=device
    )


def dense_net(device="cpu"):
    return nt.Net(
        [nt.Flatten(), nt.Dense(5), nt.Tanh(), nt.Dense(3)], (1, 6), nt.SoftmaxCrossEntropy(), device=device
    )


def fit(trainer, x=X, y=Y, **options):
    trainer.fit(x, y, progress=False, **options)
    return trainer


def dropout_run(lr=0.01, **options):
    layers = [
        nt.Conv(3, 3),
        nt.BatchNorm(),
        nt.ReLU(),
        nt.Flatten(),
        nt.Dropout(0.3),
        nt.Dense(3, name="head"),
    ]
    net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy(), device="cpu")
    options = {"schedule": nt.schedules.Cosine(40, warmup=3), "batch_size": 10} | options
    return nt.Trainer(net, Adam(lr), per_layer={"head": SGD(0.1, momentum=0.9)}, **options)


class Crash(Exception):
    pass


def crash_at(step):
    def crash(trainer):
        if trainer.steps == step:
            raise Crash

    return nt.Callback(crash, every=1)
