"""A `Variable` is a traced tensor that remembers how it was made, so that gradients can be passed back.

The tensor's own nodes would not do: a view or a store erases their history.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..tracer import Plan, Tensor, TraceError

# NumPy's ufuncs and functions that can be differentiated, by name. `functions` fills it in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

INSTEAD = {
    "bool": "`if`, `and`, `or`, `max` or `min` on an array cannot be traced; use np.where, &, | or np.maximum",
    "float": "an array has no value while it is traced; use NumPy's functions, not math's, float() or int()",
    "array": "a traced array cannot become a NumPy array, or index one; join arrays with np.stack, "
    "make one-hot rows by comparing with np.arange, look up a table with np.take_along_axis, "
    "and use nt.ops or np.logaddexp.reduce in the place of SciPy",
    "assignment": "assignment to part of an array cannot be traced; use np.where or np.concatenate",
    "mask": "indexing by a traced mask gives a shape that cannot be traced; use np.where(mask, x, 0)",
    "sort": "x.sort means one thing in NumPy and another in PyTorch; use np.sort or np.argsort",
    "repeat": "x.repeat means one thing in NumPy and another in PyTorch; use np.repeat or np.tile",
}
_serials = count()


class Piece(NamedTuple):
    """The gradient of a slice. It is kept apart, so that many slices can fill one buffer."""

    key: tuple[slice, ...]
    gradient: Tensor


class Unknown(TraceError, AttributeError):
    """A method that NumPy's arrays or generators have, and traced ones lack."""


def refusal(what: str) -> TraceError:
    known = ", ".join(sorted(FUNCTIONS))
    name = f"np.{what}" if hasattr(np, re.split("[ .]", what)[0]) else what
    advice = f"write it with operators, nt.ops and NumPy's {known}"
    message = f"{name} cannot be traced; {advice}; or define `forward`, which may use anything"
    return TraceError(INSTEAD.get(what, message))


class Variable(NDArrayOperatorsMixin):
    """`tensor` is the result of `op` on the operands, with these `details`.

    Each operand has a rule from this variable's gradient to its share of that operand's, or else None.
    """

    def __init__(
        self,
        tensor: Tensor,
        op: str = "input",
        operands: Sequence[Variable] = (),
        rules: Sequence[Callable[[Tensor], Any] | None] = (),
        details: Any = (),
    ) -> None:
        for operand in operands:
            operand.require_current(tensor.plan)
        self.tensor, self.op, self.operands, self.details = tensor, op, operands, details
        pairs = zip(operands, rules, strict=False) if tensor.dtype.kind == "f" else ()
        self.edges = [(x, rule) for x, rule in pairs if rule and x.needs_gradient]
        self.needs_gradient: bool = bool(self.edges)
        self.is_in_loop: bool = any(x.is_in_loop for x in operands)
        self.may_be_infinite: bool = any(x.may_be_infinite for x in operands)  # or NaN, from finite inputs
        self.serial = next(_serials)
        base = operands[0] if op in ("slice", "transpose", "reshape", "broadcast") else None
        if op == "reshape" and operands[0]._is_spread and _long_axes(self) != _long_axes(operands[0]):
            base = None  # NumPy would copy it
        self._overwritten: list[bool] = [] if base is None else base._overwritten
        self._is_spread: bool = base is not None and (op == "broadcast" or base._is_spread)

    @staticmethod
    def input(tensor: Tensor, needs_gradient: bool = False) -> Variable:
        variable = Variable(tensor)
        variable.needs_gradient = needs_gradient and tensor.dtype.kind == "f"
        return variable

    plan = property(lambda self: self.tensor.plan)
    shape = property(lambda self: self.tensor.shape)
    dtype = property(lambda self: self.tensor.dtype)
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.size)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    __hash__ = object.__hash__

    def passed_back(self, parts: Sequence[Any]) -> Iterable[tuple[Variable, Any]]:
        """From the parts of its own gradient, a part of each operand's."""
        gradient = total(self.tensor, parts)
        if len(parts) > 1 and len(self.edges) > 1:
            gradient = gradient.stored()
        return [(operand, rule(gradient)) for operand, rule in self.edges]

    def require_current(self, plan: Plan) -> None:
        if self.plan is not plan:
            raise TraceError(
                "this uses a traced array that was kept from another call, and has no values in this one; "
                "compute it at each call, even if it is made only from positions or a float option"
            )
        if self._overwritten:
            raise TraceError(
                "this uses an array that was changed in place under another name or through a view, "
                "which cannot be traced; write `x = x + y` for `x += y`"
            )
        if self.is_in_loop and not self.plan.is_looping:
            raise TraceError(
                "this uses an array from inside scan's step, which is traced only once; "
                "make it a part of the state, to have it at each position"
            )

    def positions(self, axis: int) -> Variable:
        return Variable(self.tensor.positions(axis), "positions", details=(self.shape[axis],))

    # NumPy's methods and protocols

    def reshape(self, *shape: Any) -> Variable:
        return FUNCTIONS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Variable:
        return FUNCTIONS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> Variable:
        return FUNCTIONS["copy"](self)

    def flatten(self) -> Variable:
        return self.ravel().copy()

    def __getattr__(self, name: str) -> Any:
        if name in FUNCTIONS and name not in INSTEAD and hasattr(np.ndarray, name):
            return partial(FUNCTIONS[name], self)
        raise AttributeError(name) if name.startswith("_") else Unknown(*refusal(name).args)

    def __getitem__(self, key: Any) -> Variable:
        return FUNCTIONS["indexing"](self, key)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (out,) = options.pop("out", (None,))
        if name not in FUNCTIONS:
            raise refusal(name)
        if (options and method == "__call__") or (out is not None and out is not inputs[0]):
            raise TraceError(
                f"np.{name} cannot be traced with {min(options, default='out')}=; leave that out"
            )
        result = FUNCTIONS[name](*inputs, **options)
        # As in `x += y`, which binds x to the result. A number or a broadcast has no memory of its own to change.
        if isinstance(out, Variable) and out.ndim and not out._is_spread:
            out._overwritten.append(True)
        elif isinstance(out, np.ndarray):
            raise TraceError(
                "a NumPy array cannot take traced values in place; write `x = x + y` for `x += y`"
            )
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in FUNCTIONS:
            raise refusal(function.__name__)
        return FUNCTIONS[function.__name__](*args, **options)

    def __bool__(self) -> bool:
        raise refusal("bool")

    def __float__(self) -> float:
        raise refusal("float")

    __int__ = __float__

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise refusal("array")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refusal("assignment")


