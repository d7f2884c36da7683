"""Sparse samples on the device, from which a kernel gathers each batch in short runs of entries."""

from __future__ import annotations

from typing import Any

import numpy as np

from solvers.compiler import Backend, Plan, Tensor

from .columns import Capacity
from .sparse import Entries, SparseColumn, doubled, rounded_up

LONGEST = 16  # entries to a run


class SparseRows:
    """A sparse matrix on the device.

    Each row is cut into runs of one length, the last of them padded. Places are in the epoch's order.
    """

    def __init__(self, backend: Backend, x: SparseColumn, first_order: np.ndarray) -> None:
        matrix, self.backend = x.source, backend
        # A third of the mean row at most, so that little is padding.
        self.length = min(LONGEST, 1 << max(0, (matrix.nnz // len(x) // 3).bit_length() - 1))
        self.counts = -(-np.diff(matrix.indptr) // self.length)
        self._typical, self._usual = self._firsts(first_order), dict[int, int]()
        columns = matrix.indices.view(np.uint32 if matrix.indices.itemsize == 4 else np.int64)
        self.ends = backend.upload(matrix.indptr.astype(np.int64))
        self.entries = [backend.upload(x if len(x) else np.zeros(1, x.dtype)) for x in (columns, matrix.data)]
        self.firsts_on_device = backend.zeros((len(x) + 1,), np.int64)
        self.places = backend.zeros((max(1, int(self.counts.sum())),), np.uint32)  # of each run's row

    def _firsts(self, order: np.ndarray) -> np.ndarray:
        """The number of each place's first run, and then of all."""
        return np.concatenate([[0], np.cumsum(self.counts[order], dtype=np.int64)])

    def begin(self, order: np.ndarray) -> None:
        self.firsts = self._firsts(order)
        self.backend.write(self.firsts_on_device, self.firsts)
        places = np.arange(len(order), dtype=np.uint32).repeat(np.diff(self.firsts))
        self.backend.write(self.places[: len(places)], places)

    def capacity(self, start: int, stop: int, size: int) -> Capacity:
        """For these places, among batches of this size. The order of sums follows it, so it has no memory."""
        return Capacity(doubled(self.usual(size), int(self.firsts[stop] - self.firsts[start])), self.length)

    def usual(self, size: int) -> int:
        """The capacity of the first epoch's fullest batch, unless that is far above most."""
        if size not in self._usual:
            counts = np.diff(self._typical[::size], append=self._typical[-1])
            self._usual[size] = rounded_up(int(min(1.01 * counts.max(), 1.15 * np.quantile(counts, 0.97))))
        return self._usual[size]

    def usual_batches(self, start: int, size: int, most: int) -> int:
        """How many in a row, from this place, fit the usual capacity."""
        is_over = np.diff(self.firsts[start : start + most * size + 1 : size]) > self.usual(size)
        return int(is_over.argmax()) if is_over.any() else most

    def gather(self, plan: Plan, batch: Entries, start: Tensor, size: int, order: Tensor) -> None:
        firsts, ends = plan.array(self.firsts_on_device), plan.array(self.ends)
        first, last = (firsts.rows(start + k).stored() for k in (0, size))
        runs = first + plan.positions(batch.rows.shape)
        places = plan.array(self.places).rows(runs).astype(np.int64).stored()
        rows = order.rows(places).stored()
        low = (ends.rows(rows) + (runs - firsts.rows(places)) * self.length).stored()
        high: Any = np.where(runs < last, ends.rows(rows + 1), 0)
        # A run is read as one piece, so one that would overhang the matrix's end starts earlier.
        pieces = len(self.entries[0]) - self.length + 1
        origins: Any = np.where(runs < last, np.minimum(low, pieces - 1), -1)
        columns, values = (
            plan.array(x).sampled(0, 0, (pieces, 1), (self.length, 1)).rows(origins.stored())
            for x in self.entries
        )
        entries = origins[:, None] + plan.positions((self.length,))
        is_real = (entries >= low[:, None]) & (entries < high.stored()[:, None])
        plan.assign((plan.array(batch.rows), places - start))
        plan.assign(
            (plan.array(batch.columns), columns), (plan.array(batch.values), np.where(is_real, values, 0))
        )
