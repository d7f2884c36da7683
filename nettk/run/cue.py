"""What the device must be told before an update: where the run stands, and the schedules' factors."""

from contextlib import suppress

import numpy as np

from solvers.options import Edits

from ..runtime.step import Counters, PlannedStep
from .state import Run

AHEAD = 512  # updates whose factors are worked out at one time
AFTER_AN_EDIT = 64  # how many are worked out just after an edit, since another may soon follow


class Cue:
    """The device moves its own counters on. So while updates follow with no edit between, nothing is written."""

    def __init__(self, run: Run) -> None:
        self._run, self._factors = run, np.zeros((0, 1))
        self.row = 0  # the next update's, in the step's tables of factors and losses
        self._basis: object = None  # all that the factors and counters were worked out from
        self._start = 0, 0, 0  # the steps, and the batches pending and drawn, when it was last given
        self._place: tuple[int, int, int] | None = None  # the same as the device has them now, if known

    def give(self, step: PlannedStep, count: int, pending: int, drawn: int, first_sample: int) -> None:
        """Make the step ready for up to `count` updates. If all goes well with them, call `advance`."""
        run, is_ready = self._run, self.updates_ready(step, pending, drawn, first_sample) >= count
        self._start, self._place = (run.progress.steps_in_stage, pending, drawn), None
        if not is_ready:
            basis = id(step), Edits.count, run.options.lr_scale, first_sample
            ahead = AHEAD if self._basis == (basis, step.resets) else AFTER_AN_EDIT
            self._basis, ahead = None, ahead if run.scheduler.is_foreseeable else 0
            self._factors, self.row = self._foreseen(count, ahead)[:, : step.factors.shape[1]], 0
            step.backend.write(step.factors[: len(self._factors)], self._factors)
            step.set_counters(Counters(0, 0, pending, drawn, first_sample))
            self._basis = (basis, step.resets) if ahead else None

    def _foreseen(self, count: int, ahead: int) -> np.ndarray:
        """The factors of at least `count` updates. A schedule is not refused for steps that may never come."""
        with np.errstate(over="ignore"):
            if ahead > count:
                with suppress(ValueError):
                    return self._run.factors(ahead)
            return self._run.factors(count)

    def updates_ready(self, step: PlannedStep, pending: int, drawn: int, first_sample: int) -> int:
        """For how many updates the step is ready as it stands."""
        run = self._run
        basis = (id(step), Edits.count, run.options.lr_scale, first_sample), step.resets
        is_ready = basis == self._basis and self._place == (run.progress.steps_in_stage, pending, drawn)
        return len(self._factors) - self.row if is_ready else 0

    def factors(self, ahead: int = 0) -> list[float]:
        """Each schedule's factor, so many updates after the next."""
        return self._factors[self.row + ahead].tolist()

    def advance(self, updates: int, batches: int) -> None:
        """So many updates and batches went well, and the device has counted them."""
        steps, pending, drawn = self._start
        self._place = steps + updates, 0 if updates else pending + batches, drawn + batches
        self.row += updates
