"""A training step, planned once: it computes, checks, then commits.

`Step.gradients` and `Step.commit` are separate segments, so that accumulation, replicas and L-BFGS fit
between them. Nothing that lasts is written before the check. A failed check sets a sticky flag in device
memory, behind which every later kernel does nothing, so the host need not wait to see it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from solvers import Parameter
from solvers.kernels import Array, Plan, Program, Segment, Tensor
from solvers.update import Rows, Update

from .batch import Batch, Recent, total, weighted
from .data import Capacity, Column
from .layers import Dense, Embedding, Layer
from .layers.passes import Pass
from .lazy import Touched
from .sparse import Entries, SparseTensor, rounded_up

if TYPE_CHECKING:
    from .net import Net

LONGEST_RUN = 1024  # updates between two looks from the host
MOST_ROOMS = 12  # sizes of lazy gradient to keep
OVERFLOW = "a sum of squares overflowed"

Clips = Sequence[tuple[Sequence[int], float]]  # parameters' numbers, and the bound on their norm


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
    clips: Clips = ()
    loss_scale: float = 1.0
    # If an update spans several batches its weight is not known in time, so gradients are divided by this.
    nominal_weight: float | None = None
    batches: int = 1  # to an update, at most
    owns_gradients: bool = False  # rather than use each `.grad`, so that other steps may run beside it
    plans: Recent = field(default_factory=Recent)

    def __post_init__(self) -> None:
        self.backend, dtype = self.net._backend, self.net.dtype
        self.counters = self.backend.zeros((len(Counters._fields),), np.int64)
        self.totals = self.backend.zeros((len(Totals._fields),), dtype)
        self.samples = self.backend.zeros((), dtype)  # in the update under way
        self.factors = self.backend.zeros((LONGEST_RUN,), np.float64)  # on the rate, for each update of a run
        self.losses = self.backend.zeros((LONGEST_RUN, 2), dtype)  # each one's loss and weight
        self.figures = self.backend.zeros((3, max(1, len(self.parameters))), dtype)  # Σg², Σw² and Σ(change)²
        layers = self.net._wiring.layers.values()
        self.statistics = [
            (x._buffers[name], x._staged[name]) for x in layers if not x._frozen for name in x._buffers
        ]
        self._marks = {
            p: self.backend.zeros((p.value.shape[p._layer._feature_axis],), np.uint32)  # type: ignore[attr-defined]
            for p in self.parameters.values()
            if self.update and is_lazy(p)
        }
        self._dense = {
            p: self.backend.zeros_like(p.grad) if self.owns_gradients else p.grad
            for p in self.parameters.values()
            if p not in self._marks
        }
        self.room = 0  # for one batch's entries in the lazy gradients
        self._touched: dict[int, dict[Parameter, Touched]] = {0: {}}  # these two are by room
        self._commits: dict[int, Segment] = {}

    def make_room(self, room: int, continues: bool = False) -> None:
        """Choose the arrays of the lazy gradients. Those of an update that `continues` can only grow."""
        if not self._marks or room == self.room or (continues and room < self.room):
            return
        if room not in self._touched:
            if len(self._touched) > MOST_ROOMS:
                self._touched, self._commits = {key: self._touched[key] for key in (0, self.room)}, {}
                self.plans.clear()
            self._touched[room] = {
                p: Touched(self.backend, p.value, p._layer._feature_axis, marks, room, self.batches)  # type: ignore[attr-defined]
                for p, marks in self._marks.items()
            }
        for parameter, smaller in self._touched[self.room].items() if continues else ():
            self._touched[room][parameter].take_over(smaller, self.backend)
        self.room = room

    @property
    def targets(self) -> dict[Parameter, Array | Touched]:
        """Where each parameter's gradient is kept."""
        held = self._dense | self._touched[self.room]
        return {parameter: held[parameter] for parameter in self.parameters.values()}

    def set_update(self, update: Update | None, clips: Clips) -> None:
        """Other solvers or bounds for the same parameters. The gradients and their plans stay."""
        self.update, self.clips = update, clips
        self._commits.clear()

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

    def gradients(
        self, size: int, columns: Sequence[Column], capacity: Capacity | None = None, continues: bool = False
    ) -> tuple[Batch, Segment]:
        """A batch of this size, and the segment that adds its gradients and totals to the update's."""

        def make() -> tuple[Batch, Segment]:
            batch = Batch(self.backend, size, columns, capacity)
            return batch, (self._trace_gradients(batch) if size else self._trace_nothing()).compile()

        if self._marks:
            entries = prod(columns[0].shape) * (size if self.net._wiring.index_count else 1)
            self.make_room(prod(capacity) if capacity else rounded_up(entries), continues)
        return self.plans.get_or_make((size, len(columns), capacity, self.room), make, 12 if capacity else 6)

    def new_pass(self, plan: Plan, counters: Counters, watch: Callable[..., None] | None = None) -> Pass:
        entropy = (self.seed, self.seed >> 32, counters.drawn)
        pending = counters.pending if self.batches > 1 else None
        return Pass(plan, True, self.targets, entropy, counters.first_sample, pending, watch)

    def _trace_gradients(
        self, batch: Batch, watch: Callable[[Layer, str, Tensor], None] | None = None
    ) -> Plan:
        plan, counters, totals = self.new_plan()
        x, targets, weights = [*batch.tensors(plan), None][:3]
        assert x is not None and targets is not None
        with plan.unless(counters.failed):
            taint = (x * 0).sum() if x.dtype.kind == "f" and not isinstance(x, SparseTensor) else 0
            run = self.new_pass(plan, counters, watch)
            outputs, backward = run.chain(self.net.layers, x)
            terms = self.net._require_loss()._trace(outputs, targets)
            loss, weight = total(terms.losses, weights), total(terms.weights, weights)
            divisor = self.nominal_weight or _nonzero(weight)
            backward(weighted(terms.gradient, weights) * (self.loss_scale / divisor))
            self._tally(run, counters, totals, batch.size, loss, weight, taint)
        return plan

    def _trace_nothing(self) -> Plan:
        """The share of a replica for which no sample of a batch is left."""
        plan, counters, totals = self.new_plan()
        with plan.unless(counters.failed):
            run = self.new_pass(plan, counters)
            for parameter in self.parameters.values():
                run.add_gradient(parameter, plan.full(parameter.value.shape, 0))
            for committed, staged in (map(plan.array, pair) for pair in self.statistics):
                plan.assign((staged, run.carried(staged, committed)))
            self._tally(run, counters, totals, 0, 0, 0, 0)
        return plan

    def _tally(self, run: Pass, counters: Counters, totals: Totals, size: int, *terms: Any) -> None:
        plan, sums = run.plan, (run.plan.array(self.samples), *totals[:3])
        plan.fence()
        added = [run.carried(old) + new for old, new in zip(sums, (size, *terms), strict=True)]
        plan.assign(*zip((*sums, *totals[3:]), [*added, *terms[:2]], strict=True))
        plan.assign((counters.drawn, counters.drawn + 1), (counters.pending, counters.pending + 1))

    @property
    def commit(self) -> Segment:
        """Checks the update's gradients and, if all is finite, applies it."""
        if self.room not in self._commits:
            self._commits[self.room] = self._trace_commit().compile()
        return self._commits[self.room]

    def _trace_commit(self) -> Plan:
        plan, counters, totals = self.new_plan()
        figures, squares = plan.array(self.figures), plan.empty(self.figures.shape[1:])
        taints = plan.empty((1 + len(self.statistics),))
        gradients = [x.rows(plan) if isinstance(x, Touched) else plan.array(x) for x in self.targets.values()]
        with plan.unless(counters.failed):
            weights = (
                self.nominal_weight / _nonzero(totals.weight) if self.nominal_weight else plan.full((), 1)
            )
            scale = (weights / self.loss_scale).stored()
            plan.assign((taints[-1], totals.taint + totals.loss))
            for k, gradient in enumerate(gradients):
                plan.fence()
                values = gradient.gradient if isinstance(gradient, Rows) else gradient
                plan.assign((squares[k], ((values * scale) ** 2).sum()))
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
                    gradients,
                    self._clipped(scale, squares),
                    lambda k, *sums: plan.assign(*zip((figures[1, k], figures[2, k]), sums, strict=True)),
                )
            for committed, staged in self.statistics:
                plan.assign((plan.array(committed), plan.array(staged)))
                plan.fence()
            plan.assign((plan.array(self.losses).rows(counters.done), plan.array(self.totals)[:2]))
            plan.assign((counters.done, counters.done + 1), (counters.pending, 0))
        return plan

    def _clipped(self, scale: Tensor, squares: Tensor) -> list[Tensor]:
        scales = [scale] * len(self.parameters)
        for members, bound in self.clips:
            norm = np.sqrt((squares * np.isin(np.arange(len(squares)), members).astype(float)).sum())
            clipped = (scale * np.minimum(bound / norm, 1)).stored()
            for k in members:
                scales[k] = clipped
        return scales

    def _watched(self, batch: Batch) -> tuple[Program, list[tuple[str, Any]]]:
        """The gradients' pass, and for each stage of it a number that will be finite if its values are."""
        stages = []

        def watch(layer: Layer, stage: str, values: Tensor) -> None:
            if values.layout.buffer is not None:  # else zeros, which for a sparse input would be vast
                stages.append(
                    (f"the {stage} of layer {layer._path!r}", self.backend.zeros((), self.net.dtype))
                )
                values.plan.assign((values.plan.array(stages[-1][1]), (values.stored() * 0).sum()))

        return self.backend.program(self._trace_gradients(batch, watch).compile()), stages

    def culprit(self, batch: Batch, drawn: int, first_sample: int = 0) -> tuple[str, int | None]:
        """Where a non-finite value first arises with this batch, and the row if it is in the data itself."""
        if not batch.size:
            return OVERFLOW, None
        for name, array in zip(("input", "target"), batch.arrays, strict=False):
            if not isinstance(array, Entries) and (bad := ~np.isfinite(self.backend.read(array))).any():
                return f"the {name} is not finite", first_sample + int(np.argwhere(bad)[0][0])
        program, stages = self.plans.get_or_make(("watched", batch), lambda: self._watched(batch), 12)
        self.set_counters(Counters(drawn=drawn, first_sample=first_sample))
        program(1)
        forward = [stage for stage in stages if stage[0].startswith("the output")]
        stages = [*forward, ("the loss", self.totals[0]), *stages[len(forward) :]]
        gradients = {
            name: self.backend.read(x.gradient if isinstance(x, Touched) else x)
            for name, x in zip(self.parameters, self.targets.values(), strict=True)
        }
        stages += [(f"the gradient of {name!r}", gradients[name]) for name in reversed(gradients)]
        for where, values in stages:
            if not np.isfinite(
                values if isinstance(values, np.ndarray | np.generic) else self.backend.read(values)
            ).all():
                return f"{where} is the first value that is not finite", None
        sizes = {name: float(abs(gradient).max()) for name, gradient in gradients.items()}
        largest = max(sizes, key=sizes.__getitem__, default=None)
        return f"{OVERFLOW}; the largest gradient is that of {largest!r}", None


def is_lazy(parameter: Any) -> bool:
    layer = parameter._layer
    return isinstance(layer, Dense | Embedding) and layer.lazy and not parameter._is_bias


def mean(loss: float, weight: float) -> float:
    return loss / weight if weight else 0.0


def _nonzero(weight: Any) -> Any:
    """With no weight at all, as when every label is ignored, the loss and its gradient are 0."""
    return np.where(weight > 0, weight, 1)
