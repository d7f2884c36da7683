"""The "cpu" back end: vector kernels compiled by LLVM, replayed natively on a pool of threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..backend import Backend, Program, Segment
from ..kernel import Call, Instruction, Kernel, Loop
from ..view import Buffer, View
from . import pool
from .chains import Chain, chained
from .chunks import Job, jobs_for
from .codegen import LoopWriter, signature
from .host import Host, this_host
from .jit import Address, compiled
from .slices import Sliced

WORTH_BORROWING = 2**17  # bytes. A copy of more costs mostly in taking its lines back from the other cores

# Stages between which scratch memory may be used again, and a function for their launches once they have it.
Piece = tuple[list[list[Any]], Callable[[], Sequence[Any]]]

_functions = WeakKeyDictionary[Kernel, Address]()  # so that a kernel keeps its code in memory


class Launch(NamedTuple):
    entry: pool.Entry
    records: np.ndarray  # what the entry points at, kept alive
    kernels: Sequence[Kernel]  # likewise, through their buffers and code

    @staticmethod
    def of(records: np.ndarray, kernels: Sequence[Kernel]) -> Launch:
        """`records` is (chunks, calls, fields)."""
        guard = _address(kernels[0].guard) if kernels[0].guard else 0
        entry = pool.Entry(records.ctypes.data, len(records), records[0].nbytes, records[0, 0].nbytes, guard)
        return Launch(entry, records, kernels)


class Cpu(Backend):
    name = "cpu"

    def __init__(self, host: Host | None = None) -> None:
        self.host = host or this_host()
        self.lanes = self.host.lanes

    def compile(self, instructions: Sequence[Instruction]) -> Segment:
        flat = [instruction.flattened() for instruction in instructions]
        users = Counter(
            buffer for each in flat for buffer in {x.value.buffer for x in each.reads + each.writes}
        )
        pieces = [piece for each in chained(flat, self.lanes) for piece in self._pieces(each, users)]
        self.allocate([stage for stages, _ in pieces for stage in stages])
        return [launch for _, launches in pieces for launch in launches()]

    def _pieces(self, work: Instruction | Chain, users: Counter[Buffer]) -> list[Piece]:
        if isinstance(work, Call):
            return [([[work]], lambda: [self._call(work)])]
        if isinstance(work, Kernel):
            return list(map(self._piece, jobs_for(work, self.host)))
        if isinstance(work, Loop):
            jobs = [job for kernel in work.body for job in jobs_for(kernel, self.host)]
            loop = Loop(tuple(job.kernel for job in jobs), work.turns)
            return [([[loop]], lambda: self._unrolled(loop, jobs))]
        sliced = Sliced(work, users, max(pool.threads(), pool.usual_threads()), self.host)
        stages: list[list[Any]] = [[sliced], *([stage.loop] for stage in sliced.stages), [sliced]]
        return [
            *map(self._piece, sliced.before),
            (stages, lambda: [self._chain(sliced)]),
            *map(self._piece, sliced.after),
        ]

    def _piece(self, job: Job) -> Piece:
        return [[job.kernel]], lambda: [Launch.of(self._records(job), [job.kernel])]

    def _unrolled(self, loop: Loop, jobs: Sequence[Job]) -> list[Launch]:
        next(loop.taking_turns(self.window))
        tables = [self._at_each_turn(job, loop.turns) for job in jobs]
        return [
            Launch.of(x[turn], [k])
            for turn in range(len(loop.turns))
            for x, k in zip(tables, loop.body, strict=True)
        ]

    def _chain(self, sliced: Sliced) -> Launch:
        """One launch, with a chunk for each worker."""
        kernels = [kernel for stage in sliced.stages for kernel in stage.loop.body]
        width = max(pool.CLAIM_FIELDS, *(1 + len(x.views) + 2 * len(x.shape) for x in kernels))
        (workers, slices), stages = sliced.visits, []
        for loop, jobs in sliced.stages:
            next(loop.taking_turns(self.window))
            tables = []  # each (visits, turns, calls, fields)
            for job, moves in jobs:
                first, views = self._at_each_turn(job, loop.turns), job.kernel.views
                table = np.zeros(
                    (len(slices), len(first), first.size // len(first) // first.shape[-1], width), np.int64
                )
                table[..., : first.shape[-1]] = first.reshape(*table.shape[1:3], -1)
                offsets = np.stack([sliced.offsets(view, moves) * _itemsize(view) for view in views], 1)
                table[..., 1 : 1 + len(views)] += offsets[:, None, None]
                tables.append(table)
            stages.append(np.concatenate(tables, 2).reshape(len(slices), -1, width))
        calls, parts = np.concatenate(stages, 1), sliced.part[slices]
        work = [
            {part: calls[(workers == worker) & (parts == part)].reshape(-1, width) for part in own}
            for worker, own in enumerate(sliced.rounds)
        ]
        return Launch.of(pool.chunks_of(work), kernels)

    def program(self, *segments: Segment) -> Program:
        launches = [launch for segment in segments for launch in segment]
        parts: list[Program] = []
        for is_native, run in groupby(launches, lambda launch: isinstance(launch, Launch)):
            if is_native:
                native = list(run)
                parts.append(pool.replayer([launch.entry for launch in native], keep=native))
            else:
                parts += run
        if self.is_one_call(launches) and parts:
            return parts[0]

        def interleaved(times: int) -> None:
            with _one_blas_thread()():
                for part in parts * times:
                    part(1)

        return interleaved

    def is_one_call(self, *segments: Segment) -> bool:
        return all(isinstance(launch, Launch) for segment in segments for launch in segment)

    def borrowing(self, segment: Segment, array: np.ndarray) -> Callable[[np.ndarray], None] | None:
        if array.nbytes < WORTH_BORROWING or not self.is_one_call(segment):
            return None
        launches, fields, start = [], [], array.ctypes.data
        for _, shared, kernels in segment:
            records = shared.copy()  # so that no other program is left pointing at a stand-in
            launches.append(Launch.of(records, kernels))
            if any(view.buffer and view.buffer.array is array for kernel in kernels for view in kernel.views):
                places = np.flatnonzero((start <= records) & (records < start + array.nbytes))
                fields.append((records.reshape(-1), places, records.flat[places] - start))
        program = self.program(launches)

        def run(stand_in: np.ndarray) -> None:
            for records, places, offsets in fields:
                records[places] = offsets + stand_in.ctypes.data
            program(1)

        return run

    def _call(self, call: Call) -> Program:
        arrays = [self.window(view) for view in call.inputs + call.outputs]
        return lambda times: call.function(*arrays)

    def _records(self, job: Job) -> np.ndarray:
        kernel, tiling, host = job.kernel, job.tiling, self.host
        function = _functions[kernel] = compiled(
            signature(kernel, tiling), lambda: LoopWriter(kernel, tiling, host).module(), host
        )
        starts = list(map(_address, kernel.views)) + job.offsets * list(map(_itemsize, kernel.views))
        return np.dstack([np.full(starts.shape[:2], function), starts, job.trips]).astype(np.int64, order="C")

    def _at_each_turn(self, job: Job, turns: range) -> np.ndarray:
        """Its records for each turn of a loop. They differ from the first only in their addresses."""
        records = self._records(job)
        distances = np.zeros(records.shape[-1], np.int64)
        for place, view in enumerate(job.kernel.views, 1):
            if view.buffer and view.buffer.by_turn:
                distances[place] = turns.step * view.buffer.by_turn.strides[0] * _itemsize(view)
        return records + np.arange(len(turns)).reshape(-1, 1, 1, 1) * distances


def _itemsize(view: View) -> int:
    return view.buffer.dtype.itemsize if view.buffer else 1


def _address(view: View) -> int:
    return (view.buffer.array.ctypes.data if view.buffer else 0) + view.offset * _itemsize(view)


@cache
def _one_blas_thread() -> Callable[[], AbstractContextManager[Any]]:
    """Two pools that spin for the same cores make a step many times slower, so users' code gets one thread."""
    from threadpoolctl import ThreadpoolController

    return partial(ThreadpoolController().limit, limits=1, user_api="blas")
