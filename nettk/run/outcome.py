"""What updates on the device have come to, for the run to book: at once, or from a tab of several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import numpy as np

from ..runtime.step import PlannedStep
from ..runtime.sums import mean, overall
from .figures import Rates, Reading


class Outcome(NamedTuple):
    """What came of some batches."""

    totals: np.ndarray  # the step's, with a row for each update
    batches: int  # that were drawn
    step: PlannedStep  # which still has the last update's figures
    loss_weights: Mapping[str, float]  # of the named heads, as they were
    rates: Rates
    factor: float = nan  # on those rates, at the last update
    pending: int = 0  # batches that are left accumulated
    is_skipped: bool = False
    loss: float | None = nan  # of the last batch, if that is not the last update's; None with an output_grad
    readings: Sequence[Reading] = ()  # from the log points that a replay came to
    marks: np.ndarray | None = None  # of a batch's samples, if the census was due to look

    @property
    def sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Each update's summed loss, and its summed weight."""
        totals = self.totals
        if self.loss_weights:
            totals = overall(self.loss_weights, self.step.by_head(totals.astype(float)))
        return totals[:, 0], totals[:, 1]

    @property
    def last_loss(self) -> float:
        losses, weights = self.sums
        return mean(losses.item(-1), weights.item(-1))


Show = Callable[[Outcome, int], object]  # is given what was booked, and its number of samples


class Stride(NamedTuple):
    """How some batches move a run through its epoch."""

    distance: int | None  # None is one `update_size` for each update that is taken
    signature: object  # of the data and its order


def rates_at(rates: Rates, lanes: Sequence[int], factors: Sequence[float]) -> tuple[Rates, float]:
    """From each schedule's factor: the highest of them, after the rates that it is a factor on."""
    if len(factors) == 1:
        return rates, factors[0]
    highest, pairs = max(factors), zip(rates, lanes, strict=True)
    return [(lr * (factors[lane] / (highest or 1)), decay) for (lr, decay), lane in pairs], highest


@dataclass
class Tab:
    """Updates that are booked later and all together, since booking one costs more than taking a small one.

    The device counts each as it takes it. So wherever an interrupt falls, the step's counter says what is owed.
    """

    step: PlannedStep
    loss_weights: Mapping[str, float]
    rates: Rates
    lr_scale: float
    stride: Stride | None  # of each update
    show: Show | None
    booked: int  # rows of the step's tables of factors and losses
    end: int  # the row at which it is full
    deadline: float  # the time at which it is
    draws: int = 0  # the model's, at its latest update
    samples: int = 0  # in its updates

    @property
    def done(self) -> int:
        return self.step.backend.read(self.step.counters).item(1)

    @property
    def owed(self) -> int:
        return self.done - self.booked

    @property
    def latest_loss(self) -> float:
        totals = self.step.backend.read(self.step.losses[self.done - 1 : self.done])
        return Outcome(totals, 1, self.step, self.loss_weights, self.rates).last_loss

    def close(self) -> Outcome | None:
        """What is owed, if anything, which the caller must book."""
        step, first, self.end = self.step, self.booked, 0
        if (done := self.done) == first:
            return None
        self.booked, read = done, step.backend.read
        rates = rates_at(self.rates, step.lanes, read(step.factors[done - 1]).tolist())
        return Outcome(read(step.losses[first:done]).copy(), done - first, step, self.loss_weights, *rates)
