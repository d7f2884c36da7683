import numpy as np
import pytest

import nettk as nt
from solvers import Adam


class Shifted(nt.Loss):
    offset: float = 0.0

    def forward(self, outputs, targets):
        return ((outputs - targets) ** 2).sum(1) + self.offset, 2 * (outputs - targets)


def test_a_constant_in_the_loss_changes_nothing():
    x = np.random.default_rng(0).normal(size=(512, 4))

    def test(offset):
        net = nt.Net([nt.Dense(16), nt.ReLU(), nt.Dense(1)], 4, Shifted(offset), dtype="float64")
        found = nt.Trainer(net, Adam(), batch_size=32).find_lr(x, x[:, 0] * x[:, 1] + x[:, 2], high=1000)
        return found.lr, len(found.rates)

    assert test(0)[0] == pytest.approx(0.03, rel=0.9) and test(0)[1] < 200
    assert test(-2) == test(0) == test(1000)
