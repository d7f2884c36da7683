"""Samples, targets and weights with the shapes and types that a net needs, and the checks of their rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from solvers.compiler import Array
from solvers.compiler.backend import on_card_of, to_host
from solvers.compiler.view import Shape

PIECE = 2**22  # elements to look at in one go, so that a file is never loaded whole


class Capacity(NamedTuple):
    """How much a sparse batch can hold: `runs` runs, each of up to `length` entries from one row."""

    runs: int
    length: int = 1


X, Y, WEIGHTS, OUTPUT_GRAD, LENGTHS = "x", "y", "sample_weight", "output_grad", "lengths"


class Role(NamedTuple):
    """What one of a batch's arrays is for: its kind, and the name of its input or head, if that has one."""

    kind: str = X
    name: str = ""

    def __str__(self) -> str:
        return self.kind + (self.name and f"[{self.name!r}]")


class Field(NamedTuple):
    """One of a batch's arrays, by the shape and type of a sample. It is sparse if it has a capacity."""

    shape: Shape
    dtype: np.dtype
    role: Role = Role()
    capacity: Capacity | None = None


@dataclass
class Column:
    """Samples or their targets, converted only as they are read."""

    source: Any
    shape: Shape  # of one row, once converted
    dtype: np.dtype
    convert: Callable[[Array, int], Array] | None = None  # given rows, and the number of the first
    role: Role = Role()

    def __len__(self) -> int:
        return len(self.source)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        with on_card_of(self.source):
            rows = self.source[start:stop]
            return (self.convert(rows, start) if self.convert else rows).reshape(len(rows), *self.shape)

    def field(self, start: int, stop: int) -> Field:
        """What a batch of these rows must be able to hold."""
        return Field(self.shape, self.dtype, self.role)

    def taken(self, rows: np.ndarray) -> "Column":
        distinct, places = np.unique(rows, return_inverse=True)  # as h5py takes rows only in order
        return replace(self, source=self.source[distinct][places])

    def pieces(self) -> Iterator[np.ndarray]:
        """All the rows, on the host."""
        step = max(1, PIECE // prod(self.shape))
        return (to_host(self.read(start, start + step)) for start in range(0, len(self), step))

    def checked(self) -> "Column":
        """Converts every row once, so that a bad one is found before anything changes."""
        for _ in self.pieces() if self.convert else ():
            pass
        return self


def refuse_rows(bad: np.ndarray, rows: np.ndarray, start: int, what: str, advice: str) -> None:
    if bad.any():
        place = tuple(np.argwhere(bad)[0])
        raise ValueError(f"{what} {rows[place].item()!r} in row {start + place[0]} {advice}")


def indices(rows: Array, start: int, count: int, what: str, allowed: int | None = None) -> np.ndarray:
    """Whole numbers below `count` or equal to `allowed`, as int64."""
    rows = to_host(rows)
    if rows.dtype.kind in "iu" and rows.size:  # the usual case, in a tenth of the time
        unsigned = (whole := rows.astype(np.int64)).view(np.uint64)
        if unsigned.item(unsigned.argmax()) < count:
            return whole
    with np.errstate(invalid="ignore"):
        whole = rows.astype(np.int64)
    bad = (whole != rows) | (whole < 0) | (whole >= count)
    if allowed is not None:
        bad &= rows != allowed
    refuse_rows(bad, rows, start, what, f"is not a whole number from 0 to {count - 1}")
    return whole


def fits(given: Shape, shape: tuple[int | None, ...]) -> bool:
    return len(given) == len(shape) and all(
        size in (None, own) for own, size in zip(given, shape, strict=True)
    )


def samples(array: Any, shape: tuple[Any, ...], dtype: np.dtype, limits: np.ndarray) -> Column:
    """A net's inputs. None in the shape is any size. Where `limits` is finite they are indices, and below it."""
    given = tuple(array.shape[1:])
    if None in shape and fits(given, shape):
        if 0 in given:
            raise ValueError(f"x has shape {array.shape}, so its sequences are empty; drop them")
        shape = given
    elif given != shape and {given, shape} != {(), (1,)}:
        if fits(array.shape, shape):
            advice = "for one sample, pass x[None]"
        elif len(given) > 1 and fits((given[-1], *given[:-1]), shape):
            advice = "channels come first, so transpose it with np.moveaxis(x, -1, 1)"
        elif None not in shape and prod(given) == prod(shape):
            advice = f"use x.reshape{(-1, *shape)}"
        else:
            advice = "check input_shape"
        raise ValueError(f"x has shape {array.shape}, but the net takes samples of shape {shape}; {advice}")
    if limits.min() == np.inf:
        return Column(array, shape, dtype)
    largest = limits.max(initial=0, where=np.isfinite(limits))
    exact = np.int64 if limits.max() < np.inf else np.float64 if largest > 2**24 else dtype
    if limits.ndim:
        return Column(array, shape, np.dtype(exact), partial(_with_indices, limits)).checked()
    convert = partial(indices, count=int(limits), what="the index")
    return Column(array, shape, np.dtype(exact), convert).checked()


def _with_indices(limits: np.ndarray, rows: Array, start: int) -> np.ndarray:
    rows = to_host(rows)
    if (bad := np.isfinite(limits) & ~((rows >= 0) & (rows < limits) & (np.floor(rows) == rows))).any():
        place = tuple(np.argwhere(bad)[0])
        largest = np.broadcast_to(limits, bad.shape)[place] - 1
        fault = f"and column {place[1]} is not a whole number from 0 to {largest:.0f}"
        refuse_rows(bad, rows, start, "the index", fault)
    return rows


def sample_weights(weights: Any, shape: Shape, dtype: np.dtype) -> Column:
    def convert(rows: Array, start: int) -> np.ndarray:
        rows = to_host(rows)
        refuse_rows(~(np.isfinite(rows) & (rows >= 0)), rows, start, "the sample weight", "must be 0 or more")
        return rows

    return Column(weights, shape, dtype, convert).checked()


def checksum(*arrays: np.ndarray) -> str:
    value = 0
    for array in arrays:
        value = crc32(array.ravel("K").data, value)
    return f"{value:08x}"


def same_lengths(columns: Sequence[Column], may_be_empty: bool = False) -> None:
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(
            " but ".join(f"{x.role} has {len(x)} rows" for x in columns if x.role.kind != LENGTHS)
        )
    if lengths == {0} and not may_be_empty:
        raise ValueError("there are no samples: x has 0 rows")


def inputs_and_targets(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.role.kind in (X, Y)]
