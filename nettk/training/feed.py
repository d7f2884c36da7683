"""An epoch's batches, from arrays of any size or from an iterable."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from solvers.kernels import Backend, Plan, Program, Segment
from solvers.kernels.backend import is_on_gpu, to_host

from ..batch import Batch, Recent
from ..data import Capacity, Column
from ..net import Net
from ..sparse import SparseColumn, is_sparse
from .replicas import checksum
from .runs import Runs

WHOLE = 2**28  # bytes of data up to which all samples are shuffled together
WINDOW = 2**26  # bytes of larger data that are in memory, and shuffled together, at one time
BLOCK = 2**18  # bytes that are read in one piece

_GOLDEN = 0x9E3779B97F4A7C15


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def permutation(count: int, *words: int) -> np.ndarray:
    """A function of the words alone, whatever NumPy's generators may do in a later release."""
    key = np.zeros(1, np.uint64)
    for word in words:
        key = _mixed((key ^ np.uint64(word)) + np.uint64(_GOLDEN))
    places, low = np.arange(count, dtype=np.uint64), np.uint64(2 ** count.bit_length() - 1)
    ranks = _mixed(places * np.uint64(_GOLDEN) + key) & ~low | places  # sorting is far quicker than argsort
    ranks.sort()
    return (ranks & low).view(np.int64)


class Source(NamedTuple):
    """One batch, not yet in the device's memory."""

    size: int
    columns: Sequence[Column]
    fill: Callable[[Batch, int], None]  # from this row of it on
    capacity: Capacity | None  # if it is sparse
    row: Callable[[int], str] = "row {} of the batch".format

    @staticmethod
    def of(columns: Sequence[Column]) -> Source:
        def fill(batch: Batch, first: int) -> None:
            batch.load([column.read(first, first + batch.size) for column in columns])

        return Source(size := len(columns[0]), columns, fill, columns[0].capacity(0, size))


class Reader(NamedTuple):
    """Fills one batch from the cursor, and moves that on."""

    cursor: Any  # a place in the window, and the distance to the next batch's
    gather: Segment
    programs: Recent


