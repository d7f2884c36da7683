"""SciPy's sparse matrices as a net's input: checked once, and then handed to kernels as lists of entries."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from solvers.compiler import Array, Backend, Plan, Tensor

from .columns import Capacity, Column, Field, Shape
from .recent import size_to_plan

SMALLEST = 64  # entries that any batch can hold


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def doubled(capacity: int, entries: int) -> int:
    """The capacity, doubled until it holds the entries. Each capacity needs its own plan, so there are few."""
    return capacity << max(0, (entries - 1) // capacity).bit_length()


def rounded_up(entries: int) -> int:
    """A capacity that holds the entries, and exceeds them by about a sixteenth at most."""
    return size_to_plan(entries, bits=5, multiple=8)


@dataclass
class SparseColumn(Column):
    """Sparse inputs. The source is a CSR matrix of finite values, in range, sorted and without repeats."""

    def __len__(self) -> int:
        return self.source.shape[0]

    @property
    def row_bytes(self) -> int:
        return 0  # it is in memory already, and so is always shuffled whole

    def read(self, start: int, stop: int) -> Array:
        return self.source if (start, stop) == (0, len(self)) else self.source[start:stop]

    def field(self, start: int, stop: int) -> Field:
        entries = int(self.source.indptr[stop] - self.source.indptr[start])
        return Field(self.shape, self.dtype, self.role, Capacity(doubled(SMALLEST, entries)))


def samples(x: Any, shape: Shape, dtype: np.dtype) -> SparseColumn:
    """The user's matrix is never changed, and is not copied if it is clean already."""
    if x.ndim != 2 or x.shape[1:] != shape:
        advice = "for one sample, pass x.reshape(1, -1)" if x.shape == shape else "check input_shape"
        raise ValueError(f"x has shape {x.shape}, but the net takes samples of shape {shape}; {advice}")
    if x.dtype.kind not in "biuf":
        raise TypeError(f"x must hold real numbers, not {x.dtype}")
    _check_indices(x)  # SciPy's own conversions trust them
    if x.format != "csr":
        _check_indices(x := x.tocsr())
    end, csr = x.indptr[-1], sys.modules["scipy.sparse"].csr_array
    x = csr((x.data[:end], x.indices[:end], x.indptr), x.shape)  # our own object, whose flags cannot be stale
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    with np.errstate(over="ignore"):
        x.data = x.data.astype(dtype, copy=False)
    if x.nnz and not np.isfinite([x.data.min(), x.data.max()]).all():
        place = np.flatnonzero(~np.isfinite(x.data))[0]
        raise ValueError(
            f"x has {x.data[place]} as {dtype} in row {_line(x, place)}, column {x.indices[place]}; drop or fill it"
        )
    return SparseColumn(x, shape, dtype)


def _line(x: Any, place: int) -> int:
    return int(np.searchsorted(x.indptr, place, "right")) - 1


def _check_indices(x: Any) -> None:
    axes = list(zip(("row", "column"), np.array(x.shape) // getattr(x, "blocksize", 1), strict=True))
    if x.format == "coo":
        for (name, count), indices in zip(axes, (x.row, x.col), strict=True):
            if (place := _first_outside(indices, count)) is not None:
                raise ValueError(f"x has the {name} index {indices[place]}, but only {count} {name}s")
    elif x.format in ("csr", "csc", "bsr"):
        (line, lines), (name, count) = axes[::-1] if x.format == "csc" else axes
        ends = x.indptr
        if (
            len(ends) != lines + 1
            or ends[0]
            or (ends[1:] < ends[:-1]).any()
            or ends[-1] > min(len(x.indices), len(x.data))
        ):
            raise ValueError(
                f"x is malformed: its indptr must be {lines + 1} numbers that rise from 0 to the count of entries"
            )
        if (place := _first_outside(x.indices[: ends[-1]], count)) is not None:
            raise ValueError(
                f"x has the {name} index {x.indices[place]} in {line} {_line(x, place)}, but only {count} {name}s"
            )


def _first_outside(indices: np.ndarray, count: int) -> int | None:
    unsigned = indices.view(f"u{indices.itemsize}")  # so that a negative one is too large
    return int(np.argmax(unsigned >= count)) if unsigned.max(initial=0) >= count else None


class Entries(NamedTuple):
    """A sparse batch on the device: each run's row, and its columns and values. A value of 0 is padding."""

    rows: Array
    columns: Array
    values: Array

    @staticmethod
    def zeros(backend: Backend, capacity: Capacity, dtype: np.dtype) -> Entries:
        shapes = (capacity[:1], tuple(capacity), tuple(capacity))
        return Entries(*map(backend.zeros, shapes, (np.uint32, np.uint32, dtype)))

    def load(self, backend: Backend, matrix: Any) -> None:
        """In runs of one entry."""
        rows = np.arange(matrix.shape[0], dtype=np.uint32).repeat(np.diff(matrix.indptr))
        for array, part in zip(self, (rows, matrix.indices[:, None], matrix.data[:, None]), strict=True):
            backend.write(array[: len(rows)], part)
        backend.write(self.values[len(rows) :], np.zeros((len(self.rows) - len(rows), 1)))


class SparseTensor(Tensor):
    """A sparse batch as it is traced. Containers hand it on, and Dense uses its entries."""

    def __init__(self, plan: Plan, entries: Entries, shape: Shape) -> None:
        self.plan, self.shape = plan, shape
        self._rows, columns, self._values = map(plan.array, entries)
        self.columns: Any = np.where(self._values != 0, columns.astype(np.int64), -1)

    dtype = property(lambda self: self._values.dtype)

    def times(self, table: Tensor) -> Tensor:
        """self @ table"""
        table, product = self._in_rows(table), self.plan.empty((len(self), table.shape[1]))
        self.plan.assign((product, 0))
        # A row number for each entry makes one long loop, in which the table's rows can be fetched ahead.
        rows = self._rows.repeated(self._values.shape[1:]).moved_to(
            self.plan.empty(self._values.shape, np.uint32)
        )
        self.plan.scatter(product, rows, table.rows(self.columns) * self._values[..., None], add=True)
        return product

    def outer(self, gradient: Tensor) -> Tensor:
        """Each entry's term of self.T @ gradient, which belongs in the row that its column names."""
        by_run = self.plan.empty((len(self._rows), gradient.shape[1]))
        return self._in_rows(gradient).rows(self._rows).moved_to(by_run)[:, None] * self._values[..., None]

    def _in_rows(self, x: Tensor) -> Tensor:
        """With each row in one piece, as rows are picked by index."""
        return x.stored(self.plan.empty(x.shape))
