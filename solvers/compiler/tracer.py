"""The tracer. A `Tensor` stands in for a NumPy array, and a `Plan` collects the kernels that it asks for.

Elementwise work and views are lazy, which is what fuses them: a kernel is added to the plan only for a
reduction or a store, and a lazy tensor reads its memory at that time.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import product
from typing import Any
from weakref import ref

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from .backend import Array
from .kernel import FLOAT32, FLOAT64, INT64, TRANSCENDENTAL, Call, Node, Store, load, overlap, walk
from .recorder import Recorder, scratch
from .view import Buffer, Irregular, Mode, Padding, Shape, View, common_shape, spaced

Axes = int | Sequence[int] | None
UNROLLED = 9  # a reduction this short, such as a pooling window, is written out and so fuses

# NumPy's ufuncs and functions that can be traced, by name. `operations` fills it in.
OPERATIONS: dict[str, Callable[..., Any]] = {}


class TraceError(TypeError):
    """The code does something that cannot be turned into a kernel."""


class Tensor(NDArrayOperatorsMixin):
    """An array that is not computed yet: an expression over views of memory, with NumPy's methods and operators."""

    is_array = False  # even if it has no axes; otherwise that makes it a number, which `+=` does not change
    _aliases: list[ref[Tensor]] | None = None  # all that NumPy would have share this one's memory

    def __init__(self, plan: Plan, node: Node, shape: Shape) -> None:
        self.plan, self.node, self.shape = plan, node, shape

    dtype = property(lambda self: self.node.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(lambda self: self.transpose())

    def __len__(self) -> int:
        return self.shape[0]

    # Memory

    @property
    def layout(self) -> View:
        """The view that decides how a copy is laid out: that of the largest thing read.

        Rows that are picked by an index decide it, and not the index, so each row stays in one piece.
        """
        if self.node.op == "load":
            return self.node.value
        loads = [node for node in walk([self.node], stop=["load"]) if node.op == "load"]
        largest = max(loads, key=lambda x: self.size if x.args else x.value.count, default=None)
        return largest.value if largest else View.row_major(None, self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.node.is_plain_load and self.layout == View.row_major(self.layout.buffer, self.shape)

    @property
    def is_costly(self) -> bool:
        """Whether it takes longer to compute again than to store and load."""
        return any(node.op in TRANSCENDENTAL for node in walk([self.node]))

    def stored(self, like: Tensor | None = None) -> Tensor:
        """This tensor in memory, laid out as `like` if that is given. It is computed only once."""
        if self.node.is_plain_load and (like is None or self.layout.innermost == like.layout.innermost):
            return self
        return self.stored_anew(self if like is None else like)

    def stored_anew(self, like: Tensor | None = None) -> Tensor:
        """This tensor in memory of its own, which is row-major unless it is laid out as `like`."""
        target = self.plan.empty(self.shape, self.dtype, like)
        self.plan.add_kernel(self.shape, [Store(target.node, self.node)])
        return self._now_in(target)

    def moved_to(self, target: Tensor) -> Tensor:
        self.plan.assign((target, self))
        return self._now_in(target)

    def _now_in(self, target: Tensor) -> Tensor:
        if not self.node.is_plain_load:
            self.node = target.node
        return target

    def copy(self) -> Tensor:
        return Tensor(self.plan, self.node, self.shape)

    # Views

    def _viewed(self, shape: Shape, change: Callable[[View], View]) -> Tensor:
        try:
            node = self.node.viewed(change)
        except Irregular:
            node = self.stored_anew().node.viewed(change)
        return Tensor(self.plan, node, shape)

    def _aliased(self, shape: Shape, change: Callable[[View], View]) -> Tensor:
        self._aliases = self._aliases or [ref(self)]
        return self._viewed(shape, change)._among(self._aliases)

    def _among(self, aliases: list[ref[Tensor]]) -> Tensor:
        self._aliases = aliases
        aliases.append(ref(self))
        return self

    def reshape(self, *shape: Any) -> Tensor:
        wanted = np.empty(self.shape, []).reshape(*shape).shape  # NumPy's checks and its -1, in no memory
        return self if wanted == self.shape else self._aliased(wanted, lambda view: view.reshaped(wanted))

    def transpose(self, *axes: Any) -> Tensor:
        order = normalize_axis_tuple(np.ravel(axes).tolist() or range(self.ndim)[::-1], self.ndim)
        return self._aliased(tuple(self.shape[axis] for axis in order), lambda view: view.transposed(order))

    def broadcast_to(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        if common_shape(shape, self.shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        source, grows = self, math.prod(shape) > self.size
        if grows and self.node.depth and self.node.reads_memory:
            self.stored()  # or its work would be repeated
        elif grows and self.node.is_plain_load and self.layout.stutters:
            source = self.stored_anew(self)
        return source._viewed(shape, lambda view: view.broadcast(shape))

    def repeated(self, sizes: Shape) -> Tensor:
        """With new last axes along which it is the same. Unlike broadcasting, this never stores it."""
        shape, new = self.shape + sizes, View.strided(None, sizes, [0] * len(sizes)).axes
        return self._viewed(shape, lambda view: view._replace(axes=view.axes + new))

    def sampled(self, axis: int, start: int, *walks: Mode) -> Tensor:
        """Replace an axis by one for each (count, step): index (i, j) reads start + i·step₁ + j·step₂."""
        if not start and walks == ((self.shape[axis], 1),) and self.shape[axis]:
            return self
        low, high = View(None, (walks,), start).span
        if low < 0 or high >= self.shape[axis] or any(count < 1 for count, _ in walks):
            raise IndexError(f"indices {low} to {high} are not within an axis of {self.shape[axis]}")
        shape = (*self.shape[:axis], *(count for count, _ in walks), *self.shape[axis + 1 :])
        return self._aliased(shape, lambda view: view.sampled(axis, start, walks))

    def __getitem__(self, key: Any) -> Tensor:
        keys = key if isinstance(key, tuple) else (key,)
        result, axis = self, 0
        for part in keys:
            if part is ...:
                axis += self.ndim - sum(k is not None and k is not ... for k in keys)
            elif part is None:
                result, axis = result.reshape(*result.shape[:axis], 1, *result.shape[axis:]), axis + 1
            elif isinstance(part, slice):
                indices = range(result.shape[axis])[part]
                result, axis = result.sampled(axis, indices.start, (len(indices), indices.step)), axis + 1
            elif isinstance(part, int | np.integer):
                result = result.sampled(axis, range(result.shape[axis])[part])
            else:
                raise untraceable("indexing by an array or mask")
        return result

    def rows(self, index: Tensor) -> Tensor:
        """self[index]. An index out of range reads zeros, and assigning to it does nothing."""
        table = self.stored()
        if len(table.layout.axes[0]) > 1:
            table = table.stored_anew()
        shape = index.shape + self.shape[1:]
        index = index.astype(INT64, copy=False).reshape(index.shape + (1,) * (self.ndim - 1))
        offset: Any = np.where((index >= 0) & (index < len(self)), index * table.layout.strides[0], -1)
        spread = offset.node.viewed(lambda view: view.broadcast(shape))
        return Tensor(self.plan, Node("load", self.dtype, (spread,), table[0].layout.broadcast(shape)), shape)

    def positions(self, axis: int) -> Tensor:
        """0, 1, 2, ... for each index along that axis, as floats."""
        return self.plan.positions((self.shape[axis],), self.plan.dtype)

    # Arithmetic

    def astype(self, dtype: Any, copy: bool = True) -> Tensor:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        if dtype.kind not in "biu" and dtype not in (FLOAT32, FLOAT64):
            raise untraceable(f"the type {dtype}")
        return Tensor(self.plan, Node("cast", dtype, (self.node,)), self.shape)

    def view(self, dtype: Any) -> Tensor:
        return Tensor(self.plan, Node("bitcast", np.dtype(dtype), (self.node,)), self.shape)

    def _reduced(self, op: str, axis: Axes, keepdims: bool, like: Tensor | None = None) -> Tensor:
        axes = sorted(axes_of(self, axis))
        kept = tuple(1 if index in axes else size for index, size in enumerate(self.shape))
        shape = kept if keepdims else tuple(size for index, size in enumerate(kept) if index not in axes)
        wide = {"b": self.plan.dtype, "f": self.dtype}.get(self.dtype.kind, INT64)
        terms = self.astype(wide, copy=False)
        count = self.size // math.prod(kept)
        if count > 1 and (like is not None or count > UNROLLED or count == self.size):
            return self.plan.reduce(op, terms, axes, like).reshape(shape)
        picks = [
            map(slice, range(n), range(1, n + 1)) if i in axes else [slice(None)]
            for i, n in enumerate(self.shape)
        ]
        combine: Any = np.add if op == "sum" else np.maximum
        result = reduce(combine, [terms[key] for key in product(*picks)]).copy()
        return (result if like is None else result.stored(like.reshape(kept))).reshape(shape)

    def sum(
        self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, like: Tensor | None = None
    ) -> Tensor:
        if dtype is None or isinstance(dtype, int):  # a rule may give `keepdims` there, as in PyTorch
            return self._reduced("sum", axis, keepdims or bool(dtype), like)
        return self.astype(dtype)._reduced("sum", axis, keepdims, like).astype(dtype)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        largest = self._reduced("max", axis, keepdims)
        return largest.astype(bool) if self.dtype == bool else largest

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return OPERATIONS["min"](self, axis, keepdims)

    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        total = self.sum(axis, dtype, keepdims=keepdims)
        if dtype is None or isinstance(dtype, int):
            return total * (total.size / self.size)
        return (total / (self.size // total.size)).astype(dtype)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    # NumPy's functions bind as methods.
    ravel, dot, var, std, round, any, all = np.ravel, np.dot, np.var, np.std, np.round, np.any, np.all
    squeeze, swapaxes, diagonal, trace = np.squeeze, np.swapaxes, np.diagonal, np.trace

    def flatten(self) -> Tensor:
        return self.reshape(-1).copy()

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (out,) = options.pop("out", (None,))
        if options or name not in OPERATIONS:
            raise untraceable(f"np.{name}" + (f" with {min(options)}=" if options else ""))
        result = OPERATIONS[name](*inputs)
        if out is None or (isinstance(out, Tensor) and not (out.ndim or out.is_array)):
            return result
        if not isinstance(out, Tensor) or sum(alias() is not None for alias in out._aliases or ()) > 1:
            raise TraceError(
                f"np.{name} cannot be traced in place on a NumPy array, a view or an array that has views; "
                "write `x = x + y` for `x += y`"
            )
        out.node = result.astype(out.dtype).broadcast_to(out.shape).node
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in OPERATIONS:
            raise untraceable(f"np.{function.__name__}")
        return OPERATIONS[function.__name__](*args, **options)

    def __bool__(self) -> bool:
        raise untraceable("`if`, `max` or `min` on a value that is known only at run time")

    def __float__(self) -> float:
        raise untraceable("float(), or a function of the math module,")

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise untraceable("conversion to a NumPy array")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise untraceable("assignment to part of an array")


def axes_of(x: Any, axis: Axes) -> tuple[int, ...]:
    """Those that NumPy's `axis` argument names, counted from 0."""
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def untraceable(what: str) -> TraceError:
    known = ", ".join(sorted(OPERATIONS))
    return TraceError(f"{what} cannot be traced into a kernel; use operators and NumPy's {known}")


@contextmanager
def planning() -> Iterator[None]:
    """Pauses Python's search for cycles. A plan's many passing objects would set it off, for a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Plan(Recorder):
    """A recorder that makes tensors, and turns what is assigned to them into kernels."""

    # Tensors

    def _tensor(self, view: View) -> Tensor:
        return Tensor(self, load(view), view.shape)

    def array(self, array: Array) -> Tensor:
        """An array on the device, read at each replay. No other array in the plan may share its memory."""
        if not (buffer := self.buffers.get(id(array))):
            buffer = self.buffers[id(array)] = Buffer(array.dtype, array.size, array, scratch=False)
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
        view = scratch(shape, np.dtype(dtype or self.dtype))
        return self._tensor(view if like is None or not shape else like.layout.packed(view.buffer, shape))

    def several(self, count: int, like: Tensor) -> Tensor:
        """Scratch memory for so many tensors like this one."""
        stride = spaced(like.size)
        view = like.layout.packed(Buffer(like.dtype, count * stride, pitch=stride))
        return self._tensor(view._replace(axes=(((count, stride),), *view.axes)))

    def padded(self, x: Tensor, margins: Sequence[tuple[int, int]], like: Tensor | None = None) -> Tensor:
        """x in memory, with so many zeros before and after each of its last axes. From now on x is read from there."""
        if not np.any(margins):
            return x.stored(like)
        before, after = np.transpose([(0, 0)] * (x.ndim - len(margins)) + list(margins)).tolist()
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        whole = self.empty(shape, x.dtype, x if like is None else like)
        ends = [first + size for first, size in zip(before, x.shape, strict=True)]
        x.node = x.moved_to(whole[tuple(map(slice, before, ends))]).node
        assert whole.layout.buffer
        axes = map(Padding, whole.layout.strides, shape, before, ends)
        whole.layout.buffer.padding = tuple(axis for axis in axes if axis.end - axis.first < axis.length)
        return whole

    # Instructions

    def assign(self, *pairs: tuple[Tensor, Any]) -> None:
        """target[...] = value for each pair, all at once: every value sees the old targets."""
        shape, targets = pairs[0][0].shape, [target.node for target, _ in pairs]
        values = [self._fitted(value, target) for target, value in pairs]
        written = {target.value.buffer for target in targets}
        for value in values:
            nodes = walk([*targets[0].args, value.node])
            loads = [x for x in nodes if x.op == "load" and x.value.buffer in written]
            if any(overlap(read, target) and read is not target for read in loads for target in targets):
                value.node = value.stored_anew(value).node
        self.add_kernel(shape, [Store(t, v.node) for t, v in zip(targets, values, strict=True)])

    def _fitted(self, value: Any, target: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value.astype(target.dtype, copy=False).broadcast_to(target.shape).copy()
        return self.full(target.shape, value, target.dtype)

    def scatter(self, table: Tensor, index: Tensor, values: Any, add: bool) -> None:
        """table[index] = values, or +=, one index after another, so that repeats are well defined."""
        target = table.rows(index.stored())
        value = self._fitted(values, target)
        if any(overlap(node, target.node) for node in walk([value.node]) if node.op == "load"):
            value = value.stored_anew()
        store = Store(target.node, (target + value if add else value).node)
        self.add_kernel(target.shape, [store], range(index.ndim), ordered=True)

    def reduce(self, op: str, x: Tensor, axes: Sequence[int], like: Tensor | None) -> Tensor:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        result = self.empty(shape, x.dtype, x if like is None else like.reshape(shape))
        store = Store(result.broadcast_to(x.shape).node, Node(op, x.dtype, (x.node,)))
        self.add_kernel(x.shape, [store], axes)
        return result

    def call(
        self, function: Callable[..., None], inputs: Sequence[Tensor], outputs: Sequence[Shape]
    ) -> list[Tensor]:
        """Run function(*inputs, *outputs) on real arrays at this point of each replay; it fills the outputs."""
        plain = [x if x.is_row_major else x.stored_anew() for x in inputs]
        results = [self.empty(shape) for shape in outputs]
        reads, writes = tuple(x.layout for x in plain), tuple(y.layout for y in results)
        self.instructions.append(Call(function, reads, writes))
        return results

    @contextmanager
    def unless(self, flag: Tensor) -> Iterator[None]:
        """The kernels added inside do nothing while this int64 is not zero."""
        outer, self._guard = self._guard, flag.layout
        yield
        self._guard = outer

    # Loops

    def at_turn(self, rows: Tensor) -> Tensor:
        """rows[turn], to read or to assign to in a loop. The rows are row-major scratch memory."""
        flat = rows.reshape(len(rows), -1).layout
        return self._tensor(View.row_major(Buffer(rows.dtype, flat.shape[1], by_turn=flat), rows.shape[1:]))

    def history(self, x: Tensor, turns: int) -> Tensor:
        """What a tensor that was stored in a loop held at each of its turns, along a new first axis."""
        view = x.layout
        if not (view.buffer and (rows := view.buffer.by_turn)):
            return x.broadcast_to((turns, *x.shape))
        return self._tensor(View(rows.buffer, rows.axes[:1] + view.axes, rows.offset + view.offset))
