from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import reduce
from operator import mul
from typing import Any, Self

import numpy as np

from solvers.compiler import Backend
from solvers.compiler.autodiff import Variable, gradients
from solvers.options import attributes_of, values_of, with_attributes

from .axes import AlongAxis, Axis, FeaturesLast, SequenceShape, marked_like
from .layer import Layer, Plain, Shape, Traced, inside
from .parameters import Declaration
from .passes import Pass
from .resizing import padded, resized


class Container(Plain):
    """Chains of layers that all take the same input, and a way to join their outputs.

    The wiring connects the layers inside. So what a container itself traces is the join, from a tuple.
    """

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        raise NotImplementedError

    def _inside(self) -> Iterator[Layer]:
        yield self
        for chain in self._chains:
            yield from inside(*chain)

    def _declare(self, shape: Any) -> tuple[Shape, dict[str, Declaration]]:
        return self._joined_shape(shape), {}

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The first, unless another is a sequence's."""
        return max(shapes, key=lambda shape: isinstance(shape, SequenceShape))

    def _join(self, parts: Sequence[Any]) -> Any:
        """The container's output from its chains', as a traced function."""
        raise NotImplementedError

    def _trace(self, x: Any, run: Pass) -> Traced:
        parts = [Variable.input(part, needs_gradient=True) for part in x]
        y = self._join(parts)
        return y.tensor, lambda dy: tuple(gradients(y, dy, parts))

    def _can_stand_for(self, other: Layer) -> bool:
        return type(self) is type(other)

    def _follow(self, other: Layer, backend: Backend) -> None:
        vars(self).update(values_of(other))

    def _mapped(self, change: Callable[[Layer], Any]) -> dict[str, Any]:
        """The options, with each layer directly inside changed."""
        return {name: _changed(value, change) for name, value in self._values().items()}

    def clone(self, **changes: Any) -> Self:
        """Fresh copies of all the layers inside too. One that is used twice still is."""
        return self._copy({}, changes)

    def _copy(self, copies: dict[Layer, Layer], changes: Mapping[str, Any]) -> Self:
        def copy(layer: Layer) -> Layer:
            if layer not in copies:
                copies[layer] = layer._copy(copies, {}) if isinstance(layer, Container) else layer.clone()
            return copies[layer]

        return with_attributes(type(self)(**{**self._mapped(copy), **changes}), attributes_of(self))


def _changed(value: Any, change: Callable[[Layer], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_changed(item, change) for item in value)
    return change(value) if isinstance(value, Layer) else value


def chains_of(layer: Layer) -> Sequence[Sequence[Layer]]:
    """The lists of layers directly inside it: none, unless it is a container."""
    return layer._chains if isinstance(layer, Container) else ()


def swap_inside(layer: Layer, swaps: Mapping[Layer, Layer]) -> None:
    """Put other layers in the place of some of those directly inside it."""
    if isinstance(layer, Container):
        vars(layer).update(layer._mapped(lambda inner: swaps.get(inner, inner)))


class Sequential(Container):
    """Applies its layers one after another."""

    layers: Sequence[Layer]

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return [self.layers]


class Residual(Container):
    """layers(x) + shortcut(x), where no shortcut means x itself.

    With `pad`, each axis takes the larger of the two sizes, and zeros fill the far end: dlib's `add_prev`.
    """

    layers: Sequence[Layer]
    shortcut: Sequence[Layer] | None = None
    _: KW_ONLY
    pad: bool = False

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return [self.layers, self.shortcut or ()]

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        can_pad = len(shapes[0]) == len(shapes[1])
        if shapes[0] != shapes[1] and not (can_pad and self.pad is True):
            raise ValueError(
                f"its layers give {shapes[0]} but its shortcut gives {shapes[1]}; make them the same"
                + (", or give it pad=True" if can_pad else "")
            )
        return marked_like(super()._joined_shape(shapes), map(max, *shapes))

    def _join(self, parts: Sequence[Any]) -> Any:
        shape = tuple(map(max, *(part.shape[1:] for part in parts)))
        return padded(parts[0], shape) + padded(parts[1], shape)

    def _trace(self, x: Any, run: Pass) -> Traced:
        if x[0].shape != x[1].shape:
            return super()._trace(x, run)
        return x[0] + x[1], lambda dy: (dy.stored(), dy)


class Concat(AlongAxis, Container):
    """Each branch's output, joined along `axis`: 1, or by default -1 in a sequence. An empty branch gives x.

    With `resize`, the other axes are first brought to the first branch's sizes, as by `Resize`.
    """

    branches: Sequence[Sequence[Layer]]
    _: KW_ONLY
    axis: Axis = None
    resize: bool = False

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return self.branches

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        model = super()._joined_shape(shapes) if shapes else ()
        is_last = self._axis_for(model) == -1
        rests = [shape[:-1] if is_last else shape[1:] for shape in shapes]
        if len(set(map(len, rests) if self.resize is True else rests)) != 1 or not all(shapes):
            which = "last" if is_last else "first"
            raise ValueError(
                f"its branches give {list(shapes)}, which must differ only in their {which} axis"
            )
        size, rest = sum(shape[-1 if is_last else 0] for shape in shapes), rests[0]
        return marked_like(model, (*rest, size) if is_last else (size, *rest))

    def _join(self, parts: Sequence[Any]) -> Any:
        if self.resize is True:
            sizes = self._to_first(parts[0]).shape[2:]
            parts = [self._from_first(resized(self._to_first(part), sizes)) for part in parts]
        return np.concatenate(parts, self._feature_axis)


class Multiply(AlongAxis, Container):
    """The product of the branches' outputs. An empty branch gives x.

    One number for each channel is spread over an image or a sequence, and so is an axis of size 1.
    """

    branches: Sequence[Sequence[Layer]]

    @property
    def _chains(self) -> Sequence[Sequence[Layer]]:
        return self.branches

    def _joined_shape(self, shapes: Sequence[Shape]) -> Shape:
        if not shapes:
            raise ValueError("it needs a branch")
        model = max(shapes, key=lambda shape: (len(shape), isinstance(shape, SequenceShape)))
        if any(len(shape) == 1 for shape in shapes):
            self._axis_for(SequenceShape(model) if isinstance(model, FeaturesLast) else model)
        spread = [self._spread(shape, len(model)) for shape in shapes]
        if set(map(len, spread)) == {len(model)}:
            sizes = [set(axis) - {1} or {1} for axis in zip(*spread, strict=True)]
            if all(len(size) == 1 for size in sizes):
                return marked_like(model, map(max, sizes))
        raise ValueError(
            f"its branches give {list(shapes)}; each must give the same shape, or one number for each channel; "
            "to spread a vector over another axis, Reshape it to have a 1 there"
        )

    def _spread(self, shape: Shape, axes: int) -> Shape:
        ones = (1,) * (axes - len(shape)) if len(shape) < 2 else ()
        return (*shape, *ones) if self._feature_axis == 1 else (*ones, *shape)

    def _join(self, parts: Sequence[Any]) -> Any:
        axes = max(part.ndim for part in parts) - 1
        return reduce(mul, (x.reshape(len(x), *self._spread(x.shape[1:], axes)) for x in parts))
