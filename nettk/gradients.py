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
from .layers import Layer
from .sparse import SparseColumn
from .step import Counters, Step, mean

if TYPE_CHECKING:
    from .net import Net


def _step(net: Net) -> Step:
    def make() -> Step:
        return Step(net, {name: p for name, p in net.params.items() if not p._layer.frozen}, net.seed)

    return net._plans.get_or_make("step", make, 12)


def _run(net: Net, step: Step, batch: Batch, columns: Sequence[Column], program: Program, draw: int) -> bool:
    """Whether all was finite. Only then do the statistics move, if the program commits."""
    batch.load([column.read(0, batch.size) for column in columns])
    net._gradients_of = None
    step.set_counters(Counters(drawn=draw))
    program(1)
    if step.get_counters().failed:
        return False
    net._draws, net._is_shown = draw + 1, False
    for parameter in net.params.values():
        if parameter._layer.frozen:
            parameter.grad = 0
    return True


def _require_dense(x: Column) -> None:
    if isinstance(x, SparseColumn):
        raise TypeError(
            "backward returns the gradient of x, which is dense; pass x.toarray(), or use compute_gradients"
        )


def _returned(net: Net, array: Array, x: Column) -> Array:
    return net._backend.copy_of(array) if is_on_gpu(x.source) else np.array(net._backend.read(array))


def forward(net: Net, x: Column, layer: Layer | None) -> Array:
    """The outputs in training mode, of the net or of one layer. No statistic moves."""
    _require_dense(x)
    same_lengths(x=x)
    step, backend = _step(net), net._backend

    def make() -> tuple[Batch, Array, Program]:
        batch, (plan, counters, _) = Batch(backend, len(x), [x]), step.new_plan()
        y = step.new_pass(plan, counters).output(net.layers, batch.tensors(plan)[0], layer)
        plan.assign((plan.array(result := backend.zeros(y.shape, net.dtype)), y))
        return batch, result, backend.program(plan.compile())

    batch, result, program = step.plans.get_or_make(("forward", len(x), layer), make)
    net._is_shown = _run(net, step, batch, [x], program, net._draws)
    return _returned(net, result, x)


def of_loss(net: Net, columns: Sequence[Column]) -> float:
    step = _step(net)
    batch, segment = step.gradients(len(columns[0]), columns, columns[0].capacity(0, len(columns[0])))
    program = step.plans.get_or_make(batch, lambda: net._backend.program(segment, step.commit))
    if not _run(net, step, batch, columns, program, net._draws):
        where, row = step.culprit(batch, net._draws)
        raise NonFiniteError(where + ("" if row is None else f" in row {row}") + "; no statistic was changed")
    return mean(*step.get_totals()[:2])


def of_outputs(net: Net, x: Column, output_grad: Any) -> Array:
    """The gradient of x."""
    _require_dense(x)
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
    if not _run(net, step, batch, [x, dy], program, net._draws - net._is_shown):
        raise NonFiniteError(
            "an output or a gradient is not finite; look for NaN in x, output_grad or the weights"
        )
    return _returned(net, results[1], x)
