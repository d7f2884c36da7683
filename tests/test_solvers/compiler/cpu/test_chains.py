"""Kernels that run one slice of the batch at a time, against the reference, which takes each whole."""

import numpy as np
import pytest
from support import plan_afresh

import nettk as nt
from solvers.compiler import Plan, backend_for
from solvers.compiler.cpu import blueprint, chains, pool
from solvers.compiler.cpu.slices import Sliced

NETS = {
    "convolutions": (
        (3, 12, 12),
        [nt.Conv(32, 3, padding=1), nt.BatchNorm(), nt.Tanh(), nt.Conv(32, 3, padding=1), nt.AvgPool(2)],
    ),
    "narrow": ((2, 14, 14), [nt.Conv(5, 3, 2, 1), nt.Dropout(0.2), nt.Conv(5, 3, 1, 1), nt.MaxPool(3, 2, 1)]),
    "attention": ((8, 32), [nt.Residual([nt.LayerNorm(), nt.Attention(2, causal=True)]), nt.Dense(48)]),
    "recurrence": ((5, 8), [nt.GRU(32), nt.LSTM(32, sequence=False, reverse=True)]),
}


@pytest.mark.parametrize("name, batch", [*zip(NETS, (48, 64, 48, 48), strict=True), ("convolutions", 37)])
def test_they_give_the_references_results_on_any_number_of_threads(name, batch, monkeypatch):
    (shape, layers), rng, made = NETS[name], np.random.default_rng(0), []
    monkeypatch.setattr(blueprint, "Sliced", lambda *args: made.append(args) or Sliced(*args))
    plan_afresh(monkeypatch)
    monkeypatch.setattr(chains, "SLICE", 2000)  # many slices to each running sum
    x = rng.normal(size=(batch, *shape))

    def results(device, threads=None):
        nt.set_threads(threads)
        net = nt.Net([layer.clone() for layer in layers], shape, device=device, dtype="float64")
        dy = np.random.default_rng(1).normal(size=(batch, *net.output_shape))
        return [net(x), net.backward(x, dy), *(parameter.grad for parameter in net.params.values())]

    for three, ours, expected in zip(results("cpu", 3), results("cpu"), results("numpy"), strict=True):
        np.testing.assert_array_equal(three, ours)
        np.testing.assert_allclose(ours, expected, atol=1e-9)
    assert made


@pytest.mark.parametrize(
    "later",
    [lambda y: y[::-1], lambda y: y.T, lambda y: y - y.mean(0), lambda y: y[:1], lambda y: y @ y.T / 256],
    ids=["reversed", "transposed", "centred", "first", "products"],
)
def test_no_slice_reads_what_another_has_yet_to_write(later):
    backend, x = backend_for("cpu"), np.random.default_rng(0).normal(size=(256, 256))
    plan, result = Plan(backend, float), np.zeros_like(x)
    y = np.tanh(plan.array(x)).stored()
    plan.fence()
    plan.assign((plan.array(result), y + later(y)))
    backend.program(plan.compile())(1)
    np.testing.assert_allclose(result, np.tanh(x) + later(np.tanh(x)), atol=1e-12)


def test_what_is_added_to_a_sum_over_the_slices_is_read_whole_and_in_its_turn(monkeypatch):
    plan_afresh(monkeypatch)
    monkeypatch.setattr(chains, "WORTHWHILE", 0)
    backend, x = backend_for("cpu"), np.random.default_rng(0).normal(size=(256, 256))
    plan, result, line = Plan(backend, float), np.zeros(256), np.ones(256)
    y = np.tanh(plan.array(x)).stored()
    plan.assign((plan.array(result), y.sum(0) + y.sum(1) + plan.array(line)))
    plan.fence()
    plan.assign((plan.array(line), y.max(1)))
    backend.program(plan.compile())(1)
    np.testing.assert_allclose(result, np.tanh(x).sum(0) + np.tanh(x).sum(1) + 1, atol=1e-12)


def test_slices_of_an_image_do_not_all_skip_the_padding_that_the_first_one_sees():
    def outputs(device):
        net = nt.Net([nt.Conv(6, 5, padding=2), nt.MaxPool(2), nt.Conv(16, 5)], (1, 28, 28), device=device)
        return net(np.random.default_rng(0).standard_normal((64, 1, 28, 28), np.float32))

    np.testing.assert_allclose(outputs("cpu"), outputs("numpy"), atol=1e-5)


def test_slices_add_to_a_running_sum_whatever_positions_their_kernel_uses():
    """The pool's taps are positions that do not move from slice to slice, and its kernel sums the bias's gradient."""
    x, y = np.random.default_rng(0).standard_normal((2, 64, 32, 200))

    def gradient(device):
        layers = [nt.Conv(32, 5, padding=2), nt.MaxPool(3, 1, 1)]
        net = nt.Net(layers, x.shape[1:], nt.MeanSquaredError(), device=device, dtype="float64")
        net.compute_gradients(x, y)
        return net["conv1"].params["bias"].grad

    np.testing.assert_allclose(gradient("cpu"), gradient("numpy"), atol=1e-12)


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_a_part_that_two_workers_may_take_is_done_once_in_each_run(threads):
    nt.set_threads(threads)
    backend, counts, total = backend_for("cpu"), np.zeros((512, 2048)), np.zeros(2048)
    plan = Plan(backend, float)
    plan.assign((plan.array(counts), plan.array(counts) + 1))
    plan.fence()
    plan.assign((plan.array(total), plan.array(total) + plan.array(counts).sum(0)))
    segment = plan.compile()
    assert (segment[0].records[..., 0] == pool.CLAIM).any()
    backend.program(segment)(150)
    backend.program(segment)(50)
    assert (counts == 200).all() and (total == 512 * sum(range(201))).all()
