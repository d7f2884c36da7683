"""Plans for many sizes of batch are kept, share their scratch memory, and stay within a bound."""

import numpy as np
from support import snapshot
from support.runs import X, Y, conv_net, dense_net

import nettk as nt
from nettk.data import recent
from nettk.runtime.step import PlannedStep
from solvers import Adam


def test_no_size_is_planned_twice(monkeypatch):
    traced, trace = [], PlannedStep.trace_gradients
    monkeypatch.setattr(
        PlannedStep, "trace_gradients", lambda step, x: traced.append(x.size) or trace(step, x)
    )
    batches = [(X[:size], Y[:size]) for size in range(1, 41)]
    nt.Trainer(dense_net("numpy"), Adam()).fit(batches, epochs=2, progress=False)
    assert traced == list(range(1, 41))


def test_neither_sharing_nor_dropping_plans_changes_a_bit(device, monkeypatch):
    def run():
        trainer = nt.Trainer(conv_net(device), Adam())
        for size in np.random.default_rng(0).choice([5, 7, 16], 7):
            trainer.step(X[:size], Y[:size])
        return snapshot(trainer)

    shared = run()
    monkeypatch.setattr(recent, "MOST_ENTRIES", 1)
    assert run() == shared


def test_large_plans_are_let_go_oldest_first():
    plans, made = recent.Recent(), []
    for key in [*range(20), 19, 12, 0]:
        plans.get_or_make(key, lambda key=key: made.append(key), recent.MOST_BYTES // 10)
    assert made == [*range(20), 0]
