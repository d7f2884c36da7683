"""Forward and backward passes that a user asks for directly, with no trainer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.compiler import Array, Program
from solvers.compiler.backend import is_on_gpu

from ..data.batch import Batch, BatchShape
from ..data.columns import Column, numbers, same_lengths
from ..data.sparse import SparseColumn
from ..layers.layer import trace_chain, trace_output
from ..model.model import Model
from .diagnosis import diagnose
from .step import Counters, PlannedStep
from .sums import mean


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

    def forward(self, x: Column, path: str | None) -> Array:
        """The outputs of the net or of one layer. No statistic moves, and the next `backward` has this dropout."""
        _require_dense(x)
        same_lengths(x=x)
        model, step, shape = self.model, self.step, BatchShape.of([x], 0, len(x))

        def make() -> tuple[Batch, Array, Program]:
            batch, (plan, counters, _) = Batch(model.backend, shape), step.new_plan()
            y = trace_output(model.chain, batch.tensors(plan)[0], step.new_pass(plan, counters), path)
            plan.assign((plan.array(result := model.backend.zeros(y.shape, model.dtype)), y))
            return batch, result, model.backend.program(plan.compile())

        batch, result, program = step.plans.get_or_make(("forward", shape, path), make, 2 * shape.bytes)
        model.awaits_backward = self._run(batch, [x], program, model.draws)
        return self._returned(result, x)

    def of_loss(self, columns: Sequence[Column]) -> float:
        """Fill the gradients of the net's own loss, and return that loss."""
        batch, segment = self.step.gradients(BatchShape.of(columns, 0, len(columns[0])))
        if not self._run(batch, columns, self.step.program(segment, self.step.commit), self.model.draws):
            where, row = diagnose(self.step, batch, self.model.draws)
            raise NonFiniteError(
                where + ("" if row is None else f" in row {row}") + "; no statistic was changed"
            )
        return mean(*self.step.get_totals()[:2])

    def of_outputs(self, x: Column, output_grad: Any) -> Array:
        """Fill the gradients from that of the outputs, and return the gradient of x."""
        _require_dense(x)
        model, step = self.model, self.step
        dy = Column(numbers(output_grad, "output_grad"), model.output_shape, model.dtype)
        if dy.source.shape != (wanted := (len(x), *dy.shape)):
            raise ValueError(f"output_grad has shape {dy.source.shape}, but the outputs have {wanted}")
        same_lengths(x=x, output_grad=dy)
        shape = BatchShape.of([x, dy], 0, len(x))

        def make() -> tuple[Batch, Array, Program]:
            batch, (plan, counters, totals) = Batch(model.backend, shape), step.new_plan()
            dx, y = (model.backend.zeros(array.shape, model.dtype) for array in batch.arrays)
            run = step.new_pass(plan, counters)
            run.needs_gradient = True
            inputs, gradient = batch.tensors(plan)
            outputs, backward = trace_chain(model.chain, inputs, run)
            plan.assign((plan.array(y), outputs))
            plan.assign((plan.array(dx), backward(gradient)))
            plan.assign((totals.loss, 0), (totals.probe, sum((plan.array(a) * 0).sum() for a in (y, dx))))
            return batch, dx, model.backend.program(plan.compile(), step.commit)

        batch, dx, program = step.plans.get_or_make(("backward", shape), make, 2 * shape.bytes)
        if not self._run(batch, [x, dy], program, model.draws - model.awaits_backward):
            raise NonFiniteError(
                "an output or a gradient is not finite; look for NaN in x, output_grad or the weights"
            )
        return self._returned(dx, x)

    def _run(self, batch: Batch, columns: Sequence[Column], program: Program, draw: int) -> bool:
        """Whether all was finite. Only then do the statistics move, if the program commits."""
        batch.load([column.read(0, batch.size) for column in columns])
        self.model.claim_gradients(None)
        self.step.set_counters(Counters(drawn=draw))
        program(1)
        if self.step.get_counters().failed:
            return False
        self.model.draws, self.model.awaits_backward = draw + 1, False
        for name, parameter in self.model.parameters.items():
            if name not in self.step.parameters:
                parameter.grad = 0
        return True

    def _returned(self, array: Array, x: Column) -> Array:
        backend = self.model.backend
        return backend.copy_of(array) if is_on_gpu(x.source) else np.array(backend.read(array))


def _require_dense(x: Column) -> None:
    if isinstance(x, SparseColumn):
        raise TypeError(
            "backward returns the gradient of x, which is dense; pass x.toarray(), or use compute_gradients"
        )
