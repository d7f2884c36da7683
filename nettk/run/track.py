"""One of a run's schedules, with where it begins and what it has seen."""

import sys
from collections.abc import Callable

import numpy as np

from solvers.checks import Whole, checked, warn
from solvers.options import Edits, decoded, encoded
from solvers.registry import overrides

from ..storage import Record
from .plateau import Plateau
from .schedules import Function, Schedule

OneSchedule = Schedule | Callable[[int], float] | None

FARTHEST = 2**22  # steps that are searched for a peak, since a schedule may be all but endless


class Track:
    """One schedule, which some of the layers follow."""

    def __init__(self, schedule: OneSchedule = None, origin: int = 0) -> None:
        if isinstance(schedule, type) or not (schedule is None or callable(schedule)):
            raise TypeError(
                f"schedule must be like nt.schedules.Cosine(), or a function of the step, not {schedule!r:.80}"
            )
        if schedule is not None:
            schedule = schedule.clone() if isinstance(schedule, Schedule) else Function(schedule)
        if schedule and overrides(type(schedule), "__call__") and not overrides(type(schedule), "at"):
            warn(f"a Trainer never calls {type(schedule).__name__}.__call__; define at(self, steps) instead")
        self.schedule: Schedule | None = schedule
        self.origin = origin  # the step of the stage that the schedule counts as its first
        self.is_fitted = False  # whether its length was left open, and is that of a fit

    @property
    def given(self) -> OneSchedule:
        """The schedule as the user knows it."""
        return self.schedule.function if isinstance(self.schedule, Function) else self.schedule

    @property
    def function_name(self) -> str | None:
        """If the schedule is a plain function, which no file can hold, its name."""
        return getattr(self.given, "__name__", "schedule") if isinstance(self.schedule, Function) else None

    @property
    def as_argument(self) -> str:
        return self.function_name or repr(self.schedule)

    @property
    def plateau(self) -> Plateau | None:
        return self.schedule if isinstance(self.schedule, Plateau) else None

    def fit_to(self, total: int | None) -> None:
        """Give a schedule of open length that of a run which ends at this step."""
        if self.schedule and (fitted := self.schedule._fitted(total)) is not self.schedule:
            self.schedule, self.is_fitted = fitted, True
            Edits.count += 1

    def restart(self) -> None:
        """Forget a fitted length, and what the losses have shown."""
        if self.schedule and (self.is_fitted or self.plateau):
            self.schedule = self.schedule.clone(steps=None) if self.is_fitted else self.schedule.clone()
            self.is_fitted = False
            Edits.count += 1

    def factor_at(self, step: int, total: int = sys.maxsize) -> float:
        """The factor. If the schedule's length is still open, it is taken to be `total`."""
        return self.schedule._fitted(total)(step - self.origin) if self.schedule else 1.0

    @property
    def end(self) -> int | None:
        """The step from which it holds its last factor. It raises if the length is still open."""
        length = self.schedule._length if self.schedule else None
        return length and self.origin + length

    @property
    def end_of_decay(self) -> int | None:
        """Its end, if that is set and it falls toward it, as a mere warm-up does not."""
        is_set = self.schedule and self.schedule._fitted(sys.maxsize) is self.schedule
        end = self.end if is_set else None
        return end if end and self.factor_at(end) < self.factor_at((self.origin + end) // 2) / 2 else None

    def has_run_out(self, step: int) -> bool | None:
        """None if it has no end."""
        if self.plateau:
            return self.plateau._finished
        length = self.schedule and self.schedule._fitted(sys.maxsize)._length
        return step - self.origin >= length if length else None

    def factors(self, first: int, count: int) -> np.ndarray:
        """The schedule's factor for each of `count` steps, from `first`."""
        if self.schedule is None:
            return np.ones(count)
        factors = np.asarray(self.schedule.at(np.arange(first, first + count) - self.origin))
        if factors.shape != (count,) or not np.all((factors >= 0) & (factors < np.inf)):
            raise ValueError(
                f"{self.schedule!r} must give a finite factor, 0 or more, for each step from {first} on"
            )
        return factors

    def peak(self, step: int, count: int) -> float:
        """Its highest factor from this step to its end, or else in `count` steps.

        It is 1 if the schedule has yet to get its length, or has come down to 0.
        """
        if getattr(self.schedule, "steps", 0) is None:
            return 1
        count = min(max(1, self.end - step), FARTHEST) if self.end else count
        return float(self.factors(step, count).max()) or 1

    def save(self, record: Record, array: str = "plateau") -> None:
        schedule = None if self.function_name else encoded(self.schedule, record.arrays)
        record.settings.update(schedule=schedule, schedule_function=self.function_name, plateau=None)
        record.settings.update(schedule_is_fitted=self.is_fitted, schedule_origin=self.origin)
        if self.plateau:
            self.plateau._save(record, array)

    def restore(self, record: Record, array: str = "plateau") -> None:
        """Where the file names a function, any that the script has given stays."""
        self.is_fitted = bool(record.settings.get("schedule_is_fitted"))
        self.origin = checked("schedule_origin", Whole, record.settings.get("schedule_origin", 0))
        if not (name := record.settings["schedule_function"]):
            self.schedule = checked(
                "schedule", Schedule | None, decoded(record.settings["schedule"], record.array)
            )
        elif not self.function_name:
            self.schedule = Function(_Missing(checked("schedule_function", str, name)))
        if self.plateau:
            self.plateau._restore(record, array)


class _Missing:
    """Stands in for a schedule's function until a later stage of the script gives it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, step: int) -> float:
        raise ValueError(
            f"the run's schedule is the function {self.__name__!r}, which cannot be saved; set trainer.schedule "
            "to it again, in the stage that is under way if the script has stages"
        )
