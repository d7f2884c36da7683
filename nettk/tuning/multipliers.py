"""Proposes each layer's `lr_mult` and `bias_lr_mult` from short trial runs.

The search is over changes to the logarithms of the rates: a row for the layers' weights, and one for their biases.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import exp, inf, log, nan, sqrt
from typing import Any

import numpy as np

from solvers import SGD, Lamb, NonFiniteError, Solver, WhitenedAdam
from solvers.compiler.backend import to_host
from solvers.whitened_adam import gain

from ..layers import Layer
from ..layers.parameters import is_bias
from ..model.validation import held_out
from ..net import Net
from ..run.schedules import Cosine
from ..run.state import Run
from ..storage import AnyPath
from ..tables import Table
from . import plots
from .report import weights_of
from .trials import Trials

Loss = Callable[[np.ndarray], float]  # of a trial with this change

TIE = 0.02  # losses closer than this share are taken as equal
GAIN = 0.05  # the share of the loss that a proposal must save


@dataclass(repr=False, eq=False)
class Tuning:
    """Proposed multipliers, and the evidence for them. Where nothing clearly helped, they are the present ones."""

    multipliers: dict[str, float]  # {path: lr_mult} for each layer being trained
    bias_multipliers: dict[str, float]  # {path: bias_lr_mult} for those with a bias
    previous: dict[str, float]
    previous_bias: dict[str, float]
    loss: float  # on the held-out data, at the end of a trial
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
            f"In a trial the held-out loss came to {self.loss:.3g} as proposed, against {before} before."
            if self.helps
            else f"Keep the multipliers: the held-out loss came to {before}, and no others did clearly better."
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

    batches = trials.held_out if validation is None else held_out(trials.twin.model, validation)[0]
    trials.net.evaluate(batches)  # from here on, only a rate can be to blame for a loss that is not finite
    if run.solvers.chooses and not run.progress.steps_in_stage:
        trials.choose_for(steps)
    trials.peaks = _peaks(run, steps)
    factors = Cosine(steps, warmup=steps // 10).at(np.arange(steps))
    with tqdm(desc="trials", unit=" steps", leave=False, disable=None if progress else True) as bar:
        search = _Search(trials, factors, batches, bar.update)
        best = _best_change(search.to_free_multipliers(), search.loss)
    same = np.zeros_like(best)
    return Tuning(
        *search.multipliers(best),
        *search.multipliers(same),
        search.loss(best),
        search.loss(same),
        trials.cost,
        [search.trial(change)[1] for change in (same, best)],
        net,
        {path: net[path] for path in trials.paths},
    )


def _best_change(free: np.ndarray, loss: Loss) -> np.ndarray:
    """The best of a few whole patterns, each at its best overall rate; or zeros, if none clearly helps.

    `free` is the pattern that the weights suggest. Trying the layers one by one would mostly find noise.
    """
    same, overall, ends = 0 * free, np.ones_like(free), 0 * free
    ends[0, [0, -1]] = 1
    # A deep net without normalisation starts soonest with fast ends, and lasts with a slow middle and biases.
    starts = same, free, free + log(30) * ends - log(3)
    best = min((_descend(loss, start, log(3) * overall) for start in starts), key=loss)
    # Step back from a brink, which another run may cross.
    if best.any() and loss(best + log(3) * overall) >= loss(same):
        best = best - log(2) * overall
    return best if _is_below(loss(best), loss(same), GAIN) else same


def _is_below(loss: float, other: float, share: float = TIE) -> bool:
    return loss + share * abs(loss) < other


def _descend(loss: Loss, start: np.ndarray, stride: np.ndarray) -> np.ndarray:
    """Stride on while the loss falls, and across two ties: a stalled or wrecked net shows no slope."""
    for sign in (1, -1):
        best = start
        for count in range(1, 9):
            point = start + sign * count * stride
            if _is_below(loss(point), loss(best)):
                best = point
                continue
            is_flat = best is start and not _is_below(loss(best), loss(point))
            is_backing_off = loss(best) == inf and point.sum() < start.sum()
            if not (is_flat and count <= 2 or is_backing_off):
                break
        if best is not start:
            break
    return best


def _free_rate(layer: Layer, solver: Solver) -> float:
    """The logarithm of a factor that suits the rate to the size of the layer's weights. NaN if it needs none."""
    w = next((to_host(p.value) for p in weights_of(layer).values() if p.value.ndim > 1), None)
    if w is None or isinstance(solver, Lamb | WhitenedAdam):  # which already suit their steps to the weights
        return nan
    # Under SGD, weights that are too large also have a gradient that is as much too small.
    return 2 * log(gain(w)) if isinstance(solver, SGD) else log(gain(w) / sqrt(w[0].size))


