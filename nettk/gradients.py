"""Forward and backward passes that a user asks for directly, with no trainer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers import NonFiniteError
from solvers.kernels import Array, Program
from solvers.kernels.backend import is_on_gpu

from .batch import Batch
from .data import Column, numbers, same_lengths
from .sparse import SparseColumn
from .step import Counters, Step, mean

if TYPE_CHECKING:
    from .net import Net


def _step(net: Net) -> Step:
    def make() -> Step:
        return Step(net, {name: p for name, p in net.params.items() if not p._layer.frozen}, net.seed)

    return net._plans.get_or_make("step", make, 12)


def _run(net: Net, step: Step, batch: Batch, columns: Sequence[Column], program: Program) -> bool:
    """Whether all was finite. Only then do the statistics move."""
    batch.load([column.read(0, batch.size) for column in columns])
    net._gradients_of = None
    step.set_counters(Counters(drawn=net._draws))
    program(1)
    if step.get_counters().failed:
        return False
    net._draws += 1
    for parameter in net.params.values():
        if parameter._layer.frozen:
            parameter.grad = 0
    return True


def of_loss(net: Net, columns: Sequence[Column]) -> float:
    step = _step(net)
    batch, segment = step.gradients(len(columns[0]), columns, columns[0].capacity(0, len(columns[0])))
    program = step.plans.get_or_make(batch, lambda: net._backend.program(segment, step.commit))
    if not _run(net, step, batch, columns, program):
        where, row = step.culprit(batch, net._draws)
        raise NonFiniteError(where + ("" if row is None else f" in row {row}") + "; no statistic was changed")
    return mean(*step.get_totals()[:2])


def of_outputs(net: Net, x: Column, output_grad: Any) -> tuple[Array, Array]:
    """The outputs in training mode, and the gradient of x."""
    if isinstance(x, SparseColumn):
        raise TypeError(
            "backward returns the gradient of x, which is dense; pass x.toarray(), or use compute_gradients"
        )
    dy = Column(numbers(output_grad, "output_grad"), net.output_shape, net.dtype)
    if dy.source.shape != (len(x), *dy.shape):
        raise ValueError(
            f"output_grad has shape {dy.source.shape}, but the outputs have {(len(x), *dy.shape)}"
        )
    same_lengths(x=x, output_grad=dy)
    step, backend = _step(net), net._backend

    def make() -> tuple[Batch, list[Array], Program]:
        batch, (plan, counters, totals) = Batch(backend, len(x), [x, dy]), step.new_plan()
        results = [backend.zeros(array.shape, net.dtype) for array in reversed(batch.arrays)]
        run = step.new_pass(plan, counters)
        run.needs_gradient = True
        inputs, gradient = batch.tensors(plan)
        outputs, backward = run.chain(net.layers, inputs)
        plan.assign((plan.array(results[0]), outputs))
        plan.assign((plan.array(results[1]), backward(gradient)))
        plan.assign((totals.loss, 0), (totals.taint, sum((plan.array(array) * 0).sum() for array in results)))
        return batch, results, backend.program(plan.compile(), step.commit)

    batch, results, program = step.plans.get_or_make(("backward", len(x)), make)
    if not _run(net, step, batch, [x, dy], program):
        raise NonFiniteError(
            "an output or a gradient is not finite; look for NaN in x, output_grad or the weights"
        )
    y, dx = (
        backend.copy_of(array) if is_on_gpu(x.source) else np.array(backend.read(array)) for array in results
    )
    return y, dx
