"""Proposes each layer's `lr_mult` and `bias_lr_mult` from short trial runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import exp, inf, log
from typing import Any

import numpy as np

from solvers.compiler.backend import to_host

from ..layers import Layer
from ..layers.layer import is_bias
from ..model.validation import held_out
from ..net import Net
from ..run.schedules import Cosine
from ..run.state import Run
from ..storage import AnyPath
from ..tables import Table
from . import plots
from .multiplier_search import best_change
from .report import weights_of
from .trials import Trials

PROBE = 20  # steps, at most, over which the layers' speeds are measured
SHORTER = 4  # the deciding trials' length, over that of the searching ones
REACH = log(1e4)  # the furthest that evening out the speeds may move a multiplier


@dataclass(repr=False, eq=False)
class Tuning:
    """Proposed multipliers, and the evidence for them. Where nothing clearly helped, they are the present ones."""

    multipliers: dict[str, float]  # {path: lr_mult} for each layer being trained
    bias_multipliers: dict[str, float]  # {path: bias_lr_mult} for those with a bias
    previous: dict[str, float]
    previous_bias: dict[str, float]
    loss: float  # at the end of the longer trial
    previous_loss: float
    cost: int  # the updates taken in all trials
    _curves: list[np.ndarray]  # that trial's step numbers and losses: before, and as proposed
    _net: Net
    _layers: dict[str, Layer]

    @property
    def helps(self) -> bool:
        return (self.multipliers, self.bias_multipliers) != (self.previous, self.previous_bias)

    def apply(self) -> None:
        """Set the layers' multipliers to the proposal. Doing so twice is the same as once."""
        for path, layer in self._layers.items():
            if path not in self._net or self._net[path] is not layer:
                raise ValueError(f"layer {path!r} has been replaced since these trials; tune again")
        _set(self._net, self.multipliers, self.bias_multipliers)

    def plot(self, path: AnyPath | None = None) -> Any:
        """Draw the multipliers and the deciding trial. Returns the figure, and saves it if given a path."""
        trials = [("before", self.previous_loss, self._curves[0]), ("proposed", self.loss, self._curves[1])]
        return plots.tuning(self.previous, self.multipliers, trials if self.helps else trials[:1], path)

    def _table(self) -> Table:
        columns = self.previous, self.multipliers, self.previous_bias, self.bias_multipliers
        rows = [[path, *(f"{x[path]:g}" if path in x else "-" for x in columns)] for path in self.multipliers]
        before = f"{self.previous_loss:.3g}" if self.previous_loss < inf else "an overflow"
        verdict = (
            f"In a trial the loss came to {self.loss:.3g} as proposed, against {before} before."
            if self.helps
            else f"Keep the multipliers: in a trial the loss came to {before}, and no others did clearly better."
        )
        header = ["layer", "lr_mult", "proposed", "bias_lr_mult", "proposed"]
        return Table(header, rows, "<>>>>", [verdict, f"Cost: {self.cost:,} steps."])

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def tune_multipliers(
    net: Net, run: Run, trials: Trials, steps: int, validation: Any, progress: bool
) -> Tuning:
    """See `Trainer.tune_multipliers`."""
    from tqdm.auto import tqdm

    with tqdm(desc="trials", unit=" steps", leave=False, disable=None if progress else True) as bar:
        search = _Search(trials, _peak_factor(run, steps), validation, bar.update)
        short, long = partial(search.loss, max(3, steps // SHORTER)), partial(search.loss, steps)
        best = best_change(search.evening_out(min(PROBE, steps // SHORTER)), short, long)
    same = np.zeros_like(best)
    return Tuning(
        *search.multipliers(best),
        *search.multipliers(same),
        long(best),
        long(same),
        trials.cost,
        [search.trial(steps, change)[1] for change in (same, best)],
        net,
        {path: net[path] for path in trials.paths},
    )


def _set(net: Net, multipliers: dict[str, float], bias_multipliers: dict[str, float]) -> None:
    for name, values in ("lr_mult", multipliers), ("bias_lr_mult", bias_multipliers):
        for path, value in values.items():
            setattr(net[path], name, value)


def _peak_factor(run: Run, steps: int) -> float:
    """The schedule's highest factor from here on; or 1, if it has yet to get its length or has run out."""
    scheduler, done = run.scheduler.main, run.progress.steps
    if getattr(scheduler.schedule, "steps", 0) is None:
        return 1
    ahead = steps if scheduler.function_name else max(1, (scheduler.end or steps) - done)
    return float(scheduler.factors(done, ahead).max()) or 1


@dataclass
class _Search:
    """Trials by their change to the logarithms of the multipliers. None is run twice."""

    trials: Trials
    peak: float
    validation: Sequence[Any] | None
    advance: Callable[[int], object]  # the progress bar
    done: dict[Any, tuple[float, np.ndarray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.net = self.trials.net
        self.present = {path: self.net[path].lr_mult for path in self.trials.paths}
        self.present_bias = {
            path: self.net[path].bias_lr_mult
            for path in self.present
            if any(map(is_bias, self.net[path].params))
        }
        if self.validation is not None:
            self.validation, _ = held_out(self.trials.twin.model, self.validation)

    def multipliers(self, change: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        """The multipliers of weights and of biases after this change.

        They are rounded before they are tried, so that what is printed is what was measured.
        """

        def changed(old: float, logarithm: float) -> float:
            return float(f"{old * exp(logarithm):.2g}") if logarithm else old

        own = {
            path: changed(old, x) for (path, old), x in zip(self.present.items(), change[:-1], strict=True)
        }
        return own, {path: changed(old, change[-1]) for path, old in self.present_bias.items()}

    def evening_out(self, steps: int) -> np.ndarray:
        """The change that would move each layer's weights by the same share of their norm as the median's."""
        before, factor = self._weights(), self.peak
        while not self.trials.run(np.full(steps, factor)) and factor > 1e-12:
            factor /= 30
        norms = np.array(
            [
                (np.linalg.norm(new - old), np.linalg.norm(old))
                for old, new in zip(before, self._weights(), strict=True)
            ]
        )
        known = ((norms > 0) & (norms < inf)).all(1)  # weights that start at zero have no speed
        speeds, change = np.log(norms[known, 0] / norms[known, 1]), np.zeros(len(norms))
        if known.any():
            change[known] = np.clip(np.median(speeds) - speeds, -REACH, REACH)
        return change

    def _weights(self) -> list[np.ndarray]:
        layers = [weights_of(self.net[path]).values() for path in self.present]
        return [np.concatenate([to_host(p.value).ravel() for p in x], dtype=float) for x in layers]

    def loss(self, steps: int, change: np.ndarray) -> float:
        return self.trial(steps, change)[0]

    def trial(self, steps: int, change: np.ndarray) -> tuple[float, np.ndarray]:
        """A whole run in small, with a warm-up and a decay. Returns its score and its curve."""
        multipliers, twin = self.multipliers(change), self.trials.twin
        if (key := (steps, repr(multipliers))) not in self.done:
            _set(self.net, *multipliers)
            factors = self.peak * Cosine(steps, warmup=steps // 10).at(np.arange(steps))
            is_finite = self.trials.run(factors)
            self.advance(twin.progress.steps)
            ends, losses, _ = curve = np.array(twin.log.points_so_far(twin.progress.steps)).T
            if not is_finite:
                score = inf
            elif self.validation is None:
                score = np.repeat(losses, np.diff(ends, prepend=0).astype(int))[-(steps // 3) :].mean()
            else:
                score = self.net.evaluate(self.validation)["loss"]
            self.done[key] = float(score) if np.isfinite(score) else inf, curve[:2]
        return self.done[key]
