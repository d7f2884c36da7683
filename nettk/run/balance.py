"""How evenly a classifier's labels are spread, judged from all of them."""

from collections.abc import Sequence
from itertools import repeat
from math import log2, prod

import numpy as np

from ..data.columns import WEIGHTS, Column, Y
from ..model.model import Model

LEAST_BALANCE = 1 / 32  # that of about one label in 300


def label_balance(model: Model, columns: Sequence[Column]) -> float:
    """The entropy in bits of whether a label is the commonest, or 1 if none has a majority.

    It is 1 too for all but a net with one label to a sample, whose loss treats its classes alike.
    """
    by_kind = {column.role.kind: column for column in columns}
    head, *others = model.heads.values()
    if others or not head.class_count or Y not in by_kind or prod(by_kind[Y].shape) > 1:
        return 1
    options = (getattr(head.loss, name, None) for name in ("class_weights", "ignore_label"))
    if any(x is not None for x in options) or np.any(getattr(head.loss, "pos_weight", 1) != 1):
        return 1
    counts = np.zeros(head.class_count)
    all_weights = by_kind[WEIGHTS].pieces() if WEIGHTS in by_kind else repeat(np.ones(1))
    for labels, weights in zip(by_kind[Y].pieces(), all_weights, strict=False):
        labels, weights = np.broadcast_arrays(labels.ravel(), weights.ravel())
        counts += np.bincount(np.rint(labels).astype(int).clip(0), weights, len(counts))
    share = counts.max() / (counts.sum() or 1)
    if share <= 0.5:
        return 1
    return max(-sum(x * log2(x) for x in (float(share), float(1 - share)) if x > 0), LEAST_BALANCE)
