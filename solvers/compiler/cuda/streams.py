"""The order of the work on one card, and the lifetime of the memory that it uses."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Streams:
    """Puts all work on the caller's current stream, behind whatever we left running on others.

    CuPy gives a dropped array's memory to the next user of the stream that allocated it, though another stream
    may still be using it. So once there is a second stream, what work uses is kept until that work is done.
    """

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index, self._process = cuda, index, os.getpid()
        self._latest: dict[object, Any] = {}  # an event after our last work on each stream
        self._unfinished: deque[tuple[Any, object]] = deque()  # events, and what must outlive each
        self._has_others, self._lock = False, threading.RLock()

    @contextmanager
    def current(self, *used: object) -> Iterator[Any]:
        """Select the card, for work that uses these things. This gives the stream."""
        if os.getpid() != self._process:
            raise RuntimeError(
                f"cuda:{self._index} was in use before this process was forked, and CUDA does not survive that; "
                'start workers with multiprocessing.get_context("spawn"), or give their nets device="cpu"'
            )
        with self._cuda.Device(self._index):
            stream = self._cuda.get_current_stream()
            key = stream.ptr, threading.get_ident()  # one handle stands for each thread's own default stream
            if stream.ptr or self._has_others:
                self._follow_others(stream, key)
            try:
                yield stream
            except self._cuda.memory.OutOfMemoryError as error:
                with self._lock:  # so that the next try has the memory of unfinished work
                    while self._unfinished:
                        self._unfinished.popleft()[0].synchronize()
                raise MemoryError(
                    f"cuda:{self._index}: {error} Use a smaller batch, or free some memory"
                ) from None
            finally:
                if self._has_others:
                    with self._lock:
                        self._latest[key] = self._event_after(stream)
                        self._unfinished.append((self._latest[key], used))

    def _follow_others(self, stream: Any, key: object) -> None:
        with self._lock:
            if not self._has_others:
                self._latest[None], self._has_others = self._event_after(self._cuda.Stream.null), True
            self._latest = {other: x for other, x in self._latest.items() if not x.done}
            for other in self._latest.keys() - {key}:
                stream.wait_event(self._latest[other])
            while self._unfinished and self._unfinished[0][0].done:
                self._unfinished.popleft()

    def _event_after(self, stream: Any) -> Any:
        return stream.record(self._cuda.Event(disable_timing=True))
