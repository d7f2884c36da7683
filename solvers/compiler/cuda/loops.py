"""Any flattened kernel as CUDA C: neighbouring threads take neighbouring elements of its largest view."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from ..kernel import Kernel, Node, Store, walk
from ..view import Buffer, View, ceil_divide
from .source import C_TYPES, THREADS, Job, Writer, indented

WARP = 32
FULL = 2**18  # threads that a large card runs at once
WIDE = 4  # neighbours in memory that a thread takes at once, where there is work enough
ONE_BLOCK = 2**11  # terms in all of a reduction that one block does, so that it can go in a launch's tail
ONE_BLOCK_OF_PARTS = 2**15  # the same for a second stage, which has nothing to do but load
UNDER_WAY = 96  # values that a thread of a lone block works on at once; an estimate
SHARED_TOTALS = 8  # reductions whose totals meet in shared memory at one time


def loop_jobs(kernel: Kernel) -> list[Job]:
    nest = _Nest(kernel, ONE_BLOCK)
    if not kernel.reduced:
        return [nest.map()]
    if kernel.ordered:
        return [nest.in_order()]
    if (parts := nest.best_parts()) < 2:
        return [nest.reduce(1)]
    first, second = kernel.in_two_stages(parts, kernel.late[0].target.value)
    return [_Nest(first, 0).reduce(parts), second_stage(second)]


def second_stage(kernel: Kernel) -> Job:
    return _Nest(kernel, ONE_BLOCK_OF_PARTS // max(len(kernel.reductions), 1)).reduce(1)


def job_for_one_block(kernel: Kernel, moves: Mapping[Buffer | None, int]) -> Job:
    """One block is to do all its blocks in turn. It may be run with each buffer moved on by multiples of `moves`."""
    nest = _CachedNest(kernel, moves)
    return nest.reduce(1) if kernel.reduced else nest.map()


class _Nest(Writer):
    """The kept loops count to `results`, and the reduced ones to `terms`. A thread takes `width` at a time."""

    def __init__(self, kernel: Kernel, one_block: int) -> None:
        self.reduced = sorted(kernel.reduced)
        self.results = prod(kernel.shape[loop] for loop in kernel.kept)
        self.terms = prod(kernel.shape[loop] for loop in self.reduced)
        super().__init__(kernel, max(self.results, self.terms))
        self._walks = list(dict.fromkeys(view.strides for view in kernel.views))
        self.terms_are_adjacent = len(kernel.shape) - 1 in kernel.reduced
        self.is_one_block = self.results <= THREADS and self.results * self.terms <= one_block

        is_wide = self._gains_by_width() and kernel.shape[-1] % WIDE == 0 and len(kernel.body) <= 100
        self.width = WIDE if is_wide else 1
        self.turns = self.terms // self.width if self.reduced else 1
        self.lanes = min(self._wanted_lanes(), _power_of_two(self.turns))

        self._varying: dict[Node, None] = {}  # what differs from term to term
        for node in kernel.body:
            moves = node.has_view and any(map(node.value.varies, self.reduced))
            if moves or self._varying.keys() & node.args:
                self._varying[node] = None

    def _gains_by_width(self) -> bool:
        is_long = self.terms_are_adjacent and self.terms >= WIDE * THREADS
        return is_long if self.reduced else self.results >= FULL

    def _wanted_lanes(self) -> int:
        """A result is shared by enough threads to fill the card, as long as each warp reads a run of memory."""
        if self.is_one_block:
            return THREADS // _power_of_two(self.results)
        wanted = _power_of_two(FULL // self.results)
        if self.terms_are_adjacent:
            return min(max(wanted, WARP), THREADS)
        run = WARP if self.results * self.terms > FULL else 4  # so little is in the cache anyway
        most = THREADS // min(run, _power_of_two(self.results))
        return min(wanted, most, _power_of_two(self.terms // 4))

    def _unrolled(self, parts: int) -> tuple[int, int]:
        """How many turns a thread has under way at once, and so how many trips to memory it makes."""
        each, size = ceil_divide(self.turns, self.lanes * parts), len(self._varying) * self.width
        unroll = 16 if size <= 2 and each >= 32 else 4 if size <= 8 else 2 if size <= 24 else 1
        return unroll, ceil_divide(each, unroll)

    def best_parts(self) -> int:
        """Among how many blocks each result is shared. A lone result's second stage costs little, in the tail."""
        trips = ceil_divide(self.turns * self.width, self.lanes * WIDE)
        if self.is_one_block or not self.kernel.late or trips <= (2 if self.results == 1 else 4):
            return 1
        threads = 2 * FULL if self.terms_are_adjacent else FULL // 2
        return min(trips, threads // (self.results * self.lanes))

    def map(self) -> Job:
        kind, threads = ("map", THREADS) if self.kernel.shape else ("scalar", 1)
        lines = self._claim_result("block", self.width) + self._step(self.kernel.body, self.kernel.stores)
        return self.job(kind, lines, threads, ceil_divide(self.results // self.width, threads), trips=2)

    def in_order(self) -> Job:
        """A thread walks the terms of its column in order. A scatter's rows are dealt out among `parts`."""
        kernel, (target, *other_targets) = self.kernel, self.kernel.writes
        step, offset, parts = self._digits("term", self.reduced), walk(target.args), 1
        touches = {x for x in kernel.reads if x.value.buffer is target.value.buffer}
        step += self.values(offset, self._place)
        is_scatter = offset and not any(map(target.value.varies, self.reduced))
        if is_scatter and not other_targets and touches <= {target}:
            parts = min(_power_of_two(self.terms // 64), 32)
            hashed = f"((unsigned){self.name(offset[-1])} * 2654435761u >> 27)"
            step.append(f"if (({hashed} ^ block) & (parts - 1)) continue;")
        step += self.values((node for node in kernel.body if node not in offset), self._place)
        step += self.stores(kernel.stores, self._place)
        self.numbers(terms=self.terms, parts=parts)
        loop = ["for (Index term = 0; term < terms; term++) {", *indented(step), "}"]
        blocks = parts * ceil_divide(self.results, WARP)
        return self.job("in_order", self._claim_result("block / parts") + loop, WARP, blocks, 2 * self.terms)

    def reduce(self, parts: int) -> Job:
        """A block has `rows` results. Each has `lanes` threads, whose totals meet in a fixed order."""
        kernel, rows = self.kernel, THREADS // self.lanes
        lane_step, row_step = (1, self.lanes) if self.terms_are_adjacent else (rows, 1)
        self.numbers(results=self.results, turns=self.turns, parts=parts, rows=rows, lanes=self.lanes)
        self.numbers(lane_shift=lane_step.bit_length() - 1, row_shift=row_step.bit_length() - 1)
        steady = self.values((node for node in kernel.body if node not in self._varying), self._place)
        joins = [self._joined(node, self.name(node.args[0])) for node in kernel.reductions]
        step = self._digits(f"turn * {self.width}", self.reduced)
        step += self._step(list(self._varying), kernel.early, joins)
        (unroll, trips), (meeting, shared_bytes) = self._unrolled(parts), self._meeting()
        is_own_guard = any(x.value == kernel.guard for x in kernel.writes)
        lines = [
            *self.guard(),
            *(["__syncthreads();"] if is_own_guard else []),
            "const Index part = block % parts, lane = (thread >> lane_shift) & (lanes - 1);",
            "const Index result = block / parts * rows + ((thread >> row_shift) & (rows - 1));",
            *self._digits("result", kernel.kept),
            *(f"{C_TYPES[x.dtype]} {self.name(x)} = {self._identity(x)};" for x in kernel.reductions),
            "if (result < results) {",
            *indented(steady),
            f"  #pragma unroll {unroll}",
            "  for (Index turn = part * lanes + lane; turn < turns; turn += parts * lanes) {",
            *indented(indented(step)),
            "  }",
            "}",
            *meeting,
            "if (lane > 0 || result >= results) return;",
            *self.late_stores(self._place),
        ]
        blocks = parts * ceil_divide(self.results, rows)
        return self.job("reduce", lines, THREADS, blocks, trips + 1, shared_bytes)

    def _meeting(self) -> tuple[list[str], int]:
        """Lines that join the lanes' totals, within each warp and then across warps; and their shared bytes."""
        totals = self.kernel.reductions
        slots = {x: f"{x.dtype.name}_totals{k % SHARED_TOTALS}" for k, x in enumerate(totals)}
        arrays = {name: x.dtype for x, name in slots.items()}
        across = [f"__shared__ {C_TYPES[dtype]} {name}[THREADS];" for name, dtype in arrays.items()]
        for first in range(0, len(totals), SHARED_TOTALS):
            some = totals[first : first + SHARED_TOTALS]
            across += ["__syncthreads();"] if first else []
            across += [f"{slots[x]}[thread] = {self.name(x)};" for x in some]
            across += [
                "__syncthreads();",
                "#pragma unroll 1",
                "for (int apart = hop; apart < span && lane == 0; apart += hop) {",
                *indented(self._joined(x, f"{slots[x]}[thread + apart]") for x in some),
                "}",
            ]
        lines = [
            "const int span = lanes << lane_shift, hop = lane_shift > 5 ? 1 << lane_shift : 32;",
            "#pragma unroll 1",
            "for (int apart = 1 << lane_shift; apart < smaller(span, 32); apart *= 2) {",
            *indented(self._joined(x, f"__shfl_xor_sync(~0u, {self.name(x)}, apart)") for x in totals),
            "}",
            "if (span > hop) {",
            *indented(across),
            "}",
        ]
        return lines, THREADS * sum(dtype.itemsize for dtype in arrays.values())

    def _joined(self, total: Node, term: str) -> str:
        return f"{self.name(total)} = join_{total.op}<{C_TYPES[total.dtype]}>({self.name(total)}, {term});"

    def _step(self, nodes: Sequence[Node], stores: Sequence[Store], then: Sequence[str] = ()) -> list[str]:
        """The work at `width` neighbouring indices. A view that lies right is read or written in one access."""
        if self.width == 1:
            return [*self.values(nodes, self._place), *self.stores(stores, self._place), *then]
        loads = [x for x in nodes if x.is_plain_load and self._is_aligned(x.value)]
        wide = [x for x in stores if x.target.is_plain_load and self._is_aligned(x.target.value)]

        def access(node: Node, qualifier: str = "") -> str:
            address = f"{self.pointer(node.value)} + {self._place(node.value)}"
            return f"*({qualifier}Wide<{C_TYPES[node.dtype]}>*)({address})"

        def place(view: View) -> str:
            return self._place(view, innermost=" + k")

        each = [f"const {C_TYPES[x.dtype]} {self.name(x)} = {self.name(x)}_in.at[k];" for x in loads]
        each += self.values((x for x in nodes if x not in loads), place)
        each += [f"{self.name(target)}_out.at[k] = {self.name(value)};" for target, value in wide]
        each += self.stores([x for x in stores if x not in wide], place)
        return [
            *(f"const auto {self.name(x)}_in = {access(x, 'const ')};" for x in loads),
            *(f"Wide<{C_TYPES[x.dtype]}> {self.name(x)}_out;" for x, _ in wide),
            "#pragma unroll",
            f"for (int k = 0; k < {WIDE}; k++) {{",
            *indented([*each, *then]),
            "}",
            *(f"{access(x)} = {self.name(x)}_out;" for x, _ in wide),
        ]

    def _claim_result(self, block: str, width: int = 1) -> list[str]:
        return [
            f"const Index result = ({block} * THREADS + thread) * {width};",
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

    def _place(self, view: View, innermost: str = "") -> str:
        """`innermost` is added to the last loop's index."""
        number, terms = self._walks.index(view.strides), []
        for loop, stride in enumerate(view.strides):
            index = f"(i{loop}{innermost})" if innermost and loop == len(view.strides) - 1 else f"i{loop}"
            if stride:
                factor = "" if stride == 1 else f" * {self.number(f'stride{number}_{loop}', stride)}"
                terms.append(index + factor)
        return " + ".join(terms) or "0"

    def _is_aligned(self, view: View) -> bool:
        """Whether every `WIDE` neighbours on its last axis are one aligned piece of memory, as scratch starts."""
        assert view.buffer
        array, rows = view.buffer.whole.array, view.buffer.by_turn
        steps = [view.offset, *view.strides[:-1], *((rows.offset, rows.strides[0]) if rows else ())]
        if array is not None:
            steps.append(array.data.ptr // array.itemsize)
        return view.strides[-1] == 1 and not any(step % WIDE for step in steps)


class _CachedNest(_Nest):
    """Work for one block on what is in its own cache, where each line that a warp touches takes a cycle."""

    def __init__(self, kernel: Kernel, moves: Mapping[Buffer | None, int]) -> None:
        super().__init__(kernel, 0)
        self._moves = moves

    def _gains_by_width(self) -> bool:
        return self.terms_are_adjacent

    def _wanted_lanes(self) -> int:
        to_a_line = WARP // self.width if self.terms_are_adjacent else 1
        return max(THREADS // _power_of_two(self.results), to_a_line)

    def _unrolled(self, parts: int) -> tuple[int, int]:
        unroll = max(UNDER_WAY // (len(self._varying) * self.width or 1), 1)
        return unroll, ceil_divide(self.turns, self.lanes * unroll)

    def _is_aligned(self, view: View) -> bool:
        return super()._is_aligned(view) and self._moves.get(view.buffer, 0) % WIDE == 0


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
