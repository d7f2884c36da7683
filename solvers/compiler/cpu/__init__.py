"""The "cpu" back end: vector kernels compiled by LLVM, replayed natively on a pool of threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..backend import Backend, Program, Segment, Upcoming, one_blas_thread
from ..fusion import optimized
from ..kernel import Call, Instruction
from ..view import Buffer
from . import pool
from .blueprint import OFFSET_BITS, Blueprint, Table, drafted, symbols_in
from .host import Host, this_host
from .prefetch import bursts
from .recall import recalled

WORTH_BORROWING = 2**17  # bytes. A copy of more costs mostly in taking its lines back from the other cores


class Launch(NamedTuple):
    """One entry for the thread pool, with the memory that it points at."""

    entry: pool.Entry
    records: np.ndarray  # (chunks, calls, fields), at which the entry points
    symbols: np.ndarray  # for each field, the number of the target that it points into
    targets: Sequence[object]  # the plan's arrays and functions, kept alive

    def copy(self) -> Launch:
        records = self.records.copy()
        return self._replace(entry=self.entry._replace(records=records.ctypes.data), records=records)


class Cpu(Backend):
    name = "cpu"

    def __init__(self, host: Host | None = None) -> None:
        self.host = host or this_host()
        self.lanes, self._usual_threads = self.host.lanes, pool.usual_threads()

    def compile(self, instructions: Sequence[Instruction | None]) -> Segment:
        settings = self.host, max(pool.chosen_threads() or 1, self._usual_threads)
        blueprint = recalled(instructions, settings, lambda: drafted(optimized(instructions), *settings))
        return self._linked(blueprint)

    def _linked(self, blueprint: Blueprint) -> Segment:
        self.allocate(blueprint.in_use)
        targets = [x.array if isinstance(x, Buffer) else x for x in blueprint.symbols]
        addresses = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x or 0 for x in targets])
        shifts = addresses - (np.arange(len(targets)) << OFFSET_BITS)

        def launches(table: Table) -> list[Launch]:
            symbols = symbols_in(table.records[0])
            records = table.records + shifts[symbols]
            guard = table.guard + shifts.item(symbols_in(table.guard))
            start, sizes = records.ctypes.data, (len(symbols), symbols[0].nbytes, symbols[0, 0].nbytes)
            entries = (
                pool.Entry(start + turn * own.nbytes, *sizes, guard) for turn, own in enumerate(records)
            )
            return [Launch(entry, own, symbols, targets) for entry, own in zip(entries, records, strict=True)]

        segment: list[Launch | Program] = []
        for step in blueprint.steps:
            if isinstance(step, Call):
                segment.append(self._call(step))
            else:
                segment += [launch for turn in zip(*map(launches, step), strict=True) for launch in turn]
        return segment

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
            with one_blas_thread():
                for part in parts * times:
                    part(1)

        return interleaved

    def is_one_call(self, *segments: Segment) -> bool:
        return all(isinstance(launch, Launch) for segment in segments for launch in segment)

    def borrowing(self, segment: Segment, array: np.ndarray) -> Callable[[np.ndarray], None] | None:
        if array.nbytes < WORTH_BORROWING or not self.is_one_call(segment):
            return None
        launches = [launch.copy() for launch in segment]  # so that no other program points at a stand-in
        numbers, fields = [k for k, target in enumerate(launches[0].targets) if target is array], []
        for _, records, symbols, _ in launches:
            if (places := np.flatnonzero(np.isin(symbols, numbers))).size:
                fields.append((records.reshape(-1), places, records.flat[places] - array.ctypes.data))
        program = self.program(launches)

        def run(stand_in: np.ndarray) -> None:
            for records, places, offsets in fields:
                records[places] = offsets + stand_in.ctypes.data
            program(1)

        return run

    def prefetching(self, segment: Segment, upcoming: Upcoming) -> Segment:
        if not (segment and (found := bursts(upcoming, len(segment), self.host))):
            return segment
        (function, records), launches = found, list(segment)
        for number, record in reversed(list(enumerate(records))):
            entry = pool.Entry(record.ctypes.data, 1, record.nbytes, record.nbytes, 0)
            hint = Launch(entry, record, np.zeros_like(record), [None, function, upcoming])
            launches.insert(number * len(segment) // len(records), hint)
        return launches

    def _call(self, call: Call) -> Program:
        arrays = [self.window(view) for view in call.inputs + call.outputs]
        return lambda times: call.function(*arrays)
