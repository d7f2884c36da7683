"""What one update did to each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from math import hypot, nan
from typing import NamedTuple

from ..layers.parameters import unit_axis
from ..runtime.step import PlannedStep

Rates = Sequence[tuple[float, float]]  # each trained parameter's rate and decay, without the schedule


class Figures(NamedTuple):
    """One parameter at one update."""

    step: float
    lr: float  # with the schedule and the multipliers
    weight_decay: float
    weight_norm: float  # before the update
    grad_norm: float  # before clipping
    update_norm: float
    dead: float  # the share of output units whose weights all had a gradient of exactly 0; NaN if it has none

    @property
    def update_ratio(self) -> float:
        """NaN for a change to weights that were all zero."""
        return self.update_norm and (self.update_norm / self.weight_norm if self.weight_norm else nan)

    @staticmethod
    def joined(parts: Sequence[Figures]) -> Figures:
        """Several parameters of one layer, taken as one."""
        norms = ("weight_norm", "grad_norm", "update_norm")
        return parts[0]._replace(**{name: hypot(*(getattr(x, name) for x in parts)) for name in norms})


class Reading(NamedTuple):
    """The figures of one update, keyed like `net.params`."""

    step: int
    factor: float
    figures: dict[str, Figures]


class FigureReader:
    """Counts the dead units on the device, so that all the figures reach the host in one small read."""

    def __init__(self, step: PlannedStep) -> None:
        self.step, (plan, counters, _) = step, step.new_plan()
        self.result = step.backend.zeros((4, step.figures.shape[1]), step.model.dtype)
        result = plan.array(self.result)
        plan.assign((result[:3], plan.array(step.figures)))
        plan.fence()
        plan.assign((result[3], nan))
        with plan.unless(counters.pending):  # a later batch has overwritten the update's gradients
            for k, parameter in enumerate(step.parameters.values()):
                if (unit := unit_axis(parameter)) is not None:
                    plan.fence()
                    grad = plan.array(step.store.targets[parameter])
                    sizes = abs(grad).sum(tuple(axis for axis in range(grad.ndim) if axis != unit))
                    plan.assign((result[3, k], (sizes == 0).mean()))
        self._run = step.backend.program(plan.compile())

    def read(self) -> list[list[float]]:
        """For each parameter Σg², Σw², Σ(change)² and the dead share."""
        self._run(1)
        return self.step.backend.read(self.result).T.tolist()
