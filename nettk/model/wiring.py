"""Gives each layer of a tree its path and shapes, and works out what feeds it. Nothing is allocated here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from solvers.checks import Count, checked, nearest
from solvers.registry import is_built_in
from solvers.regularizers import check_fit

from ..layers import Dense, Embedding, From, Layer, Sequential, Take
from ..layers.axes import Several, marked_like, members
from ..layers.containers import Container, chains_of
from ..layers.layer import Shape
from ..layers.parameters import Declaration, is_bias

MOST_LAYERS = 20_000
DEEPEST = 24  # containers within containers
MOST_TEXT = 2**24  # characters in all the paths
MOST_AXES = 8
LARGEST_SAMPLE = 2**28  # numbers in one sample's output from any layer

# The number of a node, or a tuple of them; or None before the first `From` of a net with several inputs
Link = Any


class Node(NamedTuple):
    """An array that the net computes, in the order of computing. The inputs come first, and have no layer."""

    layer: Layer | None
    path: str  # or the input's name, which is "" if the net has just one
    sources: Link
    shape: Shape


class Place(NamedTuple):
    """One use of a layer. A layer that is used twice has the path of its first use."""

    layer: Layer
    path: str
    container: Container | None
    input_shape: Shape
    output_shape: Shape
    takes: Link = None
    gives: Link = None  # `From` and `Sequential` make no node, but pass one on


class _Scope(NamedTuple):
    """One use of a container."""

    container: Container | None
    prefix: str  # of the names inside it
    start: int  # its place


class Wiring:
    """A net's layers for inputs of given sizes."""

    twin: Wiring | None = None  # if some sizes are free, the same net with others in their place

    def __init__(self, layers: Sequence[Layer], inputs: Mapping[str, Shape]) -> None:
        self.nodes = [Node(None, name, (), _bounded(shape)) for name, shape in inputs.items()]
        self.places: list[Place] = []  # a container comes before what is in it
        self.layers: dict[str, Layer] = {}
        self.declared: dict[str, dict[str, Declaration]] = {}
        self.tagged: set[int] = set()  # the nodes that a `From` gives
        # What each input's numbers must be below, where they are an Embedding's indices; elsewhere inf.
        self.index_limits: list[Any] = [np.float64("inf")] * len(inputs)
        self._inputs = {name or "input": number for number, name in enumerate(inputs)}
        self._paths: dict[Layer, str] = {}
        self._named: dict[str, int] = {}  # the latest finished place of each name, with its scope's prefix
        self._text = 0
        (self.output,) = self._wire([layers], 0 if len(inputs) == 1 else None, [_Scope(None, "", -1)])
        self._require_one(self.output, "the net's output")

    def shape_of(self, link: Link) -> Shape:
        if isinstance(link, tuple):
            return Several(map(self.shape_of, link))
        return () if link is None else self.nodes[link].shape

    def free_shape(self, link: Link) -> tuple[Any, ...]:
        """The shape of what the link gives, with None for each size that follows the inputs' free ones."""
        if isinstance(link, tuple):
            return tuple(map(self.free_shape, link))
        sizes = zip(shape := self.shape_of(link), (self.twin or self).shape_of(link), strict=True)
        return marked_like(shape, (size if size == other else None for size, other in sizes))

    def ancestors(self, ends: Iterable[int]) -> set[int]:
        """These nodes, and all that they are computed from."""
        found = set(ends)
        for number in reversed(range(len(self.nodes))):
            found.update(members(self.nodes[number].sources) if number in found else ())
        return found

    def node_at(self, path: str) -> int:
        """The output of the first use of the layer at that path."""
        gives = next(place.gives for place in self.places if place.path == path)
        return self._require_one(gives, f"the output of layer {path!r}")

    def _require_one(self, link: Link, what: str) -> int:
        if link is None:
            raise ValueError(
                f"{what} could be any of the inputs {list(self._inputs)}; put From(name) before it"
            )
        if isinstance(link, tuple):
            raise ValueError(f"{what} is a tuple from From(a, b), which only a layer of one's own can take")
        return link

    def _wire(self, chains: Sequence[Sequence[Layer]], start: Link, scopes: list[_Scope]) -> Link:
        """A tuple of what each of a container's chains gives."""
        counts, ends, (container, prefix, _) = Counter[str](), [], scopes[-1]
        for chain in chains:
            link = start
            for layer in chain:
                if len(self.places) >= MOST_LAYERS or len(scopes) > DEEPEST + 1:
                    raise ValueError(
                        f"a net may have {MOST_LAYERS} layers, in containers up to {DEEPEST} deep"
                    )
                path, slot, inner = self._path(layer, container, counts), len(self.places), None
                name = prefix + path.rpartition(".")[2]
                self.places.append(place := Place(layer, path, container, self.shape_of(link), (), link))
                if isinstance(layer, Container):
                    inner = self._wire(chains_of(layer), link, [*scopes, _Scope(layer, f"{name}.", slot)])
                link = (
                    self._sought(layer, path, scopes) if isinstance(layer, From) else self._add(place, inner)
                )
                self.places[slot] = place._replace(output_shape=self.shape_of(link), gives=link)
                self._named[name] = slot
            ends.append(link)
        return tuple(ends)

    def _path(self, layer: Layer, container: Container | None, counts: Counter[str]) -> str:
        if layer not in self._paths:
            counts[kind := type(layer).__name__.lower()] += 1
            name = layer.name or f"{kind}{counts[kind]}"
            path = f"{self._paths[container]}.{name}" if container else name
            if path in self.layers:
                raise ValueError(f"two layers have the path {path!r}; give one of them another name")
            self._text += len(path)
            if self._text > MOST_TEXT:
                raise ValueError(f"a net's paths may have {MOST_TEXT:,} characters in all; use shorter names")
            self._paths[layer], self.layers[path] = path, layer
        return self._paths[layer]

    def _sought(self, layer: From, path: str, scopes: list[_Scope]) -> Link:
        """What a `From` gives. Its names are sought from the innermost container outward."""
        found: list[Link] = []
        for name in layer.sources:
            slots = ((self._named.get(scope.prefix + name, -1), scope) for scope in reversed(scopes))
            slot, scope = next(((slot, scope) for slot, scope in slots if slot > scope.start), (None, None))
            if slot is None and name not in self._inputs:
                raise ValueError(
                    f"layer {path!r} takes from {name!r}, but no input and no layer that ends before it has that "
                    f"name; {nearest(name, [*self._inputs, *self._named])}"
                )
            if scope is scopes[0] and name in self._inputs and self.nodes[0].path:
                raise ValueError(
                    f"layer {path!r} takes from {name!r}, which is an input and a layer; rename one"
                )
            found += members(self._inputs[name] if slot is None else self.places[slot].gives)
        self.tagged.update(self._require_one(link, f"what layer {path!r} takes") for link in found)
        return tuple(found) if len(found) > 1 else found[0]

    def _add(self, place: Place, inner: tuple[Link, ...] | None) -> Link:
        """The node of a layer, or of a container whose chains give `inner`."""
        layer, path, sources = place.layer, place.path, place.takes if inner is None else inner
        if isinstance(layer, Sequential):
            return sources[0]
        is_own = not (inner is not None or is_built_in(type(layer)))
        for link in inner if inner is not None else members(sources) if is_own else [sources]:
            self._require_one(link, f"what layer {path!r} takes")
        try:
            shape = _bounded(self._output(layer, path, sources))
        except (TypeError, ValueError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            given = "its inputs" if place.takes is None else f"samples of shape {tuple(place.input_shape)}"
            raise kind(f"layer {path!r} cannot take {given}: {error}") from error
        self.nodes.append(Node(layer, path, sources, shape))
        return len(self.nodes) - 1

    def _output(self, layer: Layer, path: str, sources: Link) -> Shape:
        shape = self.shape_of(sources)
        if isinstance(layer, Embedding):
            self._limit_indices(sources, layer.count)
        if isinstance(layer, Dense) and layer.lazy and (self.nodes[sources].layer or len(shape) != 1):
            raise ValueError("a lazy Dense takes the net's input, a row of features; leave out lazy here")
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

    def _limit_indices(self, number: int, count: int) -> None:
        """Follow an Embedding's indices back through each Take, to the columns of an input."""
        limits: Any = np.float64(count)
        while isinstance(take := self.nodes[number].layer, Take):
            number = self.nodes[number].sources
            whole = np.full(self.nodes[number].shape, np.inf)
            np.minimum.at(whole, take.key, limits)
            limits = whole
        if self.nodes[number].layer:
            raise ValueError(
                "an Embedding takes the net's input, so nothing may come before it but From and Take"
            )
        self.index_limits[number] = np.minimum(self.index_limits[number], limits)

    @property
    def index_count(self) -> int | None:
        """If any of the first input's numbers are indices, a bound that suits them all."""
        return int(least) if np.isfinite(least := np.min(self.index_limits[0])) else None

    def require_sparse_readers(self, number: int, ends: Collection[int]) -> None:
        """Raise unless only Dense layers take this input."""
        readers = [x for x in self.nodes if number in members(x.sources) and not isinstance(x.layer, Dense)]
        if readers or number in ends:
            kind = "an empty branch of" if readers and isinstance(readers[0].layer, Container) else "layer"
            reader = f"{kind} {readers[0].path!r}" if readers else "the output"
            raise TypeError(
                f"only Dense takes a sparse x, but here it goes to {reader}; "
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
