"""A kernel's expressions as CUDA C.

Sizes, strides and most constants are arguments, not text. So one compiled function serves every batch
size and every layer of a kind, and kernels that come out as the same text can share a launch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..kernel import INT64, REDUCTIONS, Kernel, Loop, Node, Store, walk
from ..view import View

THREADS = 256  # in a block
NARROW = 2**30  # counts and positions below this are safe in 32 bits, a loop's last overshoot included

C_TYPES = {
    np.dtype(name): c_name
    for name, c_name in {
        "bool": "bool",
        "int8": "signed char",
        "uint8": "unsigned char",
        "int16": "short",
        "uint16": "unsigned short",
        "int32": "int",
        "uint32": "unsigned",
        "int64": "long long",
        "uint64": "unsigned long long",
        "float32": "float",
        "float64": "double",
    }.items()
}
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
}
_RENAMED = {"absolute": "fabs", "arctan": "atan", "power": "pow"}

Place = Callable[[View], str]  # how far from a view's first element the current one is


class Parameter(NamedTuple):
    """One argument of a CUDA kernel."""

    name: str
    dtype: np.dtype
    is_pointer: bool = False
    is_written: bool = False
    is_aliased: bool = False

    def declaration(self, restrict: bool = True) -> str:
        if not self.is_pointer:
            return f"{C_TYPES[self.dtype]} {self.name}"
        promise = " __restrict__" if restrict and not self.is_aliased else ""
        return f"{'' if self.is_written else 'const '}{C_TYPES[self.dtype]}*{promise} {self.name}"


class Function(NamedTuple):
    """What each thread does. `body` sees the parameters, `Index`, `THREADS`, `block` and `thread`."""

    kind: str
    parameters: tuple[Parameter, ...]
    body: str
    index_type: np.dtype
    threads: int  # with fewer than a whole block's, it has no barrier
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Job:
    """A function applied to a kernel or a loop. An argument is a NumPy scalar, a table on the host, or a view."""

    kernel: Kernel | Loop
    function: Function
    arguments: tuple[Any, ...]
    blocks: int
    trips: int  # to memory, which a block makes one after another: a rough measure of its time


def index_type(views: Iterable[View], longest: int) -> np.dtype:
    """For code that works on these views, and counts up to `longest`."""
    reach = max([longest, *(abs(end) for view in views for end in view.span)])
    return np.dtype(np.int32) if reach < NARROW else INT64


class Arguments:
    """Collects the parameters that a function's lines mention, with their values."""

    def __init__(self, work: Kernel | Loop, index: np.dtype) -> None:
        self._work, self.index = work, index
        self.arguments: dict[Parameter, Any] = {}

    def job(
        self, kind: str, lines: Iterable[str], threads: int, blocks: int, trips: int, shared_bytes: int = 0
    ) -> Job:
        function = Function(kind, tuple(self.arguments), "\n".join(lines), self.index, threads, shared_bytes)
        return Job(self._work, function, tuple(self.arguments.values()), blocks, trips)

    def number(self, name: str, value: Any, dtype: Any = None) -> str:
        dtype = np.dtype(dtype or self.index)
        self.arguments[Parameter(name, dtype)] = dtype.type(value)
        return name

    def numbers(self, **values: int) -> None:
        for name, value in values.items():
            self.number(name, value)

    def table(self, name: str, values: Any) -> None:
        self.arguments[Parameter(name, self.index, is_pointer=True)] = np.array(values, self.index)


class Writer(Arguments):
    """Writes a kernel's lines of C."""

    def __init__(self, kernel: Kernel, longest: int) -> None:
        """`longest` is the greatest number that the code counts to."""
        super().__init__(kernel, index_type(kernel.views, longest))
        self.kernel = kernel
        self._pointers: dict[View, str] = {}
        self._names = {node: f"v{number}" for number, node in enumerate(kernel.nodes)}

    def pointer(self, view: View) -> str:
        if view not in self._pointers:
            assert view.buffer
            name = self._pointers[view] = f"p{len(self._pointers)}"
            written = [x.value for x in self.kernel.writes if x.value.buffer is view.buffer]
            others = [x for x in (*self.kernel.views, self.kernel.guard) if x and x != view]
            is_aliased = bool(written) and any(x.buffer is view.buffer for x in others)
            self.arguments[Parameter(name, view.buffer.dtype, True, view in written, is_aliased)] = view
        return self._pointers[view]

    def guard(self) -> list[str]:
        return [f"if (*{self.pointer(self.kernel.guard)}) return;"] if self.kernel.guard else []

    def name(self, node: Node) -> str:
        return self._names[node]

    def values(self, nodes: Iterable[Node], place: Place) -> list[str]:
        return [f"const {C_TYPES[x.dtype]} {self.name(x)} = {self._expression(x, place)};" for x in nodes]

    def stores(self, stores: Sequence[Store], place: Place) -> list[str]:
        lines = []
        for target, value in stores:
            condition = f"if ({self.name(target.args[0])} >= 0) " if target.args else ""
            lines.append(f"{condition}{self._element(target, place)} = {self.name(value)};")
        return lines

    def late_stores(self, place: Place) -> list[str]:
        """What follows the reductions, whose names must hold their results. Each `part` has its own slot."""
        nodes = walk((value for _, value in self.kernel.late), stop=REDUCTIONS)
        lines = self.values((node for node in nodes if node.op not in REDUCTIONS), place)
        return lines + self.stores(self.kernel.late, lambda view: f"{place(view)} + part * results")

    def _element(self, node: Node, place: Place) -> str:
        return f"{self.pointer(node.value)}[{' + '.join([place(node.value), *map(self.name, node.args)])}]"

    def _expression(self, node: Node, place: Place) -> str:
        args = [self.name(arg) for arg in node.args]
        match node.op:
            case "const" if repr(node.value) in ("0", "1", "0.0", "1.0", "False", "True"):
                return str(int(node.value))
            case "const":
                return self.number(f"{self.name(node)}_value", node.value, node.dtype)
            case "position":
                return f"{self.number(f'{self.name(node)}_first', node.value.offset)} + {place(node.value)}"
            case "load" if args:
                return f"{args[0]} >= 0 ? {self._element(node, place)} : 0"
            case "load":
                return self._element(node, place)
            case "where":
                return "{} ? {} : {}".format(*args)
            case "cast" | "sum" | "max":  # the declaration converts; a reduction here has just one term
                return args[0]
            case "bitcast":
                return f"bitcast<{C_TYPES[node.dtype]}>({args[0]})"
            case "negative":
                return f"-{args[0]}"
            case op if op in _OPERATORS:
                return f" {_OPERATORS[op]} ".join(args)
            case "absolute" if node.dtype.kind != "f":
                return f"{args[0]} > 0 ? {args[0]} : -{args[0]}"
            case "floor" | "rint" if node.dtype.kind != "f":
                return args[0]
        return f"{_RENAMED.get(node.op, node.op)}{'f' * (node.dtype.itemsize == 4)}({', '.join(args)})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
