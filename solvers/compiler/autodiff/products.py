"""`@`, `einsum` and their kin. Each becomes products of two operands, whose axes are labelled by letters."""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np

from ..axes import diagonal, hollow
from ..tracer import Tensor, TraceError
from ..view import Shape
from .primitives import astype, constant, variables
from .variable import Variable


def _summed(a: Tensor, b: Tensor, labels: Sequence[str], shape: Shape, like: Tensor | None = None) -> Tensor:
    """np.einsum, given the labels of a, of b and of the result, which has this shape."""
    wanted = labels[2]
    every = wanted + "".join(dict.fromkeys(k for k in labels[0] + labels[1] if k not in wanted))

    def aligned(x: Tensor, own: str) -> Tensor:
        x = x.transpose([own.index(k) for k in every if k in own])
        sizes = iter(x.shape)
        return x.reshape([next(sizes) if k in own else 1 for k in every])

    terms = aligned(a.stored(), labels[0]) * aligned(b.stored(), labels[1])
    terms = terms.broadcast_to(np.broadcast_shapes(terms.shape, shape + (1,) * (len(every) - len(shape))))
    axes = [axis for axis, size in enumerate(terms.shape) if axis >= len(shape) or size != shape[axis]]
    return terms.sum(axes, like=a.plan.empty(shape) if like is None else like).reshape(shape)


def _product(a: Variable, b: Variable, labels: Sequence[str], op: str = "einsum") -> Variable:
    """The sum of a·b over each label that the result lacks. A gradient is laid out like its operand."""
    sizes: dict[str, int] = {}
    for label, size in zip(labels[0] + labels[1], a.shape + b.shape, strict=True):
        if size != 1 and sizes.setdefault(label, size) != size:
            raise ValueError(f"arrays of shapes {a.shape} and {b.shape} do not fit in this product")
    plan, operands = a.plan, [x if x.dtype.kind == "f" else astype(x, float) for x in (a, b)]
    factors = [x.tensor.stored() for x in operands]

    def is_loops_weight(place: int) -> bool:
        """Whether that operand stays the same while the other changes from turn to turn of a loop."""
        return operands[1 - place].is_in_loop and not operands[place].is_in_loop

    def laid_out(place: int, result: str) -> Tensor:
        """A loop's weight is copied, once, to lie along the same axis as the product does."""
        x, own = factors[place], labels[place]
        if not (is_loops_weight(place) and set(own) & set(result[-1:])):
            return x
        order = sorted(range(x.ndim), key=lambda axis: own[axis] == result[-1])
        return x.stored(plan.empty(tuple(x.shape[axis] for axis in order)).transpose(np.argsort(order)))

    def rule(place: int, gradient: Tensor) -> Any:
        x, own, theirs = factors[place], labels[place], labels[1 - place]
        gradient, other = gradient.stored(), laid_out(1 - place, own)
        if operands[1 - place].may_be_infinite:  # which a `where` may have hidden
            other = np.where(np.isfinite(other), other, 0).stored()  # type: ignore[attr-defined]
        if not is_loops_weight(place):
            return _summed(gradient, other, [labels[2], theirs, own], x.shape, x)
        # One product over all of a loop's turns, labelled "#", is much quicker than one at each.
        by_turn = ["#" + labels[2], "#" + theirs, own]
        return lambda n: _summed(plan.history(gradient, n), plan.history(other, n), by_turn, x.shape, x)

    shape = tuple(sizes.get(label, 1) for label in labels[2])
    y = _summed(laid_out(0, labels[2]), laid_out(1, labels[2]), labels, shape)
    return Variable(y, op, operands, [partial(rule, 0), partial(rule, 1)], tuple(labels))


def _einsum(subscripts: str, *arrays: Any, optimize: Any = False, op: str = "einsum") -> Variable:
    """The operands are taken from left to right."""
    if not isinstance(subscripts, str):
        raise TraceError("np.einsum can be traced only with its subscripts as text")
    operands = variables(*arrays)
    labels, wanted = _labels(subscripts, [x.ndim for x in operands])
    (y, own), *others = map(_without_repeats, operands, labels)
    if op == "matmul" and y.shape[-1] != operands[1].shape[labels[1].index("x")]:
        raise ValueError(f"arrays of shapes {y.shape} and {operands[1].shape} do not fit in this product")
    for place, (x, theirs) in enumerate(others or [(constant(y.plan, 1), "")], 2):
        later = "".join(labels[place:])
        kept = "".join(k for k in dict.fromkeys(wanted + later) if k in own + theirs)
        y, own = _product(y, x, [own, theirs, kept], op), kept
    return y.astype(bool) if all(x.dtype == bool for x in operands) else y


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Those of each operand's axes and of the result's, with letters in the place of `...`."""
    np.einsum(subscripts, *(np.zeros([1] * rank) for rank in ranks))  # NumPy's checks
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(k for k in given if k.isalpha() and given.count(k) == 1))
    parts = given.split(",")
    counts = [rank - len(own.replace("...", "")) for rank, own in zip(ranks, parts, strict=True)]
    batch = "".join(k for k in ascii_letters if k not in subscripts)[: max(counts)]
    labels = [own.replace("...", batch[len(batch) - n :]) for own, n in zip(parts, counts, strict=True)]
    return labels, wanted.replace("...", batch)


def _without_repeats(x: Variable, own: str) -> tuple[Variable, str]:
    """An operand and its labels. One that it has twice stands for a diagonal."""
    while twice := next((k for k in own if own.count(k) > 1), ""):
        np.einsum(f"{own}->{''.join(set(own))}", hollow(x))  # NumPy's checks
        axes = [axis for axis, k in enumerate(own) if k == twice][:2]
        x, own = diagonal(x, 0, *axes), own.replace(twice, "", 2) + twice
    return x, own


def _matmul(a: Any, b: Any) -> Variable:
    a, b = variables(a, b)
    if not (a.ndim and b.ndim):
        raise ValueError("`@` needs arrays, not numbers; use `*`")
    rows, columns = "y" * (a.ndim > 1), "z" * (b.ndim > 1)
    return _einsum(f"...{rows}x,...x{columns}->...{rows}{columns}", a, b, op="matmul")


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = ascii_letters[: np.ndim(a)], list(ascii_letters[np.ndim(a) :][: np.ndim(b)])
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    for mine, theirs in zip(*pairs, strict=True):
        right[theirs] = left[mine]
    return np.einsum(f"{left},{''.join(right)}", a, b)


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b) in (1, 2)):
        raise TraceError(
            "np.dot can be traced only with a vector or matrix second; use `*`, `@` or np.einsum"
        )
    return _matmul(a, b)


PRODUCTS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
}
