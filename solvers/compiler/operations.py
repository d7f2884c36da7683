"""What NumPy's ufuncs and functions do to a traced tensor, and a few functions that NumPy lacks."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from . import kernel
from .axes import ALONG_AXES
from .formulas import FORMULAS, are_truths, as_number, floor_divide
from .kernel import BOOL, UINT32, Node
from .tracer import OPERATIONS, Axes, Tensor, TraceError, axes_of, untraceable
from .view import common_shape

DEEPEST = 48  # a longer chain is stored rather than recomputed by each of its users
LONG_SUM = 1024  # terms, beyond which one large term would drown the rest in float32


@cache
def _common_type(op: str, kinds: tuple[np.dtype | type, ...], usual: np.dtype) -> np.dtype:
    """Of operands that are tensors of these dtypes, or plain numbers of these classes.

    Floats win over integers, and the narrowest float wins: float64 settings never widen an array.
    """
    dtypes = [x for x in kinds if isinstance(x, np.dtype)]
    if floats := [x for x in dtypes if x.kind == "f"]:
        return min(floats)
    fractional = any(isinstance(x, type) and issubclass(x, float | np.floating) for x in kinds)
    whole = dtypes and (op in kernel.BITWISE or any(x != BOOL for x in dtypes))
    if whole and not (fractional or op in ("divide", "sqrt", *kernel.TRANSCENDENTAL)):
        return np.result_type(*dtypes)
    return usual


def _apply(op: str, *operands: Any) -> Tensor:
    kinds, shapes = list[Any](), []
    for x in operands:
        if isinstance(x, Tensor):
            plan = x.plan
            kinds.append(x.node.dtype)
            shapes.append(x.shape)
        elif isinstance(x, np.ndarray | list | tuple):
            plan, array = next(x.plan for x in operands if isinstance(x, Tensor)), np.asarray(x)
            constant = plan.constant(array).astype(BOOL) if array.dtype == BOOL else plan.constant(array)
            return _apply(op, *(constant if each is x else each for each in operands))
        else:
            kinds.append(type(x))
    conditions = int(op == "where")
    dtype, shape = _common_type(op, tuple(kinds[conditions:]), plan.dtype), common_shape(*shapes)
    if op in kernel.BITWISE and dtype.kind == "f":
        raise TraceError("&, |, ^ and ~ cannot be traced on what is held as floats; use astype(bool) on it")
    args = []
    for place, x in enumerate(operands):
        wanted = BOOL if place < conditions else dtype
        if isinstance(x, Tensor):
            x = x.stored() if x.node.depth > DEEPEST else x
            x = x if x.node.dtype == wanted else x.astype(wanted)
            args.append((x if x.shape == shape else x.broadcast_to(shape)).node)
        else:
            args.append(Node("const", wanted, (), wanted.type(x).item()))
    return Tensor(plan, Node(op, BOOL if op in kernel.COMPARISONS else dtype, tuple(args)), shape)


def _extreme(a: Any, b: Any, loses: Callable[[Any, Any], Any]) -> Any:
    """Maximum or minimum. As in NumPy a NaN wins, so that it reaches the check."""
    if not isinstance(a, Tensor):
        a, b = b, a
    if b.dtype.kind == "f" if isinstance(b, Tensor) else np.isnan(b).any():
        return np.where(loses(a, b) | (b != b), b, a)
    return np.where(loses(a, b), b, a)


def _where(condition: Any, a: Any, b: Any) -> Tensor:
    chosen = _apply("where", condition, a, b)
    return chosen.astype(BOOL) if are_truths(a, b) else chosen


def _add(a: Any, b: Any) -> Any:
    return _apply("bitwise_or" if are_truths(a, b) else "add", a, b)


def _multiply(a: Any, b: Any) -> Any:
    return _apply("bitwise_and" if are_truths(a, b) else "multiply", a, b)


def _divide(a: Any, b: Any) -> Any:
    """Division is slow, so an array is multiplied by a float64 setting's reciprocal instead."""
    is_setting = isinstance(b, Tensor) and b.ndim == 0 and b.dtype == kernel.FLOAT64
    if is_setting and isinstance(a, Tensor) and a.dtype == kernel.FLOAT32:
        return a * (1 / b)
    return _apply("divide", a, b)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (0.5, 1, 2, 3, 4):
        factors = [as_number(base)] * int(exponent)
        return reduce(np.multiply, factors).copy() if factors else np.sqrt(base)
    return _apply("power", base, exponent)


def matmul(a: Tensor, b: Tensor, like: Tensor | None = None) -> Tensor:
    """a @ b, laid out as `like`."""
    if (a.ndim, b.ndim) != (2, 2):
        raise untraceable("a matrix product of anything but two matrices")
    if like is None:
        like = a.plan.empty((len(a), b.shape[1]), a.dtype)
    return (a.stored().repeated(b.shape[1:]) * b.stored()).sum(1, like=like)


def _product(*factors: Any) -> Any:
    """a @ b, where either may be a vector, or a NumPy array."""
    plan = next(x.plan for x in factors if isinstance(x, Tensor))
    a, b = (x if isinstance(x, Tensor) else plan.constant(np.asarray(x, float)) for x in factors)
    if {a.ndim, b.ndim} - {1, 2}:
        raise untraceable("a matrix product of anything but matrices and vectors")
    if a.shape[-1] != len(b):
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit a matrix product")
    if are_truths(*factors):
        return _product(a * 1, b * 1) > 0
    if b.ndim == 1:
        return (a * b).sum(-1)
    return matmul(a, b) if a.ndim == 2 else (a[:, None] * b).sum(0)


def widened(terms: Tensor) -> Tensor:
    """The terms of a long sum, in a type in which one large term does not drown the rest."""
    return terms.astype(max(terms.dtype, terms.plan.backend.accumulator), copy=False)


def accurate_sum(terms: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Their sum, which is taken in a wider type if they are many floats."""
    is_long = terms.dtype.kind == "f" and math.prod(terms.shape[k] for k in axes_of(terms, axis)) > LONG_SUM
    total = (widened(terms) if is_long else terms).sum(axis, keepdims=keepdims)
    return total.astype(terms.dtype, copy=False) if is_long else total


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


_PRIMITIVES = {*kernel.ARITHMETIC, *kernel.BITWISE, *kernel.COMPARISONS, *kernel.TRANSCENDENTAL} - {"erf"}
OPERATIONS |= {name: partial(_apply, name) for name in _PRIMITIVES}
OPERATIONS |= FORMULAS | ALONG_AXES
OPERATIONS |= {
    "maximum": lambda a, b: _extreme(a, b, np.less),
    "minimum": lambda a, b: _extreme(a, b, np.greater),
    "divide": _divide,
    # A product with a setting's reciprocal could fall just short of a whole number.
    "floor_divide": partial(floor_divide, divide=partial(_apply, "divide")),
    "power": _power,
    "positive": Tensor.copy,
    "add": _add,
    "multiply": _multiply,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    "matmul": _product,
    "dot": _product,
    "ravel": lambda x: x.reshape(-1),
    "where": _where,
    "zeros_like": lambda x, dtype=None: x.plan.full(x.shape, 0, x.dtype).astype(dtype or x.dtype),
    "ones_like": lambda x, dtype=None: x.plan.full(x.shape, 1, x.dtype).astype(dtype or x.dtype),
    "clip": lambda x, a_min=None, a_max=None, **ends: Tensor.clip(x, **{"min": a_min, "max": a_max} | ends),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes=None: x.T if axes is None else x.transpose(axes),
    **{name: getattr(Tensor, name) for name in ("sum", "max", "mean")},
}
