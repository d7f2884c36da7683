"""Writes one LLVM function as text: scalars and vectors, their arithmetic, memory and loops.

Text is several times quicker to produce than llvmlite's objects, and compiling is most of a cold start.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..kernel import BOOL, FLOAT32, INT64, Node, walk
from .functions import ARGUMENT, FORMULAS, formula

INT32, UINT8 = np.dtype("int32"), np.dtype("uint8")

# By kind: floats, signed integers, and unsigned ones. No flag assumes that values are finite.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", None, None),
    "bitwise_and": (None, "and", "and"),
    "bitwise_or": (None, "or", "or"),
    "bitwise_xor": (None, "xor", "xor"),
    "left_shift": (None, "shl", "shl"),
    "right_shift": (None, "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "floor": "floor", "rint": "rint"}
_C_NAMES = {"power": "pow", "arctan": "atan"}


class Value(NamedTuple):
    """A scalar or a vector in the function being written."""

    name: str
    dtype: np.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        name = "float" if dtype == FLOAT32 else "double"
    else:
        name = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _suffix(dtype: np.dtype, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + ("f" if dtype.kind == "f" else "i") + str(8 * dtype.itemsize)


def constant(dtype: np.dtype, *numbers: float) -> Value:
    """One number, or a vector of them."""
    names = ["0x" + struct.pack(">d", x).hex() if dtype.kind == "f" else str(int(x)) for x in numbers]
    if len(names) == 1:
        return Value(names[0], dtype)
    return Value("<" + ", ".join(f"{type_of(dtype)} {name}" for name in names) + ">", dtype, len(names))


class Writer:
    """Collects the lines of one function. Each method adds instructions, and returns any `Value` that they make."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.stack: set[str] = set()
        self.factors: dict[Value, Sequence[Value]] = {}  # of each float product
        self.declarations: set[str] = set()
        self.block = "start"

    def module(self) -> str:
        head = 'define void @main(ptr %record) nounwind "min-legal-vector-width"="512" {\nstart:'
        return "\n".join([*sorted(self.declarations), head, *self.stack, *self.lines, "ret void\n}"])

    def emit(self, instruction: str, dtype: np.dtype = INT64, lanes: int = 1) -> Value:
        value = Value(f"%v{len(self.lines)}", dtype, lanes)
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def field(self, index: int, kind: str = "i64") -> Value:
        """One of the numbers, or pointers, in the record that the function is given."""
        return self.emit(f"load {kind}, ptr {self.emit(f'getelementptr i64, ptr %record, i64 {index}').name}")

    def call(self, name: str, args: Sequence[object], dtype: np.dtype | None = None, lanes: int = 1) -> Value:
        result = "void" if dtype is None else type_of(dtype, lanes)
        types = ", ".join(arg.type if isinstance(arg, Value) else str(arg).rpartition(" ")[0] for arg in args)
        self.declarations.add(f"declare {result} @{name}({types})")
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if dtype is None:
            self.lines.append(instruction)
            return Value("", INT64)
        return self.emit(instruction, dtype, lanes)

    def repeat(
        self, trips: Value, carried: list[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """for index in range(trips): carried = body(index, carried)"""
        before, loop, after = self.block, f"loop{len(self.lines)}", f"after{len(self.lines)}"
        any_trips = self.emit(f"icmp sgt {trips}, 0", BOOL)
        self.lines += [f"br {any_trips}, label %{loop}, label %{after}", f"{loop}:"]
        self.block, first, starts = loop, len(self.lines), [constant(INT64, 0), *carried]
        index, *inside = (self.emit(f"phi {x.type}", x.dtype, x.lanes) for x in starts)
        results = body(index, inside)
        ends = [self.emit(f"add nuw nsw {index}, 1"), *results]
        again = self.emit(f"icmp ne {ends[0]}, {trips.name}", BOOL)
        self.lines += [f"br {again}, label %{loop}, label %{after}", f"{after}:"]
        pairs = zip(starts, ends, strict=True)
        sources = [f" [{start.name}, %{before}], [{end.name}, %{self.block}]" for start, end in pairs]
        for place, source in enumerate(sources, first):
            self.lines[place] += source
        self.block = after
        return [self.emit(f"phi {x.type}{sources[k]}", x.dtype, x.lanes) for k, x in enumerate(carried, 1)]

    # Vectors

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        return self.emit(f"shufflevector {a}, {b}, {constant(INT32, *picks)}", a.dtype, len(picks))

    def widened(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if not x.name.startswith("%"):
            return Value(f"splat ({x})", x.dtype, lanes)
        vector = type_of(x.dtype, lanes)
        first = self.emit(f"insertelement {vector} poison, {x}, i32 0", x.dtype, lanes)
        return self.emit(f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer", x.dtype, lanes)

    def lane(self, x: Value, index: int) -> Value:
        return x if x.lanes == 1 else self.emit(f"extractelement {x}, i32 {index}", x.dtype)

    def first_lanes(self, x: Value, count: int) -> Value:
        return self.shuffle(x, x, range(count)) if count > 1 else self.lane(x, 0)

    def folded(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined into one number, halves first."""
        while x.lanes > 2:
            half = x.lanes // 2
            x = combine(self.shuffle(x, x, range(half)), self.shuffle(x, x, range(half, x.lanes)))
        return x if x.lanes == 1 else combine(self.lane(x, 0), self.lane(x, 1))

    def transposed(self, rows: list[Value]) -> list[Value]:
        """The columns of a square block, by swapping ever smaller off-diagonal blocks."""
        size, rows = len(rows), list(rows)
        for bit in (1 << power for power in reversed(range(size.bit_length() - 1))):
            for low in (row for row in range(size) if not row & bit):
                a, b = rows[low], rows[low + bit]
                rows[low] = self.shuffle(a, b, [size + k - bit if k & bit else k for k in range(size)])
                rows[low + bit] = self.shuffle(a, b, [size + k if k & bit else k + bit for k in range(size)])
        return rows

    # Memory. An address is a pointer, or a vector of them; `mask` says which lanes may be touched.

    def address(self, base: Value, offset: Value, dtype: np.dtype) -> Value:
        element = type_of(UINT8 if dtype == BOOL else dtype)
        return self.emit(f"getelementptr {element}, ptr {base.name}, {offset}", INT64, offset.lanes)

    def load(self, address: Value, dtype: np.dtype, lanes: int = 1, mask: Value | None = None) -> Value:
        if dtype == BOOL:
            return self.cast(self.load(address, UINT8, lanes, mask), BOOL)
        if mask is None and address.lanes == 1:
            return self.emit(f"load {type_of(dtype, lanes)}, ptr {address.name}, align 1", dtype, lanes)
        name, args = self._masked(address, dtype, lanes, mask, "load", "gather")
        return self.call(name, [*args, Value("zeroinitializer", dtype, lanes)], dtype, lanes)

    def store(self, address: Value, x: Value, mask: Value | None = None) -> None:
        if x.dtype == BOOL:
            self.store(address, self.cast(x, UINT8), mask)
        elif mask is None and address.lanes == 1:
            self.lines.append(f"store {x}, ptr {address.name}, align 1")
        else:
            name, args = self._masked(address, x.dtype, x.lanes, mask, "store", "scatter")
            self.call(name, [x, *args])

    def prefetch(self, address: Value, is_store: bool = False) -> None:
        """Harmless at any address. For a store it also takes the line away from other cores' caches."""
        self.call("llvm.prefetch.p0", [f"ptr {address.name}", f"i32 {int(is_store)}", "i32 3", "i32 1"])

    def or_spare(self, address: Value, is_valid: Value, is_store: bool) -> Value:
        """Otherwise a vector's worth of zeros to load, or of room to store in. That is quicker than a mask."""
        if is_store:  # on the stack, as threads would fight over one bin
            self.stack.add("%bin = alloca [16 x i64], align 64")
        else:
            self.declarations.add("@zeros = private constant [16 x i64] zeroinitializer, align 64")
        return self.emit(f"select {is_valid}, ptr {address.name}, ptr {'%bin' if is_store else '@zeros'}")

    def _masked(
        self, address: Value, dtype: np.dtype, lanes: int, mask: Value | None, adjacent: str, apart: str
    ) -> tuple[str, list[object]]:
        mask = self.widened(mask or constant(BOOL, True), lanes)
        if address.lanes == 1:
            name = f"llvm.masked.{adjacent}.{_suffix(dtype, lanes)}.p0"
            return name, [f"ptr {address.name}", "i32 1", mask]
        name = f"llvm.masked.{apart}.{_suffix(dtype, lanes)}.v{lanes}p0"
        return name, [f"<{lanes} x ptr> {address.name}", f"i32 {dtype.itemsize}", mask]

    # Arithmetic

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        if dtype == BOOL:
            return self.apply("not_equal", x, constant(x.dtype, 0))
        grows = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
        if x.dtype.kind == dtype.kind == "f":
            how = "fpext" if grows else "fptrunc"
        elif x.dtype.kind == "f":
            how = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            how = "sitofp" if x.dtype.kind == "i" else "uitofp"
        else:
            how = ("sext" if x.dtype.kind == "i" else "zext") if grows else "trunc"
        if type_of(dtype) == type_of(x.dtype):
            how = "bitcast"
        return self.emit(f"{how} {x} to {type_of(dtype, x.lanes)}", dtype, x.lanes)

    def evaluate(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op == "const":
            return constant(node.dtype, node.value)
        if node.op == "cast":
            return self.cast(args[0], node.dtype)
        if node.op == "bitcast":
            lanes = args[0].lanes
            return self.emit(f"bitcast {args[0]} to {type_of(node.dtype, lanes)}", node.dtype, lanes)
        return self.apply(node.op, *args)

    def apply(self, op: str, *operands: Value) -> Value:
        lanes = max(x.lanes for x in operands)
        args = [self.widened(x, lanes) for x in operands]
        dtype = args[-1].dtype
        if op == "where":
            return self.emit(f"select {args[0]}, {args[1]}, {args[2]}", dtype, lanes)
        if op in ("add", "subtract") and any(x in self.factors for x in operands):
            return self._multiply_add(op, operands[0], operands[1], lanes)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][{"f": 0, "i": 1}.get(dtype.kind, 2)]
            kind = BOOL if "cmp" in str(instruction) else dtype
            result = self.emit(f"{instruction} {args[0]}, {args[1].name}", kind, lanes)
            if instruction == "fmul":
                self.factors[result] = args
            return result
        if dtype.kind != "f":  # negative, absolute or a rounding
            negated = self.apply("subtract", constant(dtype, 0), *args)
            if op == "absolute" and dtype.kind == "i":
                return self.apply("where", self.apply("less", args[0], negated), negated, args[0])
            return negated if op == "negative" else args[0]
        if op == "negative":
            return self.emit(f"fneg {args[0]}", dtype, lanes)
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op]}.{_suffix(dtype, lanes)}", args, dtype, lanes)
        if op in FORMULAS and dtype == FLOAT32:
            values = {ARGUMENT: args[0]}
            for node in walk([formula(op)]):
                values[node] = values.get(node) or self.evaluate(node, [values[arg] for arg in node.args])
            return values[formula(op)]
        return self._lane_by_lane(_C_NAMES.get(op, op) + ("f" if dtype == FLOAT32 else ""), args)

    def _multiply_add(self, op: str, x: Value, y: Value, lanes: int) -> Value:
        """x ± y, fused with the later product. LLVM's own choice, and so the rounding, varies with nearby code."""
        terms = (*self.factors[y], x) if y in self.factors else (*self.factors[x], y)
        args = [self.widened(term, lanes) for term in terms]
        if op == "subtract":
            place = 0 if y in self.factors else 2
            args[place] = self.apply("negative", args[place])
        return self.call(f"llvm.fmuladd.{_suffix(x.dtype, lanes)}", args, x.dtype, lanes)

    def _lane_by_lane(self, function: str, args: Sequence[Value]) -> Value:
        result = Value("poison", args[0].dtype, args[0].lanes)
        for index in range(result.lanes):
            number = self.call(function, [self.lane(x, index) for x in args], result.dtype)
            if result.lanes == 1:
                return number
            result = self.emit(f"insertelement {result}, {number}, i32 {index}", result.dtype, result.lanes)
        return result
