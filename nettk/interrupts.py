"""Keeps signal handlers, other threads and forked children from meeting a change that is half made."""

import _signal  # `signal` wraps it in enums, which would cost more than a small step
import _thread
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakSet

PATIENCE = 5.0  # seconds that a signal or a thread waits for a user's callback, which may be waiting for it

_SIGNALS = sorted(map(int, signal.valid_signals()))

Handler = Callable[[int, Any], object]


class Abandoned(KeyboardInterrupt):
    """Interrupted in the middle of a step, so the state must not be saved."""


class _Hold:
    """Stands in for the program's signal handlers during one `Uninterrupted` block, and calls them after it."""

    def __init__(self, is_strict: bool) -> None:
        self.handlers = _handlers()
        self.arrived: dict[int, float] = {}  # when each signal came
        self.process: int | None = None  # in which it is holding; a forked child is another
        self.is_strict = is_strict

    def __call__(self, number: int, frame: Any) -> None:
        if self.process != os.getpid():
            self.handlers[number](number, frame)
        elif number not in self.arrived:
            self.arrived[number] = time.monotonic()
            if self.handlers[number] is not signal.default_int_handler:
                _thread.start_new_thread(self._remind, (number,))
        elif self.handlers[number] is signal.default_int_handler:
            del self.arrived[number]
            raise Abandoned
        elif not self.is_strict and time.monotonic() > self.arrived[number] + PATIENCE:
            del self.arrived[number]
            self.handlers[number](number, frame)

    def _remind(self, number: int) -> None:
        """Send a signal again while it waits, in case a callback is stuck and it is the only way out."""
        while time.sleep(PATIENCE) or (self.process and number in self.arrived):  # type: ignore[func-returns-value]
            if not self.is_strict and os.name == "nt":  # where `kill` ends a process outright
                signal.raise_signal(number)
            elif not self.is_strict:
                os.kill(os.getpid(), number)

    def begin(self) -> None:
        for number in self.handlers:
            _signal.signal(number, self)
        self.process = _process

    def end(self) -> None:
        try:
            self.process = None
            for number, handler in self.handlers.items():
                if _signal.getsignal(number) is self:  # else a callback has put another in its place
                    _signal.signal(number, handler)
        except BaseException:  # from a handler, as they no longer wait
            self.end()
            raise
        self._deliver()

    def _deliver(self) -> None:
        if self.arrived:
            del self.arrived[number := next(iter(self.arrived))]
            try:
                self.handlers[number](number, inspect.currentframe())
            finally:
                self._deliver()


def _handlers() -> dict[int, Handler]:
    """The program's handlers that must wait. They are sorted out again only when any has changed."""
    global _seen, _waiting
    if (present := [*map(_signal.getsignal, _SIGNALS)]) != _seen:
        pairs = zip(_SIGNALS, present, strict=True)
        _waiting = {k: x for k, x in pairs if callable(x) and not getattr(x, "only_takes_note", False)}
        _seen = present
    return _waiting


_seen: list[Any] = []
_waiting: dict[int, Handler] = {}
_hold = _Hold(True)
_process, _main_thread = os.getpid(), threading.main_thread().ident  # as asking for them is slow


def has_handlers() -> bool:
    """Whether any but Python's own for Ctrl-C had to wait for the latest `Uninterrupted` block."""
    return any(handler is not signal.default_int_handler for handler in _waiting.values())


class Uninterrupted:
    """A block for whose end signal handlers wait; unless it `is_strict`, for `PATIENCE` at most.

    A second Ctrl-C is never held back. It is no `contextmanager`, as that would be much of a small step.
    """

    _is_strict = True
    _own: _Hold | None = None
    _was_strict: bool | None = None  # of the block that it lies in

    def __init__(self, is_strict: bool = True) -> None:
        self._is_strict = is_strict

    @property
    def can_wait(self) -> bool:
        """Whether the block may go on: no signal is waiting for it, and no new handler would break in."""
        own = self._own
        return not own or not (own.arrived or any(x is not own for x in _handlers().values()))

    def __enter__(self) -> Self:
        global _hold
        if threading.get_ident() != _main_thread:
            return self
        if _hold.process == _process:
            self._was_strict, _hold.is_strict = _hold.is_strict, self._is_strict
            return self
        self._own = _hold = _Hold(self._is_strict)
        try:
            self._own.begin()
        except BaseException:
            self._own.end()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._own:
            self._own.end()
        elif self._was_strict is not None:
            _hold.is_strict = self._was_strict


class Turn:
    """A lock on something that calls back into a user's code while it is held."""

    def __init__(self) -> None:
        self.lock, self.is_calling_back = new_lock(), False

    def call_back(self, callback: Callable[..., object], *arguments: object) -> None:
        """A callback may itself be waiting for a signal or a thread, so those wait for it only a while."""
        was_calling_back, self.is_calling_back = self.is_calling_back, True
        try:
            with Uninterrupted(is_strict=False):
                callback(*arguments)
        finally:
            self.is_calling_back = was_calling_back


class Exclusive(Uninterrupted):
    """An uninterrupted block that also holds a turn, so that other threads wait as well. It begins with `first`."""

    _is_held = False

    def __init__(self, turn: Turn, first: Callable[[], object]) -> None:
        self._turn, self._first = turn, first

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            while not (is_held := self._turn.lock.acquire(True, PATIENCE)) and not self._turn.is_calling_back:
                pass
            self._is_held = is_held
            self._first()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_held:
            self._turn.lock.release()
        super().__exit__()


def only_takes_note(handler: Handler) -> Handler:
    """Mark a handler that may run at any moment."""
    handler.only_takes_note = True  # type: ignore[attr-defined]
    return handler


def is_free(number: int) -> bool:
    """Whether this thread may handle the signal, and the user's program does not."""
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) is default


@contextmanager
def terminating_late(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM, with which schedulers and containers give notice, calls `stop`, and kills at the block's end."""
    if not is_free(signal.SIGTERM):
        yield
        return
    owner, notices = os.getpid(), []

    @only_takes_note
    def hold(number: int, frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != owner:  # a data loader's forked worker
            signal.raise_signal(number)
        notices.append(number)
        stop()

    signal.signal(signal.SIGTERM, hold)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is hold:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if notices:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # A container's first process ignores it.


def new_lock() -> threading.RLock:
    """A re-entrant lock that is free in a forked child, where the thread that held it does not exist."""
    _locks.add(lock := threading.RLock())
    return lock


def _start_anew() -> None:
    global _process, _main_thread
    _process, _main_thread = os.getpid(), threading.get_ident()
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()  # as `logging` does for its own


_locks: WeakSet[Any] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
