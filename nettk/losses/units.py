"""Finds out, by trying it, what a loss makes of outputs and targets of given sizes."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from solvers.compiler import Backend, Plan, backend_for
from solvers.registry import overrides

from ..layers.layer import Shape
from .loss import Loss, trace_loss


def is_in_units_of_targets(loss: Loss, shape: Shape, size: float, backend: Backend) -> bool:
    """Whether, for targets that all have this size, outputs of that size lose less than much smaller or larger ones.

    That is so for any distance or quantile loss, and not where the outputs are logarithms or only directions.
    `shape` is that of one sample's outputs, and `backend` the one whose arrays a `forward` expects.
    """
    matched, *others = losses_at(loss, shape, (size, size / 4, size * 4), size, backend)
    return all(matched < other for other in others)


def losses_at(
    loss: Loss, shape: Shape, outputs: Sequence[float], target: float, backend: Backend
) -> list[float]:
    """The loss if all outputs are each of these numbers in turn, and all targets that one; or 0 if it is refused."""
    backend = backend if overrides(type(loss), "forward") else backend_for("numpy")
    plan, losses = Plan(backend, np.float64), backend.zeros((len(outputs),), np.float64)
    with suppress(Exception), np.errstate(all="ignore"):  # a user's loss may refuse such outputs
        targets = plan.full((2, *loss.target_shape(shape)), target).stored()
        for k, output in enumerate(outputs):
            terms = trace_loss(loss, plan.full((2, *shape), output).stored(), targets)
            plan.assign((plan.array(losses)[k], terms.losses.sum() / terms.weights.sum()))
        backend.program(plan.compile())(1)
    return backend.read(losses).tolist()
