"""Gives each layer of a tree its path and shapes. Nothing is allocated here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from solvers.checks import Count, checked
from solvers.regularizers import check_fit

from ..layers import Dense, Embedding, Layer
from ..layers.axes import marked_like
from ..layers.containers import Container, chains_of
from ..layers.layer import Declaration, Shape, is_bias

MOST_LAYERS = 20_000
DEEPEST = 24  # containers within containers
MOST_TEXT = 2**24  # characters in all the paths
MOST_AXES = 8
LARGEST_SAMPLE = 2**28  # numbers in one sample's output from any layer


class Place(NamedTuple):
    """One use of a layer. A layer that is used twice has the path of its first use."""

    layer: Layer
    path: str
    container: Container | None
    input_shape: Shape
    output_shape: Shape


class Wiring:
    def __init__(self, layers: Sequence[Layer], input_shape: Shape) -> None:
        self.places: list[Place] = []  # a container comes before what is in it
        self.layers: dict[str, Layer] = {}
        self.declared: dict[str, dict[str, Declaration]] = {}
        self.index_count: int | None = None  # if the inputs are indices, what they must be below
        self._paths: dict[Layer, str] = {}
        self._text = 0
        self._needs_dense: str | None = None  # the first thing other than a Dense that takes the input
        (self.output_shape,) = self._wire([layers], _bounded(input_shape), None, True, 0)

    def _wire(
        self,
        chains: Sequence[Sequence[Layer]],
        start: Shape,
        container: Container | None,
        is_input: bool,
        depth: int,
    ) -> list[Shape]:
        counts, shapes = Counter[str](), []
        for chain in chains:
            shape = start
            if is_input and not chain:
                self._needs_dense = self._needs_dense or (
                    f"an empty branch of {self._paths[container]!r}" if container else "the output"
                )
            for index, layer in enumerate(chain):
                if len(self.places) >= MOST_LAYERS or depth > DEEPEST:
                    raise ValueError(
                        f"a net may have {MOST_LAYERS} layers, in containers up to {DEEPEST} deep"
                    )
                path, slot = self._path(layer, container, counts), len(self.places)
                self.places.append(Place(layer, path, container, shape, ()))
                sees_input, inner = is_input and not index, None
                if isinstance(layer, Container):
                    inner = self._wire(chains_of(layer), shape, layer, sees_input, depth + 1)
                try:
                    shape = _bounded(self._output(layer, path, shape, inner, sees_input))
                except (TypeError, ValueError) as error:
                    kind = ValueError if isinstance(error, ValueError) else TypeError
                    raise kind(
                        f"layer {path!r} cannot take samples of shape {tuple(shape)}: {error}"
                    ) from error
                self.places[slot] = self.places[slot]._replace(output_shape=shape)
            shapes.append(shape)
        return shapes

    def _path(self, layer: Layer, container: Container | None, counts: Counter[str]) -> str:
        if layer not in self._paths:
            counts[kind := type(layer).__name__.lower()] += 1
            path = (f"{self._paths[container]}." if container else "") + (
                layer.name or f"{kind}{counts[kind]}"
            )
            if path in self.layers:
                raise ValueError(f"two layers have the path {path!r}; give one of them another name")
            self._text += len(path)
            if self._text > MOST_TEXT:
                raise ValueError(f"a net's paths may have {MOST_TEXT:,} characters in all; use shorter names")
            self._paths[layer], self.layers[path] = path, layer
        return self._paths[layer]

    def _output(
        self, layer: Layer, path: str, shape: Shape, inner: list[Shape] | None, sees_input: bool
    ) -> Shape:
        if isinstance(layer, Container) and inner is not None:
            return layer._joined_shape(inner)
        if isinstance(layer, Embedding):
            if not sees_input:
                raise ValueError("an Embedding takes the net's input, so nothing may come before it")
            self.index_count = min(layer.count, self.index_count or layer.count)
        if isinstance(layer, Dense) and layer.lazy and not (sees_input and len(shape) == 1):
            raise ValueError("a lazy Dense takes the net's input, a row of features; leave out lazy here")
        if sees_input and not isinstance(layer, Dense):
            self._needs_dense = self._needs_dense or f"layer {path!r}"
        output, declared = layer._declare(shape)
        earlier = self.declared.setdefault(path, declared)
        if shapes_of(earlier) != shapes_of(declared):
            raise ValueError(
                f"it is used twice, needing {shapes_of(earlier)} first and {shapes_of(declared)} here"
            )
        for name, declaration in declared.items():
            if not (declaration.statistic or is_bias(name)):
                check_fit(layer.regularizers, declaration.shape)
        return output

    def require_sparse_readers(self) -> None:
        if self._needs_dense:
            raise TypeError(
                f"only Dense takes a sparse x, but here it goes to {self._needs_dense}; "
                "begin the net with Dense, or pass x.toarray()"
            )


def shapes_of(declared: dict[str, Declaration]) -> dict[str, Shape]:
    return {name: declaration.shape for name, declaration in declared.items()}


def _bounded(shape: Any) -> Shape:
    sizes = checked("the shape of a sample", tuple[Count, ...], shape)
    if len(sizes) > MOST_AXES or prod(sizes) > LARGEST_SAMPLE:
        raise ValueError(
            f"a sample of shape {sizes} is over the limit of {MOST_AXES} axes and {LARGEST_SAMPLE} numbers"
        )
    return marked_like(shape, sizes)
