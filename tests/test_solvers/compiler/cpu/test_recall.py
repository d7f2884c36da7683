"""Plans that come from the cache, against those that are compiled anew."""

from collections import namedtuple
from contextlib import nullcontext
from dataclasses import fields
from enum import IntEnum

import numpy as np
import pytest
from support import plan_afresh, snapshot

import nettk as nt
from solvers.compiler import Plan, backend_for, cpu
from solvers.compiler.cpu import jit
from solvers.compiler.kernel import Kernel
from solvers.compiler.view import Buffer

X = np.random.default_rng(0).normal(size=(40, 24))


@pytest.fixture
def drafts(monkeypatch, tmp_path):
    """The plans that have been compiled anew, in a cache that no other test prunes."""
    monkeypatch.setenv("NETTK_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "MOST_LOADED", 10**6)  # kernels from earlier tests are in memory alone
    made, drafted = [], cpu.drafted
    monkeypatch.setattr(cpu, "drafted", lambda *args: made.append(args) or drafted(*args))
    return made


class Scaling(nt.Layer):
    factor: float

    def forward(self, x):
        return self.factor * x, lambda dy: self.factor * dy


NETS = {
    "chains": ((3, 12, 12), [nt.Conv(32, 3, padding=1), nt.BatchNorm(), nt.Conv(32, 3, 1, 1), nt.Flatten()]),
    "loops": ((5, 8), [nt.GRU(32), nt.LSTM(32, sequence=False, reverse=True), nt.Dropout(0.2)]),
    "calls": ((9,), [nt.Dense(7), Scaling(2), nt.Dense(7), Scaling(-3)]),
}


@pytest.mark.parametrize("name", NETS)
def test_a_second_net_compiles_no_plan_and_trains_to_the_same_bits(name, drafts, monkeypatch):
    shape, layers = NETS[name]

    def trained(seed):
        rng = np.random.default_rng(seed)
        net = nt.Net([*(x.clone() for x in layers), nt.Dense(3)], shape, nt.SoftmaxCrossEntropy(), seed=seed)
        trainer = nt.Trainer(net, batch_size=48, seed=seed)
        trainer.fit(rng.normal(size=(101, *shape)), rng.integers(3, size=101), epochs=2, progress=False)
        return snapshot(trainer)

    trained(0)
    drafts.clear()
    recalled = trained(1)
    assert not drafts
    plan_afresh(monkeypatch)
    assert recalled == trained(1) and drafts


def result_of(function, *arrays, guard=None):
    backend, y = backend_for("cpu"), np.zeros(function(*arrays).shape)
    plan = Plan(backend, float)
    with nullcontext() if guard is None else plan.unless(plan.array(np.array(guard))):
        plan.assign((plan.array(y), function(*map(plan.array, arrays))))
    backend.program(plan.compile())(1)
    return y


def test_plans_that_differ_in_one_respect_are_not_taken_for_each_other():
    other = X[::-1].copy()
    functions = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a - a[::-1], lambda a, b: a - b[::-1]]
    functions += [lambda a, b, k=k: a[k : k + 9] - b[:9] for k in (0, 1, 2)]
    functions += [lambda a, b, k=k: a[:k] * b[:k] for k in (17, 18)]
    functions += [lambda a, b, k=k: 1 / (a * a * k) for k in (0.0, -0.0, 1.0, 1 + 2**-40)]
    functions += [lambda a, b, k=k: (a * b)[:24].sum(k) for k in (0, 1)]
    for arrays in [(X, other), (X, X), (X, np.asfortranarray(other)), (X, other[::-1]), (other, X)] * 2:
        for function in functions:
            with np.errstate(divide="ignore"):
                np.testing.assert_allclose(result_of(function, *arrays), function(*arrays), rtol=1e-13)
    for guard in (None, 1, 0, None):
        assert result_of(abs, X, guard=guard).any() == (not guard)


def test_a_plan_is_compiled_again_once_one_of_its_kernels_has_left_the_cache(drafts, monkeypatch, tmp_path):
    monkeypatch.setattr(jit, "_addresses", {})
    result_of(np.tanh, X)
    for name in jit._addresses:
        (tmp_path / name).unlink()
    jit._addresses.clear()
    np.testing.assert_allclose(result_of(np.tanh, X), np.tanh(X), atol=1e-14)
    assert len(drafts) == 2


def test_the_key_knows_every_field():
    """A new one must be added to the outline in recall.py, or a plan could be taken for another."""
    assert [x.name for x in fields(Buffer)] == [
        "dtype",
        "size",
        "array",
        "scratch",
        "padding",
        "by_turn",
        "pitch",
    ]
    assert [x.name for x in fields(Kernel)] == ["shape", "stores", "reduced", "ordered", "guard"]


def test_sizes_may_be_any_kind_of_tuple_or_integer():
    backend, size = backend_for("cpu"), IntEnum("Size", {"WIDE": 20}).WIDE
    plan, total = Plan(backend, float), np.zeros(3)
    shape = namedtuple("Shape", "rows columns")(np.int64(3), size)
    plan.assign((plan.array(total), plan.array(np.ones((3, 1))).broadcast_to(shape).sum(1)))
    backend.program(plan.compile())(1)
    assert total.tolist() == [20] * 3
