"""NumPy's indexing on variables, and its functions that pick, repeat or join their parts."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index as whole_number
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..axes import along, hollow, indices_along, moveaxis
from ..formulas import are_truths
from ..tracer import TraceError
from . import primitives
from .primitives import constant, reshape, sliced, variables
from .variable import Variable, refusal


def flat_if_none(x: Variable, axis: int | None) -> tuple[Variable, int]:
    """To many of NumPy's functions, an axis of None means the one axis of the flattened array."""
    return (x.ravel(), 0) if axis is None else (x, axis)


def _indexing(x: Variable, key: Any) -> Variable:
    keys = key if isinstance(key, tuple) else [key]
    parts = [np.asarray(k) if isinstance(k, list | range | tuple) else k for k in keys]
    if masks := list(filter(are_truths, parts)):
        if not all(isinstance(k, np.ndarray) and k.ndim for k in masks):
            raise refusal("mask")
        hollow(x)[tuple(0 if isinstance(k, Variable) else k for k in parts)]  # NumPy's checks
        parts = [index for k in parts for index in (np.nonzero(k) if are_truths(k) else [k])]
    if any(isinstance(k, Variable | np.ndarray) for k in parts):
        return _picked(x, parts)
    shape = hollow(x)[tuple(parts)].shape
    by_axis = (k for k in _spelt_out(x, parts) if k is not None)
    slices = tuple(k if isinstance(k, slice) else slice(k, whole_number(k) + 1 or None) for k in by_axis)
    return reshape(sliced(x, slices), shape)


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
    table = moveaxis(x, axes, range(len(axes)))
    rest = table.shape[len(axes) :]
    y: Any = primitives.rows(table.reshape(-1, *rest), place)
    if x.dtype.kind == "f":
        y = np.where(place.reshape(place.shape + (1,) * len(rest)) >= 0, y, np.nan)
    first = axes[0] if are_adjacent else 0
    return np.moveaxis(y, range(place.ndim), range(first, first + place.ndim))


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Variable:
    x = variables(arr, indices)[0]
    if np.ndim(indices) != x.ndim:
        raise ValueError(f"take_along_axis needs indices with {x.ndim} axes, not of shape {indices.shape}")
    key = [indices_along(x, k).astype(int) for k in range(x.ndim)]
    key[axis] = indices
    return x[tuple(key)]


def _take(a: Variable, indices: Any, axis: int | None = None) -> Variable:
    a, axis = flat_if_none(a, axis)
    return along(a, axis, indices).copy()


def _split(function: Any, ary: Variable, indices_or_sections: Any, axis: int = 0) -> list[Variable]:
    parts = function(np.arange(ary.shape[axis]), indices_or_sections)
    return [along(ary, axis, slice(int(k[0]), int(k[-1]) + 1) if len(k) else slice(0)) for k in parts]


def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([np.expand_dims(x, axis) for x in arrays], axis)


def _roll(a: Variable, shift: Any, axis: Any = None) -> Variable:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for steps, k in np.broadcast(shift, axis):
        if cut := -int(steps) % a.shape[k]:
            a = primitives.concatenate([along(a, k, slice(cut, None)), along(a, k, slice(cut))], k)
    return a.copy()


def _repeat(a: Variable, repeats: Any, axis: int | None = None) -> Variable:
    a, k = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if np.ndim(repeats):
        return along(a, k, np.repeat(np.arange(a.shape[k]), repeats))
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
            array = along(array, axis, np.pad(np.arange(array.shape[axis]), widths, mode))  # type: ignore[call-overload]
    return array


INDEXING: dict[str, Callable[..., Any]] = {
    "indexing": _indexing,
    "take_along_axis": take_along_axis,
    "take": _take,
    "split": partial(_split, np.split),
    "array_split": partial(_split, np.array_split),
    "stack": _stack,
    "hstack": lambda arrays: np.concatenate(arrays, int(np.ndim(arrays[0]) > 1)),
    "roll": _roll,
    "repeat": _repeat,
    "tile": _tile,
    "pad": _pad,
}
