"""NumPy's functions on variables, in terms of the primitives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import log
from operator import index as whole_number
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..operations import OPERATIONS, as_number
from ..tracer import TraceError
from . import primitives
from .primitives import constant, elementwise, product, reduced, reshape, sliced
from .variable import FUNCTIONS, Variable, refusal


def _variables(*arrays: Any) -> list[Variable]:
    plan = next(x.plan for x in arrays if isinstance(x, Variable))
    return [constant(plan, x) for x in arrays]


def _widened(x: Variable) -> Variable:
    """Narrow or unsigned integers would wrap around."""
    return x.astype(np.int64, copy=False) if x.dtype.kind in "iu" else x


def _stand_in(x: Variable) -> np.ndarray:
    """An array of the same shape and no memory, on which NumPy can check arguments and work out shapes."""
    return np.broadcast_to(False, x.shape)


def _reshaping(function: Any) -> Any:
    return lambda x, *args, **options: reshape(x, function(_stand_in(x), *args, **options).shape)


def _ravel(x: Variable, order: Any = "C") -> Variable:
    """A traced array has no layout of its own, so the orders that go by that are taken as "C"."""
    np.ravel(0, order)  # NumPy's checks
    return reshape(x.T if order in ("F", "f") else x, (x.size,))


def _transposing(function: Any) -> Any:
    """Axis k of the stand-in has k elements, so the result's shape is the new order."""
    return lambda x, *args, **options: x.transpose(
        function(np.empty(tuple(range(x.ndim))), *args, **options).shape
    )


def _along(x: Variable, axis: int, part: Any) -> Variable:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), part)]


def _indexing(x: Variable, key: Any) -> Variable:
    parts = [
        np.asarray(k) if isinstance(k, list | range | tuple) else k
        for k in (key if isinstance(key, tuple) else [key])
    ]
    if any(isinstance(k, bool) or getattr(k, "dtype", None) == np.bool_ for k in parts):
        raise refusal("mask")
    if any(isinstance(k, Variable | np.ndarray) for k in parts):
        return _picked(x, parts)
    shape = _stand_in(x)[tuple(parts)].shape
    slices = [
        k if isinstance(k, slice) else slice(k, whole_number(k) + 1 or None)
        for k in _spelt_out(x, parts)
        if k is not None
    ]
    return reshape(sliced(x, tuple(slices)), shape)


def _spelt_out(x: Variable, parts: list[Any]) -> list[Any]:
    """An index with a slice for each axis that it leaves to `...`, or leaves out."""
    place = next((place for place, k in enumerate(parts) if k is ...), len(parts))
    missing = x.ndim - sum(k is not None and k is not ... for k in parts)
    return [*parts[:place], *[slice(None)] * missing, *parts[place + 1 :]]


def _picked(x: Variable, parts: list[Any]) -> Variable:
    """Indexing by integer arrays. One that is out of range at run time gives NaN, which the step's check finds."""
    is_array = [not (k is None or k is ... or isinstance(k, slice)) for k in parts]
    are_adjacent = all(is_array[is_array.index(True) :][: sum(is_array)])
    parts = _spelt_out(x, parts)
    axes = [axis for axis, k in enumerate(parts) if not (k is None or isinstance(k, slice))]
    x = x[tuple(slice(None) if axis in axes else k for axis, k in enumerate(parts))]
    place: Any = 0
    for axis in axes:
        if not isinstance(parts[axis], Variable):
            np.arange(x.shape[axis])[parts[axis]]  # NumPy's checks
        index, size = _widened(constant(x.plan, parts[axis])), x.shape[axis]
        if index.dtype.kind not in "iu":
            raise TraceError(
                "an index must be whole numbers; use astype(int), or a loss's integer_targets = True"
            )
        is_valid = (index >= -size) & (index < size) & (place >= 0)
        place = np.where(is_valid, place * size + np.where(index < 0, index + size, index), -1)
    table = FUNCTIONS["moveaxis"](x, axes, range(len(axes)))
    rest = table.shape[len(axes) :]
    y: Any = primitives.rows(table.reshape(-1, *rest), place)
    if x.dtype.kind == "f":
        y = np.where(place.reshape(place.shape + (1,) * len(rest)) >= 0, y, np.nan)
    first = axes[0] if are_adjacent else 0
    return np.moveaxis(y, range(place.ndim), range(first, first + place.ndim))


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Variable:
    x = _variables(arr, indices)[0]
    if np.ndim(indices) != x.ndim:
        raise ValueError(f"take_along_axis needs indices with {x.ndim} axes, not of shape {indices.shape}")
    key = [primitives.positions(x, k).astype(int).reshape(-1, *[1] * (x.ndim - 1 - k)) for k in range(x.ndim)]
    key[axis] = indices
    return x[tuple(key)]


