"""Keeps a run's checkpoint: when to write it, and carrying on from it."""

from __future__ import annotations

import os
import sys
from functools import partial
from pathlib import Path
from time import monotonic

import numpy as np

from solvers import NonFiniteError

from .. import storage
from ..run import records
from ..run.engine import Engine
from ..storage import AnyPath, Record
from ..tables import printable
from . import resuming

PERIOD = 60.0  # seconds between saves, by default
SHARE = 0.05  # of the time, at most, that such saves take


class Saver:
    """Writes a run to its checkpoint when that is due, holds the file's lock, and resumes from it."""

    def __init__(self, engine: Engine, path: AnyPath | None, loaded_from: AnyPath | None = None) -> None:
        self.engine, self.processes, self.progress = engine, engine.processes, engine.run.progress
        self.file = None if path is None else storage.Checkpoint(path)
        self.path = engine.run.checkpoint = self.file.path if self.file else None
        self._due, self._saved_step, self._is_claimed = monotonic() + PERIOD, self.progress.steps, False
        # The file's identity when this run last read or wrote it
        self._known = self._identity() if loaded_from and self.is_ours(loaded_from) else None
        self._written = 0, 0  # the steps and epochs of the run in the file
        self._is_file_on_course = True  # see `Run.is_on_course`
        if self._known:
            self._note_file()
        if self.path and not self.path.parent.is_dir():
            raise FileNotFoundError(
                f"the checkpoint's folder {self.path.parent} does not exist; make it first"
            )
        if self.path:
            engine.run.model.save_guard.checkpoints.add(os.path.realpath(self.path))
        if loaded_from and self._known != self._identity():
            raise FileExistsError(f"{self.path} already holds a run; delete it, or choose another checkpoint")

    def is_ours(self, path: AnyPath) -> bool:
        return self.path is not None and Path(path).resolve() == self.path.resolve()

    def _identity(self) -> object:
        """Something that changes whenever the file is written."""
        if self.path and self.path.exists():
            return (status := os.stat(self.path)).st_ino, status.st_mtime_ns
        return None

    def _note_file(self) -> None:
        """The file holds the run as it stands."""
        self._saved_step, self._written = self.progress.steps, (self.progress.steps, self.progress.epochs)
        self._is_file_on_course = self.engine.run.is_on_course

    @property
    def is_behind(self) -> bool:
        """Whether the run has trained since its checkpoint was written."""
        return self.path is not None and self._written != (self.progress.steps, self.progress.epochs)

    @property
    def whereabouts(self) -> str:
        """A sentence that tells the user what there is to carry on from."""
        if not self.is_behind and self._known:
            return f"The run is saved in {self.path}, at step {self.progress.steps}."
        held = f"holds it as it was at step {self._saved_step}" if self._known else "has not been written"
        if not self._is_file_on_course:
            held += ". The loss was already rising there; its .previous file is from before"
        return f"The run is not saved: {self.path} {held}."

    def resume(self, is_again: bool = False) -> bool:
        """Put the run in the checkpoint's state. False if there is none."""
        if self.file and (path := self.processes.on_first(self.file.newest)):
            self._known = self._identity()
            resuming.resume(self.engine, path, is_again)
            self._note_file()
            if not is_again:
                self.say(
                    f"carrying on from {path} at step {self.progress.steps}, epoch {self.progress.epochs}"
                )
            return True
        return False

    def say(self, message: str) -> None:
        if not self.processes.rank:
            print(printable(f"nettk: {message}"), file=sys.stderr)

    def claim(self) -> None:
        """Keep other processes from training with this file, until `release`."""
        if self.file and not self._is_claimed:
            self.processes.on_first(partial(self._claim, self.file))
            self._is_claimed = True

    def _claim(self, file: storage.Checkpoint) -> None:
        file.claim()
        self._refuse_if_stale(file)

    def _write(self, file: storage.Checkpoint) -> None:
        with file.claimed():
            self._refuse_if_stale(file)
            file.write(*self._contents(file.path), keeps_previous=not self._is_file_on_course)

    def _refuse_if_stale(self, file: storage.Checkpoint) -> None:
        if self._identity() not in (None, self._known):
            file.release()
            raise RuntimeError(
                f"another trainer has written {self.path} since this one read it; make a new Trainer"
            )

    def release(self) -> None:
        if self.file:
            self.file.release()
        self._is_claimed = False

    @property
    def horizon(self) -> int:
        """The steps until `checkpoint_every` next calls for a save."""
        every = self.engine.run.options.checkpoint_every or sys.maxsize
        return every - self.progress.steps % every

    def save_if_due(self, is_due: bool = False) -> None:
        every, steps = self.engine.run.options.checkpoint_every, self.progress.steps
        is_due |= steps // every > self._saved_step // every if every else monotonic() > self._due
        if self.file and not self._is_split and self.processes.any(is_due):
            self.save()

    @property
    def _is_split(self) -> bool:
        """Whether each rank holds a part of the gradients that no other has."""
        return self.processes.size > 1 and self.progress.pending > 0

    def save(self) -> None:
        if file := self.file:
            start = monotonic()
            with self.engine.run.operation(), self.engine.run.model.updating:
                self.processes.on_first(partial(self._write, file))
                self._known = self._identity()
                self._note_file()
            self._due = start + max(PERIOD, (monotonic() - start) / SHARE)

    def save_as(self, path: AnyPath) -> None:
        if self.is_ours(path):
            return self.save()
        with self.engine.run.operation(), self.engine.run.model.updating:
            self.processes.on_first(lambda: storage.write(path, *self._contents(path)))

    def _contents(self, path: AnyPath) -> Record:
        if self._is_split:
            raise ValueError(
                "replicas cannot save in the middle of an accumulated update, as each holds only its own "
                "gradients; save after the step that completes it"
            )
        record = records.described(self.engine)
        for name, array in record.arrays.items():
            is_trained = name.startswith(("layers/", "solvers/")) and array.size
            if is_trained and not np.isfinite([array.min(), array.max()]).all():
                raise NonFiniteError(
                    f"the run has diverged ({name} is not finite), so {path} was left as it was; lower the rate"
                )
        return record
