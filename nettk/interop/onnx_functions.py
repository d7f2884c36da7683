"""A layer's `function` as ONNX nodes: one or a few for each operation that its trace recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import count
from math import prod
from string import ascii_lowercase
from typing import Any

import numpy as np

from solvers.compiler.autodiff import Variable, ancestors
from solvers.compiler.kernel import COMPARISONS

from ..layers.axes import Several, members
from ..layers.layer import Layer, trace_alone
from .onnx_graph import Graph, exported_type
from .onnx_sizes import MOST_NUMBERS, Sizes, formula_for

Traces = Sequence[Any]  # the same variable in each trace

TRACES = 16
STRETCH = 100  # for one more trace, at a far greater length
NOT_FREE = (
    "depends on the batch's size or a free size in a way that ONNX cannot follow; "
    "build it from nt.ops.positions, or give input_shape fixed sizes"
)
ONLY_OF_NUMBERS = ("add", "multiply", "maximum", "minimum", "max", "where")  # which NumPy takes of truths too
RENAMED = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs"}
RENAMED |= {"maximum": "Max", "minimum": "Min", "power": "Pow", "rint": "Round", "arctan": "Atan"}
RENAMED |= {"less_equal": "LessOrEqual", "matmul": "MatMul"}
RENAMED |= {f"bitwise_{name}": name.title() for name in ("and", "or", "xor")}


def export_function(
    graph: Graph, layer: Layer, inputs: Sequence[str], trials: Sequence[Any], params: Mapping[str, str]
) -> str:
    """Add the layer's nodes, given the names of its inputs and parameters, and shapes that its samples may have."""

    def sizes(shape: Any) -> list[int]:
        return [size for each in shape for size in each] if isinstance(shape, Several) else shape

    def traced(shape: Any, rows: int) -> Any:
        batch = Several((rows, *each) for each in shape) if isinstance(shape, Several) else (rows, *shape)
        return trace_alone(layer, batch, {k: p.value.shape for k, p in layer.params.items()})

    free = [k for k, each in enumerate(zip(*map(sizes, trials), strict=True)) if len(set(each)) > 1]
    traces, seen, problem = [], [], "the net takes too few"
    for number, shape in enumerate(trials):
        if any(sizes(shape)[k] == 1 for k in free):  # which would be broadcast
            continue
        try:
            traces.append(traced(shape, 2 + number % 11))
        except (ValueError, IndexError) as error:
            problem = str(error)
            continue
        seen.append(shape)
        if len(traces) >= TRACES and all(len({sizes(x)[k] for x in seen}) > 2 for k in free):
            break
    else:
        raise ValueError(f"its function takes too few sizes for them to be left free: {problem}")
    _require_alike(tapes := [ancestors([result]) for *_, result in traces])
    if len(free) == 1 and _may_be_stretched(tapes):  # so that a long window shows
        with suppress(Exception):  # the function may refuse such a length in any way
            traces.append(traced(_stretched(max(seen, key=sizes), free[0]), 2))
    batches, given, results = zip(*traces, strict=True)
    writer = _Writer(graph, {given[0][name]: value for name, value in params.items()}, {})
    for name, *variables in zip(inputs, *map(members, batches), strict=True):
        writer.bind(variables, name)
    writer.write([ancestors([result]) for result in results])
    return writer.names[results[0]]


def _may_be_stretched(tapes: Sequence[Sequence[Variable]]) -> bool:
    """Whether the NumPy arrays in these traces would stay small, if each axis that varies were stretched."""
    arrays = (traces for traces in zip(*tapes, strict=True) if traces[0].op in ("constant", "full"))
    axes = (zip(*(x.shape for x in traces), strict=True) for traces in arrays)
    return all(prod(max(x) * STRETCH ** (len(set(x)) > 1) for x in each) <= MOST_NUMBERS for each in axes)


def _stretched(shape: Any, place: int) -> Any:
    """The shape with one size made much larger. For several shapes, `place` counts through them all."""
    places = count()

    def one(sizes: Any) -> Any:
        return tuple(size * STRETCH if next(places) == place else size for size in sizes)

    return Several(map(one, shape)) if isinstance(shape, Several) else one(shape)


