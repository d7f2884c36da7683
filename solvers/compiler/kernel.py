"""The one primitive that a back end implements: expressions stored over a nest of loops.

A map, a reduction, a matrix product, a convolution and a gather differ only in their views.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from .view import Buffer, Shape, View, common_modes, has_cut_axis

BOOL, UINT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "uint32", "int64", "float32", "float64"))

REDUCTIONS = ("sum", "max")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "absolute", "sqrt", "floor", "rint")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
TRANSCENDENTAL = ("exp", "log", "tanh", "erf", "expm1", "log1p", "sin", "cos", "arctan", "power")


class Node:
    """One operation. Equal nodes are the same object, so shared work is done once.

    `op` is a name from the tuples above, with NumPy's meaning, or one of:
    - "const": the number `value`
    - "position": where the view `value` puts this element
    - "load": the element of the view `value`. An argument is a further offset; a negative one gives 0
    - "where", "cast" (by value) and "bitcast"
    Operands have the result's type, but for conditions, offsets and the operands of casts and comparisons.
    """

    __slots__ = ("op", "dtype", "args", "value", "depth", "has_view", "reads_memory", "is_cut", "__weakref__")
    op: str
    dtype: np.dtype
    args: tuple[Node, ...]
    value: Any
    depth: int
    has_view: bool
    reads_memory: bool  # itself, or through an argument
    is_cut: bool  # whether its view, or an argument's, has an axis of several modes

    def __new__(cls, op: str, dtype: np.dtype, args: tuple[Node, ...] = (), value: Any = None) -> Node:
        key = (op, dtype, args, repr(value) if op == "const" else value)  # repr tells -0.0 from 0.0
        nodes = _existing.nodes
        if (known := nodes.get(key)) and (node := known()):
            return node
        node = object.__new__(cls)
        node.op, node.dtype, node.args, node.value = op, dtype, args, value
        node.depth, node.has_view, node.reads_memory = 0, op in ("load", "position"), op == "load"
        node.is_cut = node.has_view and has_cut_axis(value.axes)
        for arg in args:
            if arg.depth >= node.depth:
                node.depth = arg.depth + 1
            node.reads_memory |= arg.reads_memory
            node.is_cut |= arg.is_cut
        nodes[key] = ref(node, partial(nodes.pop, key))
        return node

    @property
    def is_plain_load(self) -> bool:
        return self.op == "load" and not self.args

    def viewed(self, change: Callable[[View], View]) -> Node:
        """The same work with every view changed."""
        if self.args:
            return rewritten([self], change)[0]
        return Node(self.op, self.dtype, (), change(self.value)) if self.has_view else self


class _Existing(threading.local):
    """The nodes that are alive. Each thread traces its own plans, so it keeps its own and needs no lock."""

    def __init__(self) -> None:
        self.nodes: dict[object, ref[Node]] = {}  # a WeakValueDictionary would take twice as long


_existing = _Existing()


def load(view: View) -> Node:
    assert view.buffer
    return Node("load", view.buffer.dtype, (), view)


def walk(roots: Iterable[Node], stop: Sequence[str] = ()) -> list[Node]:
    """Every node under the roots, each after its arguments, not looking beneath the `stop` operations."""
    seen: dict[Node, None] = {}
    _visit(roots, stop, seen)
    return list(seen)


def _visit(nodes: Iterable[Node], stop: Sequence[str], seen: dict[Node, None]) -> None:
    """The recursion of `walk`. As a closure it would be a cycle, which would keep the nodes' arrays in memory."""
    for node in nodes:
        if node not in seen:
            if node.args and node.op not in stop:
                _visit(node.args, stop, seen)
            seen[node] = None


def rewritten(
    roots: Sequence[Node],
    views: Callable[[View], View] | None = None,
    swaps: dict[Node, Node] | None = None,
) -> list[Node]:
    """The roots with every view changed, and some nodes swapped for others."""
    new = dict(swaps or {})
    for node in walk(roots):
        if node not in new:
            value = views(node.value) if views and node.has_view else node.value
            args = tuple(map(new.__getitem__, node.args))
            is_same = (args, value) == (node.args, node.value)
            new[node] = node if is_same else Node(node.op, node.dtype, args, value)
    return [new[root] for root in roots]


class Store(NamedTuple):
    """A value, and the place to which a kernel writes it."""

    target: Node  # the load that would read it back; a negative offset stores nothing
    value: Node


