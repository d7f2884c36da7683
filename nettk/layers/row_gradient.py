"""The gradient of a lazy weight: only the rows that an update's batches touch, with repeats summed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from solvers.compiler import Array, Backend, Plan, Tensor
from solvers.update import Rows


class RowGradient:
    """A slot for each entry of each batch of an update. Of the entries that share a row, one holds their sum.

    A row is the weights of one feature, which lie along `axis` of the parameter.
    """

    def __init__(
        self, backend: Backend, weight: Array, axis: int, marks: Array, capacity: int, batches: int
    ) -> None:
        self.axis, self.capacity = axis, capacity
        self.marks = marks  # each row's slot; only those just written are read, so it is never cleared
        self.index = backend.zeros((capacity * batches,), np.int64)  # each slot's row, or -1
        self.gradient = backend.zeros((capacity * batches, weight.shape[1 - axis]), weight.dtype)

    def rows(self, plan: Plan) -> Rows:
        return Rows(plan.array(self.index), plan.array(self.gradient), self.axis)

    def in_full(self, backend: Backend, shape: tuple[int, ...]) -> Array:
        """The gradient in the weight's shape, with zeros for the rows that were not touched."""
        index, rows = backend.read(self.index), backend.read(self.gradient)
        whole = np.zeros(shape, rows.dtype)
        (whole.T if self.axis else whole)[index[index >= 0]] = rows[index >= 0]
        return backend.upload(whole)

    def add(self, uses: Sequence[tuple[Tensor, Tensor]], earlier: Tensor | None) -> None:
        """Take a batch's rows and their gradients, given how many batches came before it in this update."""
        plan, ends = uses[0][0].plan, np.cumsum([0, *(rows.size for rows, _ in uses)]).tolist()
        every, places = plan.empty((ends[-1],), np.int64), list(map(slice, ends, ends[1:]))
        for place, (rows, _) in zip(places, uses, strict=True):
            plan.assign((every[place], rows.reshape(-1)))
        slots = self._claim(every, earlier)
        for place, (rows, gradient) in zip(places, uses, strict=True):
            plan.scatter(plan.array(self.gradient), slots[place].reshape(rows.shape), gradient, add=True)

    def _claim(self, rows: Tensor, earlier: Tensor | None) -> Tensor:
        """The slot of each entry of a batch."""
        plan = rows.plan
        marks, index, gradient = map(plan.array, (self.marks, self.index, self.gradient))
        everywhere, count = plan.positions(index.shape), len(rows)
        first: Any = 0 if earlier is None else earlier * self.capacity
        slots = plan.positions(rows.shape) + first
        plan.scatter(marks, rows, slots, add=False)
        if earlier is None:
            plan.assign((gradient, 0))
            if count < len(index):
                plan.assign((index[count:], -1))
        else:
            is_kept = everywhere < first
            plan.assign((index, np.where(is_kept, index, -1)))
            plan.assign((gradient, np.where(is_kept[:, None], gradient, 0)))
            plan.scatter(marks, index, everywhere, add=False)  # a row that has a slot keeps it
        owners: Any = np.where(rows >= 0, marks.rows(rows).astype(np.int64), -1)
        owners.stored()
        claimed = index[:count] if earlier is None else index.rows(slots)
        plan.assign((claimed, np.where(owners == slots, rows, -1)))
        return owners

    def take_over(self, smaller: RowGradient, backend: Backend) -> None:
        """In the middle of an update, a batch has come that has more entries."""
        count = len(smaller.index)
        backend.write(self.index, np.full(len(self.index), -1))
        backend.write(self.gradient, np.zeros(self.gradient.shape))
        backend.write(self.index[:count], smaller.index)
        backend.write(self.gradient[:count], smaller.gradient)
