from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any, Self

from solvers.kernels import Tensor

from .layer import Layer, Plain, Shape, Traced
from .passes import Pass


class Container(Plain):
    """Chains of layers that all take the same input, and a way to join their outputs."""

    _takes_indices = True  # it hands its input on as it is

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        raise NotImplementedError

    def _inside(self) -> Iterator[Layer]:
        yield self
        for chain in self._chains:
            for layer in chain:
                yield from layer._inside()

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def _mapped(self, change: Callable[[Layer], Any]) -> dict[str, Any]:
        """The options, with each layer directly inside changed."""

        def visit(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return change(value) if isinstance(value, Layer) else value

        return {name: visit(value) for name, value in self._values().items()}

    def clone(self, **changes: Any) -> Self:
        """Fresh copies of all the layers inside too. One that is used twice still is."""
        copies: dict[Layer, Layer] = {}

        def copy(layer: Layer) -> Layer:
            if layer not in copies:
                copies[layer] = (
                    type(layer)(**layer._mapped(copy)) if isinstance(layer, Container) else layer.clone()
                )
            return copies[layer]

        return type(self)(**(self._mapped(copy) | changes))


class Sequential(Container):
    """Its layers, one after another."""

    layers: Sequence[Layer]

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return [self.layers]

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        return run.chain(self.layers, x)


class Residual(Container):
    """layers(x) + shortcut(x), where no shortcut means x itself."""

    layers: Sequence[Layer]
    shortcut: Sequence[Layer] | None = None

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return [self.layers, self.shortcut or ()]

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"its layers give {shapes[0]} but its shortcut gives {shapes[1]}; make them the same"
            )
        return shapes[0]

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        (y, main), (bypass, shortcut) = run.branches(self._chains, x)
        return y + bypass, lambda dy: main(dy.stored()) + shortcut(dy)


class Concat(Container):
    """Each branch's output, joined along the channels or features. An empty branch gives x itself."""

    branches: Sequence[Sequence[Layer]]

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return self.branches

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        if len({shape[1:] for shape in shapes}) != 1 or not all(shapes):
            raise ValueError(f"its branches give {list(shapes)}, which must differ only in their first axis")
        return type(shapes[0])((sum(shape[0] for shape in shapes), *shapes[0][1:]))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        parts, backwards = zip(*run.branches(self.branches, x), strict=True)
        ends = list(accumulate((part.shape[1] for part in parts), initial=0))
        places = list(map(slice, ends, ends[1:]))
        y = run.plan.empty((len(x), ends[-1], *parts[0].shape[2:]), like=parts[0])
        for place, part in zip(places, parts, strict=True):
            run.plan.assign((y[:, place], part))

        def backward(dy: Tensor) -> Tensor:
            return reduce(
                add, [back(dy.stored()[:, place]) for place, back in zip(places, backwards, strict=True)]
            )

        return y, backward
