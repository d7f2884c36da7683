"""A chain as the jobs of one slice, and where each slice finds its memory.

The slices fall into parts, each with its own running sums, and the parts are shared out among the workers.
Only that last step depends on the number of threads or on timing, and no result does.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backend import buffers_of
from ..kernel import BOOL, INT64, Kernel, Loop, Node, Store, load
from ..view import LINE, Buffer, View, ceil_divide, spaced
from .chains import Chain
from .chunks import Job, along_lanes, jobs_for
from .host import Host
from .tiling import choose

LONG_PART = 20_000  # cycles, beside which it costs little to move a part's data to another core


class Stage(NamedTuple):
    """Jobs that run at each turn. For each, how far each slice's views lie from the first slice's."""

    loop: Loop
    jobs: list[tuple[Job, dict[Buffer | View, np.ndarray]]]


class Sliced:
    """`before` and `after` are run on their own, and the `stages` for each slice."""

    def __init__(self, chain: Chain, users: Counter[Buffer], threads: int, host: Host) -> None:
        assert chain.slices
        self._chain, self._host, self.count = chain, host, chain.slices
        is_summed = any(cut in kernel.reduced for kernel, cut in chain.cuts.items())
        parts = min(self.count, chain.parts) if is_summed else self.count
        self.part = np.arange(self.count) * parts // self.count  # of each slice
        self._parts, self.workers = parts, _workers(parts, threads)
        self.rounds = _rounds(parts, self.workers, chain.cycles > parts * LONG_PART)
        # A visit is a worker and a slice that it may come to run. These are a row of workers and one of slices.
        self.visits = np.argwhere([np.isin(self.part, own) for own in self.rounds]).T

        inside = Counter(buffer for step in chain.steps for buffer in step.reads | step.writes)
        moving = {b.whole for kernel in chain.cuts for b in kernel.buffers if b.by_turn}
        self._own = {  # memory that only the chain uses needs room for one slice on each worker
            buffer: self._shrunk(buffer)
            for buffer in chain.written - moving
            if buffer.scratch and inside[buffer] == users[buffer]
            if not buffer.padding or buffer.size == chain.periods[buffer]
        }
        self._private = set(self._own.values())
        self.before, self.after, self.stages = list[Job](), list[Job](), list[Stage]()
        for step in chain.steps:
            jobs = [job for kernel in step.kernels for job in self._jobs(kernel)]
            turns = step.instruction.turns if isinstance(step.instruction, Loop) else range(1)
            self.stages.append(Stage(Loop(tuple(job.kernel for job, _ in jobs), turns), jobs))

    @cached_property
    def lasting(self) -> list[Buffer]:
        """The memory that is in use from the first slice to the last."""
        buffers = buffers_of([stage.loop for stage in self.stages])
        return [buffer for buffer in buffers if buffer.padding or buffer not in self._private]

    def offsets(self, view: View, moves: dict[Buffer | View, np.ndarray]) -> np.ndarray:
        """For each visit, in elements."""
        buffer, (workers, slices) = view.buffer, self.visits
        if not buffer or buffer not in self._private:
            return moves.get(buffer or view, 0 * self.part)[slices]
        share = buffer.size // self.workers
        return workers * (share if buffer.padding else share // LINE * LINE)

    def _room(self, size: int) -> int:
        """For so many elements on each worker.

        It is the largest size of its kind, so that all buffers that take turns in an array give a worker one place.
        """
        return 2 ** (size * self.workers).bit_length() - 1

    def _rows(self, buffer: Buffer) -> tuple[int, int]:
        """The distance between the rows of a buffer, and between those of one slice of it."""
        period = self._chain.periods[buffer] or 0
        length = period // self.count
        return buffer.pitch or period, length if buffer.padding else spaced(length)

    def _shrunk(self, buffer: Buffer) -> Buffer:
        pitch, length = self._rows(buffer)
        size = ceil_divide(buffer.size, pitch) * length
        room = size * self.workers if buffer.padding else self._room(size)
        return Buffer(buffer.dtype, room, padding=buffer.padding)

    def _first_slice(self, view: View, cut: int, extent: int) -> View:
        """The cut loop keeps its stride even if it is left with one index."""
        buffer, axes, offset = view.buffer, list(view.axes), view.offset
        if buffer and buffer in self._own:
            (pitch, length), buffer = self._rows(buffer), self._own[buffer]
            axes = [tuple((n, s if s % pitch else s // pitch * length) for n, s in axis) for axis in axes]
            offset = offset // pitch * length + offset % pitch
        axes[cut] = ((extent, view.strides[cut]),)
        return View(buffer, tuple(axes), offset)

    def _jobs(self, whole: Kernel) -> list[tuple[Job, dict[Buffer | View, np.ndarray]]]:
        cut = self._chain.cuts[whole]
        extent, slices = whole.shape[cut] // self.count, np.arange(self.count)
        shape = (*whole.shape[:cut], extent, *whole.shape[cut + 1 :])
        kernel = whole.rewritten(lambda view: self._first_slice(view, cut, extent), shape=shape)
        moves = {x.buffer or x: slices * extent * x.strides[cut] for x in kernel.views if x.varies(cut)}
        steady = {buffer for buffer in kernel.buffers if buffer not in moves and not buffer.by_turn}
        if cut in kernel.reduced:
            like = along_lanes(kernel, choose(kernel, self._host, steady).tiling)
            kernel, finish = kernel.in_two_stages(self._parts, like)
            self.after += jobs_for(finish, self._host)
            moves |= {x.value.buffer: self.part * x.value.count for x, _ in kernel.late}
            if self._parts < self.count:
                flags = Buffer(INT64, self.count, slices - np.searchsorted(self.part, self.part), False)
                kernel, moves[flags] = _accumulating(kernel, flags), slices

        *copies, job = jobs_for(kernel, self._host, steady)
        self.before += [copy for copy in copies if copy.kernel.reads[0].value.buffer in steady]
        copies = [copy for copy in copies if copy.kernel.reads[0].value.buffer not in steady]
        for buffer in (copy.kernel.writes[0].value.buffer for copy in copies):
            buffer.size = self._room(spaced(buffer.size))
            self._private.add(buffer)
        return [(each, moves) for each in (*copies, job)]


def _workers(parts: int, threads: int) -> int:
    """As few as keep the threads evenly busy."""
    return min(parts, threads if parts % threads == 0 or parts > 4 * threads else 2 * threads)


def _rounds(parts: int, workers: int, are_long: bool) -> list[list[int]]:
    """The parts that each worker goes through, in order.

    Cores differ in speed. So one that has done its own long parts goes on with its neighbour's, from the last.
    """
    owners = np.arange(parts) * workers // parts
    own = [np.flatnonzero(owners == worker).tolist() for worker in range(workers)]
    return [own[k] + own[k - 1][:0:-1] for k in range(workers)] if are_long and workers > 1 else own


def _accumulating(kernel: Kernel, flags: Buffer) -> Kernel:
    """The kernel adding its sums to those so far, unless its slice's flag is 0."""
    is_later = Node("cast", BOOL, (load(View.strided(flags, kernel.shape, [0] * len(kernel.shape))),))
    stores = list(kernel.early)
    for target, total in kernel.late:
        so_far = Node("where", total.dtype, (is_later, load(target.value), Node("const", total.dtype, (), 0)))
        stores.append(Store(target, Node("add", total.dtype, (so_far, total))))
    return replace(kernel, stores=tuple(stores))