def _split(ary: Variable, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    parts = np.split(np.arange(ary.shape[axis]), indices_or_sections)
    return [_along(ary, axis, slice(int(k[0]), int(k[-1]) + 1) if len(k) else slice(0)) for k in parts]


def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis)


def _flip(m: Variable, axis: Any = None) -> Variable:
    axes = normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


def _roll(a: Variable, shift: Any, axis: Any = None) -> Variable:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for steps, k in np.broadcast(shift, axis):
        if cut := -int(steps) % a.shape[k]:
            a = primitives.concatenate([_along(a, k, slice(cut, None)), _along(a, k, slice(cut))], k)
    return a.copy()


def _repeat(a: Variable, repeats: Any, axis: int | None = None) -> Variable:
    a, k = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if np.ndim(repeats):
        return _along(a, k, np.repeat(np.arange(a.shape[k]), repeats))
    return _copies(a, k, whole_number(repeats), k + 1)


def _tile(A: Variable, reps: Any) -> Variable:
    counts = np.atleast_1d(reps).tolist()
    A = A.reshape(*[1] * (len(counts) - A.ndim), *A.shape)
    for k, count in enumerate(counts, A.ndim - len(counts)):
        A = _copies(A, k, count, k)
    return A


def _copies(x: Variable, axis: int, count: int, place: int) -> Variable:
    """x with that axis `count` times as long. The copies lie along a new axis at `place`, which is joined to it."""
    before, after = x.shape[:place], x.shape[place:]
    spread = primitives.broadcast_to(x.reshape(*before, 1, *after), (*before, count, *after))
    return spread.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]).copy()


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Variable:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise refusal(f"pad with mode={mode!r}")
    pairs = (np.broadcast_to(x, (array.ndim, 2)).tolist() for x in (pad_width, constant_values))
    for axis, (widths, values) in enumerate(zip(*pairs, strict=True)):
        if any(widths) and mode == "constant":
            shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths]
            before, after = (np.full(s, value, array.dtype) for s, value in zip(shapes, values, strict=True))
            array = np.concatenate([x for x in (before, array, after) if x.size], axis)
        elif any(widths):
            array = _along(array, axis, np.pad(np.arange(array.shape[axis]), widths, mode))  # type: ignore[call-overload]
    return array


def _matmul(a: Any, b: Any) -> Variable:
    a, b = _variables(a, b)
    if not (a.ndim and b.ndim):
        raise ValueError("`@` needs arrays, not numbers; use `*`")
    rows, columns = "y" * (a.ndim > 1), "z" * (b.ndim > 1)
    return _einsum(f"...{rows}x,...x{columns}->...{rows}{columns}", a, b, op="matmul")


def _einsum(subscripts: str, *arrays: Any, optimize: Any = False, op: str = "einsum") -> Variable:
    if len(arrays) != 2 or not isinstance(subscripts, str):
        raise TraceError("np.einsum can be traced with subscripts and two operands; take them two at a time")
    a, b = _variables(*arrays)
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    spare = "".join(k for k in ascii_letters if k not in subscripts)
    counts = [x.ndim - len(own.replace("...", "")) for x, own in zip((a, b), given.split(","), strict=True)]
    batch = spare[: max(counts)]
    labels = [
        own.replace("...", batch[len(batch) - n :]) for own, n in zip(given.split(","), counts, strict=True)
    ]
    wanted = (
        wanted if arrow else "..." + "".join(sorted(k for k in given if k.isalpha() and given.count(k) == 1))
    )
    np.einsum(subscripts, *(np.zeros([1] * x.ndim) for x in (a, b)))  # NumPy's checks
    if any(len(set(own)) < len(own) for own in labels):
        raise TraceError(
            "np.einsum cannot be traced with a label twice in one operand; multiply by np.eye(n)"
        )
    if op == "matmul" and a.shape[-1] != b.shape[labels[1].index("x")]:
        raise ValueError(f"arrays of shapes {a.shape} and {b.shape} do not fit in this product")
    y = product(a, b, [*labels, wanted.replace("...", batch)], op)
    return y.astype(bool) if a.dtype == b.dtype == bool else y


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b) in (1, 2)):
        raise TraceError(
            "np.dot can be traced only with a vector or matrix second; use `*`, `@` or np.einsum"
        )
    return _matmul(a, b)


