"""The "cpu" back end: vector kernels compiled by LLVM, replayed natively on a pool of threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend, Program, Segment
from ..kernel import Call, Instruction, Kernel, Loop
from ..view import View
from . import pool
from .chunks import Job, jobs_for
from .codegen import LoopWriter, signature
from .host import Host, this_host
from .jit import compiled

WORTH_BORROWING = 2**17  # bytes. A copy of more costs mostly in taking its lines back from the other cores


class Launch(NamedTuple):
    entry: pool.Entry
    records: np.ndarray  # what the entry points at, kept alive
    kernel: Kernel  # likewise, through its buffers


class Cpu(Backend):
    name = "cpu"

    def __init__(self, host: Host | None = None) -> None:
        self.host = host or this_host()
        self.lanes = self.host.lanes

    def compile(self, instructions: Sequence[Instruction]) -> Segment:
        stages = [stage for instruction in instructions for stage in self._stages(instruction)]
        self.allocate([[instruction] for instruction, _ in stages])
        return [launch for instruction, jobs in stages for launch in self._launches(instruction, jobs)]

    def _stages(self, instruction: Instruction) -> list[tuple[Instruction, list[Job]]]:
        """The parts of an instruction between which scratch memory may be used again, each with its jobs."""
        if isinstance(instruction, Call):
            return [(instruction, [])]
        if isinstance(instruction, Kernel):
            return [(job.kernel, [job]) for job in jobs_for(instruction.flattened(), self.host)]
        jobs = [job for kernel in instruction.body for job in jobs_for(kernel.flattened(), self.host)]
        return [(Loop(tuple(job.kernel for job in jobs), instruction.turns), jobs)]

    def _launches(self, instruction: Instruction, jobs: Sequence[Job]) -> Sequence[Launch | Program]:
        if isinstance(instruction, Call):
            return [self._call(instruction)]
        if isinstance(instruction, Kernel):
            return [self._launch(job) for job in jobs]
        next(instruction.taking_turns(self.window))
        by_job = [_at_each_turn(self._launch(job), instruction.turns) for job in jobs]
        return [launch for turn in zip(*by_job, strict=True) for launch in turn]

    def program(self, *segments: Segment) -> Program:
        launches = [launch for segment in segments for launch in segment]
        parts: list[Program] = []
        for is_native, run in groupby(launches, lambda launch: isinstance(launch, Launch)):
            if is_native:
                native = list(run)
                parts.append(pool.replayer([launch.entry for launch in native], keep=native))
            else:
                parts += run
        if all(isinstance(launch, Launch) for launch in launches) and parts:
            return parts[0]

        def interleaved(times: int) -> None:
            with _one_blas_thread()():
                for part in parts * times:
                    part(1)

        return interleaved

    def borrowing(self, segment: Segment, array: np.ndarray) -> Callable[[np.ndarray], None] | None:
        if array.nbytes < WORTH_BORROWING or not all(isinstance(launch, Launch) for launch in segment):
            return None
        launches, fields = [], []
        for entry, shared, kernel in segment:
            records = shared.copy()  # so that no other program is left pointing at a stand-in
            launches.append(Launch(entry._replace(records=records.ctypes.data), records, kernel))
            for place, view in enumerate(kernel.views):
                if view.buffer and view.buffer.array is array:
                    fields.append((records[..., place], records[..., place] - array.ctypes.data))
        program = self.program(launches)

        def run(stand_in: np.ndarray) -> None:
            for addresses, offsets in fields:
                np.add(offsets, stand_in.ctypes.data, out=addresses)
            program(1)

        return run

    def _call(self, call: Call) -> Program:
        arrays = [self.window(view) for view in call.inputs + call.outputs]
        return lambda times: call.function(*arrays)

    def _launch(self, job: Job) -> Launch:
        kernel, tiling, host = job.kernel, job.tiling, self.host
        function = compiled(
            signature(kernel, tiling), lambda: LoopWriter(kernel, tiling, host).module(), host
        )
        starts = [_address(view) for view in kernel.views]
        sizes = [view.buffer.dtype.itemsize if view.buffer else 1 for view in kernel.views]
        records = np.dstack([starts + job.offsets * sizes, job.trips]).astype(np.int64, order="C")
        guard = _address(kernel.guard) if kernel.guard else 0
        entry = pool.Entry(
            function, records.ctypes.data, len(records), records[0].nbytes, records[0, 0].nbytes, guard
        )
        return Launch(entry, records, kernel)


def _at_each_turn(first: Launch, turns: range) -> list[Launch]:
    """A launch for each turn of a loop. They differ from the first only in their addresses."""
    entry, records, kernel = first
    distances = np.zeros(records.shape[-1], np.int64)
    for place, view in enumerate(kernel.views):
        if view.buffer and view.buffer.by_turn:
            distances[place] = turns.step * view.buffer.by_turn.strides[0] * view.buffer.dtype.itemsize
    table = records + np.arange(len(turns)).reshape(-1, 1, 1, 1) * distances
    starts = range(table.ctypes.data, table.ctypes.data + table.nbytes, records.nbytes)
    return [Launch(entry._replace(records=at), x, kernel) for at, x in zip(starts, table, strict=True)]


def _address(view: View) -> int:
    if view.buffer is None:
        return view.offset
    return view.buffer.array.ctypes.data + view.offset * view.buffer.dtype.itemsize


@cache
def _one_blas_thread() -> Callable[[], AbstractContextManager[Any]]:
    """Two pools that spin for the same cores make a step many times slower, so users' code gets one thread."""
    from threadpoolctl import ThreadpoolController

    return partial(ThreadpoolController().limit, limits=1, user_api="blas")
