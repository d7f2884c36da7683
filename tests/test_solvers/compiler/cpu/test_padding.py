"""The CPU leaves out the terms of a convolution that multiply its padding, and only those."""

import numpy as np
import pytest
import torch
from support import PROCESSORS, plan_afresh, use_processor

import nettk as nt
from solvers.compiler.cpu import chunks
from solvers.compiler.cpu.blueprint import _Draft
from solvers.compiler.cpu.padding import Overhang


def test_spans_are_the_first_and_last_terms_that_are_not_zero():
    rng = np.random.default_rng(0)
    for _ in range(500):
        size, length, a, b, step, width = rng.integers(1, 9, 6).tolist()
        low = int(rng.integers(-5, 30))
        spans = Overhang(0, 1, (size, length), (a, b), low, low + width).spans(step)
        places = a * np.arange(size)[:, None] + b * np.arange(length)
        for (first, end), start in zip(spans, range(0, size, step), strict=True):
            tile = places[start : start + step]
            needed = np.flatnonzero((tile.max(0) >= low) & (tile.min(0) < low + width))
            assert list(range(first, end)) == needed.tolist()


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((32, 6, 14, 14), 16, (5, 1, 0, 1)),  # the batch along the lanes
        ((13, 3, 6, 7), 3, (3, 1, 1, 1)),  # and ragged
        ((5, 19, 4, 5), 35, (3, 2, 1, 1)),  # the channels along them
        ((3, 16, 1, 2), 16, (3, 1, 4, 2)),  # windows that see nothing but padding
        ((4, 17, 20), 32, (9, 1, 4, 1)),
    ],
)
def test_skipping_changes_no_result(processor, shape, filters, options, monkeypatch):
    use_processor(processor, monkeypatch)
    monkeypatch.setattr(chunks, "CALL", 0)  # so that it pays at any size
    plan_afresh(monkeypatch)
    calls, table = [], _Draft._table
    monkeypatch.setattr(
        _Draft,
        "_table",
        lambda draft, job, turns: calls.append(job.trips.shape[1]) or table(draft, job, turns),
    )

    net, rng = nt.Net([nt.Conv(filters, *options)], shape[1:]), np.random.default_rng(0)
    x, dy = (rng.normal(size=size).astype(np.float32) for size in (shape, (shape[0], *net.output_shape)))
    found = [net(x), net.backward(x, dy), *(p.grad for p in net.params.values())]

    arrays = [x, *(p.value for p in net.params.values())]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    y = getattr(torch.nn.functional, f"conv{len(shape) - 2}d")(*leaves, *options[1:])
    y.backward(torch.tensor(dy))
    for array, values in zip(found, [y.detach(), *(leaf.grad for leaf in leaves)], strict=True):
        np.testing.assert_allclose(array, values, atol=1e-5 * float(values.abs().max()))
    assert max(calls) > 1
