"""Where a planned step keeps each parameter's gradient."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from solvers import Parameter
from solvers.compiler import Array, Plan, Tensor

from ..data.batch import BatchShape
from ..data.sparse import rounded_up
from ..layers import Embedding
from ..layers.parameters import lazy_axis
from ..layers.row_gradient import RowGradient
from ..model.model import Model
from .outer_product import OuterProduct

MOST_CAPACITIES = 12  # whose row gradients are kept

Targets = dict[Parameter, Array | RowGradient]


class GradientStore:
    """A whole array for most parameters. A lazy one has only rows, for up to `capacity` entries of each batch.

    Where several losses' weights are known only at the end of an update, each has a *share* of its own until then.
    """

    def __init__(
        self,
        model: Model,
        parameters: Sequence[Parameter],
        batches: int,
        shares: int,
        is_lazy: bool,
        is_private: bool,
    ) -> None:
        """With `is_private` it leaves each `.grad` alone, so that other steps may run beside this one."""
        self._model, self._parameters, self._batches = model, parameters, batches
        backend = self._backend = model.backend
        self._lazy = {
            p: (axis, backend.zeros((p.value.shape[axis],), np.uint32))
            for p in parameters
            if is_lazy and (axis := lazy_axis(p)) is not None
        }
        dense = [p for p in parameters if p not in self._lazy]
        # The whole gradients come first, and then any shares.
        self._dense = [{p: backend.zeros_like(p.grad) if is_private else p.grad for p in dense}]
        self._dense += [{p: backend.zeros_like(p.grad) for p in dense} for _ in range(shares * (shares > 1))]
        self.capacity = 0
        self._rows = {0: [dict[Parameter, RowGradient]() for _ in self._dense]}  # by capacity
        self._products: dict[Parameter, OuterProduct] = {}

    def _held(self, number: int) -> Targets:
        held = self._dense[number] | self._rows[self.capacity][number]
        return {parameter: held[parameter] for parameter in self._parameters}

    @property
    def targets(self) -> Targets:
        return self._held(0)

    @property
    def shares(self) -> list[Targets]:
        """Where backward passes write. A single share is the targets themselves."""
        return list(map(self._held, range(1, len(self._dense)))) or [self.targets]

    def keep(self, factors: Mapping[Parameter, Sequence[Tensor]]) -> dict[Parameter, OuterProduct]:
        """Copy out the factors that a pass has left in place of these parameters' gradients."""
        for p, pair in factors.items():
            if p not in self._products:
                self._products[p] = OuterProduct(*(self._backend.zeros(x.shape, x.dtype) for x in pair))
            for array, x in zip(self._products[p], pair, strict=True):
                x.plan.assign((x.plan.array(array), x))
        return {p: self._products[p] for p in factors}

    def add_up(self, plan: Plan, factors: Sequence[Any]) -> None:
        """Make each target the sum of its shares, with a factor on each."""
        shares = list(zip(self.shares, factors, strict=True))
        for p, target in self.targets.items():
            if isinstance(target, RowGradient):
                parts = [(plan.array(x[p].index), plan.array(x[p].gradient) * factor) for x, factor in shares]
                target.add(parts, None)
            else:
                total = sum(plan.array(share[p]) * factor for share, factor in shares)
                plan.assign((plan.array(target), total))
            plan.fence()

    def capacity_for(self, shape: BatchShape) -> int:
        """The most entries that such a batch can give any lazy parameter, in all its uses."""
        if not self._lazy:
            return 0
        wiring, entries = self._model.sized(field.shape for field in shape.fields), Counter[object]()
        for layer, _, source, _ in wiring.nodes:
            if isinstance(layer, Embedding) and layer.params["weight"] in self._lazy:
                entries[layer] += shape.size * prod(wiring.nodes[source].shape)
            elif layer and layer.params.get("weight") in self._lazy:
                entries[layer] += prod(shape.fields[source].capacity or shape.fields[source].shape)
        return rounded_up(max(entries.values()))

    def reserve(self, capacity: int, continues: bool = False) -> bool:
        """Choose the row gradients of this capacity. Those of an update that `continues` can only grow.

        True if others were let go to make way, so that plans which use them must go too.
        """
        if not self._lazy or capacity == self.capacity or (continues and capacity < self.capacity):
            return False
        if is_full := capacity not in self._rows and len(self._rows) > MOST_CAPACITIES:
            self._rows = {key: self._rows[key] for key in (0, self.capacity)}
        if capacity not in self._rows:
            shares = len(self._dense) - 1
            self._rows[capacity] = [
                {
                    p: RowGradient(self._backend, p.value, axis, marks, capacity, self._batches * count)
                    for p, (axis, marks) in self._lazy.items()
                }
                for count in [max(1, shares), *[1] * shares]
            ]
        for larger, smaller in zip(self._rows[capacity], self._rows[self.capacity], strict=True):
            for parameter in smaller if continues else ():
                larger[parameter].take_over(smaller[parameter], self._backend)
        self.capacity = capacity
        return is_full
