"""A file that a run keeps overwriting: the generation before it, and a lock against a second run."""

import itertools
import os
import shutil
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from . import migrations, system
from .atomic import AnyPath, replacing
from .errors import DamagedFileError, FileFormatError
from .reader import verify
from .seal import ADVICE
from .writer import dump

# Seconds to wait for the lock. A killed run holds it until it is quite gone, which can be after `kill` or
# `mpiexec` has returned and its successor has started.
PATIENCE = 5.0

# This process's latest claim on each lock file. Calling one gives it up; a second call does nothing.
_claims: dict[Path, weakref.finalize] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_claims.clear)


class Checkpoint:
    """`path`, with `path.previous` beside it, and `path.lock` while a run has claimed it."""

    def __init__(self, path: AnyPath):
        self.path = Path(path).absolute()  # The run may change directory.
        self._claim: weakref.finalize | None = None

    def write(
        self, settings: dict[str, Any], arrays: Mapping[str, np.ndarray], keeps_previous: bool = False
    ) -> None:
        """Write a new generation. At no moment is `path` missing or partly written.

        The present one becomes the previous one, unless there is one already and it `keeps_previous`.
        """
        with self.claimed(), replacing(self.path) as file:
            dump(file, settings, arrays, arrays.__getitem__, migrations.FORMAT_VERSION)
            file.flush()
            if keeps_previous and self.path.exists() and self._beside("previous").exists():
                return
            # With no `path` the user has started afresh, and this belongs to the run that they gave up.
            with suppress(FileNotFoundError):
                system.patiently(os.unlink, self._beside("previous"))
            if self.path.exists():
                self._keep_as(self._beside("previous"))

    def newest(self) -> Path | None:
        """The verified file to resume from, or None if there is none.

        A damaged file gives way to the generation before, with a warning, and is kept under a new name.
        If there is no good generation, or the file is foreign or too new, this raises and moves nothing.
        """
        try:
            verify(self.path)
        except FileNotFoundError:
            return None
        except DamagedFileError as damage:
            self._require_previous(damage)
            with self.claimed():
                self._fall_back()
        return self.path

    def claim(self) -> None:
        """Keep other processes from writing, until `release`, garbage collection or this process's end.

        A claim made earlier in this process, as by a notebook cell that is run again, is taken over.
        """
        lock = self._beside("lock")
        if earlier := _claims.pop(lock, None):
            earlier()
        descriptor = self._wait_for(lock)
        self._claim = _claims[lock] = weakref.finalize(self, system.remove_locked, descriptor, lock)

    def release(self) -> None:
        """Give up the claim, if this object still holds it."""
        if self._claim:
            self._claim()

    def _wait_for(self, lock: Path) -> int:
        deadline = time.monotonic() + PATIENCE
        while True:
            with suppress(BlockingIOError):
                return system.patiently(system.open_locked, lock, os.O_CREAT)
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"another process is training with the checkpoint {self.path}; stop it, or give this run "
                    "a checkpoint of its own. Loading the file is always allowed"
                )
            time.sleep(0.02)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the lock for a moment, unless this process has it already."""
        claim = _claims.get(self._beside("lock"))
        if claim and claim.alive:
            yield
            return
        self.claim()
        try:
            yield
        finally:
            self.release()

    def _require_previous(self, damage: DamagedFileError) -> None:
        try:
            verify(self._beside("previous"))
        except (FileNotFoundError, FileFormatError):
            raise DamagedFileError(
                f"{damage}. There is no good earlier checkpoint; delete it to start afresh"
            ) from None

    def _fall_back(self) -> None:
        try:
            verify(self.path)  # Whoever had the lock may have written a good one.
        except DamagedFileError as damage:
            names = (self._beside(f"damaged-{number}") for number in itertools.count(1))
            aside = next(name for name in names if not os.path.lexists(name))
            self._keep_as(aside)
            system.patiently(os.replace, self._beside("previous"), os.path.realpath(self.path))
            outcome = f"It is kept as {aside}, and the previous checkpoint has taken its place"
            warnings.warn(str(damage).replace(ADVICE, outcome), RuntimeWarning, stacklevel=3)

    def _keep_as(self, name: Path) -> None:
        """Give the file a second name. Renaming it would leave a moment with no checkpoint."""
        try:
            os.link(os.path.realpath(self.path), name)
        except OSError:  # Not every file system has hard links.
            with open(self.path, "rb") as source, replacing(name) as copy:
                system.inherit(copy.fileno(), os.fstat(source.fileno()))
                shutil.copyfileobj(source, copy)

    def _beside(self, suffix: str) -> Path:
        return Path(f"{os.path.realpath(self.path)}.{suffix}")
