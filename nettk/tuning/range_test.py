"""The range test of Smith (2017): train while the rate climbs, and see where the loss falls and where it breaks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from statistics import mode
from typing import Annotated, Any

import numpy as np

from solvers.checks import MustBe, Positive, checked

from ..run.state import Run
from ..runtime.sums import mean
from ..storage import AnyPath
from . import plots
from .trials import Trials

TrialSteps = Annotated[int, MustBe("10 or more", lambda steps: steps >= 10)]

BLOWN_UP = 4  # times its fall so far, or the noise's range, by which the loss has risen when the test ends
MARGIN = 5  # between the rate with the lowest loss, which is already at the brink, and the one suggested
FALL = 5  # standard errors of the smoothed loss, below which a fall may be no more than noise


@dataclass(repr=False, eq=False)
class RangeTest:
    """The loss at each rate, and the rate that it suggests: None if the loss never clearly fell."""

    rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    lr: float | None
    lr_scale: float | None  # the trainer's that gives that rate, unless a fit will choose its own
    per_layer: dict[str, float] | None = None  # each trained layer's rate, in its proportion

    def plot(self, path: AnyPath | None = None) -> Any:
        """Draw the loss against the rate. Returns the matplotlib figure, and saves it if given a path."""
        return plots.range_test(self.rates, self.losses, self.smoothed, self.lr, path)

    def __repr__(self) -> str:
        tried = f"{len(self.rates)} steps at rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        if self.lr is None:
            advice = "Try more steps or a higher high=, or read trainer.report()"
            return f"The loss never clearly fell in {tried}.\n{advice}."
        lowest = self.smoothed.argmin()
        scale = f", or set trainer.lr_scale = {self.lr_scale:.3g}" if self.lr_scale else ""
        if not scale and self.per_layer and len(set(self.per_layer.values())) > 1:
            scale = " for most layers; per_layer has each one's"
        fall = f"from {self.smoothed[0]:.3g} to {self.smoothed[lowest]:.3g} at {self.rates[lowest]:.2g}"
        if self.smoothed[-1] == self.smoothed[lowest]:
            fall += ", and might fall further: raise high="
        return f"Try lr={self.lr:g}{scale}.\nIn {tried}, the loss fell {fall}."


def find_lr(run: Run, make_trials: Callable[[], Trials], low: float, high: float, steps: int) -> RangeTest:
    """See `Trainer.find_lr`."""
    if checked("low", Positive, low) >= checked("high", Positive, high):
        raise ValueError(f"low must be below high, but they are {low:g} and {high:g}")
    rates = np.geomspace(low, high, checked("steps", TrialSteps, steps))
    trials = make_trials()
    if run.solvers.chosen_paths:  # whose rates go by the first batch
        trials.run(np.zeros(1))
    solvers = trials.twin.solvers.by_path()
    base = mode([solvers[path].lr for path in trials.paths if solvers[path].lr] or [0])
    if not base:
        raise ValueError("every solver's lr is 0, so no factor can raise it; give them a rate to start from")
    losses: list[float] = []
    weights: list[float] = []
    window = 2 * (steps // 40) + 1

    def watch(sums: np.ndarray) -> bool:
        done = trials.twin.progress.steps
        del losses[done - 1 :], weights[done - 1 :]  # the trial starts again if it meets a bad row
        losses.append(mean(*sums.tolist()))
        weights.append(sums[1])
        if len(losses) <= 2 * window:
            return True
        # Only differences count, as a loss may have any offset.
        start = np.mean(first := losses[: 2 * window])
        return bool(min(losses[-3:]) <= start + BLOWN_UP * max(start - min(losses), np.ptp(first)))

    trials.twin.options.lr_scale = 1
    trials.run(rates / base, watch)
    rates, smoothed = rates[: len(losses)], _smoothed(np.array(losses), np.array(weights), window)
    lowest, start = smoothed.argmin(), np.median(smoothed[: 2 * window])
    variance = np.cov(losses[: 2 * window], aweights=np.array(weights[: 2 * window]) + 1e-30, ddof=0)
    if smoothed[lowest] >= start - FALL * np.sqrt(variance / window):
        return RangeTest(rates, np.array(losses), smoothed, None, None)
    lr = float(f"{rates[lowest] / MARGIN:.2g}")
    scale = None if run.solvers.chosen_paths else lr / base
    per_layer = {path: float(f"{solvers[path].lr * lr / base:.2g}") for path in trials.paths}
    return RangeTest(rates, np.array(losses), smoothed, lr, scale, per_layer)


def _smoothed(losses: np.ndarray, weights: np.ndarray, window: int) -> np.ndarray:
    """A centred mean, which does not lag; weighted, so that an epoch's short last batch makes no dip."""
    spans = [slice(max(0, k - window // 2), k + window // 2 + 1) for k in range(len(losses))]
    return np.array([mean(losses[span] @ weights[span], weights[span].sum()) for span in spans])
