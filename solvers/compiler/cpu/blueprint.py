"""A compiled plan whose functions and buffers have no addresses yet, as in an object file before it is linked.

Its records hold provisional addresses: the number of a symbol in the high bits, and an offset in the low ones.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend import buffers_of
from ..kernel import Call, Instruction, Kernel, Loop
from ..view import Buffer, View
from . import pool
from .chains import Chain, chained
from .chunks import Job, jobs_for
from .codegen import LoopWriter, signature
from .host import Host
from .jit import Address, compiled
from .slices import Sliced

OFFSET_BITS = 44


class Table(NamedTuple):
    """The launches of one job or chain."""

    records: np.ndarray  # (turns, chunks, calls, fields)
    guard: int


class Blueprint(NamedTuple):
    """All that is needed to run a plan, once each symbol has been given an address."""

    symbols: list[Buffer | Address | None]  # the first stands for 0, and so for any plain number
    in_use: list[list[Buffer]]  # at each stage; scratch memory may serve again after its last
    steps: list[Call | list[Table]]  # a loop has several tables, which alternate turn by turn


def symbols_in(provisional: Any) -> Any:
    """The symbol's number in each address. An offset may be negative."""
    return provisional + (1 << OFFSET_BITS - 1) >> OFFSET_BITS


def drafted(instructions: Sequence[Instruction], host: Host, threads: int) -> Blueprint:
    flat = [instruction.flattened() for instruction in instructions]
    draft = _Draft(host, threads, Counter(buffer for each in flat for buffer in buffers_of([each])))
    for work in chained(flat, host.lanes):
        draft.add(work)
    return Blueprint(list(draft.numbers), draft.in_use, draft.steps)


class _Draft:
    def __init__(self, host: Host, threads: int, users: Counter[Buffer]) -> None:
        self.host, self.threads, self.users = host, threads, users
        self.numbers: dict[Buffer | Address | None, int] = {None: 0}
        self.in_use: list[list[Buffer]] = []
        self.steps: list[Call | list[Table]] = []

    def add(self, work: Instruction | Chain) -> None:
        if isinstance(work, Call):
            self.in_use.append(buffers_of([work]))
            self.steps.append(work)
        elif isinstance(work, Kernel):
            self._add_jobs(jobs_for(work, self.host))
        elif isinstance(work, Loop):
            jobs = [job for kernel in work.body for job in jobs_for(kernel, self.host)]
            self.in_use.append(buffers_of([Loop(tuple(job.kernel for job in jobs), work.turns)]))
            self.steps.append([self._table(job, work.turns) for job in jobs])
        else:
            sliced = Sliced(work, self.users, self.threads, self.host)
            self._add_jobs(sliced.before)
            self.in_use += [sliced.lasting, *(buffers_of([x.loop]) for x in sliced.stages), sliced.lasting]
            self.steps.append([self._chain(sliced)])
            self._add_jobs(sliced.after)

    def _add_jobs(self, jobs: Sequence[Job]) -> None:
        self.in_use += [buffers_of([job.kernel]) for job in jobs]
        self.steps += [[self._table(job, range(1))] for job in jobs]

    def _table(self, job: Job, turns: range) -> Table:
        kernel, tiling, host = job.kernel, job.tiling, self.host
        function = compiled(
            signature(kernel, tiling), lambda: LoopWriter(kernel, tiling, host).module(), host
        )
        views = kernel.views
        starts = list(map(self._address, views)) + job.offsets * list(map(_itemsize, views))
        records = np.zeros((len(turns), *starts.shape[:2], 1 + len(views) + job.trips.shape[2]), np.int64)
        records[..., 0] = self._symbol(function)
        records[..., 1:] = np.concatenate([starts, job.trips], 2)
        for place, view in enumerate(views, 1):
            if view.buffer and (rows := view.buffer.by_turn):
                records.T[place] += (rows.offset + np.array(turns) * rows.strides[0]) * _itemsize(view)
        return Table(records, self._address(kernel.guard))

    def _chain(self, sliced: Sliced) -> Table:
        """One launch, with a chunk for each worker. A chain's kernels all have the same guard."""
        kernels = [kernel for stage in sliced.stages for kernel in stage.loop.body]
        width = max(pool.CLAIM_FIELDS, *(1 + len(x.views) + 2 * len(x.shape) for x in kernels))
        (workers, slices), stages = sliced.visits, []
        for loop, jobs in sliced.stages:
            tables = []  # each (visits, turns, calls, fields)
            for job, moves in jobs:
                first, views = self._table(job, loop.turns).records, job.kernel.views
                first = first.reshape(len(first), -1, first.shape[-1])
                table = np.zeros((len(slices), *first.shape[:2], width), np.int64)
                table[..., : first.shape[-1]] = first
                offsets = np.stack([sliced.offsets(view, moves) * _itemsize(view) for view in views], 1)
                table[..., 1 : 1 + len(views)] += offsets[:, None, None]
                tables.append(table)
            stages.append(np.concatenate(tables, 2).reshape(len(slices), -1, width))
        calls, parts = np.concatenate(stages, 1), sliced.part[slices]
        work = [
            {part: calls[(workers == worker) & (parts == part)].reshape(-1, width) for part in own}
            for worker, own in enumerate(sliced.rounds)
        ]
        return Table(pool.chunks_of(work)[None], self._address(kernels[0].guard))

    def _symbol(self, target: Buffer | Address | None) -> int:
        return self.numbers.setdefault(target, len(self.numbers)) << OFFSET_BITS

    def _address(self, view: View | None) -> int:
        if view is None:
            return 0
        return self._symbol(view.buffer and view.buffer.whole) + view.offset * _itemsize(view)


def _itemsize(view: View) -> int:
    return view.buffer.dtype.itemsize if view.buffer else 1
