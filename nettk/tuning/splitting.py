"""Sets aside some of a user's data, so that trials are judged on samples that they have not trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.arrays import as_array, is_named
from ..data.columns import Column
from ..data.order import permutation
from ..data.ragged import is_ragged
from ..data.sparse import is_sparse
from ..model.validation import finite_rows

FOLDS = 5  # of which one is held out
MOST_HELD = 4096  # samples, which are scored after every trial
MOST_BYTES = 2**30  # of larger data only a random part is copied


def split_samples(data: Sequence[Any], columns: Sequence[Column], may_skip: bool) -> tuple[Any, list[Any]]:
    """(x, y, sample_weight) to train on, and a list with one such batch to score. `columns` are the same data.

    Rows that training `may_skip` are never held out.
    """
    rows = permutation(count := len(columns[0]), 0)
    rows = rows[: max(FOLDS, MOST_BYTES // max(1, sum(column.row_bytes for column in columns)))]
    usable = rows
    for _, is_finite in finite_rows(columns) if may_skip else ():
        usable = usable[is_finite[usable]]
    held = np.sort(usable[: min(len(rows) // FOLDS, MOST_HELD)])
    if not len(held):
        raise ValueError(f"of {count} samples, none can be held out to judge by; give validation=")
    kept = np.setdiff1d(rows, held)
    return [_taken(part, kept) for part in data], [tuple(_taken(part, held) for part in data)]


def split_batches(batches: list[Any]) -> tuple[list[Any], list[Any]]:
    if len(batches) < 2:
        raise ValueError("it takes two batches to hold one out to judge by; give validation=, or x and y")
    held = range(0, len(batches), FOLDS)
    return [batch for k, batch in enumerate(batches) if k not in held], [batches[k] for k in held]


def _taken(values: Any, rows: np.ndarray) -> Any:
    if is_named(values):
        return {name: _taken(part, rows) for name, part in values.items()}
    if is_sparse(values):
        return values.tocsr()[rows]
    if is_ragged(values):
        return list(map(list(values).__getitem__, rows))
    return None if values is None else as_array(values, "x")[rows]
