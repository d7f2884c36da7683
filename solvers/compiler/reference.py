"""The "numpy" back end: each kernel as the few NumPy calls that define it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .backend import Backend, Program, Segment, buffers_of
from .fusion import optimized
from .kernel import Call, Instruction, Kernel, Loop, Node, walk
from .operations import erf
from .view import View


class Reference(Backend):
    name = "numpy"

    def compile(self, instructions: Sequence[Instruction | None]) -> Segment:
        merged = optimized(instructions)
        self.allocate([buffers_of([instruction]) for instruction in merged])
        return [self._launch(instruction) for instruction in merged]

    def program(self, *segments: Segment) -> Program:
        def run(times: int) -> None:
            with np.errstate(all="ignore"):  # like any device, it leaves non-finite values to the check
                for launch in [launch for segment in segments for launch in segment] * times:
                    launch()

        return run

    def _launch(self, instruction: Instruction) -> Callable[[], None]:
        if isinstance(instruction, Call):
            return partial(instruction.function, *map(self.window, instruction.inputs + instruction.outputs))
        if isinstance(instruction, Loop):
            return partial(self._run_loop, instruction, instruction.flattened().body)
        return partial(self._run, instruction.flattened())

    def _run_loop(self, loop: Loop, kernels: Sequence[Kernel]) -> None:
        for _ in loop.taking_turns(self.window):
            for kernel in kernels:
                self._run(kernel)

    def _run(self, kernel: Kernel) -> None:
        if kernel.guard and self.window(kernel.guard):
            return
        values: dict[Node, Any] = {}
        skipped = kernel.reductions[0].args if kernel.factors else ()
        for node in walk(node for target, value in kernel.stores for node in (*target.args, value)):
            if node not in skipped:
                values[node] = self._evaluate(node, [values.get(arg) for arg in node.args], kernel)
        results = [np.array(values[value]) for _, value in kernel.stores]  # copies: all before any store
        for (target, value), result in zip(kernel.stores, results, strict=True):
            if not target.args:
                self.window(target.value.distinct)[...] = result
                continue
            memory, places, valid = self._indexed(target.value, values[target.args[0]])
            if kernel.ordered and value.op == "add" and value.args[0] is target:  # repeats must all count
                np.add.at(memory, places[valid], np.broadcast_to(values[value.args[1]], valid.shape)[valid])
            else:
                memory[places[valid]] = np.broadcast_to(result, valid.shape)[valid]

    def _evaluate(self, node: Node, args: list[Any], kernel: Kernel) -> Any:
        axes = tuple(kernel.reduced)
        match node.op:
            case "const":
                return node.dtype.type(node.value)
            case "position":
                return _positions(node.value.distinct).astype(node.dtype)
            case "load" if args:
                memory, places, valid = self._indexed(node.value.distinct, args[0])
                return np.where(valid, memory[np.where(valid, places, 0)], node.dtype.type(0))
            case "load":
                return self.window(node.value.distinct)
            case "sum" if kernel.factors:
                a, b = (self.window(factor.value.distinct) for factor in kernel.factors)
                if all(max(a.shape[axis], b.shape[axis]) > 1 for axis in axes):
                    every = list(range(a.ndim))
                    return np.expand_dims(np.einsum(a, every, b, every, kernel.kept, optimize=True), axes)
                return np.broadcast_to(a * b, kernel.shape).sum(axes, keepdims=True)
            case "sum":
                terms = np.broadcast_to(args[0], kernel.shape)
                return terms.sum(axes, np.float64, keepdims=True).astype(node.dtype)
            case "max":
                return np.broadcast_to(args[0], kernel.shape).max(axes, keepdims=True)
            case "cast":
                return args[0].astype(node.dtype)
            case "bitcast":
                return np.array(args[0]).view(node.dtype)
            case "erf":
                return erf(args[0])
        return getattr(np, node.op)(*args)

    def _indexed(self, view: View, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The view's whole buffer, the places in it that the offsets pick, and which of them count."""
        places, offsets = np.broadcast_arrays(_positions(view), offsets)
        places, valid = places + offsets, offsets >= 0
        size = places.max() + 1 if valid.any() else 1
        return self.window(View.row_major(view.buffer, (size,))), places, valid


def _positions(view: View) -> np.ndarray:
    grids = np.indices(view.shape, sparse=True)
    return np.asarray(view.offset + sum(map(np.multiply, grids, view.strides)))
