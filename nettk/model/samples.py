"""Checks a user's data against a model, before anything is changed."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..data import columns, sparse
from ..data.columns import Column, Names, Shape
from ..data.loaders import is_loader, joined
from ..layers.axes import FeaturesLast, marked_like
from ..losses.loss import Classes
from .model import Model


class Samples(NamedTuple):
    """Checked data, and what a model that trains on it learns of its labels and columns."""

    columns: list[Column]  # x, y and any weights
    classes: Classes
    features: Names

    def teach(self, model: Model) -> list[Column]:
        model.classes, model.features = self.classes, self.features
        return self.columns


def inputs(model: Model, x: Any, after: Samples | None = None) -> Column:
    """Every x comes through here, so this is where a frame's columns are checked."""
    if sparse.is_sparse(x):
        model.wiring.require_sparse_readers()
        return sparse.samples(x, model.input_shape, model.dtype)
    columns.check_columns(columns.column_names(x), (after or model).features)
    return columns.samples(x, model.input_shape, model.dtype, model.wiring.index_count)


def unaugmented(model: Model, x: Any, y: Any, sample_weight: Any = None) -> Samples:
    """Like `labelled`, for samples that `augment` may bring to the net's size, with any map of targets."""
    if (
        sparse.is_sparse(x)
        or prod(shape := columns.numbers(x, "x").shape[1:]) == 1
        or shape == model.input_shape
    ):
        return labelled(model, x, y, sample_weight)
    output, given = model.output_shape, columns.as_array(y, "y").shape[1:]
    if 0 < (axes := len(output) - 1) <= len(given):
        is_last = isinstance(output, FeaturesLast)
        output = marked_like(output, (*given[:axes], output[-1]) if is_last else (output[0], *given[-axes:]))
    first = columns.samples(x, shape, model.dtype, model.wiring.index_count)
    return _with_targets(model, first, y, sample_weight, output, model.classes, model.features)


def labelled(
    model: Model, x: Any, y: Any, sample_weight: Any = None, after: Samples | None = None
) -> Samples:
    """Inputs with their targets, for the model as it is, or as it will be `after` training on other samples."""
    model.require_loss()
    first, known = inputs(model, x, after), after or model
    features = columns.column_names(x) or known.features
    return _with_targets(model, first, y, sample_weight, model.output_shape, known.classes, features)


def _with_targets(
    model: Model, x: Column, y: Any, sample_weight: Any, output: Shape, classes: Classes, features: Names
) -> Samples:
    found = {"x": x}
    found["y"], classes = model.require_loss()._targets(y, output, model.dtype, classes)
    if sample_weight is not None:
        found["sample_weight"] = columns.sample_weights(sample_weight, model.dtype)
    columns.same_lengths(**found)
    return Samples(list(found.values()), classes, features)


def held_out(model: Model, validation: Any, after: Samples | None = None) -> tuple[list[Any], Samples]:
    """The x, y and sample weights of `validation`, as the user gave them and as checked samples."""
    features = (after or model).features

    def look(x: Any) -> None:
        nonlocal features
        columns.check_columns(names := columns.column_names(x), features)
        features = features or names

    if is_loader(validation):
        validation = joined(validation, look)
    if not (isinstance(validation, tuple | list) and len(validation) in (2, 3)):
        raise TypeError("validation must be (x, y) or (x, y, sample_weight), or a loader of such batches")
    x, y, weights = [*validation, None][:3]
    try:
        samples = labelled(model, x, y, weights, after)
        _refuse_non_finite(samples.columns)
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
    return list(validation), samples._replace(features=features or samples.features)


def _refuse_non_finite(data: list[Column]) -> None:
    """One NaN would make every epoch's score NaN, and early stopping blind."""
    for name, column in zip("xy", data, strict=False):
        start = 0
        for rows in column.pieces() if not isinstance(column, sparse.SparseColumn) else ():
            if not (finite := np.isfinite(rows).reshape(len(rows), -1).all(1)).all():
                raise ValueError(
                    f"{name} is not finite in row {start + int(finite.argmin())}; drop or fill it"
                )
            start += len(rows)
