"""One pass through the layers, as it is traced into a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import pi, prod
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from solvers import Parameter
from solvers.checks import warn
from solvers.compiler import Array, Plan, Tensor, scramble
from solvers.compiler.autodiff import Unknown, Variable

from .row_gradient import RowGradient

Watch = Callable[[str, str, Tensor], None]  # given a path, "output" or "backward pass", and the values


FEWEST_FACTORED = 4096  # weights; a smaller gradient stays in the first cache, so writing it costs little


class Statistic(NamedTuple):
    """A layer's buffer, and where its next value waits until the step is found to be finite."""

    committed: Array
    staged: Array


@dataclass
class Pass:
    """Layers ask it for their parameters and randomness, and hand it their gradients and statistics.

    `wanted` says where each parameter's gradient goes. Within a pass they add up. They replace those of
    earlier passes unless `pending`, a run-time count, says that some belong to the same update.
    """

    plan: Plan
    training: bool = False
    wanted: Mapping[Parameter, Array | RowGradient] = field(default_factory=dict)
    statistics: Mapping[tuple[str, str], Statistic] = field(default_factory=dict)  # by path and name
    entropy: Sequence[Any] = ()  # what random numbers depend on, besides the layer and the position
    first_sample: Tensor | int = 0  # this batch's place in the one that all replicas share
    pending: Tensor | None = None
    watch: Watch = lambda path, stage, values: None
    needs_gradient: bool = False  # whether anything traced so far wants one
    mask: Tensor | None = None  # (batch, length): 1 at real positions and 0 at padding, if there is any
    # If this is given, gradients that are outer products may be left here, as their factors, and not written.
    factors: dict[Parameter, tuple[Tensor, Tensor]] | None = None

    def __post_init__(self) -> None:
        self._rows: dict[RowGradient, list[tuple[Tensor, Tensor]]] = {}  # from each use of a lazy weight
        self._uses: Counter[object] = Counter()
        self.is_random = False  # whether anything traced so far draws numbers

    def read(self, parameter: Parameter) -> Tensor:
        self.needs_gradient |= parameter in self.wanted
        return self.plan.array(parameter.value)

    def carried(self, earlier: Tensor, otherwise: Any = 0) -> Any:
        """`earlier` if this batch continues an update."""
        return otherwise if self.pending is None else np.where(self.pending > 0, earlier, otherwise)

    def add_gradient(self, parameter: Parameter, gradient: Tensor) -> None:
        if parameter in self.wanted:
            if self.factors and parameter in self.factors:
                left, right = self.factors.pop(parameter)
                self.add_gradient(parameter, left[:, None] * right)
            total = self.plan.array(self.wanted[parameter])
            gradient = gradient.reshape(total.shape)
            if self._count(id(self.wanted[parameter])):
                gradient = gradient + total
            elif self.pending is not None:
                gradient = gradient + self.carried(total)
            self.plan.assign((total, gradient))

    def add_outer_product(self, parameter: Parameter, left: Tensor, right: Tensor) -> None:
        """Add the gradient left[i]·right[j] of a matrix."""
        is_large = parameter in self.wanted and parameter.value.size >= FEWEST_FACTORED
        may_keep = is_large and self.plan.dtype == np.float32  # the check squares them in a wider type
        if may_keep and self.factors is not None and not self._has_gradient(parameter):
            self.factors[parameter] = left, right
        else:
            self.add_gradient(parameter, left[:, None] * right)

    def _has_gradient(self, parameter: Parameter) -> bool:
        return parameter in (self.factors or ()) or self._uses[id(self.wanted[parameter])] > 0

    def is_lazy(self, parameter: Parameter) -> bool:
        return isinstance(self.wanted.get(parameter), RowGradient)

    def add_to_rows(self, parameter: Parameter, rows: Tensor, gradient: Tensor, axis: int) -> None:
        """The gradient of only these indices along an axis of a matrix. They may repeat, and -1 is none."""
        target = self.wanted.get(parameter)
        if isinstance(target, RowGradient):
            self._rows.setdefault(target, []).append((rows, gradient))
        elif target is not None:
            table = self.plan.array(target).T if axis else self.plan.array(target)
            if table.is_row_major:
                self.add_gradient(parameter, self.plan.full(parameter.value.shape, 0))
                self.plan.scatter(table, rows, gradient, add=True)
            else:  # adding to rows that lie in pieces would cost more than a copy
                total = self.plan.full(table.shape, 0).stored_anew()
                self.plan.scatter(total, rows, gradient, add=True)
                self.add_gradient(parameter, total.T if axis else total)

    def end_backward(self) -> None:
        """Gradients that nothing has reached become zeros, and a lazy weight's rows are given their slots."""
        for parameter, target in self.wanted.items():
            if isinstance(target, RowGradient):
                nothing = self.plan.full((1,), -1, np.int64), self.plan.full((1, target.gradient.shape[1]), 0)
                target.add(self._rows.pop(target, [nothing]), self.pending)
            elif not self._has_gradient(parameter):
                self.add_gradient(parameter, self.plan.full(parameter.value.shape, 0))

    def statistic(self, path: str, name: str) -> tuple[Tensor, Tensor]:
        """Where a buffer's next value is staged, and its value so far."""
        committed, staged = map(self.plan.array, self.statistics[path, name])
        return staged, staged if self._count((path, name)) else self.carried(staged, committed)

    def key(self, path: str) -> Tensor:
        """32 random bits for this use of the layer at that path in this batch."""
        words, self.is_random = (crc32(path.encode()), self._count(path), *self.entropy), True
        return scramble(self.plan.full((), 0, np.uint32), *words)

    def random_bits(self, key: Tensor, shape: tuple[int, ...], is_batch: bool = True) -> Tensor:
        """32 random bits for each element, by its place in the batch that all replicas share."""
        start = self.first_sample * prod(shape[1:]) if is_batch else 0
        start = start.astype(np.uint32) if isinstance(start, Tensor) else start
        return scramble(key, self.plan.positions(shape, np.uint32) + start)

    def _count(self, thing: object) -> int:
        """How often this has been asked before."""
        self._uses[thing] += 1
        return self._uses[thing] - 1


class Random:
    """The `rng` of a `function`. Its numbers are drawn anew for each batch, and are the same on every device."""

    def __init__(self, run: Pass, key: Any, batch: int) -> None:
        self._run, self._key, self._batch, self._draws = run, key, batch, 0

    def random(self, size: Any = ()) -> Any:
        """Uniform numbers from 0 to just below 1."""
        if self._run.plan.is_looping:
            warn(
                "scan's step is traced once, so rng gives it the same numbers at every position; "
                "draw them before the scan, and for fresh ones at each position pass them with x"
            )
        shape, self._draws = np.broadcast_shapes(size or ()), self._draws + 1
        bits = self._run.random_bits(scramble(self._key, self._draws), shape, shape[:1] == (self._batch,))
        return Variable((bits >> 8) * 2.0**-24, "random")

    def standard_normal(self, size: Any = ()) -> Any:
        """Normal numbers, by Box and Muller's transform."""
        normal = np.sqrt(-2 * np.log(1 - self.random(size))) * np.cos(2 * pi * self.random(size))
        normal.tensor.stored()
        return normal

    def __getattr__(self, name: str) -> Any:
        raise Unknown(f"rng.{name} cannot be traced; write it with rng.random or rng.standard_normal")
