"""A run's schedule, with the state that it gathers."""

import sys
from collections.abc import Callable

import numpy as np

from solvers.checks import checked, warn
from solvers.options import decoded, encoded
from solvers.registry import overrides

from ..storage import Record
from .plateau import Plateau
from .schedules import Function, Schedule

AnySchedule = Schedule | Callable[[int], float] | None


class Scheduler:
    def __init__(self) -> None:
        self.schedule: Schedule | None = None
        self._is_fitted = False  # whether its length was left open, and is that of a fit
        self.resets = 0  # how often it has been given a schedule

    @property
    def given(self) -> AnySchedule:
        """The schedule as the user knows it."""
        return self.schedule.function if isinstance(self.schedule, Function) else self.schedule

    @property
    def function_name(self) -> str | None:
        """If the schedule is a plain function, which no file can hold, its name."""
        return getattr(self.given, "__name__", "schedule") if isinstance(self.schedule, Function) else None

    @property
    def plateau(self) -> Plateau | None:
        return self.schedule if isinstance(self.schedule, Plateau) else None

    def set(self, schedule: AnySchedule) -> None:
        if isinstance(schedule, type) or not (schedule is None or callable(schedule)):
            raise TypeError(
                f"schedule must be like nt.schedules.Cosine(), or a function of the step, not {schedule!r:.80}"
            )
        if schedule is not None:
            schedule = schedule.clone() if isinstance(schedule, Schedule) else Function(schedule)
        if schedule and overrides(type(schedule), "__call__") and not overrides(type(schedule), "at"):
            warn(f"a Trainer never calls {type(schedule).__name__}.__call__; define at(self, steps) instead")
        self.schedule, self._is_fitted, self.resets = schedule, False, self.resets + 1

    def fit_to(self, total: int | None) -> None:
        """Give a schedule of open length that of a run which ends at this step."""
        if self.schedule and (fitted := self.schedule._fitted(total)) is not self.schedule:
            self.schedule, self._is_fitted = fitted, True

    def restart(self) -> None:
        """Forget a fitted length, and what the losses have shown."""
        if self.schedule and (self._is_fitted or self.plateau):
            self.set(self.schedule.clone(steps=None) if self._is_fitted else self.schedule)

    def factor_at(self, step: int) -> float:
        """The factor, even if the schedule's length is still open."""
        return float(self.schedule._fitted(sys.maxsize).at(np.array([step]))[0]) if self.schedule else 1.0

    def has_run_out(self, step: int) -> bool:
        length = self.schedule and self.schedule._fitted(sys.maxsize)._length
        return self.has_reached_floor or bool(length and step >= length)

    @property
    def length(self) -> int | None:
        return self.schedule._length if self.schedule else None

    def factors(self, first: int, count: int) -> np.ndarray:
        """The schedule's factor for each of `count` steps, from `first`."""
        if self.schedule is None:
            return np.ones(count)
        factors = self.schedule.at(np.arange(first, first + count))
        if np.shape(factors) != (count,) or not np.all((factors >= 0) & (factors < np.inf)):
            raise ValueError(
                f"{self.schedule!r} must give a finite factor, 0 or more, for each step from {first} on"
            )
        return factors

    # Following the losses

    @property
    def has_reached_floor(self) -> bool:
        return bool(self.plateau and self.plateau._finished)

    def horizon(self, step: int) -> int:
        """How many steps may be taken from here before it must see their losses."""
        return self.plateau._horizon(step) if self.plateau else sys.maxsize

    def observe_steps(self, sums: np.ndarray, step: int) -> None:
        """`sums` has the summed loss and weight of each update that led up to this step."""
        if self.plateau:
            self.plateau._observe_steps(sums[:, 0] / np.where(sums[:, 1], sums[:, 1], 1), step)

    def observe_epoch(self, validation_loss: float, steps: int) -> None:
        if self.plateau and np.isfinite(validation_loss):
            self.plateau._observe_epoch(validation_loss, steps)

    # Files

    def save(self, record: Record) -> None:
        schedule = None if self.function_name else encoded(self.schedule, record.arrays)
        record.settings.update(schedule=schedule, schedule_function=self.function_name, plateau=None)
        record.settings["schedule_is_fitted"] = self._is_fitted
        if self.plateau:
            self.plateau._save(record)

    def restore(self, record: Record) -> None:
        """Where the file names a function, any that the script has given stays."""
        self._is_fitted = bool(record.settings.get("schedule_is_fitted"))
        if not (name := record.settings["schedule_function"]):
            self.schedule = checked(
                "schedule", Schedule | None, decoded(record.settings["schedule"], record.array)
            )
        elif not self.function_name:
            self.schedule = Function(_Missing(checked("schedule_function", str, name)))
        if self.plateau:
            self.plateau._restore(record)


class _Missing:
    """Stands in for a schedule's function until a later stage of the script gives it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, step: int) -> float:
        raise ValueError(
            f"the run's schedule is the function {self.__name__!r}, which cannot be saved; set trainer.schedule"
        )
