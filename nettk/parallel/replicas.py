"""Several processes that train one net over MPI. Each takes a share of every batch, and all take the same step."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, TypeVar
from zlib import crc32

import numpy as np

from solvers.compiler import Array, Segment, Tensor, backend_for

from ..interrupts import Abandoned, is_free, only_takes_note
from ..model.model import Model
from ..run.processes import SingleProcess
from ..runtime.step import PlannedStep

T = TypeVar("T")
OUTCOME, ABSENCE = 1, 2  # tags of messages

_yield = getattr(os, "sched_yield", lambda: time.sleep(0))


def joined(comm: Any) -> SingleProcess:
    """The replicas of this communicator. All its trainers share them."""
    if comm is None:
        return SingleProcess()
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and isinstance(comm, mpi.Intracomm) and comm):
        raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r:.80}")
    if comm.Get_attr(_attribute(mpi)) is None:
        comm.Set_attr(_attribute(mpi), Replicas(mpi, comm))
    return comm.Get_attr(_attribute(mpi))


@cache
def _attribute(mpi: Any) -> int:
    return mpi.Comm.Create_keyval()


class Replicas(SingleProcess):
    """The ranks of an MPI communicator, as one run's processes.

    All ranks call these methods in the same order. One that waits for a rank that will never come ends the job.
    """

    has_communicator = True

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm.Dup()  # our own, so that the user's messages never meet ours
        self.rank, self.size = comm.rank, comm.size
        self._meetings = 0  # collective calls so far
        self._reported = -1  # the meeting after which rank 0 last sent an outcome
        self._left: dict[int, int] = {}  # ranks that have exited, and after how many meetings
        self._waiting: dict[int, int] = {}  # likewise, ranks that have asked rank 0 for an outcome
        self._presses = 0
        if self.size > 1:
            _abort_on_exceptions(mpi)
            atexit.register(self._leave)

    # Waiting

    def _meet(self, request: Any) -> None:
        """Polling lets Ctrl-C in, and lets ranks take turns where they outnumber the cores."""
        self._meetings += 1
        while not request.Test():
            self._idle(lambda rank, meetings: meetings < self._meetings)

    def _idle(self, is_missed: Callable[[int, int], bool]) -> None:
        for rank, meetings in self._left.items():
            if is_missed(rank, meetings):
                self._abort(f"rank {rank} has exited while rank {self.rank} still needs it")
        for rank, meetings in self._waiting.items():
            if self._reported < meetings < self._meetings:
                self._abort(f"rank {rank} is saving or stopping on its own, which only rank 0 may do")
        if message := self._comm.improbe(tag=ABSENCE):
            rank, meetings, has_exited = message.recv()
            (self._left if has_exited else self._waiting)[rank] = meetings
        _yield()

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def _leave(self) -> None:
        for rank in () if self._mpi.Is_finalized() else self._others():
            self._comm.send((self.rank, self._meetings, True), rank, ABSENCE)

    def _abort(self, why: str) -> NoReturn:
        print(f"nettk: {why}, so the job ends", file=sys.stderr)
        _abort(self._mpi)

    # Agreeing

    def _table(self, *numbers: float) -> np.ndarray:
        """A row from each rank."""
        mine, table = np.array(numbers, float), np.empty((self.size, len(numbers)))
        self._meet(self._comm.Iallgather(mine, table))
        return table

    def any(self, flag: bool) -> bool:
        return bool(self._table(flag).any())

    def total(self, *numbers: float) -> list[float]:
        return self._table(*numbers).sum(0).tolist()

    def gathered(self, thing: T) -> list[T]:
        """What each rank gives, in their order."""
        self._meet(self._comm.Ibarrier())
        return self._comm.allgather(thing)

    def require_same(self, describe: Callable[[], Mapping[str, object]]) -> None:
        """Raise on every rank unless all give the same description."""
        mine = describe()
        if np.ptp(self._table(crc32(repr(sorted(mine.items())).encode()))):
            first, *others = self.gathered(mine)
            differences = [
                f"\n  {what} is {first.get(what, 'absent')} on rank 0 but {other.get(what, 'absent')} on rank {rank}"
                for rank, other in enumerate(others, 1)
                for what in {**first, **other}
                if first.get(what) != other.get(what)
            ]
            raise ValueError(
                f"the ranks differ:{''.join(differences[:8])}\nGive every rank the same net, settings and "
                "whole data; nettk splits each batch itself."
            )

    def on_first(self, action: Callable[[], T]) -> T:
        """Rank 0 acts, and the others wait for its result or its exception.

        Rank 0 waits for nobody, so that `if comm.rank == 0: trainer.save(path)` works too.
        """
        if self.rank:
            result, error = self._outcome()
        else:
            try:
                result, error = action(), None
            except Exception as raised:
                error = raised
            for rank in self._others():
                self._comm.send((self._meetings, None if error else result, error), rank, OUTCOME)
            self._reported = self._meetings
        if error:
            raise error
        return result

    def _outcome(self) -> tuple[Any, Exception | None]:
        self._comm.send((self.rank, self._meetings, False), 0, ABSENCE)
        while True:
            if message := self._comm.improbe(0, OUTCOME):
                meetings, result, error = message.recv()
                if meetings == self._meetings:  # an older one is of something that rank 0 did alone
                    return result, error
            else:
                self._idle(lambda rank, meetings: rank == 0)

    @contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Ctrl-C reaches the ranks at different moments, so it waits for the next `vote`. A second one does not."""

        @only_takes_note
        def hold(number: int, frame: Any) -> None:
            self._presses += 1
            if self._presses > 1:
                raise Abandoned

        if is_ours := is_free(signal.SIGINT):
            signal.signal(signal.SIGINT, hold)
        try:
            yield
            self.vote(False, 1)
        finally:
            self._presses = 0
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def vote(self, stop: bool, pace: int) -> tuple[bool, int]:
        """Whether any rank wants to stop, and the fewest updates that any wants to take before the next vote."""
        presses, stops, paces = self._table(self._presses, stop, pace).T
        if presses.any():
            raise KeyboardInterrupt
        return bool(stops.any()), int(paces.min())

    # Training

    def summing(self, step: PlannedStep) -> list[Segment]:
        """Sums the update's gradients and totals over the ranks, and averages its statistics, in one buffer."""
        plan, counters, _ = step.new_plan()
        samples = plan.array(step.samples).reshape(1)
        gradients = [_flat(plan.array(x)) for share in step.store.shares for x in share.values()]
        summed = [plan.array(step.totals), *gradients]
        statistics = [tuple(_flat(plan.array(array)) for array in pair) for pair in step.statistics.values()]
        # Averaging the changes keeps a statistic that no rank has moved exactly as it is.
        changes = [(staged - committed).astype(plan.dtype) * samples for committed, staged in statistics]
        parts = [samples, *summed, *changes]
        ends = np.cumsum([0, *map(len, parts)]).tolist()
        places, mine = list(map(slice, ends, ends[1:])), plan.empty((ends[-1],))

        def all_reduce(mine: Array, sums: Array) -> None:
            landing = sums if isinstance(sums, np.ndarray) else np.empty(sums.shape, sums.dtype)
            sent = step.backend.read(mine)
            self._meet(self._comm.Iallreduce(sent, landing))
            if landing is not sums:
                step.backend.write(sums, landing)

        for place, part in zip(places, parts, strict=True):
            plan.assign((mine[place], part))
        (sums,) = plan.call(all_reduce, [mine], [mine.shape])
        with plan.unless(counters.failed):
            for place, target in zip(places[1:], summed, strict=False):
                plan.assign((target, sums[place]))
            for place, (committed, staged) in zip(places[1 + len(summed) :], statistics, strict=True):
                change = sums[place] / sums[0]
                whole = np.ceil(change - 1e-4).astype(staged.dtype)  # a count moves if any rank's has
                plan.assign((staged, committed + (change if staged.dtype.kind == "f" else whole)))
        return [plan.compile()]

    def place(self, model: Model) -> None:
        """Take this rank's share of its machine's cores, unless the user has chosen; and a GPU of its own."""
        from solvers.compiler.cpu import pool

        machine = self._mpi.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        everyone = self.gathered((machine, self.rank, cores, model.backend.name))
        local = [each[1:] for each in everyone if each[0] == machine]
        if (
            rivals := sum(bool(cores & theirs) for _, theirs, _ in local)
        ) > 1 and pool.chosen_threads() is None:
            pool.set_threads(max(1, min(pool.threads(), pool.available_cores() // rivals)))
        if len(local) > 1 and all(device == "cuda:0" for *_, device in local):
            from solvers.compiler.cuda.backend import describe_cards

            cards = list(describe_cards())
            model.move_to(backend_for(cards[sum(rank < self.rank for rank, *_ in local) % len(cards)]))


def _flat(x: Tensor) -> Tensor:
    """The tensor as one vector, in the order of its memory."""
    order = sorted(range(x.ndim), key=lambda axis: -x.layout.strides[axis])
    return x.transpose(order).reshape(-1)


@cache
def _abort_on_exceptions(mpi: Any) -> None:
    """Python would otherwise go on to MPI_Finalize, and wait there for ranks that are waiting for it."""
    show = sys.excepthook

    def hook(*exception: Any) -> None:
        show(*exception)
        if not mpi.Is_finalized():
            print(f"nettk: rank {mpi.COMM_WORLD.rank} failed, so the job ends", file=sys.stderr)
            _abort(mpi)

    sys.excepthook = hook


def _abort(mpi: Any) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # for mpiexec to pass the message on
    mpi.COMM_WORLD.Abort(1)
    os._exit(1)
