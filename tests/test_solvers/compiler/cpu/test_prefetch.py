"""Fetching the next batch's rows early must reach just those rows, and change no result."""

import numpy as np
import pytest
from support import snapshot

import nettk as nt
import solvers
from solvers.compiler.backend import Upcoming
from solvers.compiler.cpu import Cpu, ir, jit, prefetch


@pytest.mark.parametrize("width", [1, 8, 23, 64, 300])
@pytest.mark.parametrize("start", [0, 17, 45, 60])
def test_it_asks_for_each_line_of_the_next_rows_and_no_other(width, start, monkeypatch):
    """A prefetch leaves no trace, so here it is made to leave a mark."""
    monkeypatch.setattr(prefetch, "FAR", 0)
    monkeypatch.setattr(ir.Writer, "prefetch", lambda self, at: self.store(at, ir.constant(ir.UINT8, 1)))
    monkeypatch.setattr(prefetch, "compiled", lambda key, *rest: jit.compiled(("marking", key), *rest))
    cpu, order = Cpu(), np.random.default_rng(0).permutation(600)[:50]
    x, y = cpu.zeros((600, width), np.float32), cpu.zeros((600,), np.int64)
    work = [lambda times: None] * 5
    cpu.program(cpu.prefetching(work, Upcoming(np.array([start, 12]), order, 12, [x, y])))(1)
    # Past the end of the order it falls back on row 0.
    rows = [*order[start : start + 12], *[0] * (start + 12 > len(order))]
    for array in x, y:
        wanted = np.arange(array.nbytes).reshape(600, -1)[rows] // 64
        assert set(np.flatnonzero(array.reshape(-1).view(np.uint8)) // 64) == set(wanted.flat)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_run_has_the_same_bits_without_it(accumulate, monkeypatch):
    rng, found, bursts = np.random.default_rng(0), [], prefetch.bursts
    x, y = rng.normal(size=(3001, 50)).astype(np.float32), rng.integers(0, 3, 3001)

    def trained():
        net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(3)], 50, nt.SoftmaxCrossEntropy(), device="cpu")
        trainer = nt.Trainer(net, solvers.Adam(), batch_size=20, accumulate=accumulate)
        trainer.fit(x, y, epochs=2, progress=False)
        return snapshot(trainer)

    monkeypatch.setattr("solvers.compiler.cpu.bursts", lambda *args: found.append(bursts(*args)))
    without = trained()
    assert any(found)
    monkeypatch.undo()
    np.testing.assert_equal(trained(), without)
