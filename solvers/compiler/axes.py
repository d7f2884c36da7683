"""NumPy's functions that rearrange an array's axes or pick along them. Like `formulas`, they serve rules and layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .tracer import axes_of


def hollow(x: Any) -> np.ndarray:
    """An array of the same shape and no memory, on which NumPy can check arguments and work out shapes."""
    return np.broadcast_to(False, x.shape)


def along(x: Any, axis: int, part: Any) -> Any:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), part)]


def indices_along(x: Any, axis: int) -> Any:
    """Each element's index along an axis, as floats in a shape that broadcasts to x's."""
    return x.positions(axis).reshape(-1, *[1] * (x.ndim - 1 - normalize_axis_index(axis, x.ndim)))


def _flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    between = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = between(along(a, axis, slice(1, None)), along(a, axis, slice(-1)))
    return a


def _triangle(keeps: np.ufunc, m: Any, k: int = 0) -> Any:
    return np.where(keeps(indices_along(m, -1), indices_along(m, -2) + k), m, np.zeros((), m.dtype))


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """A slice ends it with the shorter axis, since which one that is may change in an ONNX graph."""
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return _triangle(np.equal, a).sum(-1).astype(a.dtype)[..., : a.shape[-1]]


def _diag(v: Any, k: int = 0) -> Any:
    """A matrix's diagonal, or the matrix that has a vector for its diagonal."""
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, not the shape {v.shape}; use np.diagonal")
    if v.ndim == 2:
        return diagonal(v, k)
    square = np.where(indices_along(v, 0)[:, None] == indices_along(v, 0), v, np.zeros((), v.dtype))
    return np.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))]) if k else square


def _reshaped(function: Any, x: Any, *args: Any, **options: Any) -> Any:
    """For a function that only adds or drops axes of length 1."""
    return x.reshape(function(hollow(x), *args, **options).shape)


def _transposed(function: Any, x: Any, *args: Any, **options: Any) -> Any:
    """For one that only reorders the axes. It is tried where axis k has k elements, so its shape is the new order."""
    return x.transpose(function(np.empty(tuple(range(x.ndim))), *args, **options).shape)


moveaxis = partial(_transposed, np.moveaxis)

ALONG_AXES: dict[str, Callable[..., Any]] = {
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "expand_dims": partial(_reshaped, np.expand_dims),
    "squeeze": partial(_reshaped, np.squeeze),
    "swapaxes": partial(_transposed, np.swapaxes),
    "moveaxis": moveaxis,
    "flip": _flip,
    "diff": _diff,
    "tril": partial(_triangle, np.less_equal),
    "triu": partial(_triangle, np.greater_equal),
    "diagonal": diagonal,
    "diag": _diag,
    "trace": lambda *args, **options: diagonal(*args, **options).sum(-1),
}
