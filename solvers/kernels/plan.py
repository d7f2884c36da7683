"""A plan collects the kernels that traced code asks for, to be compiled once and replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from .backend import Array, Backend, Segment
from .fusion import fused, without_dead_work
from .kernel import INT64, Call, Kernel, Node, Step, Store, load, overlap, walk
from .tensor import Tensor
from .view import Buffer, Irregular, Padding, Shape, View, common_modes


class Plan:
    """`dtype` is the float type of results whose operands have none."""

    def __init__(self, backend: Backend, dtype: Any) -> None:
        self.backend, self.dtype = backend, np.dtype(dtype)
        self._steps: list[Step | None] = []  # None is a fence
        self._buffers: dict[int, Buffer] = {}
        self._guard: View | None = None

    def compile(self) -> Segment:
        steps = fused(without_dead_work(self._steps))
        return self.backend.compile([step for step in without_dead_work(steps) if step])

    # Tensors

    def _tensor(self, view: View) -> Tensor:
        return Tensor(self, load(view), view.shape)

    def array(self, array: Array) -> Tensor:
        """An array on the device, read at each replay. No other array in the plan may share its memory."""
        buffer = self._buffers.setdefault(id(array), Buffer(array.dtype, array.size, array, scratch=False))
        return self._tensor(View.strided(buffer, array.shape, [s // array.itemsize for s in array.strides]))

    def constant(self, values: np.ndarray) -> Tensor:
        dtype = self.dtype if values.dtype.kind == "f" else INT64
        return self.array(self.backend.upload(values.astype(dtype, order="C")))

    def full(self, shape: Shape, value: float, dtype: Any = None) -> Tensor:
        dtype = np.dtype(dtype or self.dtype)
        return Tensor(self, Node("const", dtype, (), dtype.type(value).item()), shape)

    def positions(self, shape: Shape, dtype: Any = INT64, like: Tensor | None = None) -> Tensor:
        """0, 1, 2, ... in row-major order, or in the memory order of `like`."""
        view = View.row_major(None, shape) if like is None else like.layout.packed(None)
        return Tensor(self, Node("position", np.dtype(dtype), (), view), shape)

    def empty(self, shape: Shape, dtype: Any = None, like: Tensor | None = None) -> Tensor:
        """Scratch memory, which costs nothing unless it is used."""
        buffer = Buffer(np.dtype(dtype or self.dtype), prod(shape))
        return self._tensor(
            View.row_major(buffer, shape) if like is None else like.layout.packed(buffer, shape)
        )

    def padded(self, x: Tensor, margins: Sequence[tuple[int, int]], like: Tensor | None = None) -> Tensor:
        """x in memory, with so many zeros before and after each of its last axes."""
        if not np.any(margins):
            return x.stored(like)
        before, after = np.transpose([(0, 0)] * (x.ndim - len(margins)) + list(margins)).tolist()
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        whole = self.empty(shape, x.dtype, x if like is None else like)
        ends = [first + size for first, size in zip(before, x.shape, strict=True)]
        x.moved_to(whole[tuple(map(slice, before, ends))])
        assert whole.layout.buffer
        axes = map(Padding, whole.layout.strides, shape, before, ends)
        whole.layout.buffer.padding = tuple(axis for axis in axes if axis.end - axis.first < axis.length)
        return whole

    # Steps

    def assign(self, *pairs: tuple[Tensor, Any]) -> None:
        """target[...] = value for each pair, all at once: every value sees the old targets."""
        shape, targets = pairs[0][0].shape, [target.node for target, _ in pairs]
        values = [self._fitted(value, target) for target, value in pairs]
        for value in values:
            loads = Kernel(shape, (Store(targets[0], value.node),)).reads
            if any(overlap(read, target) and read is not target for read in loads for target in targets):
                value.node = value.moved_to(self.empty(shape, value.dtype, value)).node
        self._add(Kernel(shape, tuple(Store(t, v.node) for t, v in zip(targets, values, strict=True))))

    def scatter(self, table: Tensor, index: Tensor, values: Any, add: bool) -> None:
        """table[index] = values, or +=, one index after another, so that repeats are well defined."""
        target = table.rows(index.stored())
        value = self._fitted(values, target)
        if any(overlap(node, target.node) for node in walk([value.node]) if node.op == "load"):
            value = value.moved_to(self.empty(value.shape, value.dtype))
        store = Store(target.node, (target + value if add else value).node)
        self._add(Kernel(target.shape, (store,), frozenset(range(index.ndim)), ordered=True))

    def reduce(self, op: str, x: Tensor, axes: Sequence[int], like: Tensor | None) -> Tensor:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        result = self.empty(shape, x.dtype, x if like is None else like.reshape(shape))
        store = Store(result.broadcast_to(x.shape).node, Node(op, x.dtype, (x.node,)))
        self._add(Kernel(x.shape, (store,), frozenset(axes)))
        return result

    def call(
        self, function: Callable[..., None], inputs: Sequence[Tensor], outputs: Sequence[Shape]
    ) -> list[Tensor]:
        """Run function(*inputs, *outputs) on real arrays at this point of each replay; it fills the outputs."""
        plain = [x if x.is_row_major else x.moved_to(self.empty(x.shape, x.dtype)) for x in inputs]
        results = [self.empty(shape) for shape in outputs]
        self._steps.append(Call(function, tuple(x.layout for x in plain), tuple(y.layout for y in results)))
        return results

    def fence(self) -> None:
        """Fuse nothing across this point, so that like work on either side gets the same kernels."""
        self._steps.append(None)

    @contextmanager
    def unless(self, flag: Tensor) -> Iterator[None]:
        """The kernels added inside do nothing while this int64 is not zero."""
        outer, self._guard = self._guard, flag.layout
        yield
        self._guard = outer

    def _fitted(self, value: Any, target: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.astype(target.dtype, copy=False).broadcast_to(target.shape).copy()
        return self.full(target.shape, value, target.dtype)

    def _add(self, kernel: Kernel) -> None:
        axes = [axis for axis, size in enumerate(kernel.shape) if size > 1]
        kernel = kernel.rewritten(
            lambda view: view.transposed(axes),
            shape=tuple(kernel.shape[axis] for axis in axes),
            reduced=frozenset(place for place, axis in enumerate(axes) if axis in kernel.reduced),
        )
        try:
            for axis in range(len(axes)):
                common_modes(view.axes[axis] for view in kernel.views)
        except Irregular:  # one view cuts an axis as 2x3 and another as 3x2
            kernel = kernel.rewritten(
                swaps={x: self._plain(x) for x in kernel.reads if x not in kernel.writes}
            )
        self._steps.append(replace(kernel, guard=self._guard))

    def _plain(self, read: Node) -> Node:
        view = read.value
        if all(len(axis) <= 1 for axis in view.axes):
            return read
        key = tuple(slice(None if view.varies(axis) else 1) for axis in range(len(view.axes)))
        distinct = self._tensor(view)[key]
        return distinct.moved_to(self.empty(distinct.shape, read.dtype)).broadcast_to(view.shape).node
