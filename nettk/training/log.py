"""Each layer's figures: at the latest update, and at ever wider intervals through the run."""

from __future__ import annotations

from math import nan, sqrt
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..layers import BatchNorm, Conv, ConvTranspose, Dense
from ..layers.layer import LayerParameter

if TYPE_CHECKING:
    from ..step import Step


class Figures(NamedTuple):
    """One parameter at one update."""

    step: float
    lr: float  # with the schedule and the multipliers
    weight_decay: float
    weight_norm: float  # before the update
    grad_norm: float  # before clipping
    update_norm: float
    dead: float  # the share of output units whose weights all had a gradient of exactly 0; NaN if it has none


class Point(NamedTuple):
    step: float
    loss: float  # the mean since the point before
    factor: float  # the schedule's, times lr_scale


def next_point(step: int) -> int:
    """Step 1, every 8th, and from step 512 on 32 to each doubling: a million steps make 400 points."""
    interval = max(8, 1 << max(0, step.bit_length() - 6))
    return (step // interval + 1) * interval if step else 1


class Log:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self.series: dict[str, list[Figures]] = {}  # keyed like `net.params`
        self.loss, self.weight = 0.0, 0.0  # since the last point
        self.factor = nan  # on the rates, at the latest update
        self._latest: dict[str, Figures] = {}
        self._unread: tuple[Step, int, float, list[tuple[float, float]]] | None = None

    def note(self, step: Step, count: int, factor: float, rates: list[tuple[float, float]]) -> None:
        """Update number `count` is done. Its figures stay on the device until somebody asks."""
        self._unread, self.factor = (step, count, factor, rates), factor
        if count == next_point(count - 1):
            self.points.append(Point(count, self.loss / self.weight if self.weight else nan, factor))
            self.loss = self.weight = 0.0
            for name, figures in self.latest.items():
                self.series.setdefault(name, []).append(figures)

    @property
    def latest(self) -> dict[str, Figures]:
        """For each parameter that the latest update trained."""
        if self._unread:
            (step, count, factor, rates), self._unread = self._unread, None
            rows = zip(
                step.parameters.items(), rates, step.backend.read(step.figures).T.tolist(), strict=False
            )
            self._latest = {
                name: Figures(count, lr * factor, decay, sqrt(w), sqrt(g), sqrt(change), _dead(parameter))  # type: ignore[arg-type]
                for (name, parameter), (lr, decay), (g, w, change) in rows
            }
        return self._latest


def _dead(parameter: LayerParameter) -> float:
    layer = parameter._layer
    if parameter._is_bias or not isinstance(layer, Dense | Conv | ConvTranspose | BatchNorm):
        return nan
    moving = parameter._backend.read(parameter.grad) != 0
    unit = int(isinstance(layer, ConvTranspose))
    alive = moving.any(tuple(axis for axis in range(moving.ndim) if axis != unit))
    return 1 - np.count_nonzero(alive) / len(alive)
