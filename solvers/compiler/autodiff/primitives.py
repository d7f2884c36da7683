"""The operations that have a derivative of their own. All others are written in terms of these.

Ties and corners follow PyTorch. Unlike there, a gradient of 0 stays 0 where a slope is not finite, so that
nothing comes back from the branch that a `where` did not take.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import pi, sqrt
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .. import operations
from ..kernel import BOOL, COMPARISONS
from ..operations import OPERATIONS
from ..tracer import Plan, Tensor, TraceError, axes_of
from .variable import Piece, Variable, empty_like


def constant(plan: Plan, values: Any) -> Variable:
    """A number or a NumPy array as a variable. A variable stays as it is."""
    if isinstance(values, Variable):
        return values
    array = np.array(values)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TraceError(f"{values!r:.80} cannot be traced; use numbers, or arrays with at least one")
    dtype = {"f": plan.dtype, "b": BOOL}.get(array.dtype.kind, np.int64)
    if (array == (first := array.flat[0])).all():
        return Variable(plan.full(array.shape, first, dtype), "full", details=(first, *array.shape))
    return Variable(plan.constant(array).astype(dtype), "constant", details=array)


def variables(*arrays: Any) -> list[Variable]:
    """Each as a variable, as at least one of them is already."""
    plan = next(x.plan for x in arrays if isinstance(x, Variable))
    return [constant(plan, x) for x in arrays]


def positions(x: Any, axis: int) -> Any:
    """0, 1, 2, ... for each index along one axis of x, as floats. Unlike np.arange, it exports at any length."""
    return x.positions(axis) if isinstance(x, Variable) else np.arange(np.shape(x)[axis], dtype=float)


# Each number alone


def _half_at_ties(wins: Any, ties: Any) -> Any:
    return np.where(ties, 0.5, wins)


def _sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.negative(x)))


# For each operand, the slope as a function of the result y and the operands.
SLOPES: dict[str, tuple[Callable[..., Any], ...]] = {
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "power": (
        lambda y, a, b: b * a ** (b - 1 + (b == 0)),
        lambda y, a, b: y * np.log(a + (a == 0)),
    ),
    "maximum": (lambda y, a, b: _half_at_ties(a > b, a == b), lambda y, a, b: _half_at_ties(b > a, a == b)),
    "minimum": (lambda y, a, b: _half_at_ties(a < b, a == b), lambda y, a, b: _half_at_ties(b < a, a == b)),
    "absolute": (lambda y, a: np.sign(a),),
    "sqrt": (lambda y, a: 0.5 / y,),
    "exp": (lambda y, a: y,),
    "expm1": (lambda y, a: np.exp(a),),
    "log": (lambda y, a: 1 / a,),
    "log1p": (lambda y, a: 1 / (1 + a),),
    "tanh": (lambda y, a: 1 - y * y,),
    "sigmoid": (lambda y, a: y * (1 - y),),
    "sin": (lambda y, a: np.cos(a),),
    "cos": (lambda y, a: -np.sin(a),),
    "arctan": (lambda y, a: 1 / (1 + a * a),),
    "erf": (lambda y, a: np.exp(-a * a) * (2 / sqrt(pi)),),
}
# For each operand of the linear ones, its gradient as a function of the result's, g, and the first operand.
LINEAR: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda g, a: g, lambda g, a: g),
    "subtract": (lambda g, a: g, lambda g, a: -g),
    "negative": (lambda g, a: -g,),
    "where": (None, lambda g, a: np.where(a, g, 0), lambda g, a: np.where(a, 0, g)),
}
# These have no slope, so no gradient passes back through them.
STEPS = ("floor", "rint", *COMPARISONS, "bitwise_and", "bitwise_or", "bitwise_xor")
# These may give what is not finite from what is.
SINGULAR = ("divide", "power", "sqrt", "exp", "expm1", "log", "log1p")
ELEMENTWISE = (*SLOPES, *LINEAR, *STEPS)


def _times(gradient: Tensor, slope: Any) -> Any:
    return np.where(gradient == 0, 0, gradient * slope) if isinstance(slope, Tensor) else gradient * slope


def _summed_to(gradient: Tensor, x: Tensor) -> Tensor:
    """The gradient of x, from that of x broadcast."""
    shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [axis for axis, size in enumerate(shape) if size != gradient.shape[axis]]
    return (gradient.sum(axes, keepdims=True) if axes else gradient).reshape(x.shape)


def elementwise(op: str, *inputs: Any) -> Variable:
    operands = variables(*inputs)
    plan, pairs = operands[0].plan, zip(inputs, operands, strict=True)
    args = [np.asarray(x).item() if np.isscalar(x) else variable.tensor for x, variable in pairs]
    y = {"erf": operations.erf, "sigmoid": _sigmoid}.get(op, OPERATIONS.get(op))(*args)  # type: ignore[misc]
    if plan.is_looping and op in ("sigmoid", "tanh") and plan.backend.lanes > 1:
        y = y.stored()  # on a processor, finding the gates again would be much of the backward pass

    def rule(place: int, gradient: Tensor) -> Any:
        x = operands[place].tensor
        if op in SLOPES:
            return _summed_to(_times(gradient, SLOPES[op][place](y, *args)), x)
        if x.size < y.size and op != "where":  # a bias: the other operand will want this gradient too
            gradient = gradient.stored()
            if plan.is_looping and not operands[place].is_in_loop:  # summed once, for all turns
                return lambda turns: _summed_to(LINEAR[op][place](plan.history(gradient, turns), None), x)  # type: ignore[misc]
        return _summed_to(LINEAR[op][place](gradient, args[0]), x)  # type: ignore[misc]

    rules = [has and partial(rule, place) for place, has in enumerate(SLOPES.get(op) or LINEAR.get(op, ()))]
    result = Variable(y, op, operands, rules)
    result.may_be_infinite |= op in SINGULAR and not (op == "divide" and np.isscalar(inputs[1]))
    return result


def astype(x: Variable, dtype: Any, copy: bool = True) -> Variable:
    """Any float type stands for the plan's."""
    dtype = x.plan.dtype if np.dtype(dtype).kind == "f" else dtype
    if dtype == x.dtype and not copy:
        return x
    return Variable(x.tensor.astype(dtype, copy=False), "cast", [x], [lambda g: g])


