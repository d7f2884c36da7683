"""A whole loop as one job, in which each block takes its own samples through every turn.

A small recurrent layer's turn is far shorter than a launch. Here a barrier stands in for each launch, and the
weights stay in the multiprocessor's cache.
"""

from copy import copy
from dataclasses import replace
from math import gcd, prod
from textwrap import indent

import numpy as np

from ..cuts import Cuts, rows_first
from ..kernel import INT64, Kernel, Loop
from ..view import Buffer, View, ceil_divide
from .loops import job_for_one_block
from .product import MULTIPROCESSORS
from .source import THREADS, Arguments, Job, Parameter, index_type

# For a multiprocessor in each kernel of a turn, on average. It is an estimate of where launches become quicker.
MOST_TERMS = 2**16


def recurrence_job(loop: Loop) -> Job | None:
    """None if the loop, which is flattened, is better off with launches at each turn."""
    terms, views = [prod(x.shape) for x in loop.body], [view for x in loop.body for view in x.views]
    is_plain = len({x.guard for x in loop.body}) == 1 and not any(x.ordered for x in loop.body)
    index = index_type(views + list(loop.moving.values()), len(loop.turns))
    if not (is_plain and all(terms) and index.itemsize == 4):
        return None
    cuts = _cuts(loop)
    common = gcd(*(kernel.shape[cut] for kernel, cut in cuts.items())) or 1
    slices = next((n for n in range(ceil_divide(max(terms), THREADS), common) if common % n == 0), common)
    if sum(terms) // slices * ceil_divide(slices, MULTIPROCESSORS) > MOST_TERMS * len(terms):
        return None
    return _Recurrence(loop, index, cuts, slices).whole_loop()


def _cuts(loop: Loop) -> dict[Kernel, int]:
    """For each kernel, the loop over its samples; or nothing, if the samples depend on each other."""
    found = Cuts()
    for kernel in loop.body:
        positions = [view for view in kernel.views if not view.buffer]
        for cut in rows_first(kernel):
            if not any(view.varies(cut) for view in positions) and (more := copy(found)).add(kernel, cut):
                found = more
                break
        else:
            return {}
    return found.cuts


class _Recurrence(Arguments):
    """Writes the CUDA source of a whole loop.

    Each kernel becomes a local function. Its sizes are text, so that the compiler can unroll its sums.
    """

    def __init__(self, loop: Loop, index: np.dtype, cuts: dict[Kernel, int], slices: int) -> None:
        super().__init__(loop, index)
        self._loop, self._cuts, self._slices = loop, cuts, slices
        self._written = {x.value.buffer for x in loop.writes}

    def whole_loop(self) -> Job:
        turns, definitions, calls, trips, shared_bytes = self._loop.turns, [], [], 0, 0
        for number, whole in enumerate(self._loop.body):
            kernel, moves = self._first_slice(whole)
            job, name = job_for_one_block(replace(kernel, guard=None), moves), f"kernel{number}"
            given = dict(map(self._with_aliasing, job.function.parameters, job.arguments))
            # Only the job's own parameters promise sole use, since a shared launch may have to take that back.
            declarations = ", ".join(x.declaration(restrict=False) for x in given)
            arguments = ", ".join(self._passed(f"{name}_{x.name}", x, given[x], moves) for x in given)
            heading = f"const auto {name} = [](const Index block, const int thread, {declarations}) {{"
            definitions += [heading, indent(job.function.body, "  "), "};"]
            calls += [
                f"  for (Index piece = 0; piece < {job.blocks}; piece++) {{",
                f"    {name}(piece, thread, {arguments});",
                "    __syncthreads();",
                "  }",
            ]
            trips += job.blocks * job.trips
            shared_bytes += job.function.shared_bytes
        self.numbers(first_turn=turns.start, last_turn=turns.stop, onwards=turns.step)
        heading = "for (Index turn = first_turn; turn != last_turn; turn += onwards) {"
        if guard := self._loop.body[0].guard:
            self.arguments[Parameter("stop", INT64, is_pointer=True)] = guard
            definitions.append("if (*stop) return;")
        lines = [*definitions, "#pragma unroll 1", heading, *calls, "}"]
        return self.job("recurrence", lines, THREADS, self._slices, trips * len(turns), shared_bytes)

    def _first_slice(self, kernel: Kernel) -> tuple[Kernel, dict[Buffer | None, int]]:
        """The first block's share of a kernel, and how far on in each buffer the next block's lies."""
        if (cut := self._cuts.get(kernel)) is None:
            return kernel, {}
        extent = kernel.shape[cut] // self._slices
        shape = (*kernel.shape[:cut], extent, *kernel.shape[cut + 1 :])
        first = kernel.rewritten(lambda view: view.sampled(cut, 0, [(extent, 1)]), shape=shape)
        return first.flattened(), {view.buffer: extent * view.strides[cut] for view in kernel.views}

    def _with_aliasing(self, parameter: Parameter, value: object) -> tuple[Parameter, object]:
        """What any kernel of the loop writes must not be taken for constant."""
        is_written = isinstance(value, View) and value.buffer and value.buffer.whole in self._written
        return parameter._replace(is_aliased=bool(is_written)), value

    def _passed(self, name: str, parameter: Parameter, value: object, moves: dict[Buffer | None, int]) -> str:
        """A kernel's argument, for this block and this turn."""
        if not isinstance(value, View):
            return str(value) if parameter.dtype == self.index else self.number(name, value, parameter.dtype)
        assert value.buffer
        rows, move = value.buffer.by_turn or View(value.buffer, ((),)), moves.get(value.buffer, 0)
        reach = View(
            rows.buffer, (*value.axes, rows.axes[0], ((self._slices, move),)), rows.offset + value.offset
        )
        self.arguments[parameter._replace(name=name)] = reach
        return f"{name} + block * {move} + turn * {self.number(f'{name}_by_turn', rows.strides[0])}"
