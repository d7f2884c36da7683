"""One pass through the layers, as it is traced into a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from solvers import Parameter
from solvers.kernels import Array, Plan, Tensor, scramble

from ..lazy import Touched
from .layer import Layer, Traced


class Pass:
    """Layers ask it for their parameters and randomness, and hand it their gradients and statistics.

    `wanted` says where each parameter's gradient goes. Within a pass they add up. They replace those of
    earlier passes unless `pending`, a run-time count, says that some belong to the same update.
    `watch` is shown each layer's output, and then the gradient of its input.
    """

    def __init__(
        self,
        plan: Plan,
        training: bool = False,
        wanted: Mapping[Parameter, Array | Touched] | None = None,
        entropy: Sequence[Any] = (),
        first_sample: Tensor | int = 0,
        pending: Tensor | None = None,
        watch: Callable[[Layer, str, Tensor], None] | None = None,
    ) -> None:
        self.plan, self.training = plan, training
        self.needs_gradient = False  # whether anything traced so far wants one
        self._wanted, self._entropy, self._first_sample = wanted or {}, entropy, first_sample
        self._pending, self._watch = pending, watch or (lambda *args: None)
        # A lazy layer takes the net's input, so each use has the same.
        self._slots: dict[Parameter, Tensor] = {}
        self._uses: Counter[object] = Counter()

    def chain(self, layers: Sequence[Layer], x: Tensor) -> Traced:
        backwards, shape = [], x.shape
        for layer in layers:
            x, backward = layer._trace(
                x if layer._takes_indices else x.astype(self.plan.dtype, copy=False), self
            )
            self._watch(layer, "output", x)
            if self.needs_gradient:
                backwards.append((layer, backward))

        def chained(gradient: Tensor) -> Tensor:
            for layer, backward in reversed(backwards):
                gradient = backward(gradient)
                self._watch(layer, "backward pass", gradient)
            return gradient if len(backwards) == len(layers) else self.plan.full(shape, 0)

        return x, chained

    def output(self, layers: Sequence[Layer], x: Tensor, of: Layer | None) -> Tensor:
        """That of the chain, or of the first use of one layer in it."""
        seen: list[Tensor] = []
        self._watch = lambda layer, stage, y: seen.append(y) if layer is of else None
        y, _ = self.chain(layers, x)
        return seen[0] if seen else y

    def branches(self, chains: Sequence[Sequence[Layer]], x: Tensor) -> list[Traced]:
        before, traced, needs = self.needs_gradient, [], []
        for layers in chains:
            self.needs_gradient = before
            traced.append(self.chain(layers, x))
            needs.append(self.needs_gradient)
        self.needs_gradient = any(needs)
        return traced

    def read(self, parameter: Parameter) -> Tensor:
        self.needs_gradient |= parameter in self._wanted
        return self.plan.array(parameter.value)

    def carried(self, earlier: Tensor, otherwise: Any = 0) -> Any:
        """`earlier` if this batch continues an update."""
        return otherwise if self._pending is None else np.where(self._pending > 0, earlier, otherwise)

    def add_gradient(self, parameter: Parameter, gradient: Tensor) -> None:
        if parameter in self._wanted:
            total = self.plan.array(self._wanted[parameter])
            gradient = gradient.reshape(total.shape)
            if self._count(parameter):
                gradient = gradient + total
            elif self._pending is not None:
                gradient = gradient + self.carried(total)
            self.plan.assign((total, gradient))

    def is_lazy(self, parameter: Parameter) -> bool:
        return isinstance(self._wanted.get(parameter), Touched)

    def add_to_rows(self, parameter: Parameter, rows: Tensor, gradient: Tensor, axis: int) -> None:
        """The gradient of only these indices along an axis of a matrix. They may repeat, and -1 is none."""
        target = self._wanted.get(parameter)
        if isinstance(target, Touched):
            if parameter not in self._slots:
                self._slots[parameter] = target.claim(rows.reshape(-1).stored(), self._pending)
            slots = self._slots[parameter].reshape(rows.shape)
            self.plan.scatter(self.plan.array(target.gradient), slots, gradient, add=True)
        elif target is not None:
            self.add_gradient(parameter, self.plan.full(parameter.value.shape, 0))
            table = self.plan.array(target)
            self.plan.scatter(table.T if axis else table, rows, gradient, add=True)

    def statistic(self, layer: Layer, name: str) -> tuple[Tensor, Tensor]:
        """Where a buffer's next value is staged, and its value so far."""
        staged, committed = self.plan.array(layer._staged[name]), self.plan.array(layer._buffers[name])
        return staged, staged if self._count((layer, name)) else self.carried(staged, committed)

    def key(self, layer: Layer) -> Tensor:
        """32 random bits for this use of the layer in this batch."""
        words = (crc32(layer._path.encode()), self._count(layer), *self._entropy)
        return scramble(self.plan.full((), 0, np.uint32), *words)

    def random_bits(self, layer: Layer, shape: tuple[int, ...]) -> Tensor:
        """32 for each element, by its place in the global batch."""
        start = self._first_sample * int(np.prod(shape[1:]))
        start = start.astype(np.uint32) if isinstance(start, Tensor) else start
        return scramble(self.key(layer), self.plan.positions(shape, np.uint32) + start)

    def _count(self, thing: object) -> int:
        """How often this has been asked before."""
        self._uses[thing] += 1
        return self._uses[thing] - 1
