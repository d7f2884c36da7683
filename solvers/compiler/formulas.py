"""NumPy's functions that are written in terms of its others.

They know nothing of what they are given, so they serve a solver's rule and a layer alike. In a layer their
derivatives and their ONNX nodes come from their parts.
"""

from collections.abc import Callable
from functools import partial
from math import log, pi
from typing import Any

import numpy as np

from .tracer import TraceError


def are_truths(*operands: Any) -> bool:
    return all(isinstance(x, bool) or getattr(x, "dtype", None) == np.bool_ for x in operands)


def as_number(x: Any) -> Any:
    """Truths become 0 and 1, as they do in NumPy's powers but not in its products."""
    return x * 1 if are_truths(x) else x


def _as(x: Any, dtype: Any) -> Any:
    return (x if hasattr(x, "astype") else np.asarray(x)).astype(dtype)


def _is_whole(x: Any) -> bool:
    return np.dtype(getattr(x, "dtype", type(x))).kind in "iu"


def floor_divide(a: Any, b: Any, divide: Callable[[Any, Any], Any] = np.divide) -> Any:
    """Kernels divide only floats, so a quotient of whole numbers is refined until it is exact."""
    if not (_is_whole(a) and _is_whole(b)):
        return np.floor(divide(a, b))
    a, b, quotient = _as(a, np.int64), _as(b, np.int64), 0
    for _ in range(3):  # each gains over 21 bits
        quotient = quotient + np.floor((a - b * quotient) / b).astype(np.int64)
    return quotient - ((a - b * quotient) * np.sign(b) < 0)


def _min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """It is the maximum in the reverse order. Narrow integers would wrap around if they were negated."""
    if are_truths(x):
        return ~(~x).max(axis, keepdims=keepdims)
    return -(-(x.astype(np.int64) if _is_whole(x) else x)).max(axis, keepdims=keepdims)


def with_dtype(function: Any, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    """A function along axes, computed in NumPy's `dtype` if that is given."""
    if dtype is None:
        return function(a, axis, **options)
    return function(a.astype(dtype), axis, **options).astype(dtype)


def _variance(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    total = ((x - x.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims=keepdims)
    return total / (x.size // total.size - ddof)


def _root(x: Any, degree: float = 2) -> Any:
    """A norm or a deviation has a corner at 0, where its gradient is taken to be 0."""
    return np.where(x == 0, 0, np.sqrt(x) if degree == 2 else x ** (1 / degree))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = (x.ndim if axis is None else np.size(axis)) == 1
    if ord in (None, 2 if is_vector else "fro"):
        return _root((x * x).sum(axis, keepdims=keepdims))
    if not is_vector or isinstance(ord, str) or ord <= 0:
        raise TraceError(f"np.linalg.norm cannot be traced with ord={ord!r}; write it with abs, sum and max")
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims)
    return _root((abs(x) ** ord).sum(axis, keepdims=keepdims), ord)


def _logaddexp(a: Any, b: Any) -> Any:
    """At a tie the maximum's halves are the whole gradient, and a − b may be ∞ − ∞."""
    return np.maximum(a, b) + np.where(a == b, log(2), np.log1p(np.exp(-abs(a - b))))


def _arctan2(y: Any, x: Any) -> Any:
    """The lesser is divided by the greater, so the slope is finite on both axes. At the origin it is 0."""
    is_steep, quarter = abs(y) > abs(x), np.where(np.signbit(y), -pi / 2, pi / 2)
    angle = np.arctan(np.where(is_steep, x, y) / np.where(is_steep, y, np.where(x == 0, np.inf, x)))
    return np.where(is_steep, quarter - angle, angle + 2 * quarter * np.signbit(x))


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    most = float(np.finfo(x.dtype).max)
    x = np.where(x == np.inf, most if posinf is None else posinf, x)
    x = np.where(x == -np.inf, -most if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)


def _arcsinh(x: Any) -> Any:
    size = (sign := np.where(x < 0, -1.0, 1.0)) * x  # abs would have no slope at 0
    return sign * np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))


FORMULAS: dict[str, Callable[..., Any]] = {
    # Truths
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "invert": lambda x: x ^ (True if are_truths(x) else np.array(-1).astype(x.dtype)[()]),
    "logical_not": lambda x: ~_as(x, bool),
    "logical_and": lambda a, b: _as(a, bool) & _as(b, bool),
    "logical_or": lambda a, b: _as(a, bool) | _as(b, bool),
    "any": lambda x, axis=None, *, keepdims=False: _as(x, bool).max(axis, keepdims=keepdims),
    "all": lambda x, axis=None, *, keepdims=False: _as(x, bool).min(axis, keepdims=keepdims),
    # Arithmetic
    "square": lambda x: as_number(x) * x,
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "copysign": lambda a, b: np.where(np.signbit(b), -1.0, 1.0) * abs(a),
    "nan_to_num": _nan_to_num,
    "ceil": lambda x: -np.floor(-x),
    "round": lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x),
    "around": np.round,
    "floor_divide": floor_divide,
    "remainder": lambda a, b: a - b * (a // b),
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    "vdot": lambda a, b: np.ravel(a) @ np.ravel(b),
    "min": _min,
    "amin": np.min,
    "amax": np.max,
    "var": partial(with_dtype, _variance),
    "std": partial(with_dtype, lambda *args, **options: _root(_variance(*args, **options))),
    "norm": _norm,
    "hypot": lambda a, b: _root(1.0 * a * a + 1.0 * b * b),
    # Logarithms and angles. An unsigned x would wrap around if it were simply negated.
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: np.log(x) / log(2),
    "log10": lambda x: np.log(x) / log(10),
    "logaddexp": _logaddexp,
    "sinh": lambda x: (np.expm1(x) - np.expm1(-1.0 * x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-1.0 * x)) / 2,
    "arcsinh": _arcsinh,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arcsin": lambda x: 2 * np.arctan(x / (1 + np.sqrt((1 - x) * (1 + x)))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arctan2": _arctan2,
}
