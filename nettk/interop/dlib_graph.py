"""The layers of an imported dlib net as they are added, with the shape and the source of each one's output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from math import prod

import numpy as np

from .. import layers
from ..layers import Layer
from ..layers.layer import Shape

ANY_SIZE = 2**16  # stands for a size of None while shapes are worked out
MOST_MADE_UP = 2**24  # numbers in those arrays of a net that are not in its file


@dataclass(eq=False, repr=False)
class Node:
    """An output: that of `layer`, given the output of `source`."""

    shape: Shape
    layer: Layer | None = None
    source: Node | None = None
    depth: int = 0
    is_used: bool = False


class NotNested(Exception):
    """Some layer's output is needed in a way that containers alone cannot express."""


def _between(start: Node, end: Node) -> list[Layer]:
    chain = []
    while end is not start and end.source and end.layer:
        if end.is_used:
            raise NotNested
        end.is_used = True
        chain.append(end.layer)
        end = end.source
    return chain[::-1]


def _from(node: Node) -> Layer:
    return layers.From(str(node.layer.name) if node.layer else "input")


def _fork(first: Node, second: Node) -> Node:
    """The last output that both come from."""
    while first is not second:
        deeper, second = (first, second) if first.depth >= second.depth else (second, first)
        first = deeper.source or deeper
    return first


class Graph:
    """dlib's net is a list with tags and skips. If it `nests`, branches go inside the layer that joins them.
    Otherwise the list stays as it is, with a `From` for each skip.

    Every sample is an image to dlib. Here a vector of n features stands for one of shape (n, 1, 1).
    """

    def __init__(self, shape: Sequence[int | None], has_bytes: bool, nests: bool) -> None:
        self.top = Node(tuple(size or ANY_SIZE for size in shape))
        self.arrays: dict[Layer, dict[str, np.ndarray]] = {}
        self.is_open, self.has_bytes, self._nests = None in shape, has_bytes, nests
        self._nodes, self._tags = [self.top], dict[int, Node]()
        self._name, self._helpers, self._made_up = "", 0, 0

    def finished(self, keeps_all: bool) -> list[Layer]:
        """The net's layers. If it `keeps_all`, that includes other heads than the top, such as a YOLO net has."""
        if not self._nests:
            return self._listed()
        chain = _between(self._nodes[0], self.top)
        if keeps_all and not all(node.is_used for node in self._nodes[1:]):
            raise NotNested
        return chain

    def _listed(self) -> list[Layer]:
        chain = []
        for before, node in pairwise([*self._nodes, Node((), source=self.top)]):
            chain += [_from(node.source)] if node.source and node.source is not before else []
            chain += [node.layer] if node.layer else []
        return chain

    # Adding layers

    def begin(self, name: str) -> None:
        """The layers that are added from now on stand for dlib's layer of this name."""
        self._name, self._helpers = name, 0

    def add(self, layer: Layer, shape: Shape = (), **arrays: np.ndarray) -> None:
        layer.name = layer.name or self._name
        self.arrays[layer] = arrays
        self.top = Node(shape or tuple(layer.build(self.top.shape)), layer, self.top, self.top.depth + 1)
        self._nodes.append(self.top)

    def add_helper(self, layer: Layer, **arrays: np.ndarray) -> None:
        """A layer that dlib has no need of, named like "fc1_flatten1"."""
        self._helpers += 1
        layer.name = f"{self._name}_{type(layer).__name__.lower()}{self._helpers}"
        self.add(layer, (), **arrays)

    def as_vector(self) -> int:
        if len(self.fixed(self.top.shape)) > 1:
            self.add_helper(layers.Flatten())
        return self.top.shape[0]

    def as_image(self) -> Shape:
        if len(self.top.shape) == 1:
            self.add_helper(layers.Reshape((-1, 1, 1)))
        return self.top.shape

    def fixed(self, shape: Shape) -> Shape:
        if self.is_open and shape[1:] not in ((), (1, 1)):
            raise ValueError("it needs images of one size, which the file does not give; pass input_shape")
        return shape

    def make_up(self, count: int) -> None:
        self._made_up += count
        if self._made_up > MOST_MADE_UP:
            raise ValueError(
                f"its fixed arrays would pass the limit of {MOST_MADE_UP:,} numbers; check input_shape"
            )

    def add_along_rows(self, layer: Layer, **arrays: np.ndarray) -> None:
        """A layer that acts on the last axis, but would not take an image as it is."""
        *rest, columns = self.fixed(self.as_image())
        self.add_helper(layers.Reshape((-1, columns)))
        self.add(layer, (), **arrays)
        self.add_helper(layers.Reshape((*rest, -1)))

    def add_flat(self, add: Callable[[], None]) -> None:
        """Add a layer that takes each sample as one vector, and then restore the shape."""
        shape = self.top.shape
        self.as_vector()
        add()
        if len(shape) > 1:
            self.add_helper(layers.Reshape(shape))

    # Branches

    def tag(self, tag: int) -> None:
        self._tags[tag] = self.top

    def tagged(self, tag: int) -> Node:
        if tag not in self._tags:
            raise ValueError(f"no layer before it has the tag {tag}")
        return self._tags[tag]

    def alike(self, ends: list[Node]) -> list[Node]:
        """All as images, if any is one."""
        if len({len(end.shape) for end in ends}) > 1:
            for place, self.top in enumerate(ends):
                self.as_image()
                ends[place] = self.top
        return ends

    def branches(self, ends: list[Node]) -> list[list[Layer]]:
        """The layers on the way to each end from their fork, which becomes the top."""
        if not self._nests:
            self.top = self._nodes[-1]
            return [[] if end is self.top else [_from(end)] for end in ends]
        self.top = reduce(_fork, ends)
        return [_between(self.top, end) for end in ends]

    def padded(self, end: Node, shape: Shape) -> Node:
        """dlib adds unequal shapes as if the smaller ended in zeros. A fixed identity does the same."""
        if end.shape == shape:
            return end
        taps = [wanted - size + 1 for wanted, size in zip(shape[1:], end.shape[1:], strict=True)]
        self.make_up(end.shape[0] * shape[0] * prod(taps))
        weight = np.zeros((end.shape[0], shape[0], *taps), np.float32)
        weight.reshape(*weight.shape[:2], -1)[..., 0] = np.eye(end.shape[0], shape[0], dtype=np.float32)
        layer = (
            layers.ConvTranspose(shape[0], tuple(taps), bias=False) if taps else layers.Dense(shape[0], False)
        )
        self.top = end
        layer._freeze(True)
        self.add_helper(layer, weight=weight if taps else weight.T)
        return self.top