def _mean(x: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    total = x.sum(axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _root(x: Any) -> Any:
    """A norm or a deviation has a corner at 0, where its gradient is taken to be 0."""
    return np.where(x == 0, 0, np.sqrt(x))


def _norm(x: Variable, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, 2 if x.ndim == 1 or isinstance(axis, int) else "fro"):
        raise TraceError(f"np.linalg.norm cannot be traced with ord={ord!r}; write it with abs, sum and max")
    return _root((x * x).sum(axis, keepdims=keepdims))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    x = x if low is None else np.where(x < low, low, x)
    return x if high is None else np.where(x > high, high, x)


def _logaddexp(a: Any, b: Any) -> Any:
    """At a tie the maximum's halves are the whole gradient, and a − b may be ∞ − ∞."""
    return np.maximum(a, b) + np.where(a == b, log(2), np.log1p(np.exp(-abs(a - b))))


def _power(base: Any, exponent: Any) -> Any:
    if np.isscalar(exponent) and exponent in (1, 2, 3, 4):
        return reduce(np.multiply, [as_number(base)] * int(exponent)).copy()  # type: ignore[arg-type]
    if np.isscalar(exponent) and exponent in (-0.5, -1, -2):
        return 1 / base**-exponent  # type: ignore[operator]
    return elementwise("power", base, exponent)


def _full_like(x: Variable, fill_value: Any, dtype: Any = None) -> Variable:
    return primitives.broadcast_to(constant(x.plan, fill_value).astype(dtype or x.dtype), x.shape)


_DERIVED = """greater greater_equal square reciprocal fabs ceil isnan isfinite invert logical_not var"""

FUNCTIONS |= {name: partial(elementwise, name) for name in primitives.ELEMENTWISE if name != "sigmoid"}
FUNCTIONS |= {name: OPERATIONS[name] for name in _DERIVED.split()}  # written in terms of the others
FUNCTIONS |= {name: _reshaping(getattr(np, name)) for name in ("expand_dims", "squeeze")}
FUNCTIONS |= {name: _transposing(getattr(np, name)) for name in ("swapaxes", "moveaxis")}
FUNCTIONS |= {
    name: getattr(primitives, name)
    for name in ("astype", "broadcast_to", "concatenate", "reshape", "transpose")
}
FUNCTIONS |= {
    "sum": lambda x, axis=None, *, keepdims=False: reduced("sum", x, axis, keepdims),
    "max": lambda x, axis=None, *, keepdims=False: reduced("max", x, axis, keepdims),
    "min": lambda x, axis=None, *, keepdims=False: -reduced("max", -_widened(x), axis, keepdims),
    "ravel": _ravel,
    "mean": _mean,
    "std": lambda x, axis=None, **options: _root(x.var(axis, **options)),
    "norm": _norm,
    "clip": _clip,
    "power": _power,
    "logaddexp": _logaddexp,
    "sign": lambda x: OPERATIONS["sign"](primitives.stop_gradient(x)),
    "logical_and": lambda a, b: OPERATIONS["logical_and"](*_variables(a, b)),
    "logical_or": lambda a, b: OPERATIONS["logical_or"](*_variables(a, b)),
    "copy": lambda x: x.astype(x.dtype),
    "positive": lambda x: x.copy(),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "full_like": _full_like,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "indexing": _indexing,
    "take_along_axis": _take_along_axis,
    "split": _split,
    "stack": _stack,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "tile": _tile,
    "pad": _pad,
    "matmul": _matmul,
    "einsum": _einsum,
    "dot": _dot,
}
