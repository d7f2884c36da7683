"""Loops that run as one launch, against the NumPy reference."""

import numpy as np
import pytest
from support import host

import nettk as nt
from solvers.compiler import Plan, backend_for
from solvers.compiler.cuda import recurrence

pytestmark = pytest.mark.usefixtures("without_spills")

STEPS = {
    "product": lambda h, row, w: np.tanh(h @ w + row),
    "element-wise": lambda h, row, w: h * w[0] + np.sin(row),
    "normalised": lambda h, row, w: nt.ops.softmax(h @ w.T, -1) + row,
    "shifted": lambda h, row, w: np.tanh(np.concatenate([h[:, 1:] @ w[1:, 1:], row[:, :1]], 1)) + row,
    "batch mean": lambda h, row, w: np.tanh((h - h.mean(0)) @ w + row),
    "next sample": lambda h, row, w: np.tanh(h[::-1] @ w + row),
    "sample's number": lambda h, row, w: np.tanh(h @ w + row * nt.ops.positions(row, 0)[:, None] / 50),
}


class Scanned(nt.Layer):
    step: str
    reverse: bool = False

    def build(self, shape):
        width = shape[-1]
        self.add_param("w", (width, width), np.random.default_rng(0).normal(size=(width, width)) / width)

    def function(self, x, w):
        return nt.ops.scan(lambda h, row: STEPS[self.step](h, row, w), x[:, 0], x, self.reverse)


def assert_matches_numpy(layer, shape, dtype=np.float32):
    """In the outputs and in all gradients."""

    def results(device):
        net, rng = nt.Net([layer.clone()], shape[1:], device=device, dtype=dtype), np.random.default_rng(1)
        y = net(x := rng.normal(size=shape))
        return y, net.backward(x, rng.normal(size=y.shape)), *(host(x.grad) for x in net.params.values())

    for found, expected in zip(results("cuda"), results("numpy"), strict=True):
        tolerance = 32 * np.finfo(dtype).eps * abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def blocks(launches):
    """Of each loop that is one job."""
    return [job.blocks for x in launches for job in x.jobs if job.function.kind == "recurrence"]


@pytest.mark.parametrize("step", ["product", "element-wise", "normalised", "shifted"])
def test_independent_samples_are_dealt_out_among_blocks(launches, step):
    assert_matches_numpy(Scanned(step), (24, 3, 20))
    assert len(blocks(launches)) >= 2 and min(blocks(launches)) > 1


@pytest.mark.parametrize("step", ["batch mean", "next sample"])
def test_samples_that_depend_on_each_other_stay_in_one_block(launches, step):
    assert_matches_numpy(Scanned(step), (24, 3, 20))
    assert set(blocks(launches)) == {1}


def test_a_sample_keeps_its_number():
    assert_matches_numpy(Scanned("sample's number"), (24, 3, 20))


@pytest.mark.parametrize("shape", [(1, 4, 8), (13, 3, 7), (6, 1, 12), (2, 2, 260)], ids=str)
def test_any_batch_length_and_width(launches, monkeypatch, shape):
    monkeypatch.setattr(recurrence, "MOST_TERMS", 2**30)
    assert_matches_numpy(Scanned("product", reverse=True), shape)
    assert blocks(launches)


@pytest.mark.parametrize("cell", [nt.GRU, nt.LSTM])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_built_in_cells(launches, cell, dtype):
    assert_matches_numpy(cell(12), (10, 4, 5), dtype)
    assert len(blocks(launches)) >= 2 and min(blocks(launches)) > 1


def test_a_large_loop_has_launches_at_each_turn(launches, monkeypatch):
    monkeypatch.setattr(recurrence, "MOST_TERMS", 0)
    assert_matches_numpy(nt.GRU(12), (10, 4, 5))
    assert launches and not blocks(launches)


def test_a_guard_covers_the_whole_loop(launches):
    backend = backend_for("cuda")
    plan, out, stop = Plan(backend, np.float32), backend.zeros((4, 3), "f4"), backend.upload(np.int64(1))
    rows = plan.constant(np.arange(12.0).reshape(4, 3)).stored_anew()
    sums = plan.empty((5, 3))
    plan.assign((sums, 1))
    with plan.unless(plan.array(stop)), plan.loop(range(4)):
        plan.assign((plan.at_turn(sums[1:]), plan.at_turn(sums[:-1]) + plan.at_turn(rows)))
    plan.assign((plan.array(out), sums[1:]))
    run = backend.program(plan.compile())
    run(1)
    assert blocks(launches) and (backend.read(out) == 1).all()
    backend.write(stop, 0)
    run(1)
    np.testing.assert_array_equal(backend.read(out), 1 + np.arange(12).reshape(4, 3).cumsum(0))
