"""One batch's memory on the device, and the loss over it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, TypeVar

from solvers.kernels import Array, Backend, Plan, Program, Segment, Tensor

from .data import Capacity, Column
from .sparse import Entries, SparseTensor

T = TypeVar("T")


class Batch:
    """Arrays for the samples, and then for any targets and sample weights. With a `capacity`, x is sparse."""

    def __init__(
        self, backend: Backend, size: int, columns: Sequence[Column], capacity: Capacity | None = None
    ) -> None:
        self.backend, self.size, self.shape = backend, size, (size, *columns[0].shape)
        self.arrays: list[Any] = [Entries.zeros(backend, capacity, columns[0].dtype)] if capacity else []
        self.arrays += [backend.zeros((size, *x.shape), x.dtype) for x in columns[len(self.arrays) :]]

    def load(self, parts: Sequence[Array]) -> None:
        """Any rows left over repeat the first, so that they hold nothing that the real ones do not."""
        for array, part in zip(self.arrays, parts, strict=True):
            if isinstance(array, Entries):
                array.load(self.backend, part)
            elif len(part) == self.size:
                self.backend.write(array, part)
            else:
                self.backend.write(array[: len(part)], part)
                self.backend.write(array[len(part) :], part[:1].repeat(self.size - len(part), 0))

    def tensors(self, plan: Plan) -> list[Tensor]:
        return [
            SparseTensor(plan, x, self.shape) if isinstance(x, Entries) else plan.array(x)
            for x in self.arrays
        ]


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

    def program(self, backend: Backend, segments: Sequence[Segment]) -> Program:
        """It is kept with its segments, so that their ids stay theirs."""
        key = tuple(map(id, segments))
        return self.get_or_make(key, lambda: (backend.program(*segments), segments), 12)[0]