def _long_axes(x: Variable) -> list[int]:
    return [size for size in x.shape if size > 1]


def ancestors(
    results: Iterable[Variable], parents: Callable[[Variable], Iterable[Variable]] = lambda x: x.operands
) -> list[Variable]:
    """The results and all that they were made from, in the order in which they were made."""
    found, waiting = {}, list(results)
    while waiting:
        if (variable := waiting.pop()).serial not in found:
            found[variable.serial] = variable
            waiting += parents(variable)
    return [found[serial] for serial in sorted(found)]


def propagated(seeds: Sequence[tuple[Variable, Tensor]], is_in_loop: bool = False) -> dict[int, list[Any]]:
    """Pass gradients back to the inputs, or to the edge of a loop's step. Their parts are left by serial."""
    parts = defaultdict(list)
    for variable, gradient in seeds:
        parts[variable.serial].append(gradient)

    def is_inner(x: Variable) -> bool:
        return bool(x.edges) and x.is_in_loop == is_in_loop

    for variable in reversed(ancestors((x for x, _ in seeds), lambda x: x.operands if is_inner(x) else ())):
        if is_inner(variable) and variable.serial in parts:
            for operand, part in variable.passed_back(parts.pop(variable.serial)):
                parts[operand.serial].append(part)
    return parts


def gradients(result: Variable, gradient: Tensor, inputs: Iterable[Variable]) -> list[Tensor]:
    """The gradient of Σ result·gradient by each input."""
    parts = propagated([(result, gradient)])
    return [total(x.tensor, parts[x.serial]) for x in inputs]


def total(x: Tensor, parts: Sequence[Any]) -> Tensor:
    """The sum of the parts of x's gradient."""
    plan, pieces = x.plan, [part for part in parts if isinstance(part, Piece)]
    whole = [part for part in parts if not isinstance(part, Piece)]
    result = sum(whole[1:], whole[0]) if whole else plan.full(x.shape, 0)
    if not pieces:
        return result
    memory = empty_like(x, x.shape)
    is_cut = [any(piece.gradient.shape[axis] < size for piece in pieces) for axis, size in enumerate(x.shape)]
    hits = np.zeros(np.where(is_cut, x.shape, 1), int)
    for key, _ in pieces:
        hits[tuple(part if cut else slice(None) for part, cut in zip(key, is_cut, strict=True))] += 1
    if adds := whole or (hits != 1).any():
        plan.assign((memory, result))
    for key, gradient in pieces:
        plan.assign((memory[key], memory[key] + gradient if adds else gradient))
    return memory


def empty_like(x: Tensor, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
    """Memory that can be assigned to in slices, laid out as x if that allows it."""
    memory = x.plan.empty(shape, dtype or x.dtype, like=x)
    return memory if all(len(axis) <= 1 for axis in memory.layout.axes) else x.plan.empty(shape, memory.dtype)
