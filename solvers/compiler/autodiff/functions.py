"""NumPy's functions on variables, in terms of the primitives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import index as whole_number
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..formulas import FORMULAS, are_truths, as_number
from ..operations import OPERATIONS
from ..tracer import TraceError
from . import primitives
from .primitives import constant, elementwise, product, reduced, reshape, sliced
from .scan import scan
from .variable import FUNCTIONS, Variable, refusal

LONGEST_SORT = 4096  # since every pair is compared


def _variables(*arrays: Any) -> list[Variable]:
    plan = next(x.plan for x in arrays if isinstance(x, Variable))
    return [constant(plan, x) for x in arrays]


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
    if masks := list(filter(are_truths, parts)):
        if not all(isinstance(k, np.ndarray) and k.ndim for k in masks):
            raise refusal("mask")
        _stand_in(x)[tuple(0 if isinstance(k, Variable) else k for k in parts)]  # NumPy's checks
        parts = [index for k in parts for index in (np.nonzero(k) if are_truths(k) else [k])]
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
        index, size = constant(x.plan, parts[axis]), x.shape[axis]
        if index.dtype.kind not in "iu":
            raise TraceError(
                "an index must be whole numbers; use astype(int), or a loss's integer_targets = True"
            )
        index = index.astype(np.int64, copy=False)  # a narrow one would wrap around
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
    key = [_indices(x, k).astype(int) for k in range(x.ndim)]
    key[axis] = indices
    return x[tuple(key)]


def _take(a: Variable, indices: Any, axis: int | None = None) -> Variable:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return _along(a, axis, indices).copy()


def _split(function: Any, ary: Variable, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    parts = function(np.arange(ary.shape[axis]), indices_or_sections)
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


def _diff(a: Any, n: int = 1, axis: int = -1) -> Variable:
    between = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = between(_along(a, axis, slice(1, None)), _along(a, axis, slice(-1)))
    return a


def _accumulated(step: np.ufunc, a: Variable, axis: int | None = None) -> Variable:
    """Running sums or products. They are a scan, so a later term never reaches an earlier result."""
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    terms = FUNCTIONS["moveaxis"](a, axis, 0)[None]
    start = np.full_like(terms[:, 0], step.identity, float if a.dtype.kind == "f" else int)
    return np.moveaxis(scan(step, start, terms)[0], 0, axis)


def _prod(a: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    for k in axes:
        a = _along(a.cumprod(k), k, slice(-1, None))
    return a if keepdims else a.squeeze(axes)


def _place_of(extreme: str, a: Variable, axis: int | None = None, *, keepdims: bool = False) -> Variable:
    """The index of the first "max" or "min", or of the first NaN. It has no gradient."""
    if axis is None:
        return _place_of(extreme, a.ravel(), 0).reshape((1,) * a.ndim * keepdims)
    is_extreme, is_nan = a == FUNCTIONS[extreme](a, axis, keepdims=True), np.isnan(a)
    is_found = np.where(is_nan.any(axis, keepdims=True), is_nan, is_extreme)
    return np.where(is_found, _indices(a, axis), np.inf).min(axis, keepdims=keepdims).astype(int)


def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Each element's rank is the count of those that come before it. Ties keep their order, and NaN comes last."""
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    x = np.moveaxis(a, axis, -1)
    if x.shape[-1] > LONGEST_SORT:
        raise refusal(f"sort of more than {LONGEST_SORT:,} numbers")
    places, mine, other = primitives.positions(x, -1), x[..., None], x[..., None, :]
    is_tie = (mine == other) | np.isnan(mine) & np.isnan(other)
    ranks = np.where(is_tie, places < places[:, None], (other < mine) | np.isnan(mine)).sum(-1)
    order = np.where(ranks[..., None, :] == places[:, None], places, 0).sum(-1)
    return np.moveaxis(order.astype(int), -1, axis)


