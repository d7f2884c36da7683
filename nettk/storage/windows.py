"""What `posix.py` does, on Windows."""

import ctypes
import errno
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any, TypeVar

assert sys.platform == "win32"  # which a type checker heeds too

import msvcrt  # noqa: E402

T = TypeVar("T")

PATIENCE = 5.0  # seconds that another program is given to close a file

_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
_create_file.restype = HANDLE
_READ_AND_WRITE, _OTHERS_MAY_READ_AND_RENAME, _NOT_THROUGH_A_LINK = 0xC0000000, 5, 0x200000
_DISPOSITIONS = {os.O_CREAT | os.O_EXCL: 1, os.O_CREAT: 4, 0: 3}
_SHARING_VIOLATION = 32


def open_locked(path: Path, flags: int, mode: int = 0o666) -> int:
    """The lock is a handle that admits no other writer. Unlike Python's own, it lets the file be renamed."""
    access = _READ_AND_WRITE, _OTHERS_MAY_READ_AND_RENAME
    handle = _create_file(str(path), *access, None, _DISPOSITIONS[flags], _NOT_THROUGH_A_LINK, None)
    if handle == HANDLE(-1).value:
        if (code := ctypes.get_last_error()) == _SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "The file is in use", str(path))
        raise OSError(None, ctypes.FormatError(code), str(path), code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def remove_locked(descriptor: int, path: Path) -> None:
    """Remove the file, unless it has been renamed, and only then let go of it."""
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        remove_locked(open_locked(path, 0), path)


def patiently(action: Callable[..., T], *arguments: Any) -> T:
    """Windows will not replace or remove a file while a reader or a virus scanner has it open."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action(*arguments)
        except PermissionError as error:
            if time.monotonic() > deadline:
                error.strerror = f"{error.strerror} (if a program has the file open, close it)"
                raise
        time.sleep(0.02)


def inherit(descriptor: int, old: os.stat_result) -> None:
    """Nothing is handed on, as a new file takes its permissions from its folder."""


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_name(descriptor: int, folder: Path) -> None:
    """A folder cannot be synced, but a file's new name is written out with the file."""
    sync(descriptor)
