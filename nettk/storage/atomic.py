"""Replace a file all at once, or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from . import system

AnyPath = str | os.PathLike[str]

_TEMPORARY = ".nettk-{}.tmp"
_RANDOM_DIGITS = 16


@contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, which becomes `path` if the block ends without an exception.

    A symbolic link is followed, and a file that is replaced hands on its permissions. Any failure
    keeps the old file. Temporary files that killed writers left in the same folder are removed.
    """
    target = Path(os.path.realpath(path))
    try:
        old = _replaceable(target)
        for leftover in target.parent.glob(_TEMPORARY.format("[0-9a-f]" * _RANDOM_DIGITS)):
            system.remove_if_abandoned(leftover)
        descriptor, temporary = _create_beside(target, 0o600 if old else 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        # The descriptor outlives the file object, because its lock is what keeps sweepers away.
        with open(descriptor, "r+b", closefd=False) as file:
            yield file
        if old:
            system.inherit(descriptor, old)
        system.sync(descriptor)
        system.patiently(os.replace, temporary, target)
        with suppress(OSError):  # The rename has happened, so a refusal is not a failed write.
            system.sync_name(descriptor, target.parent)
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise
    finally:
        system.remove_locked(descriptor, temporary)


def _replaceable(target: Path) -> os.stat_result | None:
    """The old file's status. Renaming would replace a device or a read-only file without a word."""
    try:
        old = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(old.st_mode) else errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only")
    return old


def _create_beside(target: Path, mode: int) -> tuple[int, Path]:
    while True:
        temporary = target.with_name(_TEMPORARY.format(os.urandom(_RANDOM_DIGITS // 2).hex()))
        with suppress(BlockingIOError):  # A sweeper took it in the instant before our lock.
            return system.open_locked(temporary, os.O_CREAT | os.O_EXCL, mode), temporary
