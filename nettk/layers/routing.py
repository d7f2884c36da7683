"""Layers that choose what the next layer is given, and compute nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from solvers.checks import checked
from solvers.compiler import Plan

from .axes import marked_like
from .layer import Plain, Shape


class From(Plain):
    """Gives an earlier layer's output, or an input of the net, in place of the previous layer's: dlib's `skip`.

    The name is sought from the innermost container outward. A net's one unnamed input is called "input".
    `From(a, b)` gives a tuple, for a layer of one's own.
    """

    sources: Sequence[str]

    def __init__(self, *names: str, **options: Any) -> None:
        options |= {"sources": names} if names else {}
        super().__init__(**options)

    def _check(self) -> None:
        if not self.sources:
            raise ValueError('From needs the name of a layer or an input, as in From("body")')

    def __repr__(self) -> str:
        return super().__repr__().replace(repr(self.sources), ", ".join(map(repr, self.sources)), 1)


class Take(Plain):
    """x[:, columns]: those indices, or that slice, of a sample's first axis. A single index drops the axis.

    It may come between the net's input and an `Embedding`.
    """

    columns: int | Sequence[int] | slice

    _takes_indices = True

    def _checked(self, name: str, value: Any) -> Any:
        if name == "columns" and isinstance(value, slice):
            return slice(*checked("a slice", Sequence[int | None], (value.start, value.stop, value.step)))
        return super()._checked(name, list(value) if isinstance(value, range) else value)

    @property
    def key(self) -> Any:
        """The columns as an index into an array."""
        return np.array(self.columns, np.int64) if isinstance(self.columns, tuple) else self.columns

    def build(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("it needs an axis to take from")
        try:
            taken = np.broadcast_to(0, shape)[self.key]
        except IndexError as error:
            raise ValueError(str(error)) from None
        if not taken.size:
            raise ValueError(f"{self.columns} takes none of the {shape[0]} columns")
        return marked_like(shape, taken.shape) if taken.ndim == len(shape) else taken.shape

    def function(self, x: Any) -> Any:
        return x[:, self.key]

    def _result(self, plan: Plan, returned: Any) -> Any:
        return returned  # indices stay exact