class _Writer:
    """Turns each traced variable into nodes of the graph.

    It follows all the traces at once. `names` are by the variables of the first.
    """

    def __init__(
        self, graph: Graph, names: dict[Variable, str], sizes: dict[Sizes, Callable[[], str]]
    ) -> None:
        self.graph, self.op, self.names, self.sizes = graph, graph.op, names, sizes

    def bind(self, traces: Traces, name: str) -> None:
        self.names[traces[0]] = name
        for axis, sizes in enumerate(zip(*(x.shape for x in traces), strict=True)):
            if len(set(sizes)) > 1:
                self.sizes.setdefault(sizes, partial(self.graph.size, name, axis))

    def write(self, tapes: Sequence[Sequence[Variable]]) -> None:
        _require_alike(tapes)
        for traces in zip(*tapes, strict=True):
            if traces[0].op != "input":
                self.bind(traces, self._in_its_type(self._result(traces), traces[0]))

    def _in_its_type(self, name: str, x: Variable) -> str:
        """Whole numbers are held as int64, which all operators take, but must overflow as their own type does."""
        if x.dtype.kind in "iu" and x.dtype.itemsize < 8:
            return self.graph.cast(self.graph.cast(name, x.dtype), np.int64)
        return self.graph.cast(name, bool) if x.dtype == bool and x.op in ONLY_OF_NUMBERS else name

    def _operands(self, x: Variable, dtypes: Sequence[Any]) -> list[str]:
        pairs = zip(x.operands, map(exported_type, dtypes), strict=False)
        return [
            self.names[each] if exported_type(each.dtype) == to else self.graph.cast(self.names[each], to)
            for each, to in pairs
        ]

    def _result(self, traces: Traces) -> str:
        x, op = traces[0], self.op
        kind, dtypes = x.op, [x.dtype] * len(x.operands)
        if kind in COMPARISONS:
            dtypes = [float if any(each.dtype.kind == "f" for each in x.operands) else int] * 2
        elif x.dtype == bool and kind in ONLY_OF_NUMBERS:
            dtypes = [float] * len(dtypes)
        dtypes = {"where": [bool, *dtypes], "rows": [x.dtype, int], "scan": [], "state": []}.get(kind, dtypes)
        inputs = self._operands(x, dtypes)
        details = list(zip(*(each.details for each in traces), strict=True)) if kind != "constant" else []

        match kind:
            case "cast" | "stop_gradient":
                return inputs[0]
            case "floor" | "rint" if x.dtype.kind != "f":
                return inputs[0]
            case "bitwise_and" | "bitwise_or" | "bitwise_xor" if x.dtype.kind != "b":
                raise ValueError(f"np.{kind} can be exported only for truth values; use astype(bool)")
            case "not_equal":
                return op("Not", op("Equal", *inputs))
            case "expm1":
                return self._near_zero(inputs[0], [1 / 2, 1 / 6], op("Sub", op("Exp", *inputs), 1.0))
            case "log1p":
                return self._near_zero(inputs[0], [-1 / 2, 1 / 3], op("Log", op("Add", *inputs, 1.0)))
            case "full":
                value = self._number(details[0])
                value = value if isinstance(value, str) else self.graph.constant(value)
                return op("Expand", value, self._shape(traces)) if x.ndim else value
            case "constant":
                return self._constant(traces)
            case "positions":
                return self.graph.cast(op("Range", 0, self._number(details[0]), 1), np.float32)
            case "random":
                return op("RandomUniformLike", op("ConstantOfShape", self._shape(traces)))
            case "reshape" if all(each.shape == each.operands[0].shape for each in traces):
                return inputs[0]  # a slice may be empty at a size of 1, and Reshape then fails
            case "reshape" | "broadcast":
                return op("Reshape" if kind == "reshape" else "Expand", *inputs, self._shape(traces))
            case "transpose":
                return op("Transpose", *inputs, perm=x.details) if x.ndim else inputs[0]
            case "slice":
                return self._slice(inputs[0], list(map(self._number, details))) if x.ndim else inputs[0]
            case "concatenate":
                return op("Concat", *inputs, axis=x.details[0])
            case "rows":
                return op("Gather", *inputs)
            case "sum" | "max" if not x.details:
                return inputs[0]
            case "sum":
                return op("ReduceSum", *inputs, x.details)
            case "max":
                return op("ReduceMax", *inputs, axes=x.details)
            case "softmax" | "log_softmax" if len(x.details) == 1:
                return op("Softmax" if kind == "softmax" else "LogSoftmax", *inputs, axis=x.details[0])
            case "softmax" | "log_softmax":
                shifted = op("Sub", *inputs, op("ReduceMax", *inputs, axes=x.details))
                logs = op("Sub", shifted, op("Log", op("ReduceSum", op("Exp", shifted), x.details)))
                return op("Exp", logs) if kind == "softmax" else logs
            case "einsum":
                letters = dict(zip(dict.fromkeys("".join(x.details)), ascii_lowercase, strict=False))
                equation = "{},{}->{}".format(*x.details).translate(str.maketrans(letters))
                return op("Einsum", *inputs, equation=equation)
            case "scan":
                return self._scan(traces)
            case "state":
                return f"{self.names[x.operands[0]]}/states_{x.details[0]}"
        return op(RENAMED.get(kind, kind.title()), *inputs)

    def _near_zero(self, x: str, factors: Sequence[float], elsewhere: str) -> str:
        """x + a·x² + b·x³ where x is so small that it would be lost beside 1."""
        op, (a, b) = self.op, factors
        series = op("Mul", x, op("Add", op("Mul", x, op("Add", op("Mul", x, b), a)), 1.0))
        return op("Where", op("Less", op("Abs", x), 0.02), series, elsewhere)

    def _number(self, values: Sequence[Any]) -> Any:
        """The number itself if all traces agree, and otherwise the name of its value at run time."""
        if all(value == values[0] or value != value for value in values):
            return values[0]
        if tuple(values) in self.sizes and isinstance(values[0], int | np.integer):
            return self.sizes[tuple(values)]()
        if None in values or not (formula := formula_for(values, list(self.sizes))):
            raise ValueError(f"a number in its function {NOT_FREE}")
        power, slope, offset = (self.graph.constant(number, dtype=float) for number in formula[1:])
        term = reduce(partial(self.op, "Mul"), (self.sizes[sizes]() for sizes in formula.factors))
        term = self.op("Pow", self.graph.cast(term, float), power)
        value, dtype = self.op("Add", self.op("Mul", term, slope), offset), exported_type(type(values[0]))
        return self.graph.cast(value if dtype.kind == "f" else self.op("Floor", value), dtype)

    def _shape(self, traces: Traces) -> str:
        return self.graph.vector([self._number(x) for x in zip(*(x.shape for x in traces), strict=True)])

    def _slice(self, x: str, numbers: list[Any]) -> str:
        if any(isinstance(step, str) for step in numbers[2::3]):
            raise ValueError(f"the step of a slice in its function {NOT_FREE}")
        return self.graph.sliced(x, list(map(slice, numbers[0::3], numbers[1::3], numbers[2::3])))

    def _constant(self, traces: Traces) -> str:
        """Of the arrays that follow a size, it knows np.arange, and triangles such as np.tri and np.eye."""
        arrays, op = [x.details for x in traces], self.op
        if all(np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
            return self.graph.constant(arrays[0])
        places, dtype = op("Range", 0, self._number([max(x.shape) for x in arrays]), 1), traces[0].dtype
        if all(np.array_equal(x.ravel(), np.arange(max(x.shape))) for x in arrays):
            return op("Reshape", self.graph.cast(places, exported_type(dtype)), self._shape(traces))
        corners = arrays[0].ravel()[[-max(arrays[0].shape), 0, 1]]  # below, on and above the diagonal
        for array in arrays:
            line = np.arange(max(array.shape))
            if not np.array_equal(array.squeeze(), corners[1 + np.sign(line - line[:, None])]):
                raise ValueError(f"a NumPy array in its function {NOT_FREE}")
        side = op("Add", op("Sign", op("Sub", places, op("Unsqueeze", places, [1]))), 1)
        return op("Reshape", op("Gather", corners, side), self._shape(traces))

    def _scan(self, loops: Traces) -> str:
        loop, graph, helper = loops[0], self.graph, self.graph.onnx.helper
        states, rows = len(loop.before), len(loop.rows)
        inputs = self._operands(loop, [x.dtype for x in loop.before + loop.rows])
        is_reversed = loop.turns.step < 0
        outer, graph.nodes = graph.nodes, []
        inner = _Writer(graph, self.names, dict(self.sizes))
        for traces in zip(*(each.before + each.rows for each in loops), strict=True):
            inner.bind(traces, graph.name("given"))
        inner.write([each.body for each in loops])
        given = [graph.declared(self.names[x], x.dtype, [None] * x.ndim) for x in loop.before + loop.rows]
        made = [
            graph.declared(self.op("Identity", self.names[x]), x.dtype, [None] * x.ndim)
            for x in loop.after * 2
        ]
        body, graph.nodes = helper.make_graph(graph.nodes, "step", given, made), outer
        name = graph.name("Scan")
        outputs = [f"{name}/{which}_{number}" for which in ("last", "states") for number in range(states)]
        options = {"scan_input_axes": [1] * rows, "scan_input_directions": [int(is_reversed)] * rows}
        options |= {"scan_output_axes": [1] * states, "scan_output_directions": [int(is_reversed)] * states}
        node = helper.make_node("Scan", inputs, outputs, name, body=body, num_scan_inputs=rows, **options)
        graph.nodes.append(node)
        return name


def _require_alike(tapes: Sequence[Sequence[Variable]]) -> None:
    if any(_outline(tape) != _outline(tapes[0]) for tape in tapes):
        raise ValueError("its function does other operations at other sizes; for a loop, use nt.ops.scan")


def _outline(tape: Sequence[Variable]) -> list[Any]:
    """What a trace does, apart from its numbers."""
    places = {x: place for place, x in enumerate(tape)}
    return [(x.op, x.ndim, [places.get(operand) for operand in x.operands]) for x in tape]
