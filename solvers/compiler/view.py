"""Where each element of a tensor lies in memory.

An axis is a run of *modes*, each a (size, stride), outermost first. One mode is NumPy's strided axis.
Several let a batch be kept in blocks, or a channels-last image be flattened, without a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

Shape = tuple[int, ...]
Mode = tuple[int, int]
Axis = tuple[Mode, ...]
Sizes = TypeVar("Sizes", Shape, tuple[Axis, ...])

LINE = 16  # float32s in a cache line
REMEMBERED = 4096  # results of the functions that planning calls again and again on the same sizes


class Irregular(Exception):
    """No view can show that; the caller must copy first."""


class Padding(NamedTuple):
    """An axis of a buffer that is zero but from `first` to `end`."""

    stride: int
    length: int
    first: int
    end: int


@dataclass(eq=False)
class Buffer:
    """Someone's array, or scratch memory, which is given an array when its plan is compiled."""

    dtype: np.dtype
    size: int
    array: Any = None
    scratch: bool = True
    # Padding is zeroed once, so such memory is shared only among buffers that leave the same part alone.
    padding: tuple[Padding, ...] = ()
    # In a loop, a buffer may be another part of a larger one at each turn: row number `turn` of this view.
    by_turn: View | None = None
    pitch: int = 0  # the distance between its rows, if there are gaps between them

    @property
    def whole(self) -> Buffer:
        """The buffer that owns its memory."""
        return self.by_turn.buffer if self.by_turn and self.by_turn.buffer else self


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def spaced(size: int) -> int:
    """At least this size, and an odd number of cache lines, so that rows so far apart do not evict each other."""
    return (ceil_divide(size, LINE) | 1) * LINE


def filled_share(size: int, lanes: int) -> float:
    """Of the lanes in the vectors that hold a row of this size, those that are not idle."""
    return size / (size + -size % lanes)


def fills_vectors_better(size: int, than: int) -> bool:
    """Whether rows of this size leave clearly fewer lanes idle than rows of the other, in vectors of a cache line."""
    return filled_share(size, LINE) > 1.25 * filled_share(than, LINE)  # a smaller gain is lost in transposing


def joined(modes: Iterable[Mode]) -> Axis:
    """The same walk in the fewest modes, so that equal views compare equal."""
    result: list[Mode] = []
    for size, stride in modes:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


@lru_cache(REMEMBERED)
def has_cut_axis(axes: tuple[Axis, ...]) -> bool:
    """Whether any has several modes."""
    return any(len(axis) > 1 for axis in axes)


def _remembered(function: Callable[..., Sizes]) -> Callable[..., Sizes]:
    """NumPy's integers equal Python's, so a result must hold none, or it would pass them on to other callers."""

    def plain(part: Any) -> Any:
        return tuple(map(plain, part)) if isinstance(part, tuple) else int(part)

    return lru_cache(REMEMBERED)(wraps(function)(lambda *args: plain(function(*args))))


