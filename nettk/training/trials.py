"""Short runs that all start where a trainer stands. They are made on a copy, so the trainer is never touched."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers import NonFiniteError

from .engine import Divergence
from .progress import Progress
from .schedules import Table

if TYPE_CHECKING:
    from .trainer import Trainer


class Trials:
    """Every run has the same batches and dropout masks, so that two differ by their rates alone."""

    def __init__(self, trainer: Trainer, x: Any, y: Any, **fit_options: Any) -> None:
        if trainer.solvers._whole_net:
            raise ValueError("LBFGS finds the length of each step itself, so it has no rates to tune")
        if y is None:
            raise TypeError("trials go over the same samples many times, so give x and y, not batches")
        self.twin = twin = copy.copy(trainer)
        twin._progress.pending, twin.on_nonfinite = 0, "raise"  # a run that overflows has lost
        self._may_skip = trainer.on_nonfinite != "raise"
        twin._engine.refresh()
        _, twin.net._classes = twin.net._columns(x, y)
        self._fit_options = {"x": x, "y": y, "progress": False, **fit_options}
        self._start = {
            name: np.array(twin.net._backend.read(x)) for name, x in twin._engine.lasting().items()
        }
        self.paths = [path for path in twin.solvers if twin.net[path].lr_mult and not twin.net[path].frozen]
        self.cost = 0  # updates, in all runs

    def run(self, factors: np.ndarray, *callbacks: Any) -> bool:
        """Train the twin from the start, with a factor on the rates for each step. False if it ended early."""
        twin = self.twin
        for name, array in twin._engine.lasting().items():
            twin.net._backend.write(array, self._start[name])
        vars(twin._progress).update(vars(Progress()))
        twin._log.clear()
        twin.schedule, twin._history = Table(factors), {"loss": []}
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                twin.fit(**self._fit_options, steps=len(factors), callbacks=callbacks)
        except NonFiniteError as error:
            is_in_data = not isinstance(error, Divergence)
            if is_in_data and self._may_skip:
                twin.on_nonfinite, self._may_skip = "skip", False
                self.cost += twin.steps
                return self.run(factors, *callbacks)
            if is_in_data or not twin.steps:  # no rate is to blame
                raise
            self.cost += twin.steps
            return False
        self.cost += twin.steps
        return twin.steps == len(factors)