@dataclass(frozen=True, eq=False)
class Kernel:
    """At each index of `shape`, all values are computed and then stored.

    Reductions run over the `reduced` axes. A store that does not vary along those is *late*: it is made
    once, after them, and only it may use their results. An `ordered` kernel has no reductions: it visits
    its `reduced` axes one index at a time, in order, since later ones may load what earlier ones stored.
    Nothing at all happens while the int64 at `guard` is not zero.
    """

    shape: Shape
    stores: tuple[Store, ...]
    reduced: frozenset[int] = frozenset()
    ordered: bool = False
    guard: View | None = None

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.reduced]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(chain(*self.stores))

    @cached_property
    def views(self) -> list[View]:
        return list({node.value: None for node in self.nodes if node.has_view})

    @cached_property
    def buffers(self) -> set[Buffer]:
        return {view.buffer for view in self.views if view.buffer}

    @cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def late(self) -> list[Store]:
        if not self.reduced or self.ordered:
            return []
        direct = [store for store in self.stores if not store.target.args]
        return [store for store in direct if not any(map(store.target.value.varies, self.reduced))]

    @property
    def early(self) -> list[Store]:
        return [store for store in self.stores if store not in self.late]

    @cached_property
    def body(self) -> list[Node]:
        """What is computed at every index, as opposed to once after the reductions."""
        stored = [node for target, value in self.early for node in (*target.args, value)]
        return walk(stored + [node.args[0] for node in self.reductions])

    @cached_property
    def reads(self) -> list[Node]:
        used = walk(node for target, value in self.stores for node in (*target.args, value))
        return [node for node in used if node.op == "load"] + ([load(self.guard)] if self.guard else [])

    @cached_property
    def writes(self) -> list[Node]:
        return [store.target for store in self.stores]

    @cached_property
    def factors(self) -> tuple[Node, Node] | None:
        """For a matrix product or convolution, the two loads whose products are summed."""
        if len(self.reductions) != 1 or self.early or self.reductions[0].op != "sum":
            return None
        term = self.reductions[0].args[0]
        if term.op != "multiply" or not all(arg.is_plain_load for arg in term.args):
            return None
        a, b = term.args
        shared = any(not (a.value.varies(axis) and b.value.varies(axis)) for axis in self.kept)
        return (a, b) if shared else None

    @cached_property
    def code(self) -> tuple[object, ...]:
        """What is computed, apart from where: views stand as their places in `views`."""
        numbers: dict[object, int] = {x: k for xs in (self.nodes, self.views) for k, x in enumerate(xs)}
        place = numbers.__getitem__
        lines = [
            (x.op, x.dtype.char, place(x.value) if x.has_view else repr(x.value), *map(place, x.args))
            for x in self.nodes
        ]
        stores = tuple(map(place, chain(*self.stores)))
        return tuple(lines), stores, len(self.shape), tuple(sorted(self.reduced)), self.ordered

    def rewritten(
        self,
        views: Callable[[View], View] | None = None,
        swaps: dict[Node, Node] | None = None,
        **changes: Any,
    ) -> Kernel:
        nodes = rewritten(list(chain(*self.stores)), views, swaps)
        return replace(self, stores=tuple(map(Store, nodes[::2], nodes[1::2])), **changes)

    def along(self, axes: Sequence[int]) -> Kernel:
        """With only these loops, each of the others being held at its first index."""
        shape = tuple(self.shape[axis] for axis in axes)
        reduced = frozenset(place for place, axis in enumerate(axes) if axis in self.reduced)
        return self.rewritten(lambda view: view.transposed(axes), shape=shape, reduced=reduced)

    def modes(self) -> list[Shape]:
        """For each axis, the sizes into which all its views can be cut. It raises `Irregular` if there are none."""
        by_axis = zip(*(view.axes for view in self.views), strict=True)
        return [common_modes(frozenset(axes)) for axes in by_axis]

    def flattened(self) -> Kernel:
        """The same work in the fewest loops such that every view has one stride for each.

        Loops are in the order of the largest view's memory, outermost first.
        """
        if not self.shape or (len(self.shape) == 1 and all(len(view.axes[0]) == 1 for view in self.views)):
            return self
        cuts = self.modes()
        sizes = [size for cut in cuts for size in cut]
        is_reduced = [axis in self.reduced for axis, cut in enumerate(cuts) for _ in cut]
        strides = {view: view.reshaped(sizes).strides for view in self.views}
        ranked = sorted(self.views, key=lambda view: (view.buffer is None, -view.count))
        order = sorted(range(len(sizes)), key=lambda loop: [-abs(strides[view][loop]) for view in ranked])
        if self.ordered:
            order.sort(key=lambda loop: loop if is_reduced[loop] else len(sizes))
        loops: list[int] = []
        for loop in reversed(order):
            for inner in loops[-1:] if self.ordered else loops:
                follows = all(s[loop] == s[inner] * sizes[inner] for s in strides.values())
                if follows and is_reduced[loop] == is_reduced[inner]:
                    sizes[inner] *= sizes[loop]
                    break
            else:
                loops.append(loop)
        loops.reverse()
        shape = tuple(sizes[loop] for loop in loops)
        return self.rewritten(
            lambda view: View.strided(view.buffer, shape, [strides[view][k] for k in loops], view.offset),
            shape=shape,
            reduced=frozenset(place for place, loop in enumerate(loops) if is_reduced[loop]),
        )

    def in_two_stages(self, parts: int, like: View) -> tuple[Kernel, Kernel]:
        """Split the reductions, so that several workers can share each.

        The first kernel is to be run once for each part of the reduced indices, with its late stores moved
        on by one result's size each time. They are laid out as `like`. The second kernel finishes the work.
        """
        size = prod(self.shape[axis] for axis in self.kept)
        result_shape = tuple(1 if axis in self.reduced else n for axis, n in enumerate(self.shape))
        shape = (parts, *result_shape)
        stores, finished = list(self.early), {}

        def across_parts(view: View, stride: int = 0) -> View:
            return View.strided(view.buffer, shape, (stride, *view.strides), view.offset)

        for node in self.reductions:
            subtotal = like.packed(Buffer(node.dtype, parts * size), result_shape)
            stores.append(Store(load(subtotal.broadcast(self.shape)), node))
            finished[node] = Node(node.op, node.dtype, (load(across_parts(subtotal, size)),))
        second = replace(self, stores=tuple(self.late))
        second = second.rewritten(across_parts, finished, shape=shape, reduced=frozenset({0}))
        return replace(self, stores=tuple(stores)), second.flattened()


