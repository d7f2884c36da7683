"""Finds chains: runs of kernels that one thread can take from first to last on its own slice of the batch.

What lies between such kernels stays in the cache, and no thread waits for another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import islice
from math import gcd, log, prod, sqrt
from typing import NamedTuple

from ..cuts import Cuts, rows_first
from ..kernel import Call, Instruction, Kernel, Loop
from ..view import Buffer
from .chunks import GRAIN, WAKING

FEWEST_SLICES, USUAL_SLICES = 8, 16  # for kernels that could keep so many threads busy
WORTHWHILE = 2 * WAKING  # cycles
SLICE = 50_000  # elements that a kernel should touch, so that its neighbours' stay in the second cache too
MINOR = 0.01  # the share of a chain's cycles that one kernel may waste on slices that are too small for it
PATIENCE = 16  # instructions in a row that may be moved out of a chain's way


class Step(NamedTuple):
    """An instruction with flattened kernels, and the memory that it touches."""

    instruction: Instruction
    reads: set[Buffer]
    writes: set[Buffer]

    @staticmethod
    def of(instruction: Instruction) -> Step:
        reads, writes = ({x.value.buffer for x in xs} for xs in (instruction.reads, instruction.writes))
        return Step(instruction, reads, writes)

    @property
    def kernels(self) -> Sequence[Kernel]:
        x = self.instruction
        return x.body if isinstance(x, Loop) else () if isinstance(x, Call) else (x,)

    def meets(self, others: Sequence[Step]) -> bool:
        """Whether it must keep its place before or after any of them."""
        return any(self.writes & x.reads or self.writes & x.writes or self.reads & x.writes for x in others)


class Chain(Cuts):
    """Steps, and how each kernel is cut. Only a fresh copy is ever changed, so a failed try leaves no trace."""

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes
        self.steps: list[Step] = []
        self.common = 0  # what the number of slices must divide
        self.fewest, self.wanted, self.most = 2.0, 2.0, float("inf")  # slices
        self.parts = USUAL_SLICES  # the most running sums that each result may have
        self.cycles = 0.0

    @property
    def slices(self) -> int | None:
        """The best number that all its kernels allow. A small odd one would leave a thread idle."""
        allowed = [n for n in range(2, int(min(self.most, self.common, 1024)) + 1) if self.common % n == 0]
        allowed = [n for n in allowed if n >= int(self.fewest) and (n % 2 == 0 or n > FEWEST_SLICES)]
        return min(allowed, key=lambda n: abs(log(n / self.wanted)), default=None)

    def joined(self, step: Step, place: int) -> Chain | None:
        """The chain with this step in that place, if it can be cut as the others are."""
        turns = step.instruction.turns if isinstance(step.instruction, Loop) else None
        if chain := next(self._ways(step.kernels, turns), None):
            chain.steps = [*self.steps[:place], step, *self.steps[place:]]
        return chain

    def _ways(self, kernels: Sequence[Kernel], turns: range | None) -> Iterator[Chain]:
        """The chain with these kernels too, for each way of cutting them. Their results' rows come first.

        It begins only with a kernel's outermost loop. Any other scatters each slice, and few kernels could follow.
        """
        kernel, *rest = kernels
        cuts = rows_first(kernel)
        if not turns:
            cuts += sorted(kernel.reduced)
            if not self.cuts:
                strides = max(kernel.views, key=lambda view: view.count).strides
                cuts = sorted(cuts, key=lambda loop: -abs(strides[loop]))[:1]
        for cut in cuts:
            if chain := self._with(kernel, cut, len(turns or [0])):
                yield from islice(chain._ways(rest, turns), 1) if rest else [chain]

    def _with(self, kernel: Kernel, cut: int, turns: int) -> Chain | None:
        new = copy(self)
        return new if new.add(kernel, cut) and new._weigh(kernel, cut, turns) and new.slices else None

    def add(self, kernel: Kernel, cut: int) -> bool:
        if cut in kernel.reduced and {node.op for node in kernel.reductions} != {"sum"}:
            return False
        for view in (factor.value for factor in kernel.factors or ()):
            if any(view.strides[cut] % (axis.stride * axis.length) for axis in view.buffer.padding):
                return False  # all slices run the same calls, which skip the padding where the first has it
        return super().add(kernel, cut)

    def _weigh(self, kernel: Kernel, cut: int, turns: int) -> bool:
        """Whether that cut pays. It narrows the number of slices down to what suits this kernel too."""
        size, cycles = kernel.shape[cut], _cycles(kernel, self.lanes)
        sliced = [view for view in kernel.views if view.buffer and view.varies(cut)]
        counts = Counter[Buffer]()
        for view in sliced:
            assert view.buffer
            counts[view.buffer.whole] += view.count
        footprint = sum(min(whole.size, count) for whole, count in counts.items())
        results = sum(x.value.count for x, _ in kernel.late) if cut in kernel.reduced else 0
        if not sliced or FEWEST_SLICES * results > footprint:  # the partial sums would outweigh the terms
            return False
        if 4 * USUAL_SLICES * results > footprint:
            self.parts = FEWEST_SLICES
        _, stride = max((view.count, abs(view.strides[cut])) for view in sliced)
        most = size * stride / self.lanes  # a slice should fill a vector
        if kernel.factors:  # what every slice reads, or adds to, should serve 8 to 64 rows
            shared = results or sum(x.value.count for x in kernel.factors if not x.value.varies(cut))
            most = min(most, prod(kernel.shape) / max(shared, 1) / min(max(shared / 2048, 8), 64))
        self.most = min(self.most, most * max(MINOR * self.cycles / (turns * cycles), 1))
        threads = sqrt(max(cycles - WAKING, 0) / GRAIN)  # that it would keep busy by itself
        self.fewest = max(self.fewest, min(threads, FEWEST_SLICES))
        self.wanted = max(self.wanted, min(2 * threads, USUAL_SLICES), footprint / SLICE)
        self.common, self.cycles = gcd(self.common, size), self.cycles + turns * cycles
        return True


def _cycles(kernel: Kernel, lanes: int) -> float:
    return prod(kernel.shape) / lanes * (0.7 if kernel.factors else len(kernel.nodes))


def chained(instructions: Sequence[Instruction], lanes: int) -> Iterator[Instruction | Chain]:
    """The same work, with chains for some of it. What cannot join one may be moved before or after it."""
    return _chained([Step.of(instruction) for instruction in instructions], lanes)


def _chained(steps: list[Step], lanes: int) -> Iterator[Instruction | Chain]:
    while steps:
        before, chain, steps = _first_chain(steps, lanes)
        yield from [*_chained(before, lanes), chain] if chain else [before[0].instruction]


def _first_chain(steps: list[Step], lanes: int) -> tuple[list[Step], Chain | None, list[Step]]:
    """What comes before the chain that begins with the first step, that chain, and all that is left."""
    best: tuple[list[Step], Chain | None, list[Step]] = steps[:1], None, steps[1:]
    chain = Chain(lanes)
    before, after, unfinished, idle = list[Step](), list[Step](), set[Buffer](), 0
    for number, step in enumerate(steps):
        is_held_back = step.meets(after) or unfinished & (step.reads | step.writes)
        idle += 1
        if idle > PATIENCE or not step.kernels:
            break
        if number and not is_held_back and not step.meets(chain.steps):
            before = [*before, step]
        elif not is_held_back and (longer := chain.joined(step, place := len(chain.steps))):
            for source in before[::-1]:  # what it reads may be made slice by slice too
                in_its_way = chain.steps + before[before.index(source) + 1 :]
                if source.meets([step]) and not source.meets(in_its_way):
                    pulled = longer.joined(source, place)
                    if pulled and not _is_summed(pulled, source):
                        longer, before = pulled, [x for x in before if x is not source]
            chain, idle = longer, 0
            if _is_summed(chain, step):
                unfinished |= {x.value.buffer for x, _ in step.kernels[0].late}
            if chain.cycles > WORTHWHILE and (len(chain.steps) > 1 or isinstance(step.instruction, Loop)):
                best = before, chain, after + steps[number + 1 :]
        elif not number:
            break
        else:
            after.append(step)
    return best


def _is_summed(chain: Chain, step: Step) -> bool:
    return any(chain.cuts[kernel] in kernel.reduced for kernel in step.kernels)
