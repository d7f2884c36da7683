"""A training step, planned once: it computes, checks, then commits.

Its `gradients` and its `commit` are separate segments, so that accumulation, replicas and L-BFGS fit
between them. Nothing that lasts is written before the check. A failed check sets a sticky flag in device
memory, behind which every later kernel does nothing, so the host need not wait to see it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from solvers import Parameter
from solvers.compiler import Array, Plan, Program, Segment, Tensor
from solvers.compiler.tracer import planning
from solvers.update import Rows, Update, is_elementwise, scaled

from ..data.batch import Batch, BatchShape
from ..data.columns import OUTPUT_GRAD, Role, X
from ..data.recent import PlanCache
from ..data.sparse import SparseTensor
from ..layers.parameters import LayerParameter
from ..layers.passes import Pass, Statistic, Watch
from ..layers.row_gradient import RowGradient
from ..losses.weighting import Sums
from ..model.mistakes import warn_of_mistakes
from ..model.model import Model
from .gradient_store import GradientStore
from .outer_product import OuterProduct
from .sums import mean, overall
from .tape import Tape

LONGEST_REPLAY = 4096  # updates between two looks from the host

Clips = Sequence[tuple[Sequence[int], float]]  # parameters' numbers, and the bound on their norm
Products = Mapping[Parameter, OuterProduct]  # the gradients that are kept as factors


class Counters(NamedTuple):
    """A step's counts. They are kept on the device, where kernels advance them."""

    failed: Any = 0
    done: Any = 0  # updates since the host last set these
    pending: Any = 0  # batches in the update under way
    drawn: Any = 0  # batches ever, which seeds dropout
    first_sample: Any = 0  # this batch's place in the one that all replicas share


class Totals(NamedTuple):
    """One head's sums over the batches of one update. Only named heads count their hits."""

    loss: Any
    weight: Any
    probe: Any  # 0 times every input, which is NaN if any of them is not finite
    last_loss: Any  # of the latest batch alone
    last_weight: Any
    hits: Any = None
    counted: Any = None