def _sort(a: Variable, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Variable:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return _take_along_axis(a, _argsort(a, axis), axis)


def _log_sum_exp(x: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
    most = primitives.stop_gradient(x.max(axis, keepdims=True))
    shift = np.where(np.isfinite(most), most, 0)
    total = np.log(np.exp(x - shift).sum(axis, keepdims=True)) + shift
    return total if keepdims else total.squeeze(axis)


def _indices(x: Variable, axis: int) -> Any:
    """Each element's index along an axis, as floats in a shape that broadcasts to x's."""
    return primitives.positions(x, axis).reshape(-1, *[1] * (x.ndim - 1 - normalize_axis_index(axis, x.ndim)))


def _triangle(keeps: np.ufunc, m: Variable, k: int = 0) -> Any:
    return np.where(keeps(_indices(m, -1), _indices(m, -2) + k), m, np.zeros((), m.dtype))


def _diagonal(a: Variable, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """A slice ends it with the shorter axis, since which one that is may change in an ONNX graph."""
    a = FUNCTIONS["moveaxis"](a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return _triangle(np.equal, a).sum(-1).astype(a.dtype)[..., : a.shape[-1]]


def _diag(v: Variable, k: int = 0) -> Any:
    """A matrix's diagonal, or the matrix that has a vector for its diagonal."""
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, not the shape {v.shape}; use np.diagonal")
    if v.ndim == 2:
        return _diagonal(v, k)
    square = np.where(_indices(v, 0)[:, None] == _indices(v, 0), v, np.zeros((), v.dtype))
    return np.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


def _matmul(a: Any, b: Any) -> Variable:
    a, b = _variables(a, b)
    if not (a.ndim and b.ndim):
        raise ValueError("`@` needs arrays, not numbers; use `*`")
    rows, columns = "y" * (a.ndim > 1), "z" * (b.ndim > 1)
    return _einsum(f"...{rows}x,...x{columns}->...{rows}{columns}", a, b, op="matmul")


def _einsum(subscripts: str, *arrays: Any, optimize: Any = False, op: str = "einsum") -> Variable:
    """The operands are taken from left to right."""
    if not isinstance(subscripts, str):
        raise TraceError("np.einsum can be traced only with its subscripts as text")
    operands = _variables(*arrays)
    labels, wanted = _labels(subscripts, [x.ndim for x in operands])
    (y, own), *others = map(_without_repeats, operands, labels)
    if op == "matmul" and y.shape[-1] != operands[1].shape[labels[1].index("x")]:
        raise ValueError(f"arrays of shapes {y.shape} and {operands[1].shape} do not fit in this product")
    for place, (x, theirs) in enumerate(others or [(constant(y.plan, 1), "")], 2):
        later = "".join(labels[place:])
        kept = "".join(k for k in dict.fromkeys(wanted + later) if k in own + theirs)
        y, own = product(y, x, [own, theirs, kept], op), kept
    return y.astype(bool) if all(x.dtype == bool for x in operands) else y


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Those of each operand's axes and of the result's, with letters in the place of `...`."""
    np.einsum(subscripts, *(np.zeros([1] * rank) for rank in ranks))  # NumPy's checks
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(k for k in given if k.isalpha() and given.count(k) == 1))
    parts = given.split(",")
    counts = [rank - len(own.replace("...", "")) for rank, own in zip(ranks, parts, strict=True)]
    batch = "".join(k for k in ascii_letters if k not in subscripts)[: max(counts)]
    labels = [own.replace("...", batch[len(batch) - n :]) for own, n in zip(parts, counts, strict=True)]
    return labels, wanted.replace("...", batch)


def _without_repeats(x: Variable, own: str) -> tuple[Variable, str]:
    """An operand and its labels. One that it has twice stands for a diagonal."""
    while twice := next((k for k in own if own.count(k) > 1), ""):
        np.einsum(f"{own}->{''.join(set(own))}", _stand_in(x))  # NumPy's checks
        axes = [axis for axis, k in enumerate(own) if k == twice][:2]
        x, own = _diagonal(x, 0, *axes), own.replace(twice, "", 2) + twice
    return x, own


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = ascii_letters[: np.ndim(a)], list(ascii_letters[np.ndim(a) :][: np.ndim(b)])
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    for mine, theirs in zip(*pairs, strict=True):
        right[theirs] = left[mine]
    return np.einsum(f"{left},{''.join(right)}", a, b)


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b) in (1, 2)):
        raise TraceError(
            "np.dot can be traced only with a vector or matrix second; use `*`, `@` or np.einsum"
        )
    return _matmul(a, b)


def _sum(x: Variable, axis: Any = None, *, keepdims: bool = False) -> Variable:
    total = reduced("sum", x, axis, keepdims)
    return total.astype(int) if x.dtype == bool else total


def _typed(function: Any, a: Variable, axis: Any = None, dtype: Any = None, **options: Any) -> Variable:
    """A function along axes, with NumPy's `dtype`."""
    if dtype is None:
        return function(a, axis, **options)
    return function(a.astype(dtype), axis, **options).astype(dtype)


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


FUNCTIONS |= FORMULAS
FUNCTIONS |= {name: partial(elementwise, name) for name in primitives.ELEMENTWISE if name != "sigmoid"}
FUNCTIONS |= {name: _reshaping(getattr(np, name)) for name in ("expand_dims", "squeeze")}
FUNCTIONS |= {name: _transposing(getattr(np, name)) for name in ("swapaxes", "moveaxis")}
FUNCTIONS |= {
    name: getattr(primitives, name)
    for name in ("astype", "broadcast_to", "concatenate", "reshape", "transpose")
}
FUNCTIONS |= {
    "sum": _sum,
    "max": lambda x, axis=None, *, keepdims=False: reduced("max", x, axis, keepdims),
    "ravel": _ravel,
    "mean": _mean,
    "clip": _clip,
    "power": _power,
    "sign": lambda x: OPERATIONS["sign"](primitives.stop_gradient(x)),
    "expit": primitives.sigmoid,
    "copy": lambda x: x.astype(x.dtype),
    "positive": lambda x: x.copy(),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "full_like": _full_like,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "indexing": _indexing,
    "take_along_axis": _take_along_axis,
    "take": _take,
    "split": partial(_split, np.split),
    "array_split": partial(_split, np.array_split),
    "stack": _stack,
    "hstack": lambda arrays: np.concatenate(arrays, int(np.ndim(arrays[0]) > 1)),
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "tile": _tile,
    "pad": _pad,
    "diff": _diff,
    "cumsum": partial(_accumulated, np.add),
    "cumprod": partial(_accumulated, np.multiply),
    "prod": _prod,
    "argmax": partial(_place_of, "max"),
    "argmin": partial(_place_of, "min"),
    "argsort": _argsort,
    "sort": _sort,
    "logaddexp.reduce": _log_sum_exp,
    "tril": partial(_triangle, np.less_equal),
    "triu": partial(_triangle, np.greater_equal),
    "diagonal": _diagonal,
    "diag": _diag,
    "trace": lambda *args, **options: _diagonal(*args, **options).sum(-1),
    "matmul": _matmul,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
}
FUNCTIONS |= {
    name: partial(_typed, FUNCTIONS[name])
    for name in ("sum", "mean", "var", "std", "prod", "cumsum", "cumprod")
}
