"""Lists of sequences of unequal lengths. They are kept end to end, and padded only as a batch is read."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from solvers.compiler import Array, Backend
from solvers.compiler.backend import to_host

from .arrays import as_array
from .batch import BatchShape, Source
from .columns import Column, Field, Shape
from .feed import ArrayFeed
from .recent import size_to_plan


@dataclass
class RaggedColumn(Column):
    """Sequences of unequal lengths, which lie end to end in `values`.

    For each, the source has its first position, its length, and the padded length, or *room*, that it asks for.
    A batch has the most room that any of its sequences asks for. Padding repeats the last position, so that
    it holds nothing that a layer or a loss could not take.
    """

    _: KW_ONLY
    values: np.ndarray  # (positions, ...)
    axis: int  # of a sample, along which the positions lie

    @staticmethod
    def of(positions: Column, axis: int, lengths: np.ndarray, rooms: np.ndarray) -> "RaggedColumn":
        """From a column that has each position as a sequence of length 1."""
        values = to_host(positions.read(0, len(positions))).astype(positions.dtype).squeeze(1 + axis)
        source = np.stack([lengths.cumsum() - lengths, lengths, rooms], 1)
        shape = with_length(positions.shape, axis, int(rooms.max()))
        return RaggedColumn(source, shape, positions.dtype, values=values, axis=axis)

    def field(self, start: int, stop: int) -> Field:
        shape = with_length(self.shape, self.axis, int(self.source[start:stop, 2].max()))
        return Field(shape, self.dtype, self.role)

    def read(self, start: int, stop: int) -> Array:
        firsts, lengths, rooms = self.source[start:stop].T
        places = firsts[:, None] + np.minimum(np.arange(rooms.max()), lengths[:, None] - 1)
        return np.moveaxis(self.values[places], 1, 1 + self.axis)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return tuple(length if k == axis % len(shape) else size for k, size in enumerate(shape))


def room_for(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96 and so on. Each needs a plan of its own, so there are few."""
    return size_to_plan(length, bits=2, multiple=8)


def is_ragged(values: Any) -> bool:
    """Whether it is a list, or the like, of arrays or lists that differ in shape."""
    if not (
        isinstance(values, list | tuple)
        or str(getattr(values, "dtype", "")).lower().startswith(("object", "list"))
    ):
        return False
    shapes = (tuple(x.shape) if hasattr(x, "shape") else np.shape(np.array(x, object)) for x in values)
    first = next(shapes, ())
    return bool(first) and any(shape != first for shape in shapes)


def end_to_end(sequences: Any, axis: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Each position as a sequence of length 1, and each sequence's length. They lie along that axis."""
    parts: list[np.ndarray] = []
    for row, sequence in enumerate(sequences):
        part = to_host(as_array(sequence, f"row {row} of {what}"))
        if not part.size:
            raise ValueError(f"{what} has an empty sequence in row {row}; drop it")
        parts.append(np.moveaxis(part, axis, 0) if -part.ndim <= axis < part.ndim else part)
        if parts[-1].shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"row {row} of {what} has shape {part.shape}, which differs from row 0 in more than its length"
            )
    return np.expand_dims(np.concatenate(parts), axis + (axis >= 0)), np.array(list(map(len, parts)))


class RaggedFeed(ArrayFeed):
    """A feed of sequences of unequal lengths. Its batches differ in shape, so the host makes each of them."""

    def seek(self, backend: Backend, epoch: int, position: int) -> tuple[int, int]:
        if self.loaded != (epoch, 0):
            self.rows, self.loaded = self._order(self.length, epoch, 0), (epoch, 0)
        return position, self.length - position

    def alike(self, start: int, size: int, batches: int, updates: int) -> tuple[BatchShape, int]:
        return BatchShape(size, ()), 0

    def _source(self, start: int, stop: int, size: int) -> Source:
        return Source.of_rows(self.columns, self.rows[start:stop])


def feed_type(columns: Sequence[Column]) -> type[ArrayFeed]:
    return RaggedFeed if any(isinstance(column, RaggedColumn) for column in columns) else ArrayFeed