class ArrayFeed:
    """Keeps the data, or a window of it, on the device, where a kernel gathers each batch.

    The order depends on the data's size but not on its form, so a file trains to the same bits as an array.
    """

    def __init__(
        self,
        net: Net,
        columns: Sequence[Column],
        shuffle: bool,
        seed: int,
        group: int,
        under_way: Sequence[Any] | None = None,
        spare: ArrayFeed | None = None,
    ) -> None:
        """An epoch that is `under_way` keeps the order that its signature gives."""
        self._spare = spare
        self.net, self.columns, self.shuffle = net, columns, shuffle
        self.length, self.row_bytes = len(columns[0]), sum(column.row_bytes for column in columns[:2])
        self._is_small = self.length * self.row_bytes <= WHOLE or isinstance(columns[0], SparseColumn)
        self.window, self.seed = self._window(group), seed
        match under_way:
            case [self.length, int(window), _, int(seed)] if 0 < window <= self.length and 0 <= seed < 2**63:
                self.window, self.seed = self.window if self._is_small else window, seed
        self.signature = [self.length, self.window, shuffle, self.seed]  # what a place in an epoch depends on
        self.is_resident = self._is_small or self._can_stay()
        self.backend: Backend | None = None

    def _window(self, group: int) -> int:
        return self.length if self._is_small else max(1, WINDOW // self.row_bytes // group) * group

    def is_outdated(self, seed: int, group: int) -> bool:
        return (self.seed, self.window) != (seed, self._window(group))

    def fingerprint(self) -> str:
        """Of the data's size and a few of its samples, whatever their form."""
        rows = [x.read(k, k + 1) for x in self.columns[:2] for k in (0, self.length // 2, self.length - 1)]
        values = [np.float32(row.sum() if is_sparse(row) else to_host(row)) for row in rows]
        return f"{self.length} samples with checksum {checksum(*map(np.ascontiguousarray, values))}"

    def _can_stay(self) -> bool:
        x, backend = self.columns[0], self.net._backend
        if any(_is_file(column.source) for column in self.columns[:2]):
            return False
        if backend.name.startswith("cuda"):
            return backend.fits(self.length * self.row_bytes)
        return not is_on_gpu(x.source) and x.source.dtype == x.dtype and x.source.flags.c_contiguous

    def _allocate(self) -> None:
        self.backend, self.loaded = self.net._backend, (-1, -1)
        self.order = self.backend.zeros((self.window,), np.int64)
        self._readers: WeakKeyDictionary[Batch, Reader] = WeakKeyDictionary()
        first = self.columns[0]
        self.runs = (
            Runs(self.backend, first, self._order(self.length, 0, 0))
            if isinstance(first, SparseColumn)
            else None
        )
        dense = self.columns[bool(self.runs) :]
        if self.is_resident:
            self.arrays = [
                self.backend.upload(x.read(0, self.length).astype(x.dtype, copy=False)) for x in dense
            ]
        else:
            self.arrays = [self.backend.zeros((self.window, *x.shape), x.dtype) for x in dense]
        self._is_own = [not _may_alias(array, x.source) for array, x in zip(self.arrays, dense, strict=True)]
        spare, self._spare = self._spare, None
        if spare and self.is_worth_keeping and spare.backend is self.backend:
            self._take_over(spare)

    @property
    def is_worth_keeping(self) -> bool:
        """Planning the gather takes milliseconds, which is much of a fit on small data, or on any on a GPU."""
        if self.backend is None or self.runs:
            return False
        return self.length * self.row_bytes <= (WHOLE if self.backend.name.startswith("cuda") else WINDOW)

    def _take_over(self, spare: ArrayFeed) -> None:
        """Use an earlier fit's plans, if its arrays are these very ones, or its own and of the same kind."""
        assert self.backend
        if [(x.shape, x.dtype) for x in spare.arrays] != [(x.shape, x.dtype) for x in self.arrays]:
            return
        triples = list(zip(spare.arrays, self.arrays, spare._is_own, strict=True))
        if all(is_own or _address(old) == _address(new) for old, new, is_own in triples):
            for old, new, is_own in triples:
                if is_own:
                    self.backend.write(old, new)
            self.order, self.arrays = spare.order, spare.arrays
            self._readers, self._is_own = spare._readers, spare._is_own

    def _order(self, count: int, epoch: int, window: int) -> np.ndarray:
        return permutation(count, self.seed, epoch, window) if self.shuffle else np.arange(count)

    def seek(self, epoch: int, position: int) -> tuple[int, int]:
        """Load the window that has this place. Returns the place in it, and the samples ready from there."""
        if self.backend is not self.net._backend:
            self._allocate()
        assert self.backend
        index, cursor = divmod(position, self.window)
        count = min(self.window, self.length - index * self.window)
        if self.loaded != (epoch, index):
            self.loaded, ranges = (-1, -1), self._ranges(epoch, index * self.window, count)
            order = self._order(count, epoch, index)
            self.rows = (
                order
                if len(ranges) == 1 and not ranges[0][0]
                else np.concatenate([np.arange(*each) for each in ranges])[order]
            )
            if not self.is_resident:
                self._read(ranges)
            self.backend.write(self.order[:count], self.rows if self.is_resident else order)
            if self.runs:
                self.runs.begin(order)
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

    def alike(self, start: int, size: int, batches: int, updates: int) -> tuple[Capacity | None, int]:
        """The capacity of the batches from here, and how many of these updates one program can take."""
        if not (self.runs and updates):
            return None, updates
        return self.runs.capacity(start, start + size, size), self.runs.usual_batches(
            start, size, batches * updates
        ) // batches

    def program(self, batch: Batch, start: int, stride: int, *after_each: Sequence[Segment]) -> Program:
        """Fills the batch before each list of segments: from `start`, and `stride` further each time."""
        if batch not in self._readers:
            self._readers[batch] = self._reader(batch)
        cursor, gather, programs = self._readers[batch]
        batch.backend.write(cursor, np.array([start, stride]))
        segments = [segment for rest in after_each for segment in (gather, *rest)]
        return programs.program(batch.backend, segments)

    def _reader(self, batch: Batch) -> Reader:
        plan, cursor = Plan(batch.backend, self.net.dtype), batch.backend.zeros((2,), np.int64)
        start, stride = plan.array(cursor)[0], plan.array(cursor)[1]
        if batch.size:
            rows = plan.array(self.order).rows(start + plan.positions((batch.size,))).stored()
            for target, array in zip(batch.arrays[bool(self.runs) :], self.arrays, strict=True):
                plan.assign((plan.array(target), plan.array(array).rows(rows)))
            if self.runs:
                self.runs.gather(plan, batch.arrays[0], start, batch.size, plan.array(self.order))
        plan.assign((start, start + stride))
        return Reader(cursor, plan.compile(), Recent())

    def sources(self, epoch: int, position: int, size: int, count: int) -> tuple[list[Source], int]:
        """Up to `count` batches from this place in the epoch, and how far they take it."""
        cursor, ready = self.seek(epoch, position)
        starts = range(cursor, cursor + min(ready, size * count), size)

        def fill(start: int, batch: Batch, first: int) -> None:
            self.program(batch, start + first, 0, [])(1)

        def row(start: int, index: int) -> str:
            return f"row {self.rows[start + index]}"

        def source(start: int) -> Source:
            samples = min(size, starts.stop - start)
            capacity = self.runs.capacity(start, start + samples, size) if self.runs else None
            return Source(samples, self.columns, partial(fill, start), capacity, partial(row, start))

        return list(map(source, starts)), starts.stop - cursor


class IterableFeed:
    """Batches (x, y) or (x, y, sample_weight). A place in an epoch is found again by passing over batches."""

    def __init__(self, net: Net, batches: Iterable[Any]) -> None:
        self.net, self.batches = net, batches
        self.length = len(batches) if isinstance(batches, Sized) else None
        self.signature = [self.length]
        self._iterator: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None

    def sources(self, epoch: int, position: int, size: int, count: int) -> tuple[list[Source], int]:
        if self._place != (epoch, position):
            is_spent = self._place is not None and isinstance(self.batches, Iterator)
            self._iterator = iter(self.batches)
            if not is_spent and sum(1 for _ in islice(self._iterator, position)) < position:
                raise ValueError(
                    f"the run stopped after {position} batches of an epoch, but these are fewer; "
                    "if they are new data, call trainer.end_epoch() first"
                )
        self._place = -1, -1
        sources = [self._source(batch, position + k) for k, batch in enumerate(islice(self._iterator, count))]
        if position + len(sources) == self.length and next(self._iterator, None) is not None:
            raise ValueError(
                f"len() of the batches is {self.length}, but there are more; mend or remove __len__"
            )
        self._place = epoch, position + len(sources)
        if not (sources or position):
            raise ValueError(
                "the batches ran out; for several epochs give a list, or an object whose __iter__ starts anew"
            )
        return sources, len(sources)

    def _source(self, batch: Any, number: int) -> Source:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
            raise TypeError(
                f"without y, fit takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        try:
            columns, self.net._classes = self.net._columns(*batch)
        except ValueError as error:
            raise ValueError(f"batch {number}: {error}") from None
        for column in columns:  # a loader may use its buffers again for the next batch
            column.source = column.source[:].copy()
        return Source.of(columns)


def _address(array: Any) -> int:
    return array.data.ptr if is_on_gpu(array) else array.ctypes.data


def _may_alias(array: Any, source: Any) -> bool:
    kind = type(array)
    return isinstance(source, kind) and bool(np.may_share_memory(array, source))


def _is_file(source: Any) -> bool:
    while isinstance(source, np.ndarray):
        source = source.base
    return isinstance(source, mmap.mmap) or hasattr(source, "read_direct")
