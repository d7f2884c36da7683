"""The "cpu" back end: vector kernels compiled by LLVM, replayed natively on a pool of threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend, Program, Segment
from ..kernel import Call, Instruction, Kernel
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
        work: list[Job | Call] = []
        for instruction in instructions:
            work += (
                [instruction]
                if isinstance(instruction, Call)
                else jobs_for(instruction.flattened(), self.host)
            )
        self.allocate([[item if isinstance(item, Call) else item.kernel] for item in work])
        return [self._call(item) if isinstance(item, Call) else self._launch(item) for item in work]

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


def _address(view: View) -> int:
    if view.buffer is None:
        return view.offset
    return view.buffer.array.ctypes.data + view.offset * view.buffer.dtype.itemsize


@cache
def _one_blas_thread() -> Callable[[], AbstractContextManager[Any]]:
    """Two pools that spin for the same cores make a step many times slower, so users' code gets one thread."""
    from threadpoolctl import ThreadpoolController

    return partial(ThreadpoolController().limit, limits=1, user_api="blas")
