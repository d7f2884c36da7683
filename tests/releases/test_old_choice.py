"""The rules that older checkpoints keep give the rates and decays that release 0.3.4 gave."""

import numpy as np
import pytest

import nettk as nt
from nettk.run import choice

X = np.sin(np.arange(192 * 40) ** 2.0).reshape(192, 40)
LABELS, SQUARES = (X[:, :2].sum(1) > 0).astype(int), nt.MeanSquaredError


def table():
    layers = [nt.Dense(16), nt.Tanh(), nt.Dense(1)]
    return nt.Net(layers, 40, SQUARES(), device="numpy"), X, X[:, :1] * X[:, 1:2], 30


def tokens():
    layers = [nt.Embedding(9, 4), nt.LayerNorm(), nt.Flatten(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), (4 * X + 4).astype(int), LABELS, 6


def signals():
    layers = [nt.Conv(2, 3), nt.ReLU(), nt.Flatten(), nt.Dense(2)]
    return nt.Net(layers, (1, 40), nt.SoftmaxCrossEntropy(), device="numpy"), X[:, None], LABELS, 2


def pretrained():
    layers = [nt.Dense(16, init=np.outer(X[0, :16], X[1]) / 4), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), X, LABELS, 15


def linear():
    return nt.Net([nt.Dense(1)], 40, SQUARES(), device="numpy"), X, 100 * X[:, :1], 15


def chosen(task):
    net, x, y, epochs = task()
    (trainer := nt.Trainer(net, batch_size=16)).fit(x, y, epochs=epochs, progress=False)
    return [(solver.lr, solver.weight_decay) for solver in trainer.solvers.values()]


EXPECTED = {
    table: [(0.48, 0.11), (0.48, 0.11)],
    tokens: [(0.14, 0.0), (0.024, 0.0), (0.24, 0.045)],
    signals: [(0.16, 0.0), (0.16, 0.0)],
    pretrained: [(0.072, 0.28), (0.08, 0.28)],
    linear: [(490.0, 0.00011)],
}


@pytest.mark.parametrize("task", EXPECTED)
def test_they_are_as_they_were(task, monkeypatch):
    monkeypatch.setattr(choice, "EDITIONS", {1: choice.EDITIONS[1]})
    assert chosen(task) == EXPECTED[task]
