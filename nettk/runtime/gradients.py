"""Forward and backward passes that a user asks for directly, with no trainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.compiler import Array, Program
from solvers.compiler.backend import is_on_gpu

from ..data.batch import Batch, BatchShape, Source
from ..data.columns import OUTPUT_GRAD, Column, Role, same_lengths
from ..data.sparse import SparseColumn
from ..model.model import Model
from ..model.samples import unpadded
from .diagnosis import diagnose
from .step import Counters, PlannedStep
from .tape import Tape, kept


class TrainingPasses:
    """A model's passes in training mode. They write each `.grad`, and update nothing but statistics."""

    def __init__(self, model: Model) -> None:
        self.model = model
        wanted = {
            f"{path}.{name}": parameter
            for path, layer in model.layers.items()
            for name, parameter in layer.params.items()
            if not layer.frozen
        }
        self.step = PlannedStep(model, wanted, model.seed)

    def forward(self, columns: Sequence[Column], ends: tuple[int, ...]) -> list[Any]:
        """The outputs of these nodes. No statistic or gradient moves, and `backward` on this x has this dropout."""
        same_lengths(columns)
        model, step, shape = self.model, self.step, BatchShape.of(columns, 0, len(columns[0]))

        def make() -> tuple[Batch, list[Array], Program, bool]:
            batch, (plan, counters, _) = Batch(model.backend, shape), step.new_plan()
            tape = Tape(model, batch.tensors(plan), run := step.new_pass(plan, counters, model.seed))
            results = [kept(tape.output(end)) for end in ends]
            return batch, results, model.backend.program(plan.compile()), run.is_random

        key, draw = ("forward", shape, ends), model.draws.count
        batch, results, program, is_random = step.plans.get_or_make(key, make, 2 * shape.bytes)
        self._run(batch, columns, program, draw)
        model.draws.note_forward_only(draw, columns, is_random)
        return [self._returned(result, end, columns) for result, end in zip(results, ends, strict=True)]

    def of_loss(self, columns: Sequence[Column]) -> float:
        """Fill the gradients of the net's own loss, and return that loss."""
        step, draw = self.step, self.model.draws.count
        batch, segment = step.gradients(BatchShape.of(columns, 0, len(columns[0])))
        if not self._fill(batch, columns, step.program(segment, step.commit), draw):
            where, row = diagnose(step, batch, draw)
            place = "" if row is None else f" in row {row}"
            raise NonFiniteError(f"{where}{place}; no statistic was changed")
        return step.loss_of(step.get_totals())

    def of_outputs(self, columns: Sequence[Column]) -> list[Any]:
        """Fill the gradients from those of the outputs, and return each input's."""
        if any(isinstance(column, SparseColumn) for column in columns):
            raise TypeError(
                "backward returns the gradient of x, which is dense; pass x.toarray(), or use compute_gradients"
            )
        model, step, shape = self.model, self.step, BatchShape.of(columns, 0, len(columns[0]))

        def make() -> tuple[Batch, list[Array], Program]:
            batch, (plan, counters, totals) = Batch(model.backend, shape), step.new_plan()
            run, tensors = step.new_pass(plan, counters, model.seed), batch.tensors(plan)
            run.needs_gradient = True
            tape, inputs = Tape(model, tensors, run), range(len(model.inputs))
            outputs = [kept(tape.output(end)) for end in model.ends.values()]
            found = tape.backward((end, tensors[Role(OUTPUT_GRAD, name)]) for name, end in model.ends.items())
            dx = [kept(found.get(k, plan.full(tape.values[k].shape, 0))) for k in inputs]
            plan.assign((plan.array(step.totals), 0))
            plan.assign((totals[0].probe, sum((plan.array(x) * 0).sum() for x in (*outputs, *dx))))
            return batch, dx, model.backend.program(plan.compile(), step.commit)

        batch, dx, program = step.plans.get_or_make(("backward", shape), make, 2 * shape.bytes)
        draw = model.draws.of_forward_pass(columns)
        if not self._fill(batch, columns, program, model.draws.for_backward if draw is None else draw):
            raise NonFiniteError(
                "an output or a gradient is not finite; look for NaN in x, output_grad or the weights"
            )
        return [self._returned(array, number, columns) for number, array in enumerate(dx)]

    def _run(self, batch: Batch, columns: Sequence[Column], program: Program, draw: int) -> bool:
        """Whether all was finite. Only then do the statistics move, if the program commits."""
        Source.of(columns).fill(batch, 0)
        self.step.set_counters(Counters(drawn=draw))
        if is_finite := self.step.succeeds(program, 1):
            self.model.draws.note(draw)
        return is_finite

    def _fill(self, batch: Batch, columns: Sequence[Column], program: Program, draw: int) -> bool:
        """The same for a program that writes each `.grad`."""
        self.model.claim_gradients(None)
        is_finite = self._run(batch, columns, program, draw)
        for name, parameter in self.model.parameters.items():
            if is_finite and name not in self.step.parameters:
                parameter.grad = 0
        return is_finite

    def _returned(self, array: Array, node: int, columns: Sequence[Column]) -> Any:
        backend = self.model.backend
        copy = backend.copy_of(array) if is_on_gpu(columns[0].source) else np.array(backend.read(array))
        return unpadded(self.model, copy, node, columns)
