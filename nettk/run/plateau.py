"""dlib's statistical test for a loss that has stopped falling."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from statistics import NormalDist
from typing import Annotated, Any, Literal

import numpy as np

from solvers.checks import MustBe, Positive, Whole, checked
from solvers.options import Edits

from ..storage import Record
from .schedules import Schedule

SURE = NormalDist().inv_cdf(0.51)  # standard errors of descent beyond which the loss counts as falling
LEAST_TAPER = 0.25  # so that a run of any length can still follow data that changes
RISE = 0.25  # of the losses' standard deviation, by which their mean must pass its best for a restart
ROUNDS = 3  # times the stalls that lead to the floor, after which it has finished in spite of restarts


def descents(losses: np.ndarray) -> np.ndarray:
    """For the newest 1, 2, 3, ... losses: how fast a line through them falls, in standard errors of its slope."""
    y = losses[::-1] - losses[-1]
    j = np.arange(1.0, len(y) + 1)
    spread = (j**3 - j) / 12
    with np.errstate(all="ignore"):
        covariance = np.cumsum((j - 1) * y) - (j - 1) / 2 * np.cumsum(y)
        residual = np.maximum(np.cumsum(y * y) - np.cumsum(y) ** 2 / j - covariance**2 / spread, 0)
        return np.where((covariance == 0) | (j < 3), 0, covariance / np.sqrt(residual / (j - 2) * spread))


def ordinary(losses: np.ndarray) -> np.ndarray:
    """Which losses are not among the largest tenth."""
    return losses <= np.sort(losses)[int(0.9 * (len(losses) - 1) + 0.5)]


def steps_without_decrease(losses: np.ndarray, robust: bool = False) -> int:
    """The longest run of the newest losses that is not surely falling. `robust` passes over the outliers."""
    kept = ordinary(losses) if robust else np.ones(len(losses), bool)
    fitted = np.cumsum(kept[::-1])
    is_flat = (fitted >= 3) & (descents(losses[kept])[fitted - 1] < SURE)
    return int(np.flatnonzero(is_flat)[-1]) + 1 if is_flat.any() else 0


class Plateau(Schedule):
    """Multiplies by `factor` whenever the loss has not surely fallen over the last `patience` steps.

    When that would take it below `floor`, `fit` ends instead. With `monitor="val_loss"` it looks at the
    validation losses of the epochs within its patience, and at least 3 of them. Over any `warmup` steps it
    first rises in a line. With `taper` it then also falls as √(warmup/step), to a quarter, which suits a run that may
    be stopped at any step. With `restarts` a loss that rises well above its best takes back all the cuts, since
    the task must have moved, as in a stream that drifts or in Q-learning.
    """

    patience: Annotated[int, MustBe("3 or more", lambda n: n >= 3)] = 2000
    factor: Annotated[float, MustBe("above 0 and below 1", lambda x: 0 < x < 1)] = 0.1
    floor: Positive = 1e-3
    _: KW_ONLY
    monitor: Literal["loss", "val_loss"] = "loss"
    warmup: Whole = 0
    taper: bool = False
    restarts: bool = False

    def _begin(self, args: Sequence[Any]) -> None:
        self._losses, self._cuts, self._finished = list[float](), 0, False
        self._stalls = 0  # in all, whether or not their cuts were taken back
        self._best: float | None = None  # of the windows' means, since the latest restart

    def at(self, steps: np.ndarray) -> np.ndarray:
        rising = (steps + 1) / max(self.warmup, 1)
        falling = np.maximum(1 / np.sqrt(rising), LEAST_TAPER) if self.taper else 1
        return np.minimum(rising, falling) * self.factor**self._cuts

    def _horizon(self, step: int) -> int:
        """The steps until the next test, which needs a full window and a multiple of dlib's interval."""
        if self.monitor != "loss":
            return 2**62
        earliest = step + max(1, self.patience - len(self._losses))
        return earliest + -earliest % (self.patience // 200 + 1) - step

    def _observe_steps(self, losses: Iterable[float], step: int) -> None:
        if self.monitor == "loss":
            self._observe(losses, self.patience, 400, is_due=step % (self.patience // 200 + 1) == 0)

    def _observe_epoch(self, validation_loss: float, steps: int) -> None:
        if self.monitor == "val_loss":
            self._observe([validation_loss], max(3, -(-self.patience // max(steps, 1))), 100, True)

    def _save(self, record: Record, array: str) -> None:
        record.settings["plateau"], record.arrays[array] = (
            [self._cuts, self._finished],
            np.array(self._losses),
        )
        if self.restarts:
            record.settings["plateau_restarts"] = [self._stalls, self._best]

    def _restore(self, record: Record, array: str) -> None:
        self._cuts, self._finished = checked("plateau", tuple[Whole, bool], record.settings["plateau"])
        self._stalls, self._best = checked(
            "plateau_restarts", tuple[Whole, float | None], record.settings.get("plateau_restarts", (0, None))
        )
        self._losses = record.array(array).astype(float).ravel().tolist()

    def _observe(self, losses: Iterable[float], window: int, forgotten: int, is_due: bool) -> None:
        self._losses += losses
        del self._losses[:-window]
        if not is_due or len(self._losses) < window:
            return
        recent = np.array(self._losses)
        if self.restarts and self._has_risen(recent):
            self._cuts, self._best = 0, None
        elif all(steps_without_decrease(recent, robust) >= window for robust in (False, True)):
            self._cut()
        else:
            return
        Edits.count += 1
        self._losses = self._losses[forgotten + window // 10 :]

    def _has_risen(self, losses: np.ndarray) -> bool:
        """It goes by their mean, since a slope would take data in a sorted order for a rise in every epoch."""
        level = float(losses.mean())
        self._best = level if self._best is None else min(self._best, level)
        return bool(level > self._best + RISE * losses.std())

    def _cut(self) -> None:
        """Restarts can put off the end only so long, or a run whose loss swings would never finish."""
        self._stalls += self.restarts
        is_at_floor, is_weary = (
            self.factor**cuts < self.floor * (1 - 1e-9) for cuts in (self._cuts + 1, self._stalls // ROUNDS)
        )
        self._finished = is_at_floor or is_weary or (self._finished and self.restarts)
        self._cuts += not is_at_floor
