"""In a layer, the functions that are written in terms of others give NumPy's values and kinds of number."""

import numpy as np
import onnxruntime
import pytest

import nettk as nt

X = np.random.default_rng(0).integers(-3, 4, (3, 4, 5)) / 2  # with ties and zeros


def layer_of(function):
    return type("Mine", (nt.Layer,), {"function": lambda self, x: function(x)})()


def hashed(x):
    return ((x * 2).astype(int) * 1_234_567_890_123_456_789 + 12_345) % (2**31 - 1) % 1000


def picked(x, index):
    return np.take_along_axis(x, index, 2)


def rolling_hash(x):
    start, codes = np.zeros((len(x), 5), int), (x * 2).astype(int)
    return nt.ops.scan(lambda h, code: (h * 1_000_003 + code) % (2**31 - 1), start, codes) % 1000


def followed(x):
    """A path of pointers, whether it has met a 0, and a sum that starts as a whole number and does not stay one."""

    def step(state, row):
        place, has_ended, total = state
        here = row[np.arange(len(x)), place]
        return (here * 2).astype(int) % 5, has_ended | (here == 0), total + here * ~has_ended

    start = np.zeros(len(x), int)
    places, has_ended, totals = nt.ops.scan(step, (start, start > 0, start), x)
    return picked(x, places[..., None])[..., 0] + ~has_ended + totals


FUNCTIONS = [
    hashed,
    rolling_hash,
    followed,
    lambda x: (
        ((x * 2).astype(int) + 2**30).cumsum(1) % 7
        + np.prod((x * 2).astype(int) + 1001, 2, keepdims=True) % 7
    ),
    lambda x: picked(x, (x * 7).astype(int) % 5) + (x * 7).astype(int) // -3 + 7 % (x * x + 1),
    lambda x: (x * 98) // 49 + (x * 98) % 49,
    lambda x: picked(x, x.argmax(2, keepdims=True)) + np.argmin(x, -2)[:, None] + x.argmax(keepdims=True),
    lambda x: np.where(x == 1, np.nan, x).argmin(1) + (x > 0).argmax(1),
    lambda x: picked(x, (x > 0).cumsum(2) % 5) + x.cumsum().reshape(x.shape),
    lambda x: np.minimum(np.cumsum(np.where(x > 1, np.inf, x), 1), 9),
    lambda x: x.prod((1, -1), keepdims=True) + np.cumprod(x, -1) + np.prod(x + 2, 1)[:, None],
    lambda x: (
        np.isnan(np.clip(x, np.where(x > 1, np.nan, -1), 1)) + 2 * np.isnan(x.clip(0, [1, 1, np.nan, 1, 1]))
    ),
    lambda x: np.isnan(np.clip(x, np.nan, 1)) + 2 * np.isnan(np.maximum(x, np.nan)),
    lambda x: np.diff(x, 2) + np.diff(x > 0)[..., 1:] + np.diff(x, axis=1).sum(),
    lambda x: np.tril(x) + np.triu(x, 2) + (np.tril(x > 0, -1) + np.triu(x < 1)),
    lambda x: np.diagonal(x, 2, 1, 2) + x.diagonal(-1, -2, -1) + np.trace(x, axis1=2, axis2=1)[:, None],
    lambda x: x[:, :1, :1] * np.diag(x[0, 0], -2) + np.diag(x[0], 1).sum(),
    lambda x: np.maximum(x > 0, x < -1) + np.minimum(x > 0, True) + np.where(x > 1, False, x == 0),
    lambda x: ~(x > 1).max(1) + (x > -1).min(1) + x.any(1) * np.all(x, 1),
    lambda x: np.logical_and(x, 2) + np.logical_or(np.eye(4, 5), x > 0),
    lambda x: np.round(x * 1.2345, 2) + np.round(x) + (x * 17).round(-1),
    lambda x: np.arccos(x / 1.5) + 2 * np.arcsin(x / 1.5) + np.sinh(x * 1e-6) * 1e6 + np.arctanh(x / 2),
    lambda x: np.arctan2(x, x[::-1]) + 2 * np.arctan2(-x, -x[:, ::-1]) + np.arctan2(0, x) + np.arctan2(x, 0),
    lambda x: np.arcsinh(x * 1e-6) * 1e6 + np.arcsinh(x * 1e6) + np.hypot(x, 2) + np.exp2(x),
    lambda x: np.sum(x, 1, dtype=int) + (x > 0).mean(1, np.float64) + x.var(axis=1, dtype=x.dtype, ddof=1),
    lambda x: np.cumsum(x, 2, dtype=int) + picked(x, (x > 0.5).sum(2, keepdims=True) - 1),
    lambda x: (
        np.einsum("bij->bj", x)
        + np.einsum("bii", x[..., 1:])[:, None]
        + np.einsum("iji,bjk->bk", np.stack([x[0, :, :2], x[1, :, 3:]]), x)
    ),
    lambda x: np.einsum("bij,jk,bik,b->bki", x, np.tri(5), x, x[:, 0, 0]),
    lambda x: np.tensordot(x, x.T[..., :2], ([2, 1], [0, 1])) + np.tensordot(x, np.ones((4, 5, 2))),
    lambda x: x[:, ~np.eye(4, 5, dtype=bool)] + x[0, ..., [True, False, True, False, True]][1].sum(),
    lambda x: np.take(x[0, 0], (x > 0).sum(1)) + x.take(2, axis=1) + np.array_split(x, 3, 1)[0].sum(1),
    lambda x: np.argsort(np.where(x == 1, np.nan, x), 1, kind="stable") + np.sort(x) + np.sort(x > 0, 0),
    lambda x: np.maximum(np.logaddexp.reduce(np.where(x > 0.5, x * 100, -np.inf), axis=1, keepdims=True), -1),
    lambda x: (
        np.nan_to_num(np.where(x > 0, np.nan, np.where(x < -1, -np.inf, x)), nan=2, neginf=-9)
        + np.copysign(3, -x)
    ),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_layer_gives_what_numpy_does(device, function):
    net = nt.Net([layer_of(function)], X.shape[1:], device=device)
    np.testing.assert_allclose(net(X), function(X), 2e-6, 2e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_so_does_its_onnx_graph(function, tmp_path):
    nt.export_onnx(nt.Net([layer_of(function)], X.shape[1:], device="numpy"), tmp_path / "net.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": np.float32(X)})
    np.testing.assert_allclose(y, function(X), 2e-6, 2e-6)


def test_an_unsigned_number_is_not_negated_as_one():
    net = nt.Net([layer_of(lambda x: np.sinh(n := x.astype(np.uint8)) + 2 * np.cosh(n))], 3)
    x = np.array([[0.0, 1, 5]])
    np.testing.assert_allclose(net(x), np.sinh(x) + 2 * np.cosh(x), 1e-6)
