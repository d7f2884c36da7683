"""The table of NumPy's functions on variables, with those that reduce, sort or work on each number."""

from functools import partial, reduce
from typing import Any

import numpy as np

from ..axes import ALONG_AXES, along, indices_along, moveaxis
from ..formulas import FORMULAS, as_number, with_dtype
from ..operations import OPERATIONS
from ..tracer import axes_of
from . import primitives
from .indexing import INDEXING, flat_if_none, take_along_axis
from .primitives import constant, elementwise, reduced, reshape
from .products import PRODUCTS
from .scan import scan
from .variable import FUNCTIONS, Variable, refusal

LONGEST_SORT = 4096  # since every pair is compared


def _ravel(x: Variable, order: Any = "C") -> Variable:
    """A traced array has no layout of its own, so the orders that go by that are taken as "C"."""
    np.ravel(0, order)  # NumPy's checks
    return reshape(x.T if order in ("F", "f") else x, (x.size,))


def _accumulated(step: np.ufunc, a: Variable, axis: int | None = None) -> Variable:
    """Running sums or products. They are a scan, so a later term never reaches an earlier result."""
    a, axis = flat_if_none(a, axis)
    terms = moveaxis(a, axis, 0)[None]
    start = np.full_like(terms[:, 0], step.identity, float if a.dtype.kind == "f" else int)
    return np.moveaxis(scan(step, start, terms)[0], 0, axis)


def _prod(a: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    axes = axes_of(a, axis)
    for k in axes:
        a = along(a.cumprod(k), k, slice(-1, None))
    return a if keepdims else a.squeeze(axes)


def _place_of(extreme: str, a: Variable, axis: int | None = None, *, keepdims: bool = False) -> Variable:
    """The index of the first "max" or "min", or of the first NaN. It has no gradient."""
    if axis is None:
        return _place_of(extreme, a.ravel(), 0).reshape((1,) * a.ndim * keepdims)
    is_extreme, is_nan = a == FUNCTIONS[extreme](a, axis, keepdims=True), np.isnan(a)
    is_found = np.where(is_nan.any(axis, keepdims=True), is_nan, is_extreme)
    return np.where(is_found, indices_along(a, axis), np.inf).min(axis, keepdims=keepdims).astype(int)


def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Each element's rank is the count of those that come before it. Ties keep their order, and NaN comes last."""
    a, axis = flat_if_none(a, axis)
    x = moveaxis(a, axis, -1)
    if x.shape[-1] > LONGEST_SORT:
        raise refusal(f"sort of more than {LONGEST_SORT:,} numbers")
    places, mine, other = x.positions(-1), x[..., None], x[..., None, :]
    is_tie = (mine == other) | np.isnan(mine) & np.isnan(other)
    ranks = np.where(is_tie, places < places[:, None], (other < mine) | np.isnan(mine)).sum(-1)
    order = np.where(ranks[..., None, :] == places[:, None], places, 0).sum(-1)
    return np.moveaxis(order.astype(int), -1, axis)


def _sort(a: Variable, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Variable:
    a, axis = flat_if_none(a, axis)
    return take_along_axis(a, _argsort(a, axis), axis)


def _log_sum_exp(x: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
    most = primitives.stop_gradient(x.max(axis, keepdims=True))
    shift = np.where(np.isfinite(most), most, 0)
    total = np.log(np.exp(x - shift).sum(axis, keepdims=True)) + shift
    return total if keepdims else total.squeeze(axis)


def _sum(x: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    total = reduced("sum", x, axis, keepdims)
    return total.astype(int) if x.dtype == bool else total


def _mean(x: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    total = x.sum(axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    for bound, is_beyond in (low, np.less), (high, np.greater):
        if bound is not None:  # np.maximum would halve the gradient at a tie
            x = np.where(is_beyond(x, bound), bound, x)
            if not np.isscalar(bound) or np.isnan(bound):
                x = np.where(np.isnan(bound), bound, x)
    return x


def _power(base: Any, exponent: Any) -> Any:
    if np.isscalar(exponent) and exponent in (1, 2, 3, 4):
        return reduce(np.multiply, [as_number(base)] * int(exponent)).copy()  # type: ignore[arg-type]
    if np.isscalar(exponent) and exponent in (-0.5, -1, -2):
        return 1 / base**-exponent  # type: ignore[operator]
    return elementwise("power", base, exponent)


def _full_like(x: Variable, fill_value: Any, dtype: Any = None) -> Variable:
    return primitives.broadcast_to(constant(x.plan, fill_value).astype(dtype or x.dtype), x.shape).copy()


FUNCTIONS |= FORMULAS | ALONG_AXES | INDEXING | PRODUCTS
FUNCTIONS |= {name: partial(elementwise, name) for name in primitives.ELEMENTWISE if name != "sigmoid"}
FUNCTIONS |= {
    "astype": primitives.astype,
    "broadcast_to": primitives.broadcast_to,
    "concatenate": primitives.concatenate,
    "reshape": primitives.reshape,
    "transpose": primitives.transpose,
    "sum": partial(with_dtype, _sum),
    "mean": partial(with_dtype, _mean),
    "max": lambda x, axis=None, *, keepdims=False: reduced("max", x, axis, keepdims),
    "ravel": _ravel,
    "clip": _clip,
    "power": _power,
    "sign": lambda x: OPERATIONS["sign"](primitives.stop_gradient(x)),
    "expit": primitives.sigmoid,
    "copy": lambda x: x.astype(x.dtype),
    "positive": lambda x: x.copy(),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "full_like": _full_like,
    "cumsum": partial(with_dtype, partial(_accumulated, np.add)),
    "cumprod": partial(with_dtype, partial(_accumulated, np.multiply)),
    "prod": partial(with_dtype, _prod),
    "argmax": partial(_place_of, "max"),
    "argmin": partial(_place_of, "min"),
    "argsort": _argsort,
    "sort": _sort,
    "logaddexp.reduce": _log_sum_exp,
}