def _set(net: Net, multipliers: dict[str, float], bias_multipliers: dict[str, float]) -> None:
    for name, values in ("lr_mult", multipliers), ("bias_lr_mult", bias_multipliers):
        for path, value in values.items():
            setattr(net[path], name, value)


def _peaks(run: Run, steps: int) -> list[float]:
    """Each schedule's highest factor from here on. Once a fit is over, the next will get a new chosen one."""
    scheduler = run.scheduler
    main, *others = (track.peak(run.progress.steps_in_stage, steps) for track in scheduler.all)
    is_renewed = scheduler.is_chosen and run.progress.reached(*run.choice.outlook.target)
    return [1 if is_renewed else main, *others]


@dataclass
class _Search:
    """Trials by their change to the logarithms of the multipliers. None is run twice."""

    trials: Trials
    factors: np.ndarray  # on the rates at each step: a warm-up and a decay
    held_out: Sequence[Any]  # batches
    advance: Callable[[int], object]  # the progress bar
    done: dict[Any, tuple[float, np.ndarray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.net = self.trials.net
        layers = {path: self.net[path] for path in self.trials.paths}
        self.present = {path: x.lr_mult for path, x in layers.items()}
        self.present_bias = {
            path: x.bias_lr_mult for path, x in layers.items() if any(map(is_bias, x.params))
        }

    def multipliers(self, change: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
        """The multipliers of weights and of biases after this change.

        They are rounded before they are tried, so that what is printed is what was measured.
        """

        def changed(old: float, logarithm: float) -> float:
            return float(f"{old * exp(logarithm):.2g}") if logarithm else old

        weights, biases = (
            dict(zip(self.present, x, strict=True)) for x in (change[0], change[1] - change[0])
        )
        return (
            {path: changed(old, weights[path]) for path, old in self.present.items()},
            {path: changed(old, round(biases[path], 9)) for path, old in self.present_bias.items()},
        )

    def to_free_multipliers(self) -> np.ndarray:
        """The change to the multipliers that can be read off the weights. It leaves the biases' rates alone."""
        free = [_free_rate(self.net[path], self.trials.twin.solvers.of(path)) for path in self.present]
        change = np.array(free) - np.log(list(self.present.values()))
        if not np.isnan(change).all():
            change -= np.nanmedian(change)
        return np.array([np.nan_to_num(change), np.zeros(len(change))])

    def loss(self, change: np.ndarray) -> float:
        return self.trial(change)[0]

    def trial(self, change: np.ndarray) -> tuple[float, np.ndarray]:
        """Train briefly with this change. Returns the held-out loss, and the training loss by step."""
        multipliers, twin = self.multipliers(change), self.trials.twin
        if (key := repr(multipliers)) not in self.done:
            _set(self.net, *multipliers)
            is_finite = self.trials.run(self.factors)
            self.advance(twin.progress.steps)
            curve = np.array(twin.log.points_so_far(twin.progress.steps)).T
            self.done[key] = self._score() if is_finite else inf, curve[:2]
        return self.done[key]

    def _score(self) -> float:
        try:
            return self.net.evaluate(self.held_out)["loss"]
        except NonFiniteError:
            return inf
