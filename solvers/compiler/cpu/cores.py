"""How many cores this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # by version


def available_cores() -> int:
    """The cores that it may run on, within the quotas of its control group and of each group above that."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # only Linux has them
        for folder, names in _groups():
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, b" ".join((folder / name).read_bytes() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _groups() -> Iterator[tuple[Path, list[str]]]:
    """Each group's folder, and the files that hold its quota. A container may mount only a part of the tree."""
    own = {}
    for _, controllers, group in (line.split(":", 2) for line in _lines("cgroup")):
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _lines("mountinfo"):
        (root, mount), kind = line.split(" ")[3:5], line.partition(" - ")[2].split(" ")[0]
        if kind in own:
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((mount / group, _QUOTA_FILES[kind]) for group in (below, *below.parents))


def _lines(name: str) -> list[str]:
    return [os.fsdecode(line) for line in (PROCESS / name).read_bytes().splitlines()]
