"""Finds out, by trying it, whether a loss wants outputs as large as its targets."""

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
    factors, backend = (1, 1 / 4, 4), backend if overrides(type(loss), "forward") else backend_for("numpy")
    plan, losses = Plan(backend, np.float64), backend.zeros((len(factors),), np.float64)
    with suppress(Exception), np.errstate(all="ignore"):  # a user's loss may refuse such outputs
        targets = plan.full((2, *loss.target_shape(shape)), size).stored()
        for k, factor in enumerate(factors):
            outputs = plan.full((2, *shape), size * factor).stored()
            plan.assign((plan.array(losses)[k], trace_loss(loss, outputs, targets).losses.sum()))
        backend.program(plan.compile())(1)
    matched, *others = backend.read(losses).tolist()
    return all(matched < other for other in others)
