"""One batch: its description, which is the key of every plan, and its memory on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from solvers.compiler import Array, Backend, Plan, Tensor

from .columns import Column, Field, Role
from .sparse import Entries, SparseTensor


class BatchShape(NamedTuple):
    """All that a plan needs to know of a batch. Its inputs come first."""

    size: int
    fields: tuple[Field, ...]

    @staticmethod
    def of(columns: Sequence[Column], start: int, stop: int) -> BatchShape:
        """The description of these rows of the columns."""
        return BatchShape(stop - start, tuple([x.field(start, stop) for x in columns]))

    @property
    def bytes(self) -> int:
        """About how much memory such a batch takes."""
        return sum(
            3 * 4 * prod(x.capacity) if x.capacity else self.size * prod(x.shape) * x.dtype.itemsize
            for x in self.fields
        )

    def has(self, kind: str) -> bool:
        return kind in [field.role.kind for field in self.fields]

    def resized(self, size: int) -> BatchShape:
        return self if size == self.size else BatchShape(size, self.fields)


class Batch:
    """An array on the device for each field."""

    def __init__(self, backend: Backend, shape: BatchShape) -> None:
        self.backend, self.shape, self.size = backend, shape, shape.size
        self.arrays: list[Any] = [
            Entries.zeros(backend, x.capacity, x.dtype)
            if x.capacity
            else backend.zeros((self.size, *x.shape), x.dtype)
            for x in shape.fields
        ]

    @property
    def by_role(self) -> dict[Role, Any]:
        return {field.role: x for field, x in zip(self.shape.fields, self.arrays, strict=True)}

    def load(self, parts: Sequence[Array]) -> None:
        """Any rows left over repeat the first, so that they hold nothing that the real ones do not."""
        for array, part in zip(self.arrays, parts, strict=True):
            if isinstance(array, Entries):
                array.load(self.backend, part)
            elif part.shape == array.shape:
                self.backend.write(array, part)
            elif part.shape[1:] != array.shape[1:]:  # these sequences are shorter than others in their batch
                margins = [(0, size - own) for size, own in zip(array.shape, part.shape, strict=True)]
                self.backend.write(array, np.pad(part, margins, "edge"))
            else:
                self.backend.write(array[: len(part)], part)
                self.backend.write(array[len(part) :], part[:1])

    def tensors(self, plan: Plan) -> dict[Role, Tensor]:
        return {
            field.role: SparseTensor(plan, x, (self.size, *field.shape)) if field.capacity else plan.array(x)
            for x, field in zip(self.arrays, self.shape.fields, strict=True)
        }


class Source(NamedTuple):
    """One batch that is not yet in the device's memory."""

    shape: BatchShape
    fill: Callable[[Batch, int], None]  # fills a batch from this row on
    row: Callable[[int], str] = "row {} of the batch".format  # how the user would find one of its rows
    draw: int | None = None  # of the forward pass that the user's own gradient comes from, if that is known

    @staticmethod
    def of(columns: Sequence[Column]) -> Source:
        def fill(batch: Batch, first: int) -> None:
            batch.load([column.read(first, first + batch.size) for column in columns])

        return Source(BatchShape.of(columns, 0, len(columns[0])), fill)

    @staticmethod
    def of_rows(columns: Sequence[Column], rows: np.ndarray) -> Source:
        source = Source.of([column.taken(rows) for column in columns])
        return source._replace(row=lambda index: f"row {rows[index]}")
