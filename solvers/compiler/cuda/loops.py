"""Any flattened kernel as CUDA C: neighbouring threads take neighbouring elements of its largest view."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..kernel import Kernel, Node, walk
from ..view import View
from .source import C_TYPES, Job, Writer, ceil_divide, indented

THREADS = 256
WARP = 32
FULL = 2**18  # threads that a large card runs at once
LONGEST = 16  # terms that a thread adds up before a second launch is the quicker way
AHEAD = 4  # elements that a thread of a large map loads before it uses any
SHARED_BYTES = 48 * 1024


def loop_jobs(kernel: Kernel) -> list[Job]:
    nest = _Nest(kernel)
    if not kernel.reduced:
        return [nest.streaming_map() if nest.results >= AHEAD * FULL else nest.map()]
    if kernel.ordered:
        return [nest.in_order()]
    each = ceil_divide(nest.terms, nest.lanes)
    parts = min(each // 4, (4 if nest.terms_are_adjacent else 1) * FULL // (nest.results * nest.lanes))
    if each <= LONGEST or parts < 2 or not kernel.late:
        return [nest.reduce(1)]
    first, second = kernel.in_two_stages(parts, kernel.late[0].target.value)
    return [_Nest(first).reduce(parts), second_stage(second)]


def second_stage(kernel: Kernel) -> Job:
    return _Nest(kernel).reduce(1)


class _Nest(Writer):
    """The kept loops count to `results`, and the reduced ones to `terms`."""

    def __init__(self, kernel: Kernel) -> None:
        self.reduced = sorted(kernel.reduced)
        self.results = prod(kernel.shape[loop] for loop in kernel.kept)
        self.terms = prod(kernel.shape[loop] for loop in self.reduced)
        super().__init__(kernel, max(self.results, self.terms))
        self._walks = list(dict.fromkeys(view.strides for view in kernel.views))

        self.threads = THREADS
        while self.threads * sum(node.dtype.itemsize for node in kernel.reductions) > SHARED_BYTES:
            self.threads //= 2
        # A result is shared by enough threads to fill the card, as long as each warp reads a run of memory.
        self.terms_are_adjacent = len(kernel.shape) - 1 in kernel.reduced
        wanted = _power_of_two(FULL // self.results)
        if self.terms_are_adjacent:
            wanted = min(max(wanted, WARP), self.threads)
        else:
            run = WARP if self.results * self.terms > FULL else 4  # so little is in the cache anyway
            most = self.threads // min(run, _power_of_two(self.results))
            wanted = min(wanted, most, _power_of_two(self.terms // 4))
        self.lanes = min(wanted, _power_of_two(self.terms))

    def map(self) -> Job:
        lines = self._claim_result("block") + self.values(self.kernel.body, self._place)
        lines += self.stores(self.kernel.stores, self._place)
        kind, threads = ("map", THREADS) if self.kernel.shape else ("scalar", 1)
        return self.job(kind, lines, threads, ceil_divide(self.results, threads))

    def streaming_map(self) -> Job:
        """One element to a thread keeps too few loads under way to use all of the memory's bandwidth."""
        ahead = [x for x in self.kernel.body if x.is_plain_load and x.value.count == self.results][:8]
        names = [(C_TYPES[x.dtype], self.name(x)) for x in ahead]

        def for_each(step: list[str]) -> list[str]:
            return [
                "#pragma unroll",
                f"for (int turn = 0; turn < {AHEAD}; turn++) {{",
                f"  const Index result = (block * {AHEAD} + turn) * THREADS + thread;",
                f"  if (result < {self.number('results', self.results)}) {{",
                *indented(indented(self._digits("result", self.kernel.kept) + step)),
                "  }",
                "}",
            ]

        load = self.values(ahead, self._place) + [f"{name}_at[turn] = {name};" for _, name in names]
        use = [f"const {c_type} {name} = {name}_at[turn];" for c_type, name in names]
        use += self.values((node for node in self.kernel.body if node not in ahead), self._place)
        use += self.stores(self.kernel.stores, self._place)
        lines = self.guard() + [f"{c_type} {name}_at[{AHEAD}];" for c_type, name in names]
        blocks = ceil_divide(self.results, AHEAD * THREADS)
        return self.job("map", lines + for_each(load) + for_each(use), THREADS, blocks)

    def in_order(self) -> Job:
        """A thread walks the terms of its column in order. A scatter's rows are dealt out among `parts`."""
        kernel, (target, *other_targets) = self.kernel, self.kernel.writes
        step, offset, parts = self._digits("term", self.reduced), walk(target.args), 1
        touches = {x for x in kernel.reads if x.value.buffer is target.value.buffer}
        step += self.values(offset, self._place)
        if (
            offset
            and not other_targets
            and touches <= {target}
            and not any(map(target.value.varies, self.reduced))
        ):
            parts = min(_power_of_two(self.terms // 64), 32)
            hashed = f"((unsigned){self.name(offset[-1])} * 2654435761u >> 27)"
            step.append(f"if (({hashed} ^ block) & (parts - 1)) continue;")
        step += self.values((node for node in kernel.body if node not in offset), self._place)
        step += self.stores(kernel.stores, self._place)
        self.numbers(terms=self.terms, parts=parts)
        loop = ["for (Index term = 0; term < terms; term++) {", *indented(step), "}"]
        blocks = parts * ceil_divide(self.results, WARP)
        return self.job("in_order", self._claim_result("block / parts") + loop, WARP, blocks)

    def reduce(self, parts: int) -> Job:
        """A block has `rows` results. Each has `lanes` threads, whose totals meet in a fixed tree."""
        kernel, rows = self.kernel, self.threads // self.lanes
        lane_step, row_step = (1, self.lanes) if self.terms_are_adjacent else (rows, 1)
        self.numbers(results=self.results, terms=self.terms, parts=parts, rows=rows, lanes=self.lanes)
        self.numbers(lane_shift=lane_step.bit_length() - 1, row_shift=row_step.bit_length() - 1)

        varying: set[Node] = set()
        for node in kernel.body:
            if varying.intersection(node.args) or (
                node.has_view and any(map(node.value.varies, self.reduced))
            ):
                varying.add(node)
        steady = self.values((node for node in kernel.body if node not in varying), self._place)
        step = self._digits("term", self.reduced)
        step += self.values((node for node in kernel.body if node in varying), self._place)
        step += self.stores(kernel.early, self._place)
        start, share, gather = [], [], []
        for node in kernel.reductions:
            total, c_type, join = self.name(node), C_TYPES[node.dtype], f"join_{node.op}"
            start.append(f"{c_type} {total} = {self._identity(node)};")
            step.append(f"{total} = {join}({total}, {self.name(node.args[0])});")
            share += [f"__shared__ {c_type} {total}_of[THREADS];", f"{total}_of[thread] = {total};"]
            gather.append(f"{total}_of[thread] = {total} = {join}({total}, {total}_of[partner]);")

        lines = [
            *self.guard(),
            "const Index part = block % parts, lane = (thread >> lane_shift) & (lanes - 1);",
            "const Index result = block / parts * rows + ((thread >> row_shift) & (rows - 1));",
            *self._digits("result", kernel.kept),
            *start,
            "if (result < results) {",
            *indented(steady),
            f"  #pragma unroll {4 if len(varying) <= 4 else 1}",  # a short step is all waiting for memory
            "  for (Index term = part * lanes + lane; term < terms; term += parts * lanes) {",
            *indented(indented(step)),
            "  }",
            "}",
            *share,
            "#pragma unroll 1",
            "for (int half = lanes / 2; half > 0; half /= 2) {",
            "  __syncthreads();",
            "  const int partner = thread + (half << lane_shift);",
            "  if (lane < half) {",
            *indented(indented(gather)),
            "  }",
            "}",
            "if (lane > 0 || result >= results) return;",
            *self.late_stores(self._place),
        ]
        return self.job("reduce", lines, self.threads, parts * ceil_divide(self.results, rows))

    def _claim_result(self, block: str) -> list[str]:
        return [
            f"const Index result = {block} * THREADS + thread;",
            f"if (result >= {self.number('results', self.results)}) return;",
            *self.guard(),
            *self._digits("result", self.kernel.kept),
        ]

    def _identity(self, node: Node) -> str:
        if node.op == "sum":
            return "0"
        lowest = -np.inf if node.dtype.kind == "f" else np.iinfo(node.dtype).min
        return self.number(f"{self.name(node)}_lowest", lowest, node.dtype)

    def _digits(self, count: str, loops: Sequence[int]) -> list[str]:
        """The index of each of these loops, from one count over them all."""
        if not loops:
            return []
        lines = [f"Index i{loops[0]} = {count};"]
        for loop in reversed(loops[1:]):
            size = self.kernel.shape[loop]
            args = [f"i{loops[0]}", self.number(f"size{loop}", size)]
            if self.index.itemsize == 4:  # Granlund and Montgomery's division by an invariant integer
                shift = (size - 1).bit_length()
                reciprocal = 2**32 * (2**shift - size) // size + 1
                args.append(self.number(f"reciprocal{loop}", reciprocal, np.uint32))
                args.append(self.number(f"shift{loop}", shift))
            lines.append(f"const Index i{loop} = peel({', '.join(args)});")
        return lines

    def _place(self, view: View) -> str:
        number = self._walks.index(view.strides)
        terms = [
            f"i{loop}" if stride == 1 else f"i{loop} * {self.number(f'stride{number}_{loop}', stride)}"
            for loop, stride in enumerate(view.strides)
            if stride
        ]
        return " + ".join(terms) or "0"


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