@dataclass(frozen=True, eq=False)
class Call:
    """Python between kernels: `function` is given an array for each input, then for each output."""

    function: Callable[..., None]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    def flattened(self) -> Call:
        return self

    @property
    def reads(self) -> list[Node]:
        return [load(view) for view in self.inputs]

    @property
    def writes(self) -> list[Node]:
        return [load(view) for view in self.outputs]


@dataclass(frozen=True, eq=False)
class Loop:
    """The same kernels once for each turn. Only the buffers that go `by_turn` differ between turns."""

    body: tuple[Kernel, ...]
    turns: range

    def flattened(self) -> Loop:
        return replace(self, body=tuple(kernel.flattened() for kernel in self.body))

    @property
    def moving(self) -> dict[Buffer, View]:
        buffers = (view.buffer for kernel in self.body for view in kernel.views)
        return {buffer: buffer.by_turn for buffer in buffers if buffer and buffer.by_turn}

    @property
    def reads(self) -> list[Node]:
        return [load(x.value.buffer.by_turn or x.value) for kernel in self.body for x in kernel.reads]

    @property
    def writes(self) -> list[Node]:
        return [load(x.value.buffer.by_turn or x.value) for kernel in self.body for x in kernel.writes]

    def taking_turns(self, window: Callable[[View], Any]) -> Iterator[int]:
        """The turns. During each, the moving buffers have their arrays for it."""
        wholes = {buffer: window(rows) for buffer, rows in self.moving.items()}
        for turn in self.turns:
            for buffer, whole in wholes.items():
                buffer.array = whole[turn]
            yield turn


Instruction = Kernel | Call | Loop


def overlap(a: Node, b: Node) -> bool:
    """Whether two loads may touch the same memory."""
    if a.value.buffer is not b.value.buffer:
        return False
    (low, high), (other_low, other_high) = a.value.span, b.value.span
    if a.args or b.args or a is b:
        return True
    return low <= other_high and other_low <= high and not _are_interleaved(a.value, b.value)


def _are_interleaved(a: View, b: View) -> bool:
    """Whether they take different parts of each row, as two slices of a last axis do."""
    for period in {abs(stride) for axis in a.axes for _, stride in axis if stride}:
        (low, high), (other_low, other_high) = (
            x._replace(axes=(tuple(mode for axis in x.axes for mode in axis if mode[1] % period),)).span
            for x in (a, b)
        )
        if high - low < (other_low - low) % period < period - (other_high - other_low):
            return True
    return False


def clashes(first: Instruction, second: Instruction) -> list[tuple[Node, Node]]:
    """The pairs of accesses that fix the order of two instructions."""
    pairs = chain(product(first.writes, second.reads + second.writes), product(first.reads, second.writes))
    return [(a, b) for a, b in pairs if a.value.buffer is b.value.buffer and overlap(a, b)]
