"""One batch's memory on the device, and the loss over it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, TypeVar

from solvers.kernels import Array, Backend, Plan, Tensor

from .data import Column

T = TypeVar("T")


class Batch:
    """Arrays for the samples, and then for any targets and sample weights."""

    def __init__(self, backend: Backend, size: int, columns: Sequence[Column]) -> None:
        self.backend, self.size = backend, size
        self.arrays = [backend.zeros((size, *column.shape), column.dtype) for column in columns]

    def load(self, parts: Sequence[Array]) -> None:
        """Any rows left over repeat the first, so that they hold nothing that the real ones do not."""
        for array, part in zip(self.arrays, parts, strict=True):
            if len(part) == self.size:
                self.backend.write(array, part)
            else:
                self.backend.write(array[: len(part)], part)
                self.backend.write(array[len(part) :], part[:1].repeat(self.size - len(part), 0))

    def tensors(self, plan: Plan) -> list[Tensor]:
        return [plan.array(array) for array in self.arrays]


def weighted(terms: Tensor, weights: Tensor | None) -> Tensor:
    return terms if weights is None else terms * weights.reshape(-1, *[1] * (terms.ndim - 1))


def total(terms: Tensor, weights: Tensor | None) -> Any:
    """Σ weights[sample]·terms[sample, ...]"""
    if terms.node.op == "const":
        each = terms.node.value * prod(terms.shape[1:])
        return terms.plan.full((), each * len(terms)) if weights is None else each * weights.sum()
    return weighted(terms, weights).sum()


class Recent(OrderedDict[Hashable, Any]):
    """The last few plans. Each holds scratch memory, so old ones are let go."""

    def get_or_make(self, key: Hashable, make: Callable[[], T], most: int = 6) -> T:
        if key not in self:
            while len(self) >= most:
                self.popitem(last=False)
            self[key] = make()
        self.move_to_end(key)
        return self[key]
