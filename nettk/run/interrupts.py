"""Ctrl-C and SIGTERM, held back until a run can be saved. A second one is never held back."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def is_free(number: int) -> bool:
    """Whether this thread may handle the signal, and the user's program does not."""
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    return threading.current_thread() is threading.main_thread() and signal.getsignal(number) is default


@contextmanager
def uninterrupted() -> Iterator[None]:
    if not is_free(signal.SIGINT):
        yield
        return
    presses = []

    def hold(number: int, frame: Any) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise Abandoned

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt


@contextmanager
def terminating_late(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM, with which schedulers and containers give notice, calls `stop`, and kills at the block's end."""
    if not is_free(signal.SIGTERM):
        yield
        return
    owner, notices = os.getpid(), []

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


class Abandoned(KeyboardInterrupt):
    """Interrupted in the middle of a step, so the state must not be saved."""
