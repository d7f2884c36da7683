"""The tracer: a stand-in for a NumPy array that records what is done to it.

Elementwise work and views are lazy, which is what fuses them: a kernel is added to the plan only for a
reduction or a store, and a lazy tensor reads its memory at that time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from . import kernel
from .kernel import BOOL, INT64, UINT32, Node, rewritten, walk
from .view import Irregular, Mode, Shape, View

if TYPE_CHECKING:
    from .plan import Plan

Axes = int | Sequence[int] | None
DEEPEST = 48  # a longer chain is stored rather than recomputed by each of its users
UNROLLED = 9  # a reduction this short, such as a pooling window, is written out and so fuses


class TraceError(TypeError):
    """The code does something that cannot be turned into a kernel."""


class Tensor(NDArrayOperatorsMixin):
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
        """The view that decides how a copy is laid out: that of the largest thing read."""
        views = [node.value for node in walk([self.node]) if node.op == "load"]
        return max(views, key=lambda view: view.count, default=View.row_major(None, self.shape))

    @property
    def is_row_major(self) -> bool:
        return self.node.is_plain_load and self.layout == View.row_major(self.layout.buffer, self.shape)

    def stored(self, like: Tensor | None = None) -> Tensor:
        """This tensor in memory, laid out as `like` if that is given. It is computed only once."""
        if self.node.is_plain_load and (like is None or self.layout.innermost == like.layout.innermost):
            return self
        return self.moved_to(self.plan.empty(self.shape, self.dtype, like=self if like is None else like))

    def moved_to(self, target: Tensor) -> Tensor:
        self.plan.assign((target, self))
        if not self.node.is_plain_load:
            self.node = target.node
        return target

    def copy(self) -> Tensor:
        return Tensor(self.plan, self.node, self.shape)

    # Views

    def _viewed(self, shape: Shape, change: Callable[[View], View]) -> Tensor:
        try:
            (node,) = rewritten([self.node], change)
        except Irregular:
            (node,) = rewritten([self.moved_to(self.plan.empty(self.shape, self.dtype)).node], change)
        return Tensor(self.plan, node, shape)

    def _aliased(self, shape: Shape, change: Callable[[View], View]) -> Tensor:
        view = self._viewed(shape, change)
        view._aliases = self._aliases = self._aliases or [ref(self)]
        view._aliases.append(ref(view))
        return view

    def reshape(self, *shape: Any) -> Tensor:
        wanted = np.broadcast_to(0, self.shape).reshape(*shape).shape  # NumPy's checks, and its -1
        return self if wanted == self.shape else self._aliased(wanted, lambda view: view.reshaped(wanted))

    def transpose(self, *axes: Any) -> Tensor:
        order = normalize_axis_tuple(np.ravel(axes).tolist() or range(self.ndim)[::-1], self.ndim)
        return self._aliased(tuple(self.shape[axis] for axis in order), lambda view: view.transposed(order))

    def broadcast_to(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        if np.broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        repeats_work = math.prod(shape) > self.size and self.node.depth
        if repeats_work and any(node.op == "load" for node in walk([self.node])):
            self.stored()
        return self._viewed(shape, lambda view: view.broadcast(shape))

    def repeated(self, sizes: Shape) -> Tensor:
        """With new last axes along which it is the same. Unlike broadcasting, this never stores it."""
        shape, new = self.shape + sizes, View.strided(None, sizes, [0] * len(sizes)).axes
        return self._viewed(shape, lambda view: view._replace(axes=view.axes + new))

    def sampled(self, axis: int, start: int, *walks: Mode) -> Tensor:
        """Replace an axis by one for each (count, step): index (i, j) reads start + i·step₁ + j·step₂."""
        low, high = View(None, (walks,), start).span
        if low < 0 or high >= self.shape[axis] or any(count < 1 for count, _ in walks):
            raise IndexError(f"indices {low} to {high} are not within an axis of {self.shape[axis]}")
        if walks == ((self.shape[axis], 1),):
            return self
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
            elif isinstance(part, int):
                result = result.sampled(axis, range(result.shape[axis])[part])
            else:
                raise _untraceable("indexing by an array or mask")
        return result

    def rows(self, index: Tensor) -> Tensor:
        """self[index]. An index out of range reads zeros, and assigning to it does nothing."""
        table = self.stored()
        if len(table.layout.axes[0]) > 1:
            table = table.moved_to(self.plan.empty(self.shape, self.dtype))
        shape = index.shape + self.shape[1:]
        index = index.astype(INT64, copy=False).reshape(index.shape + (1,) * (self.ndim - 1))
        offset: Any = np.where((index >= 0) & (index < len(self)), index * table.layout.strides[0], -1)
        (spread,) = rewritten([offset.node], lambda view: view.broadcast(shape))
        return Tensor(self.plan, Node("load", self.dtype, (spread,), table[0].layout.broadcast(shape)), shape)

    # Arithmetic

    def astype(self, dtype: Any, copy: bool = True) -> Tensor:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        if dtype.kind not in "biu" and dtype not in (kernel.FLOAT32, kernel.FLOAT64):
            raise _untraceable(f"the type {dtype}")
        return Tensor(self.plan, Node("cast", dtype, (self.node,)), self.shape)

    def view(self, dtype: Any) -> Tensor:
        return Tensor(self.plan, Node("bitcast", np.dtype(dtype), (self.node,)), self.shape)

    def _reduced(self, op: str, axis: Axes, keepdims: bool, like: Tensor | None = None) -> Tensor:
        axes = sorted(normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim))
        kept = tuple(1 if index in axes else size for index, size in enumerate(self.shape))
        shape = kept if keepdims else tuple(size for index, size in enumerate(kept) if index not in axes)
        terms = self.astype(self.plan.dtype) if self.dtype == BOOL else self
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

    def sum(self, axis: Axes = None, keepdims: bool = False, like: Tensor | None = None) -> Tensor:
        return self._reduced("sum", axis, keepdims, like)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduced("max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return -(-self).max(axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        total = self.sum(axis, keepdims)
        return total * (total.size / self.size)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, (out,) = ufunc.__name__, options.pop("out", (None,))
        if method != "__call__" or options or not (name in _PRIMITIVES or name in _COMPOSITES):
            raise _untraceable(f"np.{name}" + ("" if method == "__call__" else f".{method}"))
        result = _COMPOSITES[name](*inputs) if name in _COMPOSITES else _apply(name, *inputs)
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
        if function.__name__ not in _FUNCTIONS:
            raise _untraceable(f"np.{function.__name__}")
        return _FUNCTIONS[function.__name__](*args, **options)

    def __bool__(self) -> bool:
        raise _untraceable("`if`, `max` or `min` on a value that is known only at run time")

    def __float__(self) -> float:
        raise _untraceable("float(), or a function of the math module,")

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise _untraceable("conversion to a NumPy array")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise _untraceable("assignment to part of an array")


def _untraceable(what: str) -> TraceError:
    known = ", ".join(sorted({*_PRIMITIVES, *_COMPOSITES, *_FUNCTIONS} - {"erf"}))
    return TraceError(f"{what} cannot be traced into a kernel; use operators and NumPy's {known}")


def _common_type(op: str, operands: Sequence[Any], plan: Plan) -> np.dtype:
    """Floats win over integers, and the narrowest float wins: float64 settings never widen an array."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if floats := [x.dtype for x in tensors if x.dtype.kind == "f"]:
        return min(floats)
    fractional = any(isinstance(x, float | np.floating) for x in operands)
    whole = tensors and (op in kernel.BITWISE or any(x.dtype != BOOL for x in tensors))
    if whole and not (fractional or op in ("divide", "sqrt", *kernel.TRANSCENDENTAL)):
        return np.result_type(*(x.dtype for x in tensors))
    return plan.dtype


