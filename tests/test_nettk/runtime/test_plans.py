"""Plans for many sizes of batch are kept, share their scratch memory, and stay within a bound."""

import numpy as np
from support import snapshot
from support.runs import X, Y, conv_net, dense_net

import nettk as nt
from nettk.data import recent
from nettk.runtime.step import PlannedStep
from solvers import Adam
from solvers.compiler import Plan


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
    plans, made = recent.PlanCache(), []
    for key in [*range(20), 19, 12, 0]:
        plans.get_or_make(key, lambda key=key: made.append(key), recent.MOST_BYTES // 10)
    assert made == [*range(20), 0]


def test_a_deep_residual_net_has_no_larger_kernels_than_a_shallow_one(monkeypatch):
    """If each block's sum were left lazy, every later block would add up all the earlier ones again."""
    plans, compile = [], Plan.compile
    monkeypatch.setattr(Plan, "compile", lambda plan: plans.append(plan) or compile(plan))

    def most_views(depth):
        blocks = [nt.Residual([nt.LayerNorm(), nt.Dense(12), nt.Tanh()]) for _ in range(depth)]
        net = nt.Net(blocks, 12, nt.MeanSquaredError(), device="numpy")
        net.compute_gradients(np.ones((4, 12)), np.ones((4, 12)))
        return max(len(kernel.views) for kernel in plans[-2].instructions if kernel)

    assert most_views(16) == most_views(3)
