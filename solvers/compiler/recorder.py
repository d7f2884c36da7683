"""A plan's instructions, in the order in which they are traced. Nothing here knows of tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from .backend import Backend, Segment
from .kernel import Instruction, Kernel, Loop, Node, Store, load
from .view import Buffer, Irregular, Shape, View, has_cut_axis


class Recorder:
    """Kernels in order, to be compiled once and replayed.

    `dtype` is the float type of results whose operands have none.
    """

    def __init__(self, backend: Backend, dtype: Any) -> None:
        self.backend, self.dtype = backend, np.dtype(dtype)
        self.instructions: list[Instruction | None] = []  # None is a fence
        self.buffers: dict[int, Buffer] = {}
        self._guard: View | None = None
        self.is_looping = False

    def compile(self) -> Segment:
        return self.backend.compile(self.instructions)

    def fingerprint(self) -> list[object]:
        """What it computes and from which constants, to be compared with that of the same code traced again."""
        steps = (x.body if isinstance(x, Loop) else [x] for x in self.instructions)
        code = [x.code for step in steps for x in step if isinstance(x, Kernel)]
        return [*code, *(x.array.tobytes() for x in self.buffers.values())]

    def fence(self) -> None:
        """Fuse nothing across this point, so that like work on either side gets the same kernels."""
        self.instructions.append(None)

    def add_kernel(
        self, shape: Shape, stores: list[Store], reduced: Sequence[int] = (), ordered: bool = False
    ) -> None:
        """Unlike `assign`, this trusts that no index reads what another one writes."""
        kernel = Kernel(shape, tuple(stores), frozenset(reduced), ordered, self._guard)
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if len(axes) < len(shape):
            kernel = kernel.along(axes)
        try:
            if any(target.is_cut or value.is_cut for target, value in kernel.stores):
                kernel.modes()
        except Irregular:  # one view cuts an axis as 2x3 and another as 3x2
            copies = {x: self._plain(x) for x in kernel.reads if x not in kernel.writes}
            kernel = kernel.rewritten(swaps=copies)
        self.instructions.append(kernel)

    def _plain(self, read: Node) -> Node:
        """The same numbers from a row-major copy, if their view has an axis of several modes."""
        if not has_cut_axis(read.value.axes):
            return read
        source = read.value.distinct
        copy = scratch(source.shape, read.dtype)
        self.add_kernel(source.shape, [Store(load(copy), load(source))])
        return load(copy.broadcast(read.value.shape))

    @contextmanager
    def loop(self, turns: range) -> Iterator[None]:
        """The kernels added inside run at each turn, if they depend on a tensor from `at_turn`; else once, before.

        What they write is kept for each turn. A later loop finds it at the same turn, and `history` has it all.
        """
        outer, self.instructions, self.is_looping = self.instructions, [], True
        try:
            yield
        finally:
            body, changing = [each for each in self.instructions if isinstance(each, Kernel)], set[Buffer]()
            before = _hoisted(body, changing)
            for buffer in changing:
                buffer.by_turn = buffer.by_turn or scratch((len(turns), buffer.size), buffer.dtype)
            self.instructions = [*outer, *before, Loop(tuple(x for x in body if x not in before), turns)]
            self.is_looping = False


def scratch(shape: Shape, dtype: np.dtype) -> View:
    """New row-major memory, which is given an array only if a compiled plan uses it."""
    return View.row_major(Buffer(dtype, prod(shape)), shape)


def _hoisted(kernels: Sequence[Kernel], changing: set[Buffer]) -> list[Kernel]:
    """Those kernels of a loop that would do the same at every turn. `changing` gains what the others write."""
    steady = list(kernels)

    def changes(view: View) -> bool:
        return bool(view.buffer and (view.buffer.by_turn or view.buffer in changing))

    while moving := [kernel for kernel in steady if any(map(changes, kernel.views))]:
        changing.update(x.value.buffer for kernel in moving for x in kernel.writes)
        steady = [kernel for kernel in steady if kernel not in moving]
    return steady
