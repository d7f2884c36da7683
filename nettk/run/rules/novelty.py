"""How new its data is to a net that has been trained before, judged from one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...data.batch import Batch
from ...data.columns import LENGTHS, WEIGHTS, Y
from ...losses.trials import is_in_units_of_targets, losses_at
from ...model.model import Model
from .reach import FEWEST_SAMPLES


def novelty(
    model: Model, batch: Batch, loss: float | None, classes: int, gathered: Callable[[Any], list[Any]]
) -> float | None:
    """A batch's loss over that of a guess that ignores the inputs, as a power of 2; or None if that cannot be told.

    `classes` is 0 for any net but a classifier. `gathered` collects a value from every replica, so that they agree.
    """
    fields = {role.kind: array for role, array in batch.by_role.items()}
    if loss is None or len(model.heads) != 1 or Y not in fields or (LENGTHS in fields and not classes):
        return None
    ((name, head),) = model.heads.items()
    targets = batch.backend.read(fields[Y])
    if WEIGHTS in fields:  # a target of weight 0 may hold anything
        targets = targets[(weights := batch.backend.read(fields[WEIGHTS])).all(tuple(range(1, weights.ndim)))]
    targets = np.concatenate(gathered(targets))
    if len(targets) < FEWEST_SAMPLES:
        return None
    shape, backend = model.wiring.shape_of(head.node), model.backend
    zeros = np.zeros(
        head.loss.target_shape(shape), np.int64 if classes and head.loss.integer_targets else float
    )

    def loss_of_zeros(target: np.ndarray) -> float:
        return losses_at(head.loss, shape, [0], target, backend)[0]

    if not classes:
        spread = np.sqrt(targets.var(0, dtype=float).mean())
        is_distance = is_in_units_of_targets(head.loss, shape, spread, backend)
        guess = loss_of_zeros(zeros + spread) if is_distance else 0
    elif guess := loss_of_zeros(zeros):
        guess *= _balance(targets)
    else:  # its targets are distributions, which cannot be all zeros
        labels = targets.argmax(-1 if targets.shape[-1] == classes else 1)
        guess = loss_of_zeros(np.full(shape, 1 / classes)) * _balance(labels)
    guess *= model.loss_weights.get(name, 1)
    return 2.0 ** round(np.log2(max(loss / guess, 1e-3))) if 0 < guess < np.inf and loss >= 0 else None


def _balance(labels: np.ndarray) -> float:
    """The labels' entropy, as a share of what it would be if those that occur were equally common."""
    shares = np.unique(labels, return_counts=True)[1] / labels.size
    return float(-shares @ np.log(shares) / np.log(max(len(shares), 2)))
