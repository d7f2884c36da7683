"""How evenly a classifier's labels are spread, judged from all of them."""

from collections import Counter
from collections.abc import Sequence
from math import log2, prod

import numpy as np

from ...data.columns import WEIGHTS, Column, Y
from ...model.model import Model

LEAST_BALANCE = 1 / 32  # that of about one label in 300


def label_balance(model: Model, columns: Sequence[Column]) -> float:
    """The entropy in bits of whether a label is the commonest, among those that count.

    It is 1 if no label has a majority, and for any net but a classifier with one label to a sample.
    """
    by_kind = {column.role.kind: column for column in columns}
    head, *others = model.heads.values()
    if others or not (classes := model.classes_of(head)) or Y not in by_kind:
        return 1
    is_soft = getattr(head.loss, "soft_labels", False)
    if prod(by_kind[Y].shape) > (classes if is_soft else 1):
        return 1
    counts, ignored = Counter[float](), getattr(head.loss, "ignore_label", None)
    start = 0
    for labels in by_kind[Y].pieces():
        rows = start, (start := start + len(labels))
        weights = by_kind[WEIGHTS].read(*rows) if WEIGHTS in by_kind else np.ones(1)
        labels = labels.reshape(len(labels), -1).argmax(1) if is_soft else labels
        counted = np.rint(labels.ravel()[(weights.ravel() > 0) & (labels.ravel() != ignored)])
        counts.update(dict(zip(*np.unique(counted, return_counts=True), strict=True)))
    if (share := float(max(counts.values(), default=0) / (counts.total() or 1))) <= 0.5:
        return 1
    return max(-sum(x * log2(x) for x in (share, 1 - share) if x), LEAST_BALANCE)
