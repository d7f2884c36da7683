"""Locks, permissions and syncing on Linux and macOS. A file stays locked while its process wants it, and no longer."""

import errno
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

assert sys.platform != "win32"  # which a type checker heeds too

import fcntl  # noqa: E402

T = TypeVar("T")

_held: set[int] = set()


def open_locked(path: Path, flags: int, mode: int = 0o666) -> int:
    """Open and lock a file, or raise `BlockingIOError` if someone else has it.

    On a file system with no locks the file is merely opened: saving matters more than exclusion.
    """
    while True:
        descriptor = os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, mode)
        _held.add(descriptor)
        try:
            _try_lock(descriptor)
        except BaseException:
            _close_locked(descriptor)
            raise
        if _is_at(descriptor, path):
            return descriptor
        _close_locked(descriptor)  # Its last holder removed it between our open and our lock.


def _close_locked(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def remove_locked(descriptor: int, path: Path) -> None:
    """Remove the file, if that name is still its own, and only then let go of it."""
    with suppress(OSError):
        if _is_at(descriptor, path):
            path.unlink()
    _close_locked(descriptor)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _try_lock(descriptor):
                path.unlink()
        finally:
            os.close(descriptor)


def patiently(action: Callable[..., T], *arguments: Any) -> T:
    """Here an open file can be replaced or removed, so there is nothing to wait for."""
    return action(*arguments)


def inherit(descriptor: int, old: os.stat_result) -> None:
    """Hand on group, owner and mode, each as far as this user and this file system allow."""
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def sync(descriptor: int) -> None:
    """Make what was written survive a power cut. On macOS, `fsync` leaves it in the drive's own cache."""
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # or else the file system lacks it
                raise


def sync_name(descriptor: int, folder: Path) -> None:
    """Make the file's new name in this folder survive a power cut."""
    opened = os.open(folder, os.O_RDONLY)
    try:
        sync(opened)
    finally:
        os.close(opened)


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
