"""Traces a batch through a net's layers, and gradients back through them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from solvers.compiler import Array, Tensor
from solvers.registry import is_built_in

from ..data.columns import LENGTHS, WEIGHTS, Role, X, Y
from ..layers import Conv, MaxPool, ReLU
from ..layers.axes import each, members
from ..layers.layer import Backward, trace_layer
from ..layers.passes import Pass
from ..losses.weighting import Sums, trace_sums, weighted
from ..model.model import Model


class Tape:
    """One batch's forward pass, kept so that it can be run backward. Each node is traced once, however many take it."""

    def __init__(
        self, model: Model, batch: Mapping[Role, Tensor], run: Pass, ends: Iterable[int] | None = None
    ) -> None:
        """Given `ends`, only they and what they need are traced. The inputs get gradients if the pass needs any."""
        self.model, self._batch, self._run = model, batch, run
        self.values = dict(enumerate(batch[Role(X, name)] for name in model.inputs))  # by node
        wiring = self._wiring = model.sized([x.shape[1:] for x in self.values.values()])
        self._needs = {k for k, x in self.values.items() if run.needs_gradient and x.dtype.kind == "f"}
        self._backwards: dict[int, Backward] = {}
        self._is_ragged = any(role.kind == LENGTHS for role in batch)
        wanted = set(range(len(wiring.nodes))) if ends is None else wiring.ancestors(ends)
        # A lazy tensor is computed again by each layer that takes it, and by all that take from those.
        takers = Counter(source for node in wiring.nodes if node.layer for source in members(node.sources))
        for number in sorted(wanted - self.values.keys()):
            node = wiring.nodes[number]
            run.needs_gradient = not self._needs.isdisjoint(members(node.sources))
            y, backward = self._trace(number)
            self.values[number] = y.stored() if number in wiring.tagged or takers[number] > 1 else y
            run.watch(node.path, "output", y)
            if run.needs_gradient:
                self._needs.add(number)
                self._backwards[number] = backward

    def _trace(self, number: int) -> tuple[Tensor, Backward]:
        layer, _, sources, _ = self._wiring.nodes[number]
        assert layer
        run, fill, self._run.mask = self._run, None, None
        if self._is_ragged and (sequences := self.model.padding.sequences_into(number)):
            fill = self.model.padding.fill_for(number, run.training)
            run.mask = self._mask(sequences[0])
        layer._meet(self._wiring.shape_of(sources))
        y, backward = trace_layer(layer, each(lambda k: self._filled(k, self.values[k], fill), sources), run)
        # A user's layer, such as a logarithm, may give values on the padding that are not finite.
        if fill or not is_built_in(type(layer)):
            y = self._filled(number, y, 0)
        if fill is None:
            return y, backward

        def masked(dy: Tensor) -> Any:
            found = zip(members(sources), members(backward(dy)), strict=True)
            return tuple(self._filled(source, gradient, 0) for source, gradient in found)

        return y, masked

    def _mask(self, number: int) -> Any:
        """(batch, length), with 1 at each real position of that node; or None if it has no padding."""
        if not self._is_ragged or number not in (padding := self.model.padding).tracks:
            return None
        lengths = self._batch[Role(LENGTHS, str(padding.tracks[number]))]
        plan, room = lengths.plan, self._wiring.nodes[number].shape[padding.axes[number]]
        return (plan.positions((room,)) < lengths[:, None]).astype(plan.dtype)

    def spread_mask(self, number: int) -> Any:
        """The same with the node's axes."""
        if (mask := self._mask(number)) is None:
            return None
        axes, own = range(len(self._wiring.nodes[number].shape)), self.model.padding.axes[number]
        return mask.reshape(len(mask), *(-1 if axis == own else 1 for axis in axes))

    def _filled(self, number: int, x: Tensor, fill: float | None) -> Any:
        mask = None if fill is None else self.spread_mask(number)
        return x if mask is None else np.where(mask > 0, x, fill)  # type: ignore[arg-type]

    def output(self, number: int) -> Tensor:
        return self.values[number].astype(self._run.plan.dtype, copy=False)

    def sums(self, path: str, counts_hits: bool, counted: Tensor | None = None) -> Sums:
        """Those of the head at that path. `counted` is 0 for each sample that only fills the batch."""
        (loss, number, _), weights = self.model.heads[path], self._batch.get(Role(WEIGHTS, path))
        weights = counted if weights is None else weighted(weights, counted)
        targets = self._batch.get(Role(Y, path))
        return trace_sums(loss, self.output(number), targets, weights, self.spread_mask(number), counts_hits)

    def backward(self, seeds: Iterable[tuple[int, Tensor]]) -> dict[int, Tensor]:
        """Hand the pass each parameter's gradient, from those of some nodes. Returns the inputs' that are needed."""
        found: dict[int, Tensor] = {}

        def add(number: int, gradient: Tensor) -> None:
            if number in self._needs:
                found[number] = found[number] + gradient if number in found else gradient

        for number, gradient in seeds:
            add(number, self._filled(number, gradient, 0))
        backwards = dict(self._backwards)
        for number, backward in reversed(backwards.items()):
            node = self._wiring.nodes[number]
            if number in found and number - 1 not in found and self._pools_a_relu(number):
                # The winners' slopes can be told from the pool's outputs, so its larger input need not be kept.
                found[number] = found[number] * (self.values[number] > 0)
                backwards[number - 1] = lambda dy: dy
            gradients = members(backward(found.pop(number))) if number in found else ()
            for source, gradient in zip(members(node.sources), gradients, strict=False):
                self._run.watch(node.path, "backward pass", gradient)
                add(source, gradient)
        self._run.end_backward()
        return found

    def _pools_a_relu(self, number: int) -> bool:
        """Whether it ends a run of Conv, ReLU and MaxPool, of which the ReLU has a backward pass."""
        nodes = self._wiring.nodes[max(number - 2, 0) : number + 1]
        is_run = [type(x.layer) for x in nodes] == [Conv, ReLU, MaxPool] and nodes[2].sources == number - 1
        pays = self.model.backend.name == "cpu"  # on a GPU it would cost a launch
        return is_run and pays and number - 1 in self._backwards and not self._is_ragged


def kept(x: Tensor) -> Array:
    """An array that will have these values when their plan has run."""
    x.plan.assign((x.plan.array(array := x.plan.backend.zeros(x.shape, x.plan.dtype)), x))
    return array
