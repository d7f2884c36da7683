"""Let libhdf5 write into an open file without ever meeting an error.

Given a path, it loses write errors and crashes at exit. Given a file object that raises, on a full disk
or at Ctrl-C, it reports some other error and never closes. So it gets a file object that cannot raise.
"""

import atexit
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO


def _release_h5py() -> None:
    """If the first save is made from `atexit`, h5py comes too late for its own hook, and crashes without it."""
    with suppress(KeyError, AttributeError):
        sys.modules["h5py"]._unregister_converters()


if "h5py" not in sys.modules:
    atexit.register(_release_h5py)


@contextmanager
def new_hdf5(file: BinaryIO, user_block: int) -> Iterator[Any]:
    """Yield an empty `h5py.File` in the format of HDF5 1.8, whose metadata carries checksums."""
    import h5py

    shielded = _Shielded(file)
    hdf5 = h5py.File(shielded, "w", libver=("v108", "v108"), userblock_size=user_block)
    try:
        # Nothing is evicted, so nothing has to be read back, and the metadata is written on closing.
        cache = hdf5.id.get_mdc_config()
        cache.incr_mode = cache.flash_incr_mode = cache.decr_mode = cache.evictions_enabled = 0
        hdf5.id.set_mdc_config(cache)
        yield hdf5
    finally:
        with meanwhile(hdf5.close):  # Signal handlers raise in the main thread only.
            pass
        if shielded.errors:
            raise shielded.errors[0]


@contextmanager
def meanwhile(job: Callable[[], object]) -> Iterator[None]:
    """Run a job in another thread during the block; then wait for it, and raise what it raised."""
    errors: list[Exception] = []
    thread = threading.Thread(target=_recording(job, errors))
    try:
        thread.start()
    except RuntimeError:  # Python allows no new threads while it exits, and people save from `atexit`.
        job()
    try:
        yield
    finally:
        if thread.ident:
            thread.join()
    if errors:
        raise errors[0]


class _Shielded:
    """A file whose methods record their errors in place of raising them."""

    def __init__(self, file: BinaryIO):
        self.errors: list[Exception] = []
        for method in "read", "readinto", "write", "seek", "tell", "truncate", "flush":
            setattr(self, method, _recording(getattr(file, method), self.errors))


def _recording(function: Callable[..., object], errors: list[Exception]) -> Callable[..., object]:
    def call(*args: object) -> object:
        try:
            return function(*args)
        except Exception as error:
            if not errors:
                errors.append(error.with_traceback(None))  # Its frames hold libhdf5's buffers.
            return 0

    return call
