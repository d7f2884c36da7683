"""Traced code on every back end, against the same code run by NumPy."""

import numpy as np
import pytest

from solvers.kernels import Plan, Tensor, TraceError, backend_for, erf, scramble


def traced(device, function, *arrays):
    backend = backend_for(device)
    plan = Plan(backend, np.float32)
    result = function(*(plan.array(backend.copy_of(array)) for array in arrays))
    out = backend.zeros(result.shape, result.dtype)
    plan.assign((plan.array(out), result))
    backend.program(plan.compile())(1)
    return backend.read(out)


def windows(x, size, stride):
    if isinstance(x, Tensor):
        return x.sampled(x.ndim - 1, 0, ((x.shape[-1] - size) // stride + 1, stride), (size, 1))
    return np.lib.stride_tricks.sliding_window_view(x, size, -1)[..., ::stride, :]


def repeated(x, shape):
    return x.broadcast_to(shape) if isinstance(x, Tensor) else np.broadcast_to(x, shape)


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


CASES = {
    "arithmetic": (lambda a, b: (a + 2) * b - abs(a) / (b * b + 1), [(7, 37), (37,)]),
    "choices": (lambda a, b: np.where(a > b, np.sign(a), np.clip(b, -0.3, 0.4)) * (a <= 0), [(67,), (67,)]),
    "functions": (lambda a: np.tanh(a) + erf(a) + np.log(a * a + 1) + np.sin(a) + np.log1p(abs(a)), [(133,)]),
    "rounding": (lambda a: np.floor(a * 3) + np.ceil(a) + np.rint(a * 5) + abs(a) ** 1.5, [(41,)]),
    "transpose": (lambda a, b: a.T + b, [(35, 50), (50, 35)]),
    "slices": (lambda a: a[::-1, 1:30:3] - a[2, None, 5:15], [(6, 31)]),
    "mixed_cuts": (lambda a, b: a.T.reshape(6) + b.T.reshape(6), [(2, 3), (3, 2)]),
    "impossible_view": (lambda a: a.T.reshape(5, 7)[1:3], [(5, 7)]),
    "softmax": (softmax, [(19, 23)]),
    "column_sums": (lambda a: a.sum(0) + a.min(0) + (a * a).mean(0), [(3001, 21)]),
    "repeated_sums": (lambda a, b: repeated(a, (64, 2, 9)).sum((0, 2)) + b, [(64, 1, 1), (2,)]),
    "whole_sum": (lambda a: np.linalg.norm(a) + a.max(), [(50021,)]),
    "scalar": (lambda a: a * 2 + a.sum(), [()]),
    "product": (lambda a, b, c: np.maximum(a @ b + c, 0), [(33, 70), (70, 45), (45,)]),
    "product_transposed": (lambda a, b: a.T @ b.T, [(37, 18), (50, 37)]),
    "product_long": (lambda a, b: a.T @ b, [(4099, 5), (4099, 17)]),
    "product_thin": (lambda a, b: a @ b, [(1, 130), (130, 1)]),
    "convolution": (
        lambda x, w: (windows(x, 5, 2)[:, None] * w[:, :, None]).sum((2, 4)),
        [(3, 4, 41), (6, 4, 5)],
    ),
    "pooling": (lambda x: windows(np.maximum(x, 0), 3, 2).max(-1), [(5, 4, 41)]),
    "hash": (lambda a: (scramble(7, a.view(np.uint32)) >> 8).astype(np.float32), [(53,)]),
}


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
    [(np.sort, "np.sort"), (np.arcsinh, "np.arcsinh"), (lambda x: x if x.sum() > 0 else -x, "`if`")],
)
def test_what_cannot_be_traced_is_named(function, named):
    with pytest.raises(TraceError, match=named):
        traced("numpy", function, np.ones(3, np.float32))
