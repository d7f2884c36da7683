"""A schedule is a factor on every solver's rate, so mixed solvers keep their proportions.

Lengths are in steps, counted from 0. Past its end a schedule holds its last factor.
"""

from collections.abc import Callable
from typing import Annotated, Any, Self

import numpy as np

from solvers.checks import Count, Fraction, MustBe, NonNegative, Positive, Whole, checked
from solvers.options import Configurable

Factors = Annotated[
    np.ndarray, MustBe("a list of numbers, 0 or more", lambda x: x.ndim == 1 and x.size and x >= 0)
]


class Schedule(Configurable):
    """To write one that is saved with the run, declare its options and define `at`."""

    _is_copied = True

    def at(self, steps: np.ndarray) -> np.ndarray:
        """The factor at each of these steps."""
        raise NotImplementedError(f"{type(self).__name__} must define at(self, steps)")

    def __call__(self, step: int) -> float:
        return float(self.at(np.array([step]))[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.config() == other.config()

    def _fitted(self, total: int | None) -> Self:
        """With any open length set to that of a run of `total` steps."""
        return self

    @property
    def _length(self) -> int | None:
        return None


class _Finite(Schedule):
    steps: Count | None = None

    def _fitted(self, total: int | None) -> Self:
        return self if self.steps or not total else self.clone(steps=total)

    @property
    def _length(self) -> int:
        if self.steps is None:
            name = type(self).__name__
            raise ValueError(
                f"{name} takes its length from the first fit of known length; here, give {name}(steps=...)"
            )
        return self.steps


class _Decay(_Finite):
    warmup: Whole = 0
    floor: Fraction = 0.0

    def _check(self) -> None:
        if self.steps and self.warmup >= self.steps:
            raise ValueError(
                f"{type(self).__name__}'s {self.steps} steps include its warmup of {self.warmup}; shorten that"
            )

    def _shape(self, progress: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def at(self, steps: np.ndarray) -> np.ndarray:
        progress = np.clip((steps - self.warmup) / (self._length - self.warmup), 0, 1)
        falling = self.floor + (1 - self.floor) * self._shape(progress)
        return np.where(steps < self.warmup, (steps + 1) / max(self.warmup, 1), falling)


def _half_cosine(progress: np.ndarray) -> np.ndarray:
    return (1 + np.cos(np.pi * np.clip(progress, 0, 1))) / 2


class Cosine(_Decay):
    """Rises in a line to 1 over `warmup` steps, then falls along half a cosine to `floor` at `steps`."""

    def _shape(self, progress: np.ndarray) -> np.ndarray:
        return _half_cosine(progress)


class Linear(_Decay):
    """Rises in a line to 1 over `warmup` steps, then falls in a line to `floor` at `steps`."""

    def _shape(self, progress: np.ndarray) -> np.ndarray:
        return 1 - progress


class OneCycle(_Finite):
    """PyTorch's one-cycle rate: from 1/25 up to 1 over the first 30%, then down to 1/250,000."""

    def at(self, steps: np.ndarray) -> np.ndarray:
        start, end, peak = 1 / 25, 1 / 250_000, max(0.3 * self._length - 1, 1e-9)
        rising = 1 + (start - 1) * _half_cosine(steps / peak)
        falling = end + (1 - end) * _half_cosine((steps - peak) / (self._length - 1 - peak))
        return np.where(steps <= peak, rising, falling)


class Step(Schedule):
    """Multiplies by `factor` after each `every` steps."""

    every: Count
    factor: NonNegative = 0.1

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.factor ** (steps // self.every)


class Exponential(Schedule):
    """Halves smoothly every `half_life` steps."""

    half_life: Positive

    def at(self, steps: np.ndarray) -> np.ndarray:
        return 0.5 ** (steps / self.half_life)


class Table(Schedule):
    """One factor for each step."""

    factors: Factors

    _length = property(lambda self: len(self.factors))

    def at(self, steps: np.ndarray) -> np.ndarray:
        return self.factors[np.minimum(steps, len(self.factors) - 1)]


class Function(Schedule):
    """A user's function from the step to its factor."""

    function: Callable[[int], Any]

    def at(self, steps: np.ndarray) -> np.ndarray:
        return np.array(
            [checked(f"the schedule at step {k}", NonNegative, self.function(k)) for k in steps.tolist()]
        )
