"""Sets aside some of a user's data, so that trials are judged on samples that they have not trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.arrays import as_array, is_named
from ..data.columns import WEIGHTS, Column, Role, Y
from ..data.order import permutation
from ..data.ragged import is_ragged
from ..data.sparse import SparseColumn, is_sparse

FOLDS = 5  # of which one is held out
MOST_HELD = 4096  # samples, which are scored after every trial
MOST_BYTES = 2**30  # of larger data only a random part is copied


def split_samples(data: Sequence[Any], columns: Sequence[Column], may_skip: bool) -> tuple[Any, list[Any]]:
    """(x, y, sample_weight) to train on, and a list with one such batch to score. `columns` are the same data.

    Rows that training `may_skip` are never held out.
    """
    rows = permutation(count := len(columns[0]), 0)
    rows = rows[: max(FOLDS, MOST_BYTES // max(1, sum(column.row_bytes for column in columns)))]
    usable = rows[_finite_rows(columns)[rows]] if may_skip else rows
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


def _finite_rows(columns: Sequence[Column]) -> np.ndarray:
    """Those that can be scored. In an array of targets, one of weight 0 may be missing."""
    weights = {Role(Y, x.role.name): x for x in columns if x.role.kind == WEIGHTS and type(x) is Column}
    flags = np.ones(len(columns[0]), bool)
    for column in (x for x in columns if not isinstance(x, SparseColumn)):
        stop = 0
        for rows in column.pieces():
            start, stop, is_sound = stop, stop + len(rows), np.isfinite(rows)
            if column.role in weights and type(column) is Column and not is_sound.all():
                is_sound |= (np.isnan(rows).T & (weights[column.role].read(start, stop).T == 0)).T
            flags[start:stop] &= is_sound.reshape(len(rows), -1).all(1)
    return flags


def _taken(values: Any, rows: np.ndarray) -> Any:
    if is_named(values):
        return {name: _taken(part, rows) for name, part in values.items()}
    if is_sparse(values):
        return values.tocsr()[rows]
    if is_ragged(values):
        return list(map(list(values).__getitem__, rows))
    return None if values is None else as_array(values, "x")[rows]