def _apply(op: str, *inputs: Any) -> Tensor:
    plan = next(x.plan for x in inputs if isinstance(x, Tensor))
    operands = [plan.constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
    conditions = int(op == "where")
    dtype = _common_type(op, operands[conditions:], plan)
    shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    args = []
    for place, x in enumerate(operands):
        wanted = BOOL if place < conditions else dtype
        if isinstance(x, Tensor):
            args.append(
                (x.stored() if x.node.depth > DEEPEST else x)
                .astype(wanted, copy=False)
                .broadcast_to(shape)
                .node
            )
        else:
            args.append(Node("const", wanted, (), wanted.type(x).item()))
    return Tensor(plan, Node(op, BOOL if op in kernel.COMPARISONS else dtype, tuple(args)), shape)


def _extreme(a: Any, b: Any, loses: Callable[[Any, Any], Any]) -> Any:
    """Maximum or minimum. As in NumPy a NaN wins, so that it reaches the check."""
    if not isinstance(a, Tensor):
        a, b = b, a
    if isinstance(b, Tensor) and b.dtype.kind == "f":
        return np.where(loses(a, b) | (b != b), b, a)
    return np.where(loses(a, b), b, a)


def _add(a: Any, b: Any) -> Any:
    are_truths = all(isinstance(x, Tensor) and x.dtype == BOOL for x in (a, b))
    return _apply("bitwise_or" if are_truths else "add", a, b)


def _norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    is_vector = x.ndim == 1 or isinstance(axis, int)
    if ord not in (None, 2 if is_vector else "fro"):
        raise _untraceable(f"np.linalg.norm with ord={ord!r}")
    return np.sqrt((x * x).sum(axis, keepdims))


def _divide(a: Any, b: Any) -> Any:
    """Division is slow, so an array is multiplied by a float64 setting's reciprocal instead."""
    is_setting = isinstance(b, Tensor) and b.ndim == 0 and b.dtype == kernel.FLOAT64
    if is_setting and isinstance(a, Tensor) and a.dtype == kernel.FLOAT32:
        return a * (1 / b)
    return _apply("divide", a, b)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (0.5, 1, 2, 3, 4):
        return np.sqrt(base) if exponent == 0.5 else reduce(np.multiply, [base] * int(exponent)).copy()
    return _apply("power", base, exponent)


def matmul(a: Tensor, b: Tensor, like: Tensor | None = None) -> Tensor:
    """a @ b, laid out as `like`."""
    if (a.ndim, b.ndim) != (2, 2):
        raise _untraceable("a matrix product of anything but two matrices")
    if like is None:
        like = a.plan.empty((len(a), b.shape[1]), a.dtype)
    return (a.stored()[:, :, None] * b.stored()).sum(1, like=like)


def erf(x: Any) -> Any:
    """The error function, which NumPy lacks."""
    return _apply("erf", x) if isinstance(x, Tensor) else np.vectorize(math.erf, otypes=[x.dtype])(x)


def scramble(*words: Any) -> Any:
    """32 well-mixed bits that depend on each word: randomness as a function, equal on all devices."""
    bits: Any = 0x9E3779B9
    for word in words:
        bits = bits ^ (word.astype(UINT32) if hasattr(word, "astype") else word & 0xFFFFFFFF)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's final mix
            bits = (bits ^ (bits >> shift)) * factor & 0xFFFFFFFF
        bits = bits ^ (bits >> 16)
    return bits


_PRIMITIVES = {*kernel.ARITHMETIC, *kernel.BITWISE, *kernel.COMPARISONS, *kernel.TRANSCENDENTAL}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "maximum": lambda a, b: _extreme(a, b, np.less),
    "minimum": lambda a, b: _extreme(a, b, np.greater),
    "divide": _divide,
    "power": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "positive": Tensor.copy,
    "add": _add,
    "fabs": abs,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    "ceil": lambda x: -np.floor(-x),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < np.inf,
    "invert": lambda x: x ^ (True if x.dtype == BOOL else ~x.dtype.type(0)),
    "logical_not": lambda x: ~x.astype(BOOL),
    "logical_and": lambda a, b: a.astype(BOOL) & b.astype(BOOL),
    "logical_or": lambda a, b: a.astype(BOOL) | b.astype(BOOL),
    "matmul": matmul,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": lambda condition, a, b: _apply("where", condition, a, b),
    "norm": _norm,
    "zeros_like": lambda x: x.plan.full(x.shape, 0, x.dtype),
    "ones_like": lambda x: x.plan.full(x.shape, 1, x.dtype),
    **{name: getattr(Tensor, name) for name in ("sum", "max", "min", "mean", "clip", "reshape", "transpose")},
}
