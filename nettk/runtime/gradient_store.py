"""Where a planned step keeps each parameter's gradient."""

from collections.abc import Sequence
from math import prod

import numpy as np

from solvers import Parameter
from solvers.compiler import Array, Backend

from ..data.batch import BatchShape
from ..data.sparse import rounded_up
from ..layers.layer import lazy_axis
from ..layers.row_gradient import RowGradient

MOST_CAPACITIES = 12  # whose row gradients are kept


class GradientStore:
    """A whole array for most parameters. A lazy one has only rows, for up to `capacity` entries of each batch."""

    def __init__(
        self, backend: Backend, parameters: Sequence[Parameter], batches: int, is_lazy: bool, is_private: bool
    ) -> None:
        """With `is_private` it leaves each `.grad` alone, so that other steps may run beside this one."""
        self._backend, self._parameters, self._batches = backend, parameters, batches
        self._lazy = {
            p: (axis, backend.zeros((p.value.shape[axis],), np.uint32))
            for p in parameters
            if is_lazy and (axis := lazy_axis(p)) is not None
        }
        self._dense = {
            p: backend.zeros_like(p.grad) if is_private else p.grad for p in parameters if p not in self._lazy
        }
        self.capacity = 0
        self._rows: dict[int, dict[Parameter, RowGradient]] = {0: {}}  # by capacity

    @property
    def targets(self) -> dict[Parameter, Array | RowGradient]:
        held = self._dense | self._rows[self.capacity]
        return {parameter: held[parameter] for parameter in self._parameters}

    def capacity_for(self, shape: BatchShape) -> int:
        """The most features that such a batch can touch."""
        x = shape.fields[0]
        if x.capacity or not self._lazy:
            return prod(x.capacity or (0,))
        return rounded_up(prod(x.shape) * (shape.size if x.dtype.kind == "i" else 1))

    def reserve(self, capacity: int, continues: bool = False) -> bool:
        """Choose the row gradients of this capacity. Those of an update that `continues` can only grow.

        True if others were let go to make way, so that plans which use them must go too.
        """
        if not self._lazy or capacity == self.capacity or (continues and capacity < self.capacity):
            return False
        if is_full := capacity not in self._rows and len(self._rows) > MOST_CAPACITIES:
            self._rows = {key: self._rows[key] for key in (0, self.capacity)}
        if capacity not in self._rows:
            self._rows[capacity] = {
                p: RowGradient(self._backend, p.value, axis, marks, capacity, self._batches)
                for p, (axis, marks) in self._lazy.items()
            }
        for parameter, smaller in self._rows[self.capacity].items() if continues else ():
            self._rows[capacity][parameter].take_over(smaller, self._backend)
        self.capacity = capacity
        return is_full
