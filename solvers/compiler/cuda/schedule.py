"""Which jobs share a launch. This is why a hundred solver objects cost no more launches than one."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ..kernel import Call, Loop, Node, overlap
from ..view import Buffer
from .source import Function, Job


class Repeated(NamedTuple):
    """A loop, and the jobs of one of its turns."""

    loop: Loop
    jobs: list[Job]


Stage = list[Job] | Call | Repeated


def grouped(work: Sequence[Job | Call | Repeated]) -> list[Stage]:
    """Nothing moves across a loop, or a call, whose Python may touch arrays that it does not declare."""
    stages: list[Stage] = []
    for _, run in groupby(work, type):
        items = list(run)
        stages += _launches([item for item in items if isinstance(item, Job)])
        stages += [item for item in items if not isinstance(item, Job)]
    return stages


def _launches(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs in order, each taking along all later ones of the same function that need not wait."""
    waits_for = _dependencies(jobs)
    alike: dict[Function, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[job.function].append(job)
    done: set[Job] = set()
    launches = []
    for job in jobs:
        if job not in done:
            launches.append([x for x in alike[job.function] if x not in done and waits_for[x] <= done])
            done.update(launches[-1])
    return launches


def _dependencies(jobs: Sequence[Job]) -> dict[Job, set[Job]]:
    reads: dict[Buffer, list[tuple[Node, Job]]] = defaultdict(list)
    writes: dict[Buffer, list[tuple[Node, Job]]] = defaultdict(list)
    waits_for = {}
    for job in jobs:
        kernel = job.kernel
        pairs = [(x, earlier) for x in kernel.reads + kernel.writes for earlier in writes[x.value.buffer]]
        pairs += [(x, earlier) for x in kernel.writes for earlier in reads[x.value.buffer]]
        waits_for[job] = {other for x, (access, other) in pairs if overlap(x, access)}
        for accesses, seen in ((kernel.reads, reads), (kernel.writes, writes)):
            for x in accesses:
                seen[x.value.buffer].append((x, job))
    return waits_for
