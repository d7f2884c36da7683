"""Replays a list of kernels natively, sharing their chunks among a pool of threads.

Each thread starts on its own share of a kernel's chunks, which keeps its data in its own cache, and after a
moment takes what is left of the others'. The caller is one of the threads and waits no longer than that for an
idle one, so a busy machine slows a step but cannot stall it. A caller that finds the pool taken runs alone.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend, Program
from .cores import available_cores
from .host import Host, this_host
from .jit import compiled, inlined
from .race import Race

LINE = 16  # int64s between words that different threads write
THREADS, ACTIVE = 0, 1  # places in the shared state; pool.ll describes the rest
CLAIM, CLAIM_FIELDS = 1, 5  # what a claim has in place of a function's address, and its least width


class Entry(NamedTuple):
    """One launch as the native pool reads it: addresses and sizes alone."""

    records: int  # each is a function's address, and then its arguments
    chunks: int
    chunk_size: int  # in bytes: one record for each of its calls
    record_size: int
    guard: int


def chunks_of(work: Sequence[Mapping[int, np.ndarray]]) -> np.ndarray:
    """Records of shape (chunks, calls, fields), from those of each chunk's numbered pieces of work.

    A piece that two chunks have gets a claim before it in each, and is done by the first that comes to it.
    """
    holders = Counter(number for pieces in work for number in pieces)
    length = max(sum(len(calls) + (holders[k] > 1) for k, calls in pieces.items()) for pieces in work)
    records = np.zeros((len(work), length, work[0][0].shape[1]), np.int64)
    marks: dict[int, int] = {}  # each lies in the last field of the first claim to its piece
    for rows, pieces in zip(records, work, strict=True):
        for number, calls in pieces.items():
            if holders[number] > 1:
                claim, rows = rows[0], rows[1:]
                mark = marks.setdefault(number, claim[-1:].ctypes.data)
                claim[:3] = CLAIM, calls.nbytes, mark - claim.ctypes.data
            rows[: len(calls)] = calls
            rows = rows[len(calls) :]
    return records


def source(host: Host) -> str:
    files = ("pool.ll", "x86.ll" if host.is_x86 else "generic.ll")
    text = "".join(Path(__file__).with_name(file).read_text("utf-8") for file in files)
    return text.replace("@sched_yield", "@SwitchToThread") if "windows" in host.triple else text


@cache
def _native(name: str) -> Any:
    """A function of pool.ll, which releases the GIL."""
    text = source(this_host()).replace(f"internal void @{name}(", "void @main(")
    address = compiled(text, lambda: inlined(text, this_host()), this_host())
    # It is never freed, since a worker may still be running it while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(address))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


class _Pool:
    def __init__(self, threads: int) -> None:
        self.threads, self.lock = threads, threading.Lock()
        self.state = Backend().zeros((LINE * (3 + threads),), np.int64)
        self.state[THREADS] = threads
        self.address = self.state.ctypes.data
        self.alarms: list[threading.Event] = []
        self.closed = False

    def wake(self) -> None:
        self.state[ACTIVE] = 1
        while len(self.alarms) < self.threads - 1:
            self.alarms.append(threading.Event())
            args = (_native("work"), len(self.alarms), self.alarms[-1])
            threading.Thread(target=self._work, args=args, name="nettk-worker", daemon=True).start()
        for alarm in self.alarms:
            if not alarm.is_set():
                alarm.set()

    def _work(self, work: Any, index: int, alarm: threading.Event) -> None:
        while not self.closed and (self.state[ACTIVE] or alarm.wait()):
            work(self.address, index)
            alarm.clear()

    def close(self) -> None:
        self.closed = True
        for alarm in self.alarms:
            alarm.set()


_pool: _Pool | None = None
_wanted: int | None = None


def set_threads(count: int | None) -> None:
    global _wanted
    _wanted = count
    if _pool:
        _pool.close()
    _forget_pool()


def chosen_threads() -> int | None:
    """What `set_threads` was last given."""
    return _wanted


def threads() -> int:
    return _wanted or usual_threads()


def usual_threads() -> int:
    return min(available_cores(), 16)  # a small net's kernels cannot keep more busy


def _forget_pool() -> None:
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)  # its threads do not exist there
atexit.register(set_threads, 1)


def replayer(entries: Sequence[Entry], keep: object) -> Program:
    """A function that runs the entries so many times. It holds on to `keep`."""
    table = np.array([0, len(entries), *(field for entry in entries for field in entry)], np.int64)
    replay = partial(_native("replay"), table.ctypes.data)
    replay.keep = table, keep  # type: ignore[attr-defined]
    if all(entry.chunks == 1 for entry in entries):
        return replay

    def replay_in_parallel(times: int) -> None:
        global _pool
        pool = _pool = _pool or _Pool(threads())
        if pool.threads == 1 or not pool.lock.acquire(blocking=False):
            return replay(times)
        try:
            pool.wake()
            table[0] = pool.address
            replay(times)
        finally:
            table[0] = pool.state[ACTIVE] = 0
            pool.lock.release()

    return Race(replay_in_parallel, replay)
