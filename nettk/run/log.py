"""Each layer's figures: at the latest update, and at ever wider intervals through the run."""

from __future__ import annotations

from collections.abc import Iterable
from math import isnan, nan, sqrt
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..runtime.step import PlannedStep
from ..storage import Record
from .figures import FigureReader, Figures, Rates, Reading
from .outcome import Outcome

STRETCH = 8  # points over which the loss is steady enough to be judged


class Point(NamedTuple):
    """The run as a whole at one of the steps that are logged."""

    step: float
    loss: float  # the mean since the point before
    factor: float  # the schedule's, times lr_scale


def next_point(step: int) -> int:
    """The step of the next log point.

    They are step 1, every 8th, and from step 512 on 32 to each doubling: a million steps make 400 points.
    """
    interval = max(8, 1 << max(0, step.bit_length() - 6))
    return (step // interval + 1) * interval if step else 1


class Log:
    """The loss and each parameter's figures through the run, from which the report and the plots are made."""

    def __init__(self) -> None:
        self._reader: FigureReader | None = None
        self.clear()

    def clear(self) -> None:
        self.points: list[Point] = []
        self.series: dict[str, list[Figures]] = {}  # keyed like `net.params`
        self.loss, self.weight = 0.0, 0.0  # since the last point
        self.factor = nan  # on the rates, at the latest update
        self._latest: dict[str, Figures] = {}
        self._unread: tuple[PlannedStep, int, float, Rates, int] | None = None

    def note(self, outcome: Outcome, count: int, draws: int) -> None:
        """The updates up to number `count` are done, with a reading from each log point that a replay came to.

        The last one's figures stay on the device until asked for.
        """
        (losses, weights), factor, readings = outcome.sums, outcome.factor, outcome.readings
        self._unread, self.factor = (outcome.step, count, factor, outcome.rates, draws), factor
        if readings and readings[-1].step == count:
            self._latest, self._unread = readings[-1].figures, None
        elif count == next_point(count - 1):
            readings = [*readings, Reading(count, factor, self.latest)]
        first, low = count - len(losses), 0
        for reading in readings:
            high = reading.step - first
            self._add(losses[low:high], weights[low:high])
            self.points.append(self._point(reading.step, reading.factor))
            self.loss, self.weight, low = 0.0, 0.0, high
            for name, figures in reading.figures.items():
                self.series.setdefault(name, []).append(figures)
        self._add(losses[low:], weights[low:])

    def _add(self, losses: np.ndarray, weights: np.ndarray) -> None:
        self.loss, self.weight = sum_in_order(self.loss, losses), sum_in_order(self.weight, weights)

    def _point(self, step: int, factor: float) -> Point:
        return Point(step, self.loss / self.weight if self.weight else nan, factor)

    def points_so_far(self, step: int) -> list[Point]:
        """The log's points, and one more for any updates since the last of them."""
        if self.points and self.points[-1].step == step:
            return self.points
        return [*self.points, self._point(step, self.factor)]

    def losses_after(self, step: int) -> list[float]:
        """The mean losses over each few points in a row, from this step on."""
        losses = [x.loss for x in self.points if x.step > step and not isnan(x.loss)]
        return [fmean(losses[k - STRETCH : k]) for k in range(STRETCH, len(losses) + 1)]

    def series_of(self, path: str, names: Iterable[str]) -> list[Figures]:
        """These parameters of one layer, taken as one, up to the latest update."""
        by_step: dict[float, dict[str, Figures]] = {}
        for key in (f"{path}.{name}" for name in names):
            for figures in [*self.series.get(key, ()), *filter(None, [self.latest.get(key)])]:
                by_step.setdefault(figures.step, {})[key] = figures
        return [Figures.joined(list(parts.values())) for parts in by_step.values()]

    @property
    def latest(self) -> dict[str, Figures]:
        """The figures of each parameter that the latest update trained."""
        self.read()
        return self._latest

    def read(self) -> None:
        """Fetch the latest update's figures from the device, if they are still there."""
        if self._unread:
            (step, count, factor, rates, draws), self._unread = self._unread, None
            self._latest = self.reading(step, count, rates, factor).figures
            if draws != step.model.draws.count:  # compute_gradients has overwritten the update's gradients
                self._latest = {name: x._replace(dead=nan) for name, x in self._latest.items()}

    def reading(self, step: PlannedStep, count: int, rates: Rates, factor: float) -> Reading:
        """What the device has now, which is from update number `count`."""
        if not (self._reader and self._reader.step is step):
            self._reader = FigureReader(step)
        rows = zip(step.parameters, rates, self._reader.read(), strict=False)
        figures = {
            name: Figures(count, lr * factor, decay, sqrt(w), sqrt(g), sqrt(change), dead)
            for name, (lr, decay), (g, w, change, dead) in rows
        }
        return Reading(count, factor, figures)

    def save(self, record: Record) -> None:
        record.settings["log"] = [self.loss, self.weight, self.factor]
        record.arrays["log/points"] = np.array(self.points, float).reshape(-1, len(Point._fields))
        for folder, tables in (("series", self.series), ("latest", self.latest)):
            record.arrays.update({f"log/{folder}/{name}": np.array(x, float) for name, x in tables.items()})

    def restore(self, record: Record) -> None:
        self.clear()
        self.loss, self.weight, self.factor = map(float, record.settings["log"])
        self.points = _rows(Point, record.array("log/points"))
        self.series = {name: _rows(Figures, rows) for name, rows in record.folder("log/series/").items()}
        self._latest = {
            name: _rows(Figures, row[None])[0] for name, row in record.folder("log/latest/").items()
        }


def sum_in_order(total: float, terms: np.ndarray) -> float:
    """Unlike `sum`, this adds one by one, so that the result does not depend on where a run was stopped."""
    if len(terms) > 100:  # from where NumPy is quicker
        return np.concatenate([[total], terms], dtype=float).cumsum().item(-1)
    for term in terms.tolist():
        total += term
    return total


def _rows(kind: Any, table: np.ndarray) -> list[Any]:
    """The shape is checked first, since an empty array may declare any number of rows."""
    if table.shape[1:] != (len(kind._fields),):
        raise ValueError(f"its log has a table of shape {table.shape}, not of {len(kind._fields)} columns")
    return [kind(*row) for row in table.astype(float).tolist()]
