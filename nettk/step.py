"""A training step, planned once: it computes, checks, then commits.

`Step.gradients` and `Step.commit` are separate segments, so that accumulation, replicas and L-BFGS fit
between them. Nothing that lasts is written before the check. A failed check sets a sticky flag in device
memory, behind which every later kernel does nothing, so the host need not wait to see it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from solvers import Parameter
from solvers.kernels import Plan, Segment, Tensor
from solvers.update import Update

from .batch import Batch, Recent, total, weighted
from .data import Column
from .layers import Layer
from .layers.passes import Pass

if TYPE_CHECKING:
    from .net import Net

LONGEST_RUN = 1024  # updates between two looks from the host


class Counters(NamedTuple):
    """Kept on the device, where kernels advance them."""

    failed: Any = 0
    done: Any = 0  # updates since the host last set these
    pending: Any = 0  # batches in the update under way
    drawn: Any = 0  # batches ever, which seeds dropout
    first_sample: Any = 0  # this batch's place in the global one


class Totals(NamedTuple):
    """Sums over the batches of one update."""

    loss: Any
    weight: Any
    taint: Any  # 0 times every input: NaN if any is not finite
    last_loss: Any  # of the latest batch alone
    last_weight: Any


@dataclass
class Step:
    net: Net
    parameters: Mapping[str, Parameter]  # those whose gradients are wanted, by full name
    seed: int
    update: Update | None = None  # of the same parameters, in the same order
    clips: Sequence[tuple[Sequence[int], float]] = ()  # parameters' numbers, and the bound on their norm
    loss_scale: float = 1.0
    # If an update spans several batches its weight is not known in time, so gradients are divided by this.
    nominal_weight: float | None = None
    plans: Recent = field(default_factory=Recent)

    def __post_init__(self) -> None:
        self.backend, dtype = self.net._backend, self.net.dtype
        self.counters = self.backend.zeros((len(Counters._fields),), np.int64)
        self.totals = self.backend.zeros((len(Totals._fields),), dtype)
        self.factors = self.backend.zeros((LONGEST_RUN,), np.float64)  # on the rate, for each update of a run
        self.losses = self.backend.zeros((LONGEST_RUN, 2), dtype)  # each one's loss and weight
        self.figures = self.backend.zeros((3, max(1, len(self.parameters))), dtype)  # Σg², Σw² and Σ(change)²
        layers = self.net._wiring.layers.values()
        self.statistics = [
            (x._buffers[name], x._staged[name]) for x in layers if not x.frozen for name in x._buffers
        ]

    def set_update(self, update: Update | None) -> None:
        """Other solvers for the same parameters. The gradients' plans stay."""
        self.update = update
        vars(self).pop("commit", None)

    def set_counters(self, counters: Counters) -> None:
        self.backend.write(self.counters, np.array(counters, np.int64))

    def get_counters(self) -> Counters:
        """Waits for the device."""
        return Counters(*self.backend.read(self.counters).tolist())

    def new_plan(self) -> tuple[Plan, Counters, Totals]:
        plan = Plan(self.backend, self.net.dtype)
        counters, totals = plan.array(self.counters), plan.array(self.totals)
        return (
            plan,
            Counters(*map(counters.__getitem__, range(len(counters)))),
            Totals(*map(totals.__getitem__, range(len(totals)))),
        )

    def get_totals(self) -> Totals:
        return Totals(*self.backend.read(self.totals).tolist())

    def gradients(self, size: int, columns: Sequence[Column]) -> tuple[Batch, Segment]:
        """A batch of this size, and the segment that adds its gradients and totals to the update's."""

        def make() -> tuple[Batch, Segment]:
            batch = Batch(self.backend, size, columns)
            return batch, self._trace_gradients(batch).compile()

        return self.plans.get_or_make((size, len(columns)), make)

    def new_pass(self, plan: Plan, counters: Counters, watch: Callable[..., None] | None = None) -> Pass:
        entropy = (self.seed, self.seed >> 32, counters.drawn)
        continues = None if self.nominal_weight is None else counters.pending > 0
        return Pass(
            plan, True, list(self.parameters.values()), entropy, counters.first_sample, continues, watch
        )

    def _trace_gradients(
        self, batch: Batch, watch: Callable[[Layer, str, Tensor], None] | None = None
    ) -> Plan:
        plan, counters, totals = self.new_plan()
        x, targets, weights = [*batch.tensors(plan), None][:3]
        assert x is not None and targets is not None
        with plan.unless(counters.failed):
            taint = (x * 0).sum() if x.dtype.kind == "f" else 0
            run = self.new_pass(plan, counters, watch)
            outputs, backward = run.chain(self.net.layers, x)
            terms = self.net._require_loss()._trace(outputs, targets)
            loss, weight = total(terms.losses, weights), total(terms.weights, weights)
            divisor = self.nominal_weight or _nonzero(weight)
            backward(weighted(terms.gradient, weights) * (self.loss_scale / divisor))
            plan.fence()
            sums = [run.carried(old) + new for old, new in zip(totals, (loss, weight, taint), strict=False)]
            plan.assign(*zip(totals, [*sums, loss, weight], strict=True))
            plan.assign((counters.drawn, counters.drawn + 1), (counters.pending, counters.pending + 1))
        return plan

    @cached_property
    def commit(self) -> Segment:
        """Checks the update's gradients and, if all is finite, applies it."""
        plan, counters, totals = self.new_plan()
        figures, squares = plan.array(self.figures), plan.empty(self.figures.shape[1:])
        taints = plan.empty((1 + len(self.statistics),))
        with plan.unless(counters.failed):
            weights = (
                self.nominal_weight / _nonzero(totals.weight) if self.nominal_weight else plan.full((), 1)
            )
            scale = (weights / self.loss_scale).stored()
            plan.assign((taints[-1], totals.taint + totals.loss))
            for k, parameter in enumerate(self.parameters.values()):
                plan.fence()
                plan.assign((squares[k], ((plan.array(parameter.grad) * scale) ** 2).sum()))
            for k, (_, staged) in enumerate(self.statistics):
                plan.fence()
                plan.assign((taints[k], (plan.array(staged).astype(plan.dtype) * 0).sum()))
            plan.fence()
            if not self.parameters:
                plan.assign((squares, 0))
            plan.assign((counters.failed, ~np.isfinite(squares.sum() + taints.sum())))

            plan.assign((figures[0], squares))
            if self.update:
                factor = plan.array(self.factors).rows(counters.done).stored()
                self.update.trace(
                    plan,
                    factor,
                    self._clipped(scale, squares),
                    lambda k, *sums: plan.assign(*zip((figures[1, k], figures[2, k]), sums, strict=True)),
                )
            for committed, staged in self.statistics:
                plan.assign((plan.array(committed), plan.array(staged)))
                plan.fence()
            plan.assign((plan.array(self.losses).rows(counters.done), plan.array(self.totals)[:2]))
            plan.assign((counters.done, counters.done + 1), (counters.pending, 0))
        return plan.compile()

    def _clipped(self, scale: Tensor, squares: Tensor) -> list[Tensor]:
        scales = [scale] * len(self.parameters)
        for members, bound in self.clips:
            norm = np.sqrt((squares * np.isin(np.arange(len(squares)), members).astype(float)).sum())
            clipped = (scale * np.minimum(bound / norm, 1)).stored()
            for k in members:
                scales[k] = clipped
        return scales

    def culprit(self, batch: Batch, drawn: int) -> tuple[str, int | None]:
        """Where a non-finite value first arises with this batch, and the row if it is in the data itself."""
        for name, array in zip(("input", "target"), batch.arrays, strict=False):
            if (bad := ~np.isfinite(self.backend.read(array))).any():
                return f"the {name} is not finite", int(np.argwhere(bad)[0][0])
        stages: list[tuple[str, Any]] = []

        def watch(layer: Layer, stage: str, values: Tensor) -> None:
            stages.append((f"the {stage} of layer {layer._path!r}", self.backend.zeros((), self.net.dtype)))
            values.plan.assign((values.plan.array(stages[-1][1]), (values.stored() * 0).sum()))

        self.set_counters(Counters(drawn=drawn))
        self.backend.program(self._trace_gradients(batch, watch).compile())(1)
        forward = [stage for stage in stages if stage[0].startswith("the output")]
        stages = [*forward, ("the loss", self.totals[0]), *stages[len(forward) :]]
        stages += [
            (f"the gradient of {name!r}", self.backend.read(p.grad))
            for name, p in list(self.parameters.items())[::-1]
        ]
        for where, values in stages:
            if not np.isfinite(
                values if isinstance(values, np.ndarray | np.generic) else self.backend.read(values)
            ).all():
                return f"{where} is the first value that is not finite", None
        sizes = {name: float(abs(self.backend.read(p.grad)).max()) for name, p in self.parameters.items()}
        largest = max(sizes, key=sizes.__getitem__, default=None)
        return f"a sum of squares overflowed; the largest gradient is that of {largest!r}", None


def mean(loss: float, weight: float) -> float:
    return loss / weight if weight else 0.0


def _nonzero(weight: Any) -> Any:
    """With no weight at all, as when every label is ignored, the loss and its gradient are 0."""
    return np.where(weight > 0, weight, 1)
