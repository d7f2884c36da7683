"""Traced code on every back end, against the same code run by NumPy."""

import numpy as np
import pytest
from support.traced import CASES, traced

from solvers.compiler import Plan, TraceError, backend_for, erf


@pytest.mark.parametrize("case", CASES)
def test_traced_code_matches_numpy(device, case):
    function, shapes = CASES[case]
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.normal(size=shape), np.float32) for shape in shapes]
    expected = function(*(arrays if case == "hash" else [array.astype(float) for array in arrays]))
    np.testing.assert_allclose(traced(device, function, *arrays), expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh, erf, np.sqrt, lambda x: np.maximum(x, 0)])
def test_functions_are_accurate_over_the_whole_range(device, function):
    sizes = np.concatenate([np.geomspace(1e-37, 3e38, 700), np.linspace(0, 90, 1500), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = function(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(traced(device, function, x), expected, rtol=1e-6, atol=3e-38)


@pytest.mark.parametrize("place", [0, 17, 99])
def test_a_nan_survives_a_maximum(device, place):
    x = np.arange(100, dtype=np.float32)
    x[place] = np.nan
    assert np.isnan(traced(device, lambda x: x.max(), x))


@pytest.mark.parametrize("width", [1, 3, 40])
def test_rows_out_of_range_read_zero_and_store_nothing(device, width):
    table = np.arange(5 * width, dtype=np.float32).reshape(5, width)
    index = np.array([4, -1, 0, 4, 5, 2**40, 2])

    def gather_then_scatter(table, index):
        table.plan.scatter(table, index, table.rows(index).stored() + 1, add=True)
        return table

    expected = table + np.array([1, 0, 1, 0, 2])[:, None] * (table + 1)
    np.testing.assert_array_equal(traced(device, gather_then_scatter, table, index), expected)


def test_assignment_sees_the_old_values(device):
    def reverse(x):
        x.plan.assign((x, x[::-1] + x))
        return x

    x = np.arange(300, dtype=np.float32) ** 2
    np.testing.assert_array_equal(traced(device, reverse, x), x[::-1] + x)


def test_a_guard_stops_later_replays(device):
    backend = backend_for(device)
    plan = Plan(backend, np.float32)
    count, stop = backend.zeros((), np.float32), backend.zeros((), np.int64)
    with plan.unless(plan.array(stop)):
        plan.assign((plan.array(count), plan.array(count) + 1))
    plan.assign((plan.array(stop), plan.array(count) >= 3))
    backend.program(plan.compile())(10)
    assert backend.read(count) == 3


@pytest.mark.parametrize(
    "function, named",
    [(np.sort, "np.sort"), (np.cbrt, "np.cbrt"), (lambda x: x if x.sum() > 0 else -x, "`if`")],
)
def test_what_cannot_be_traced_is_named(function, named):
    with pytest.raises(TraceError, match=named):
        traced("numpy", function, np.ones(3, np.float32))


def test_rows_that_an_index_picks_stay_in_one_piece():
    """However many indices there are. With the features apart, a transformer's step takes almost twice as long."""
    plan = Plan(backend_for("numpy"), np.float32)
    rows = plan.empty((9, 4)).rows(plan.empty((20, 30), np.int64))
    assert rows.copy().stored().is_row_major
    assert (rows * plan.empty((20, 30, 1))).stored().is_row_major
