"""An epoch's batches, from arrays of any size."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from solvers.compiler import Backend, Plan, Program, Segment
from solvers.compiler.backend import Upcoming, is_on_gpu, on_card_of, to_host

from .batch import Batch, BatchShape, Source
from .columns import Column, Field, X, Y, checksum, inputs_and_targets
from .order import permutation
from .recent import PlanCache
from .sparse import SparseColumn, is_sparse
from .sparse_feed import SparseRows

WHOLE = 2**28  # bytes of data up to which all samples are shuffled together
WINDOW = 2**26  # bytes of larger data that are in memory, and shuffled together, at one time
BLOCK = 2**18  # bytes that are read in one piece


class Reader(NamedTuple):
    """Fills one batch from the cursor, and moves that on."""

    cursor: Any  # a place in the window, and the distance to the next batch's
    gather: Segment
    programs: PlanCache


class ArrayFeed:
    """Keeps the data, or a window of it, on the device, where a kernel gathers each batch.

    The order depends on the data's size but not on its form, so a file trains to the same bits as an array.
    """

    is_streamed = False

    def __init__(
        self,
        backend: Backend,
        columns: Sequence[Column],
        shuffle: bool,
        seed: int,
        group: int,
        under_way: Sequence[Any] | None = None,
        spare: ArrayFeed | None = None,
    ) -> None:
        """`group` is the samples to an update. An epoch that is `under_way` keeps the order of that signature.

        `spare` is an earlier fit's feed, whose plans may serve again.
        """
        self._spare = spare
        self.columns, self.shuffle = columns, shuffle
        self.length, self.row_bytes = len(columns[0]), sum(x.row_bytes for x in inputs_and_targets(columns))
        self._is_small = self.length * self.row_bytes <= WHOLE or any(type(x) is not Column for x in columns)
        self.window, self.seed = self._window(group), seed
        match under_way:
            case [self.length, int(window), _, int(seed)] if 0 < window <= self.length and 0 <= seed < 2**63:
                self.window, self.seed = self.window if self._is_small else window, seed
        self.signature = [self.length, self.window, shuffle, self.seed]  # what a place in an epoch depends on
        self.is_resident = self._is_small or self._can_stay(backend)
        self.backend: Backend | None = None
        self.loaded = -1, -1  # the epoch and the window

    def _window(self, group: int) -> int:
        """How many samples are shuffled together. Of large data, it is a whole number of updates."""
        groups = self.length if self._is_small else max(1, WINDOW // self.row_bytes // group)
        return min(groups * group, self.length)

    def stride(self, batch_size: int, accumulate: int) -> int:
        """How far an update moves the epoch on, in samples."""
        return batch_size * accumulate

    def is_outdated(self, seed: int, batch_size: int, accumulate: int) -> bool:
        """Whether its epochs would be in another order with these options."""
        return (self.seed, self.window) != (seed, self._window(batch_size * accumulate))

    def _can_stay(self, backend: Backend) -> bool:
        """Whether data too large to shuffle whole may yet lie on the device whole."""
        if any(_is_file(column.source) for column in inputs_and_targets(self.columns)):
            return False
        if backend.name.startswith("cuda"):
            return backend.fits(self.length * self.row_bytes)
        inputs = [x for x in self.columns if x.role.kind == X]
        return all(
            not is_on_gpu(x.source) and x.source.dtype == x.dtype and x.source.flags.c_contiguous
            for x in inputs
        )

    def _allocate(self, backend: Backend) -> None:
        self.backend, self.loaded = backend, (-1, -1)
        self.sparse = {
            k: SparseRows(backend, x, self._order(self.length, 0, 0))
            for k, x in enumerate(self.columns)
            if isinstance(x, SparseColumn)
        }
        dense = [x for k, x in enumerate(self.columns) if k not in self.sparse]
        if self.is_resident:
            self.arrays = [self.backend.upload(_converted(x.read(0, self.length), x.dtype)) for x in dense]
        else:
            self.arrays = [self.backend.zeros((self.window, *x.shape), x.dtype) for x in dense]
        self._is_own = [not _may_alias(array, x.source) for array, x in zip(self.arrays, dense, strict=True)]
        spare, self._spare = self._spare, None
        if not (spare and self.is_worth_keeping and spare.backend is self.backend and self._take_over(spare)):
            self.order = self.backend.zeros((self.window,), np.int64)
            self._readers: WeakKeyDictionary[Batch, Reader] = WeakKeyDictionary()

    @property
    def is_worth_keeping(self) -> bool:
        """Planning the gather takes milliseconds, which is much of a fit on small data, or on any on a GPU."""
        if self.backend is None or self.sparse:
            return False
        return self.length * self.row_bytes <= (WHOLE if self.backend.name.startswith("cuda") else WINDOW)

    def _take_over(self, spare: ArrayFeed) -> bool:
        """Use an earlier fit's plans, if its arrays are these very ones, or its own and of the same kind."""
        assert self.backend
        if [(x.shape, x.dtype) for x in spare.arrays] != [(x.shape, x.dtype) for x in self.arrays]:
            return False
        triples = list(zip(spare.arrays, self.arrays, spare._is_own, strict=True))
        if not all(is_own or _address(old) == _address(new) for old, new, is_own in triples):
            return False
        for old, new, is_own in triples:
            if is_own:
                self.backend.write(old, new)
        self.order, self.arrays = spare.order, spare.arrays
        self._readers, self._is_own = spare._readers, spare._is_own
        return True

    def _order(self, count: int, epoch: int, window: int) -> np.ndarray:
        return permutation(count, self.seed, epoch, window) if self.shuffle else np.arange(count)

    def seek(self, backend: Backend, epoch: int, position: int) -> tuple[int, int]:
        """Load the window that has this place. Returns the place in it, and the samples ready from there."""
        if self.backend is not backend:
            self._allocate(backend)
        index, cursor = divmod(position, self.window)
        count = min(self.window, self.length - index * self.window)
        if self.loaded != (epoch, index):
            self.loaded, ranges = (-1, -1), self._ranges(epoch, index * self.window, count)
            order = self._order(count, epoch, index)
            self.rows = order  # as the user's data numbers them
            if len(ranges) > 1 or ranges[0][0]:
                self.rows = np.concatenate([np.arange(*each) for each in ranges])[order]
            if not self.is_resident:
                self._read(ranges)
            backend.write(self.order[:count], self.rows if self.is_resident else order)
            for rows in self.sparse.values():
                rows.begin(order)
            self.loaded = epoch, index
        return cursor, count - cursor

    def _ranges(self, epoch: int, start: int, count: int) -> list[tuple[int, int]]:
        """The ranges of rows that make up one window: its share of the epoch's shuffled blocks."""
        if self.window == self.length or not self.shuffle:
            return [(start, start + count)]
        block = max(1, BLOCK // self.row_bytes)
        firsts = permutation(-(-self.length // block), self.seed, epoch) * block
        sizes = np.minimum(block, self.length - firsts)
        places = np.cumsum(sizes) - sizes
        lows, highs = (firsts + np.clip(edge - places, 0, sizes) for edge in (start, start + count))
        return sorted(zip(lows[lows < highs].tolist(), highs[lows < highs].tolist(), strict=True))

    def _read(self, ranges: Sequence[tuple[int, int]]) -> None:
        assert self.backend
        place = 0
        for start, stop in ranges:
            for column, array in zip(self.columns, self.arrays, strict=True):
                self.backend.write(array[place : place + stop - start], column.read(start, stop))
            place += stop - start

    def alike(self, start: int, size: int, batches: int, updates: int) -> tuple[BatchShape, int]:
        """The shape of the batches from here, and for how many of these updates they all have it."""
        for rows in self.sparse.values():
            updates = updates and rows.usual_batches(start, size, batches * updates) // batches
        return self._shape(start, start + size if updates else start, size), updates

    def _shape(self, start: int, stop: int, size: int) -> BatchShape:
        """Of the batch at these places, among batches of this size."""
        capacities = {k: rows.capacity(start, stop, size) for k, rows in self.sparse.items()}
        fields = (Field(x.shape, x.dtype, x.role, capacities.get(k)) for k, x in enumerate(self.columns))
        return BatchShape(stop - start, tuple(fields))

    def program(self, batch: Batch, start: int, stride: int, *after_each: Sequence[Segment]) -> Program:
        """Fills the batch before each list of segments: from `start`, and `stride` further each time."""
        if batch not in self._readers:
            self._readers[batch] = self._reader(batch)
        cursor, gather, programs = self._readers[batch]
        backend, upcoming = batch.backend, Upcoming(cursor, self.order, batch.size, self.arrays)
        backend.write(cursor, np.array([start, stride]))

        def make() -> tuple[Program, object]:
            """The segments are kept too, so that their ids stay theirs."""
            work = [backend.prefetching(list(chain(*segments)), upcoming) for segments in after_each]
            return backend.program(*(segment for each in work for segment in (gather, each))), after_each

        return programs.get_or_make(tuple(tuple(map(id, segments)) for segments in after_each), make)[0]

    def _reader(self, batch: Batch) -> Reader:
        plan, cursor = Plan(batch.backend, self.columns[0].dtype), batch.backend.zeros((2,), np.int64)
        start, stride = plan.array(cursor)[0], plan.array(cursor)[1]
        if batch.size:
            # A batch never runs past the window's end, so its rows are one of these runs.
            starts = len(self.order) - batch.size + 1
            runs = plan.array(self.order).sampled(0, 0, (starts, 1), (batch.size, 1))
            rows = runs.rows(start).stored()
            dense = [array for k, array in enumerate(batch.arrays) if k not in self.sparse]
            for target, array in zip(dense, self.arrays, strict=True):
                plan.assign((plan.array(target), plan.array(array).rows(rows)))
            for k, sparse in self.sparse.items():
                sparse.gather(plan, batch.arrays[k], start, batch.size, plan.array(self.order))
        plan.assign((start, start + stride))
        return Reader(cursor, plan.compile(), PlanCache())

    def sources(
        self, backend: Backend, epoch: int, position: int, size: int, count: int
    ) -> tuple[list[Source], int]:
        """Up to `count` batches from this place in the epoch, and how far they take it."""
        cursor, ready = self.seek(backend, epoch, position)
        end = cursor + min(ready, size * count)
        return [self._source(k, min(k + size, end), size) for k in range(cursor, end, size)], end - cursor

    def _source(self, start: int, stop: int, size: int) -> Source:
        def fill(batch: Batch, first: int) -> None:
            self.program(batch, start + first, 0, [])(1)

        return Source(self._shape(start, stop, size), fill, lambda index: f"row {self.rows[start + index]}")


def fingerprint(columns: Sequence[Column], kinds: Sequence[str] = (X, Y)) -> str:
    """Text that tells this data from other data, by its size and a few samples, whatever their form."""
    count = len(columns[0])
    rows = [x.read(k, k + 1) for x in columns if x.role.kind in kinds for k in (0, count // 2, count - 1)]
    values = [np.float32(row.sum() if is_sparse(row) else to_host(row)) for row in rows]
    return f"{count} samples with checksum {checksum(*map(np.ascontiguousarray, values))}"


def _converted(rows: Any, dtype: np.dtype) -> Any:
    with on_card_of(rows):
        return rows.astype(dtype, copy=False)


def _address(array: Any) -> int:
    return array.data.ptr if is_on_gpu(array) else array.ctypes.data


def _may_alias(array: Any, source: Any) -> bool:
    kind = type(array)
    return isinstance(source, kind) and bool(np.may_share_memory(array, source))


def _is_file(source: Any) -> bool:
    while isinstance(source, np.ndarray):
        source = source.base
    return isinstance(source, mmap.mmap) or hasattr(source, "read_direct")
