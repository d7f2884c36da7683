"""Which jobs share a launch. A small net's step costs little but its launches, so they are to be few.

Jobs that need not wait for each other run side by side, each in its own blocks. This is why a hundred solver
objects cost no more launches than one. The block that finishes last then runs the launch's *tail*: small jobs,
such as the end of a long sum or a softmax, that would otherwise each need a launch of their own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..kernel import Call, Loop, Node, overlap
from ..view import Buffer, ceil_divide
from .source import THREADS, Function, Job

TAIL_TRIPS = 10  # trips to memory, one after another, that take about as long as another launch
MOST_FUNCTIONS = 12  # in one launch, whose source is compiled as a whole
SHARED_BYTES = 48 * 1024
CROWD = 2048  # blocks from which it costs more to find the last of them than to launch again
WAVE = 512  # blocks of a loop from which it would be slowed by sharing a product's many registers

Group = list[Job]  # independent jobs of one function


class Bundle(NamedTuple):
    """The jobs of one launch."""

    head: list[Group]  # side by side
    tail: list[Group]  # in turn

    @property
    def jobs(self) -> list[Job]:
        return [job for group in self.head + self.tail for job in group]


Level = list[Bundle]  # launches that are independent of each other


class Repeated(NamedTuple):
    """A loop, and the launches of one of its turns."""

    loop: Loop
    levels: list[Level]


Stage = Level | Call | Repeated


def grouped(work: Sequence[Job | Call | Repeated]) -> list[Stage]:
    """Nothing moves across a loop, or a call, whose Python may touch arrays that it does not declare."""
    stages: list[Stage] = []
    for _, run in groupby(work, type):
        items = list(run)
        stages += levels([item for item in items if isinstance(item, Job)])
        stages += [item for item in items if not isinstance(item, Job)]
    return stages


def levels(jobs: Sequence[Job]) -> list[Level]:
    queue, found = _Queue(jobs), []
    while queue.ready:
        first, *others = _bundles(queue.take_level())
        queue.fill_tail(first, {job for bundle in others for job in bundle.jobs})
        found.append([first, *others])
    return found


def blocks_of(group: Group, threads: int = THREADS) -> int:
    """How many blocks of so many threads it fills. A narrower function's own blocks are packed into those."""
    return ceil_divide(sum(job.blocks for job in group) * group[0].function.threads, threads)


def _trips(group: Group) -> int:
    """How long one block takes to do it all."""
    if group[0].function.threads < THREADS:
        return blocks_of(group) * max(job.trips for job in group)
    return sum(job.blocks * job.trips for job in group)


def _is_product(job: Job) -> bool:
    return job.function.kind == "product"


def _is_small(job: Job) -> bool:
    return not _is_product(job) and _trips([job]) <= TAIL_TRIPS


def _groups(jobs: Iterable[Job]) -> list[Group]:
    alike: dict[Function, Group] = defaultdict(list)
    for job in jobs:
        alike[job.function].append(job)
    return list(alike.values())


def _fit_together(groups: Sequence[Group]) -> bool:
    has_product = any(_is_product(group[0]) for group in groups)
    return (
        len(groups) <= MOST_FUNCTIONS
        and sum(group[0].function.shared_bytes for group in groups) < SHARED_BYTES
        and not (has_product and any(blocks_of(x) > WAVE for x in groups if not _is_product(x[0])))
    )


def _bundles(jobs: Sequence[Job]) -> Level:
    level: Level = []
    for group in _groups(jobs):
        if bundle := next((x for x in level if _fit_together([*x.head, group])), None):
            bundle.head.append(group)
        else:
            level.append(Bundle([group], []))
    return level


class _Queue:
    """The jobs that have no launch yet. A job's height is the number of launches that it and what follows need."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._place = {job: place for place, job in enumerate(jobs)}
        self._waits_for = _dependencies(jobs)
        self._left = {job: len(self._waits_for[job]) for job in jobs}
        self._followers: dict[Job, list[Job]] = defaultdict(list)
        self._height: dict[Job, int] = {}
        for job in reversed(jobs):
            self._height[job] = max(map(self._height.__getitem__, self._followers[job]), default=0)
            self._height[job] += not _is_small(job)
            for earlier in self._waits_for[job]:
                self._followers[earlier].append(job)
        self.ready = [job for job in jobs if not self._left[job]]

    def _take(self, jobs: Sequence[Job]) -> None:
        ready = set(self.ready).difference(jobs)
        for follower in (follower for job in jobs for follower in self._followers[job]):
            self._left[follower] -= 1
            if not self._left[follower]:
                ready.add(follower)
        self.ready = sorted(ready, key=self._place.__getitem__)

    def _urgent(self) -> list[Job]:
        top = max(map(self._height.__getitem__, self.ready), default=0)
        return [job for job in self.ready if self._height[job] == top]

    def take_level(self) -> list[Job]:
        """The urgent jobs, and then those that can go along. Large ones do not go early, which would hold memory."""
        urgent = self._urgent()
        functions, last = {job.function for job in urgent}, self._place[urgent[-1]]
        others = [x for x in self.ready if self._place[x] < last or _is_small(x) or x.function in functions]
        self._take(jobs := list(dict.fromkeys(urgent + others)))
        return jobs

    def fill_tail(self, bundle: Bundle, beside: set[Job]) -> None:
        """Add small jobs for as long as that saves a launch. `beside` are the jobs of the level's other launches."""
        while sum(map(blocks_of, bundle.head)) <= CROWD:
            urgent = list(filter(_is_small, self._urgent()))
            # Scalars may come along, since they cost little.
            scalars = [x for x in self.ready if x.function.threads == 1 and x not in urgent]
            choices = (x for x in (urgent + scalars, urgent) if urgent and self._fits(bundle, x, beside))
            if not (jobs := next(choices, None)):
                return
            bundle.tail.extend(_groups(jobs))
            self._take(jobs)

    def _fits(self, bundle: Bundle, jobs: Sequence[Job], beside: set[Job]) -> bool:
        groups = _groups(jobs)
        return (
            not any(self._waits_for[job] & beside for job in jobs)
            and sum(map(_trips, groups)) <= TAIL_TRIPS
            and _fit_together(bundle.head + bundle.tail + groups)
        )


def _dependencies(jobs: Sequence[Job]) -> dict[Job, set[Job]]:
    reads: dict[Buffer, list[tuple[Node, Job]]] = defaultdict(list)
    writes: dict[Buffer, list[tuple[Node, Job]]] = defaultdict(list)
    waits_for = {}
    for job in jobs:
        kernel = job.kernel
        accesses = kernel.reads + kernel.writes
        pairs = [(x, earlier) for x in accesses for earlier in writes[x.value.buffer.whole]]
        pairs += [(x, earlier) for x in kernel.writes for earlier in reads[x.value.buffer.whole]]
        waits_for[job] = {
            other for x, (y, other) in pairs if x.value.buffer is not y.value.buffer or overlap(x, y)
        }
        for accesses, seen in ((kernel.reads, reads), (kernel.writes, writes)):
            for x in accesses:
                seen[x.value.buffer.whole].append((x, job))
    return waits_for