@_remembered
def common_modes(axes: frozenset[Axis]) -> Shape:
    """The sizes of the fewest modes into which each of these equally long axes can be cut."""
    cuts = {1}
    for axis in axes:
        cuts.update(prod(size for size, _ in axis[:end]) for end in range(1, len(axis) + 1))
    steps = list(pairwise(sorted(cuts)))
    if any(high % low for low, high in steps):
        raise Irregular
    return tuple(high // low for low, high in steps)


@_remembered
def common_shape(*shapes: Shape) -> Shape:
    """The shape to which all these broadcast."""
    return np.broadcast_shapes(*shapes)


# The arithmetic of `View`'s methods, apart from its buffer so that it can be remembered


@_remembered
def _row_major(shape: Shape) -> tuple[Axis, ...]:
    return tuple(joined([(size, prod(shape[axis + 1 :]))]) for axis, size in enumerate(shape))


@_remembered
def _shape_of(axes: tuple[Axis, ...]) -> Shape:
    return tuple(prod(size for size, _ in axis) for axis in axes)


@_remembered
def _broadcast(axes: tuple[Axis, ...], shape: Shape) -> tuple[Axis, ...]:
    axes = ((),) * (len(shape) - len(axes)) + axes
    return tuple(axis or joined([(size, 0)]) for axis, size in zip(axes, shape, strict=True))


@_remembered
def _packed(like: tuple[Axis, ...], shape: Shape) -> tuple[Axis, ...]:
    modes = []  # (depth in memory, axis, size)
    for index, (axis, size) in enumerate(zip(like, shape, strict=True)):
        if size != prod(length for length, _ in axis):
            axis = ((size, axis[-1][1] if axis else 0),)
        depth = -np.inf
        for length, stride in axis:
            depth = -abs(stride) if stride else depth  # a repeat stays beside the mode that it repeats
            modes.append((depth, index, length))
    strides, step = [0] * len(modes), 1
    for place in sorted(range(len(modes)), key=lambda place: modes[place][0])[::-1]:
        strides[place], step = step, step * modes[place][2]
    axes: list[list[Mode]] = [[] for _ in like]
    for (_, index, length), stride in zip(modes, strides, strict=True):
        axes[index].append((length, stride))
    return tuple(map(joined, axes))


@_remembered
def _reshaped(old: tuple[Axis, ...], shape: Shape) -> tuple[Axis, ...]:
    left = list(reversed(joined(mode for axis in old for mode in axis)))
    axes = []
    for wanted in shape:
        axis = []
        while wanted > 1:
            size, stride = left.pop()
            if size > wanted and size % wanted == 0:
                left.append((size // wanted, stride))
                size, stride = wanted, stride * (size // wanted)
            elif wanted % size:
                raise Irregular
            axis.append((size, stride))
            wanted //= size
        axes.append(tuple(axis))
    return tuple(axes)


@_remembered
def _sampled(axes: tuple[Axis, ...], axis: int, walks: Axis) -> tuple[Axis, ...]:
    stride = axes[axis][-1][1] if axes[axis] else 0
    return (*axes[:axis], *(joined([(count, step * stride)]) for count, step in walks), *axes[axis + 1 :])


@_remembered
def _reach(axes: tuple[Axis, ...]) -> Shape:
    reaches = [(size - 1) * stride for axis in axes for size, stride in axis]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)


@_remembered
def _strided(shape: Shape, strides: Shape) -> tuple[Axis, ...]:
    return tuple(joined([mode]) for mode in zip(shape, strides, strict=True))


class View(NamedTuple):
    """Element i is at `offset` plus the sum of its digits times their strides, counted in elements."""

    buffer: Buffer | None  # without one, the position itself is the value
    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    def strided(buffer: Buffer | None, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        return View(buffer, _strided(tuple(shape), tuple(strides)), offset)

    @staticmethod
    def row_major(buffer: Buffer | None, shape: Sequence[int]) -> View:
        return View(buffer, _row_major(tuple(shape)))

    @property
    def shape(self) -> Shape:
        return _shape_of(self.axes)

    @property
    def strides(self) -> Shape:
        """Each axis's innermost stride: the whole story where no axis has several modes."""
        return tuple([axis[-1][1] if axis else 0 for axis in self.axes])

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of elements, not counting those that broadcasting repeats."""
        return prod(size for axis in self.axes for size, stride in axis if stride)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and the highest position."""
        low, high = _reach(self.axes)
        return self.offset + low, self.offset + high

    @property
    def stutters(self) -> bool:
        """Whether an axis shows each element several times running, which cuts a kernel's vectors as short."""
        return any(len(axis) > 1 and not axis[-1][1] for axis in self.axes)

    @property
    def distinct(self) -> View:
        """With a size of 1 for each axis along which it only repeats."""
        return self._replace(axes=tuple(axis if self.varies(k) else () for k, axis in enumerate(self.axes)))

    def varies(self, axis: int) -> bool:
        return any(stride for _, stride in self.axes[axis])

    def transposed(self, order: Sequence[int]) -> View:
        return View(self.buffer, tuple(map(self.axes.__getitem__, order)), self.offset)

    def broadcast(self, shape: Shape) -> View:
        return View(self.buffer, _broadcast(self.axes, shape), self.offset)

    def reshaped(self, shape: Sequence[int]) -> View:
        return View(self.buffer, _reshaped(self.axes, tuple(shape)), self.offset)

    def sampled(self, axis: int, start: int, walks: Sequence[Mode]) -> View:
        """Replace an axis by one for each (count, step): a slice has one, an index none, windows two."""
        if len(self.axes[axis]) > 1 and (start or any(count > 1 for count, _ in walks)):
            raise Irregular
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, _sampled(self.axes, axis, tuple(walks)), offset)

    def packed(self, buffer: Buffer | None, shape: Shape | None = None) -> View:
        """A view without gaps or repeats, of this or another shape, whose modes nest as these do."""
        return View(buffer, _packed(self.axes, shape or self.shape))

    @property
    def innermost(self) -> tuple[int, int] | None:
        """Which way neighbours in memory lie: an axis, and how many indices apart they are on it."""
        modes = [
            (abs(stride), index, prod(size for size, _ in axis[place + 1 :]))
            for index, axis in enumerate(self.axes)
            for place, (_, stride) in enumerate(axis)
            if stride
        ]
        return min(modes)[1:] if modes else None
