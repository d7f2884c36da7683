"""Files that are locked for as long as the process that opened them wants them, and no longer."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_held: set[int] = set()


def open_locked(path: Path, flags: int, mode: int = 0o666) -> int:
    """Open and lock a file, or raise `BlockingIOError` if someone else has it.

    On a file system with no locks the file is merely opened: saving matters more than exclusion.
    """
    while True:
        descriptor = os.open(path, flags | os.O_NOFOLLOW, mode)
        _held.add(descriptor)
        try:
            _try_lock(descriptor)
        except BaseException:
            close_locked(descriptor)
            raise
        if _is_at(descriptor, path):
            return descriptor
        close_locked(descriptor)  # Its last holder removed it between our open and our lock.


def close_locked(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def remove_locked(descriptor: int, path: Path) -> None:
    """Remove the file, if that name is still its own, and only then let go of it."""
    with suppress(OSError):
        if _is_at(descriptor, path):
            path.unlink()
    close_locked(descriptor)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _try_lock(descriptor):
                path.unlink()
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    """Lock the file, and say whether its file system has locks at all."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _disown_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death.

    Its descriptors are pointed at the null device, not closed, so that its clean-up finds them
    valid and removes nothing.
    """
    for descriptor in _held:
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_disown_in_child)
