"""Checks data that is held out for scoring, which may come as a loader's batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from solvers.checks import prefixing

from ..data import arrays
from ..data.columns import WEIGHTS, Column, Role, X, Y
from ..data.loaders import gathered, is_loader
from ..data.sparse import SparseColumn
from .model import Model
from .samples import Samples, is_data, labelled, takes_targets


def held_out(model: Model, validation: Any, after: Samples | None = None) -> tuple[list[Any], list[Samples]]:
    """Validation data as a loader's batches, and as checked samples. Batches are joined if that changes no score."""
    known = after or Samples([], model.classes, model.column_names)
    seen, needs_y = dict(known.column_names), takes_targets(model)

    def look(x: Any, y: Any = None) -> None:
        for kind, part in (X, x), (Y, y):
            for name, values in part.items() if arrays.is_named(part) else [("", part)]:
                if names := arrays.column_names(values):
                    arrays.check_columns(names, seen.setdefault(Role(kind, name), names), kind)

    if is_data(model, validation, None):
        batches = [(validation,)]
    elif is_loader(validation, needs_y):
        batches = gathered(validation, look, needs_y, may_join=not model.comparing_loss)
        if not batches and isinstance(validation, Iterator):
            raise ValueError(
                "validation has no batches; an iterator can be gone through only once, so make a list"
            )
    else:
        batches = [tuple(validation)] if isinstance(validation, tuple | list) else []
    if not (batches and 1 + needs_y <= len(batches[0]) <= 3):
        is_share = isinstance(validation, float)
        advice = "; hold the samples out yourself, as train_test_split does" if is_share else ""
        raise TypeError(
            f"validation must be (x, y) or (x, y, sample_weight), or a loader of such batches{advice}"
        )
    checked = []
    with prefixing("validation"):
        for x, y, weights in ([*batch, None, None][:3] for batch in batches):
            known = labelled(model, x, y, weights, known)
            _refuse_non_finite(known.columns)
            checked.append(known._replace(column_names=known.column_names | seen))
    return batches, checked


def finite_rows(data: Sequence[Column]) -> Iterator[tuple[Role, np.ndarray]]:
    """For each dense column, which of its rows can be scored. A target of weight 0 may be missing."""
    weights = {Role(Y, x.role.name): x for x in data if x.role.kind == WEIGHTS and type(x) is Column}
    for column in (x for x in data if not isinstance(x, SparseColumn)):
        flags, stop = np.ones(len(column), bool), 0
        for rows in column.pieces():
            start, stop, is_sound = stop, stop + len(rows), np.isfinite(rows)
            if column.role in weights and type(column) is Column and not is_sound.all():
                is_sound |= (np.isnan(rows).T & (weights[column.role].read(start, stop).T == 0)).T
            flags[start:stop] = is_sound.reshape(len(rows), -1).all(1)
        yield column.role, flags


def _refuse_non_finite(data: Sequence[Column]) -> None:
    """One NaN would make every epoch's score NaN, and early stopping blind."""
    for role, is_finite in finite_rows(data):
        if not is_finite.all():
            raise ValueError(f"{role} is not finite in row {is_finite.argmin()}; drop or fill it")
