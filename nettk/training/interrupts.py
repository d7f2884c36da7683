"""Ctrl-C, held back while a run's state is half changed. A second Ctrl-C is never held back."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    is_ours = threading.current_thread() is threading.main_thread()
    if not (is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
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


class Abandoned(KeyboardInterrupt):
    """Interrupted in the middle of a step, so the state must not be saved."""
