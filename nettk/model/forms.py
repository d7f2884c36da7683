"""Batch after batch in the same form, as a loop of one's own gives them. Their form is checked only once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from solvers.compiler.backend import to_host
from solvers.options import Edits

from ..data.batch import Batch, BatchShape, Source
from ..data.columns import WEIGHTS, Column, X, Y
from ..losses import Hinge
from .model import Model
from .samples import Samples, labelled

MOST_FORMS = 1024


Form = tuple[Any, ...]


class _Conversion(NamedTuple):
    """How one of a batch's arrays is made from the user's."""

    place: int  # among the user's arrays
    convert: Callable[[np.ndarray, int], np.ndarray] | None
    shape: tuple[int, ...]


class Recipe(NamedTuple):
    """How a batch is made from arrays of one form."""

    shape: BatchShape
    conversions: list[_Conversion]

    @staticmethod
    def of(columns: Sequence[Column], form: Form, arrays: Sequence[np.ndarray]) -> Recipe | None:
        """None unless each of these checked columns reads one of the arrays as it is."""
        places, size, conversions = {entry[:2]: k for k, entry in enumerate(form)}, len(columns[0]), []
        for column in columns:
            place = places.get(column.role, places.get((column.role.kind, None)))
            if place is None or column.source is not arrays[place]:
                return None
            conversions.append(_Conversion(place, column.convert, (size, *column.shape)))
        return Recipe(BatchShape.of(columns, 0, size), conversions)

    def parts(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The batch's arrays; or None if a value is bad, which the full check will then explain."""
        parts = []
        try:
            for place, convert, shape in self.conversions:
                part = convert(arrays[place], 0) if convert else arrays[place]
                parts.append(part if part.shape == shape else part.reshape(shape))
        except ValueError:
            return None
        return parts


class Forms:
    """A batch's form is the shapes and types of its arrays. Only NumPy's arrays and PyTorch's tensors have one."""

    def __init__(self, model: Model, read: Callable[..., Samples] = labelled) -> None:
        self._model, self._read, self._edits = model, read, -1
        self._known: dict[Form, Recipe] = {}

    @property
    def is_current(self) -> bool:
        """Whether there has been no edit since the known forms were checked."""
        return self._edits == Edits.count

    def source(self, x: Any, y: Any = None, sample_weight: Any = None) -> Source | None:
        """The batch, if its form is known and its values are good. If not, `read` will say what is wrong."""
        form, arrays = form_of(x, y, sample_weight)
        if self.is_current and (recipe := self._known.get(form)) and (parts := recipe.parts(arrays)):
            return Source(recipe.shape, partial(_fill, parts))
        return None

    def read(self, x: Any, y: Any = None, sample_weight: Any = None) -> Samples:
        """Check a batch in full, and remember its form if that is all that the check depended on."""
        given = list(map(from_torch, (x, y, sample_weight)))
        samples, (form, arrays) = self._read(self._model, *given), form_of(*given)
        if not self.is_current or len(self._known) >= MOST_FORMS:
            self._edits, self._known = Edits.count, {}
        if not form or any(isinstance(loss, Hinge) for loss in self._model.losses.values()):
            return samples  # a hinge loss learns from the values whether labels are 0 or -1
        if recipe := Recipe.of(samples.columns, form, arrays):
            self._known[form] = recipe
        return samples


def form_of(x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Form, list[np.ndarray]]:
    """The kind, name, shape and type of each array, and the arrays; or neither."""
    form, arrays = [], []
    for kind, given in ((X, x), (Y, y), (WEIGHTS, sample_weight)):
        if given is not None:
            # A key of None would pass for the array alone.
            is_named = type(given) is dict and given and None not in given
            for name, array in given.items() if is_named else ((None, given),):
                array = array if type(array) is np.ndarray else from_torch(array)
                if type(array) is not np.ndarray:
                    return (), []
                form.append((kind, name, array.shape, array.dtype))
                arrays.append(array)
    return tuple(form), arrays


def from_torch(given: Any) -> Any:
    """With NumPy's arrays in the place of PyTorch's tensors."""
    if type(given) is dict:
        return {name: from_torch(x) for name, x in given.items()}
    return to_host(given) if hasattr(type(given), "detach") and given.ndim else given


def _fill(parts: Sequence[np.ndarray], batch: Batch, first: int) -> None:
    rows, write = batch.size, batch.backend.write
    for number, array in enumerate(batch.arrays):
        part = parts[number]
        write(array, part if len(part) == rows else part[first : first + rows])