def erf(x: Any) -> Any:
    """The error function."""
    if isinstance(x, Variable):
        return elementwise("erf", x)
    return operations.erf((x if isinstance(x, Tensor) else np.asarray(x)) * 1.0)


def sigmoid(x: Any) -> Any:
    """1/(1 + e⁻ˣ), whose gradient is finite everywhere."""
    return elementwise("sigmoid", x) if isinstance(x, Variable) else _sigmoid(x)


def stop_gradient(x: Any) -> Any:
    """The same values, through which no gradient passes back."""
    return Variable(x.tensor, "stop_gradient", [x]) if isinstance(x, Variable) else x


# Views


def reshape(x: Variable, shape: Any) -> Variable:
    y = x.tensor.reshape(shape)
    return Variable(y, "reshape", [x], [lambda g: g.reshape(x.shape)], y.shape)


def transpose(x: Variable, axes: Sequence[int] | None = None) -> Variable:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"the axes {order} are not all those of an array of shape {x.shape}")
    y = x.tensor.transpose(order)
    return Variable(y, "transpose", [x], [lambda g: g.transpose(np.argsort(order))], order)


def broadcast_to(x: Variable, shape: Any) -> Variable:
    y = x.tensor.broadcast_to(np.broadcast_shapes(shape))
    return Variable(y, "broadcast", [x], [lambda g: _summed_to(g, x.tensor)], y.shape)


def sliced(x: Variable, key: tuple[slice, ...]) -> Variable:
    """`key` has a slice for each axis."""
    if not all(range(size)[part] for size, part in zip(x.shape, key, strict=True)):
        raise ValueError(f"a slice of an array of shape {x.shape} is empty")
    details = tuple(end for part in key for end in (part.start, part.stop, part.step))
    return Variable(x.tensor[key], "slice", [x], [partial(Piece, key)], details)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Variable:
    parts = variables(*arrays)
    plan, axis = parts[0].plan, normalize_axis_index(axis, parts[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ValueError(f"the shapes {[x.shape for x in parts]} must differ only along axis {axis}")
    ends = list(accumulate((x.shape[axis] for x in parts), initial=0))
    keys = [(*[slice(None)] * axis, part) for part in map(slice, ends, ends[1:])]
    like, dtype = max(parts, key=lambda x: x.size).tensor, np.result_type(*(x.dtype for x in parts))
    shape = (*like.shape[:axis], ends[-1], *like.shape[axis + 1 :])
    y = empty_like(like, shape, plan.dtype if dtype.kind == "f" else dtype)
    for key, x in zip(keys, parts, strict=True):
        plan.assign((y[key], x.tensor))
    return Variable(y, "concatenate", parts, [lambda g, key=key: g.stored()[key] for key in keys], (axis,))


def rows(table: Variable, index: Variable) -> Variable:
    """table[index], and zeros for an index of -1."""

    def rule(gradient: Tensor) -> Tensor:
        table.plan.assign((result := table.plan.empty(table.shape), 0))
        table.plan.scatter(result, index.tensor, gradient.stored(), add=True)
        return result

    y = table.tensor.rows(index.tensor.stored()).stored()
    return Variable(y, "rows", [table, index], [rule])


# Along axes


def reduced(op: str, x: Variable, axis: Any = None, keepdims: bool = False) -> Variable:
    """A sum, or a maximum, whose gradient is shared equally among ties."""
    axes = axes_of(x, axis)
    terms = x.tensor if op == "sum" else x.tensor.stored()
    y = operations.accurate_sum(terms, axes, keepdims=True) if op == "sum" else terms.max(axes, keepdims=True)

    def rule(gradient: Tensor) -> Any:
        if op == "sum":
            return gradient.broadcast_to(x.shape)
        return np.where(terms == y, gradient / (terms == y).sum(axes, keepdims=True), 0)

    result = Variable(y, op, [x], [rule], axes)
    return result if keepdims else reshape(result, [n for k, n in enumerate(x.shape) if k not in axes])


def softmax(x: Any, axis: int = -1) -> Any:
    """eˣ/Σeˣ along an axis."""
    if not isinstance(x, Variable):
        powers = np.exp(x - np.max(x, axis, keepdims=True))
        powers = powers.stored() if isinstance(powers, Tensor) else powers
        return powers * (1 / powers.sum(axis, keepdims=True))
    y = softmax(x.tensor.stored(), axis).stored()

    def rule(gradient: Tensor) -> Tensor:
        return _times(gradient.stored() - _times(gradient, y).sum(axis, keepdims=True), y)

    return Variable(y, "softmax", [x], [rule], axes_of(x, axis))


def log_softmax(x: Any, axis: int = -1) -> Any:
    """x − log Σeˣ along an axis."""
    if not isinstance(x, Variable):
        shifted = x - np.max(x, axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    y = log_softmax(x.tensor.stored(), axis)

    def rule(gradient: Tensor) -> Tensor:
        return gradient.stored() - _times(gradient.sum(axis, keepdims=True), np.exp(y))

    return Variable(y, "log_softmax", [x], [rule], axes_of(x, axis))