@dataclass
class PlannedStep:
    """The plans of one training step, for batches of any shape, and the device memory that they share."""

    model: Model
    parameters: Mapping[str, LayerParameter]  # those whose gradients are wanted, by full name
    seed: int
    update: Update | None = None  # of the same parameters, in the same order
    clips: Clips = ()
    loss_scale: float = 1.0
    # If an update spans several batches its weight is not known in time, so gradients are divided by this.
    nominal_weight: float | None = None
    batches: int = 1  # to an update, at most
    gradient_factor: float = 1.0  # unlike `loss_scale`, it is not divided out again
    lanes: Sequence[int] = (0,)  # each parameter's column of `factors`
    afterwards: Callable[[Plan], None] | None = None  # adds what is to follow each update
    is_private: bool = False  # whether it has gradients of its own, in place of each `.grad`

    def __post_init__(self) -> None:
        backend = self.backend = self.model.backend
        if not self.model.heads:  # only now is it plain that none are to come
            warn_of_mistakes(self.model.wiring, {})
        dtype, count = self.model.dtype, max(1, len(self.parameters))
        self.counters = backend.zeros((len(Counters._fields),), np.int64)
        self.heads = list(self.model.ends)
        self._width = len(Totals._fields) - 2 * ("" in self.heads)
        self.totals = backend.zeros((len(self.heads) * self._width,), dtype)
        self.samples = backend.zeros((), dtype)  # in the update under way
        # The factors on the rates have a row for each update of a replay, and a column for each schedule.
        self.factors = backend.zeros((LONGEST_REPLAY, max(self.lanes) + 1), np.float64)
        self.losses = backend.zeros((LONGEST_REPLAY, len(self.totals)), dtype)  # each one's totals
        self.figures = backend.zeros((3, count), dtype)  # each parameter's Σg², Σw² and Σ(change)²
        self._squares = backend.zeros((count,), dtype)  # Σg², until it has passed the check
        self.statistics = {
            (path, name): Statistic(buffer, backend.zeros_like(buffer))
            for path, layer in self.model.layers.items()
            for name, buffer in layer.buffers.items()
            if not layer.frozen
        }
        wanted = list(self.parameters.values())
        shares = len(self.heads) if self.nominal_weight else 1
        is_lazy = bool(self.update)
        self.store = GradientStore(self.model, wanted, self.batches, shares, is_lazy, self.is_private)
        self.plans = PlanCache()
        self.resets = 0  # how often the host has set the counters
        self._products: Products = {}  # of the latest shape to be asked for
        self._commits: dict[object, Segment] = {}

    def set_update(self, update: Update | None, clips: Clips) -> None:
        """Give the same parameters other solvers or bounds. The gradients and their plans stay."""
        self.update, self.clips = update, clips
        self._commits.clear()

    def set_counters(self, counters: Counters) -> None:
        self.backend.write(self.counters, np.array(counters, np.int64))
        self.resets += 1

    def get_counters(self) -> Counters:
        """Read the counters, which waits for the device."""
        return Counters(*self.backend.read(self.counters).tolist())

    def succeeds(self, program: Program, times: int) -> bool:
        """Run one of its programs, and wait to learn whether every check was passed."""
        program(times)
        return not self.backend.read(self.counters).item(0)  # `failed`

    def new_plan(self) -> tuple[Plan, Counters, list[Totals]]:
        """An empty plan, with the step's counters and totals as its tensors."""
        plan = Plan(self.backend, self.model.dtype)
        counters, totals = plan.array(self.counters), plan.array(self.totals)
        rows = self.by_head(np.arange(len(totals))).tolist()
        heads = [Totals(*(totals[k] for k in row)) for row in rows]
        return plan, Counters(*(counters[k] for k in range(len(counters)))), heads

    def get_totals(self) -> list[float]:
        return self.backend.read(self.totals).tolist()

    def by_head(self, totals: np.ndarray) -> np.ndarray:
        """One update's totals, or a table of them, with an axis for the heads."""
        return totals.reshape(*totals.shape[:-1], len(self.heads), self._width)

    def loss_of(self, totals: Sequence[float], is_latest: bool = False) -> float:
        """The net's loss over the update, or on its latest batch."""
        first = 3 if is_latest else 0  # where `Totals` has last_loss, or loss
        if "" in self.heads:
            return mean(*totals[first : first + 2])
        return overall(self.model.loss_weights, self.by_head(np.array(totals))[:, first:])[0].item()

    def gradient_of(self, parameter: LayerParameter) -> Array:
        """The parameter's gradient at the latest update, in its own shape even if it is lazy."""
        if isinstance(target := self.store.targets[parameter], RowGradient):
            return target.in_full(self.backend, parameter.value.shape)
        return parameter.grad

    def program(self, *segments: Segment) -> Program:
        return self.plans.program(self.backend, segments)

    def is_planned(self, shape: BatchShape) -> bool:
        return bool(self.plans.get((shape, self.store.capacity)))

    def gradients(self, shape: BatchShape, continues: bool = False) -> tuple[Batch, Segment]:
        """A batch of this shape, and the segment that adds its gradients and totals to the update's.

        From now on `commit` and `write_out` are those that follow this segment.
        """

        def make() -> tuple[Batch, Segment, Products]:
            batch = Batch(self.backend, shape)
            plan, products = self.trace_gradients(batch) if shape.size else (self._trace_nothing(), {})
            return batch, plan.compile(), products

        if self.store.reserve(self.store.capacity_for(shape), continues):
            self.plans.clear()
            self._commits.clear()
        key = shape, self.store.capacity
        batch, segment, self._products = self.plans.get(key) or self.plans.get_or_make(key, make, shape.bytes)
        return batch, segment

    def new_pass(self, plan: Plan, counters: Counters, seed: int) -> Pass:
        # The seed is read from memory, so that a run with another one needs no kernels of its own.
        words = plan.constant(np.array([seed % 2**32, (seed >> 32) % 2**32]))
        entropy = (words[0], words[1], counters.drawn)
        pending = counters.pending if self.batches > 1 else None
        wanted = self.store.shares[0]
        return Pass(plan, True, wanted, self.statistics, entropy, counters.first_sample, pending)

    def trace_gradients(self, batch: Batch, watch: Watch | None = None) -> tuple[Plan, Products]:
        """A batch with an `output_grad` has no loss, and the dropout of the net's own forward passes."""
        (plan, counters, totals), model = self.new_plan(), self.model
        tensors, is_given = batch.tensors(plan), batch.shape.has(OUTPUT_GRAD)
        with plan.unless(counters.failed):
            inputs = [x for role, x in tensors.items() if role.kind == X and not isinstance(x, SparseTensor)]
            probe = sum((x * 0).sum() for x in inputs if x.dtype.kind == "f")
            run = self.new_pass(plan, counters, model.seed if is_given else self.seed)
            run.watch = watch or run.watch
            run.factors = {} if self._sums_early and self.loss_scale == 1 and not watch else None
            tape = Tape(model, tensors, run)
            if is_given:
                heads = [Sums(0, 0, 0, 0, tensors[Role(OUTPUT_GRAD, path)].__mul__) for path in self.heads]
                probe += sum((tape.output(end) * 0).sum() for end in model.ends.values())
            else:
                heads = [tape.sums(path, counts_hits=bool(path)) for path in self.heads]
            seeds = []
            for number, (end, sums) in enumerate(zip(model.ends.values(), heads, strict=True)):
                scale = self.loss_scale * (1 if is_given else self.gradient_factor)
                factor = scale / (self.nominal_weight or _nonzero(sums.weight))
                if model.loss_weights and not is_given:
                    factor = factor * plan.array(model.loss_weights.on(self.backend, model.dtype))[number]
                seeds.append((end, sums.gradient(factor)))
            shares = self.store.shares
            for run.wanted, own in zip(shares, zip(seeds) if len(shares) > 1 else [seeds], strict=True):
                tape.backward(own)
            products = self.store.keep(run.factors or {})
            if self._sums_early:
                self._sum_squares(plan, products, 1 / self.loss_scale)
            self._tally(run, counters, totals, batch.size, probe, [sums[:4] for sums in heads])
        return plan, products

    def _trace_nothing(self) -> Plan:
        """The share of a replica for which no sample of a batch is left."""
        plan, counters, totals = self.new_plan()
        with plan.unless(counters.failed):
            run = self.new_pass(plan, counters, self.seed)
            for run.wanted in self.store.shares:
                run.end_backward()
            for committed, staged in (map(plan.array, pair) for pair in self.statistics.values()):
                plan.assign((staged, run.carried(staged, committed)))
            self._tally(run, counters, totals, 0, 0, [(0,) * 4] * len(totals))
        return plan

    def _tally(
        self,
        run: Pass,
        counters: Counters,
        totals: Sequence[Totals],
        size: int,
        probe: Any,
        heads: Sequence[Any],
    ) -> None:
        """End a batch: add its sums to the update's totals, and count it."""
        plan = run.plan
        added, latest = [(plan.array(self.samples), size)], []
        for own, (loss, weight, hits, counted) in zip(totals, heads, strict=True):
            added += [(own.loss, loss), (own.weight, weight), (own.probe, probe)]
            added += [] if own.hits is None else [(own.hits, hits), (own.counted, counted)]
            latest += [(own.last_loss, loss), (own.last_weight, weight)]
        plan.fence()
        plan.assign(*((old, run.carried(old) + new) for old, new in added), *latest)
        plan.assign((counters.drawn, counters.drawn + 1), (counters.pending, counters.pending + 1))

    @property
    def _sums_early(self) -> bool:
        """Whether the kernels that make the gradients may take the check's sums, while those are in the cache.

        The gradients must reach the commit unchanged. On a GPU it would only cost a launch.
        """
        return bool(self.update) and not self.nominal_weight and self.backend.lanes > 1

    def _gradients(self, plan: Plan) -> list[Tensor | Rows]:
        assert self.update
        gradients: list[Tensor | Rows] = []
        for trainee, (p, x) in zip(self.update.trainees, self.store.targets.items(), strict=True):
            if p not in self._products:
                gradients.append(x.rows(plan) if isinstance(x, RowGradient) else plan.array(x))
            elif is_elementwise(trainee):
                gradients.append(self._products[p].tensor(plan))
            else:  # a rule's own products want it laid out as the weight is
                gradients.append(self._products[p].tensor(plan).stored(like=plan.array(x)))
        return gradients

    def _sum_squares(self, plan: Plan, products: Products, scale: Tensor | float) -> None:
        for k, (p, x) in enumerate(self.store.targets.items()):
            if p in products:
                total = products[p].squares(plan)
            else:
                values = plan.array(x.gradient if isinstance(x, RowGradient) else x)
                total = (scaled(values, scale) ** 2).sum()
            plan.assign((plan.array(self._squares)[k], total))
            plan.fence()

    @property
    def commit(self) -> Segment:
        """Checks the update's gradients and, if all is finite, applies it."""
        return self._compiled(PlannedStep._trace_commit)

    @property
    def write_out(self) -> list[Segment]:
        """Writes the gradients that were kept as factors, if any were. It must run before the host looks at them."""
        return [self._compiled(PlannedStep._trace_write_out)] if self._products else []

    def _compiled(self, trace: Callable[[PlannedStep], Plan]) -> Segment:
        if (key := (trace, self.store.capacity, *self._products)) not in self._commits:
            with planning():
                self._commits[key] = trace(self).compile()
        return self._commits[key]

    def _trace_write_out(self) -> Plan:
        plan, targets = Plan(self.backend, self.model.dtype), self.store.targets
        for p, product in self._products.items():
            plan.assign((plan.array(targets[p]), product.tensor(plan)))
        return plan

    def _trace_commit(self) -> Plan:
        plan, counters, totals = self.new_plan()
        figures, squares = plan.array(self.figures), plan.array(self._squares)
        probes = plan.empty((1 + len(self.statistics),))
        with plan.unless(counters.failed):
            scale: Any = 1 / self.loss_scale
            if self.nominal_weight:
                factors: Any = [self.nominal_weight / _nonzero(head.weight) for head in totals]
                if len(factors) > 1:
                    self.store.add_up(plan, factors)
                else:
                    scale = (factors[0] / self.loss_scale).stored()
            plan.assign((probes[-1], sum((head.loss for head in totals), totals[0].probe)))
            if not self._sums_early:
                self._sum_squares(plan, {}, scale)
            for k, (_, staged) in enumerate(self.statistics.values()):
                plan.fence()
                plan.assign((probes[k], (plan.array(staged).astype(plan.dtype) * 0).sum()))
            plan.fence()
            if not self.parameters:
                plan.assign((squares, 0))
            plan.assign((counters.failed, ~np.isfinite(squares.sum() + probes.sum())))

            plan.assign((figures[0], squares))
            if self.update:
                factors = plan.array(self.factors).rows(counters.done).stored()
                self.update.trace(
                    plan,
                    [factors[lane] for lane in self.lanes],
                    self._gradients(plan),
                    self._clipped(scale, squares),
                    lambda k, *sums: plan.assign(*zip((figures[1, k], figures[2, k]), sums, strict=True)),
                    counters.failed,
                )
            for committed, staged in self.statistics.values():
                plan.assign((plan.array(committed), plan.array(staged)))
                plan.fence()
            if self.afterwards:
                self.afterwards(plan)
            plan.assign((plan.array(self.losses).rows(counters.done), plan.array(self.totals)))
            plan.assign((counters.done, counters.done + 1), (counters.pending, 0))
        return plan

    def _clipped(self, scale: Tensor | float, squares: Tensor) -> list[Tensor | float]:
        """The factor on each parameter's gradient: `scale`, and less where a norm is over its bound."""
        scales: list[Tensor | float] = [scale] * len(self.parameters)
        for members, bound in self.clips:
            norm = np.sqrt((squares * np.isin(np.arange(len(squares)), members).astype(float)).sum())
            clipped = (scale * np.minimum(bound / norm, 1)).stored()
            for k in members:
                scales[k] = clipped
        return scales


def _nonzero(weight: Any) -> Any:
    """With no weight at all, as when every label is ignored, the loss and its gradient are 0."""
    return np.where(weight > 0, weight, 1) if isinstance(weight, Tensor) else weight or 1
