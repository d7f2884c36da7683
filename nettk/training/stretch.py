"""Sparse samples on the device: a stretch of the epoch at a time, in the epoch's order."""

from __future__ import annotations

from typing import Any

import numpy as np

from solvers.kernels import Backend, Plan, Tensor

from ..sparse import Entries, SparseColumn, doubled, rounded_up

ENTRIES = 2**20  # in a stretch, unless one update needs more
USUAL = 0.97  # the share of an epoch's batches that fit the usual capacity


class Stretch:
    """Places are counted in the epoch's order. A kernel copies each batch's entries, which lie side by side."""

    def __init__(self, backend: Backend, x: SparseColumn) -> None:
        self.backend, self.x, self.lengths = backend, x, np.diff(x.source.indptr)
        self.entries = Entries.zeros(backend, max(1, min(ENTRIES, x.source.nnz)), x.dtype)
        self.origin = backend.zeros((2,), np.int64)  # the place of its first row, and of its first entry
        self.starts_on_device = backend.zeros((len(x) + 1,), np.int64)

    def begin(self, order: np.ndarray) -> None:
        self.order, self.held, self.usual = order, range(0), dict[int, int]()
        self.starts = np.concatenate([[0], np.cumsum(self.lengths[order], dtype=np.int64)])
        self.backend.write(self.starts_on_device, self.starts)

    def capacity(self, start: int, size: int) -> int:
        """Of the batch from this place. The order of sums follows it, so it never depends on where a run stopped."""
        return doubled(self._usual(size), int(self.starts[start + size] - self.starts[start]))

    def _usual(self, size: int) -> int:
        if size not in self.usual:
            counts = np.sort(np.diff(self.starts[::size]))
            self.usual[size] = rounded_up(int(counts[int(USUAL * len(counts))]))
        return self.usual[size]

    def run(self, start: int, size: int, batches: int, updates: int) -> tuple[int, int]:
        """Hold as many of these updates as fit the usual capacity and one stretch. Returns those two numbers."""
        group = size * batches
        self.hold(start, start + group)
        stop = start + min(updates, (self.held.stop - start) // group) * group
        is_over = np.diff(self.starts[start : stop + 1 : size]) > self._usual(size)
        return self._usual(size), int(is_over.argmax() if is_over.any() else len(is_over)) // batches

    def hold(self, start: int, stop: int) -> None:
        if start in self.held and stop <= self.held.stop:
            return
        first, self.held = self.starts[start], range(0)
        if (needed := int(self.starts[stop] - first)) > len(self.entries.values):
            self.entries = Entries.zeros(self.backend, doubled(ENTRIES, needed), self.x.dtype)
        stop = int(np.searchsorted(self.starts, first + len(self.entries.values), "right")) - 1
        self.entries.load(self.backend, self.x.source[self.order[start:stop]])
        self.backend.write(self.origin, np.array([start, first]))
        self.held = range(start, stop)

    def gather(self, plan: Plan, batch: Entries, size: int, start: Tensor) -> None:
        starts, origin = plan.array(self.starts_on_device), plan.array(self.origin)
        low, high = ((starts.rows(start + k) - origin[1]).stored() for k in (0, size))
        onwards = low + plan.positions(batch.values.shape)
        places: Any = np.where(onwards < high, onwards, -1)
        rows, columns, values = (plan.array(array).rows(places) for array in self.entries)
        rows = rows - (start - origin[0]).astype(np.uint32).stored()
        plan.assign(*zip(map(plan.array, batch), (rows, columns, values), strict=True))
