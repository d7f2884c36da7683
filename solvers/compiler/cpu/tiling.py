"""Which loop runs along the vector lanes, and how much of each loop one tile holds in registers.

Each choice is the cheapest under a rough count of processor cycles, given the strides and the host.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations, product
from math import prod
from typing import NamedTuple

from ..kernel import TRANSCENDENTAL, Kernel, Node
from ..view import REMEMBERED, Buffer, Shape, View, ceil_divide
from .host import Host
from .padding import Overhang, overhangs

FMA = 0.5  # cycles, with two units
LATENCY = 4  # of one sum's next step
SCALAR_LOAD = 0.15  # what a load adds to a busy loop: one number from nearby,
VECTOR_LOAD = 0.6  # or a vector, which usually comes from the second cache
FOLD = 8  # summing a vector's lanes
REPACK = 0.7  # copying one element to another layout
REUSE = 128  # terms for each element of a ragged factor, from which it pays to repack it
SHORT = 8  # turns of an innermost loop that, with padding skipped, are too few and too varied to predict
NEAR = 5  # the longest stride along the lanes that whole vectors and a shuffle serve better than a gather
HEAVY = 64  # cycles in an expression that is too long to write out for each row of a transposed square
CYCLES = {"const": 0, "load": 2, "sqrt": 16, "divide": 10, **dict.fromkeys(TRANSCENDENTAL, 15)}


class Tiling(NamedTuple):
    """How a kernel's loops are laid onto vectors and registers."""

    vector: int | None  # the loop along the lanes
    lanes: int
    steps: tuple[int, ...]  # a tile's extent along each loop
    order: tuple[int, ...]  # the loops, outermost first
    nesting: tuple[int, ...]  # the order in which a tile's elements are written out
    across: int | None = None  # loads that are adjacent along this loop are transposed in registers
    overreads: bool = False  # whether the factors may be loaded in whole vectors, past a ragged row's end

    def crosses(self, load: Node) -> bool:
        if self.vector is None or self.across is None or load.args:
            return False
        return load.value.strides[self.across] == 1 and load.value.strides[self.vector] not in (0, 1)


class Choice(NamedTuple):
    """A tiling, with its estimated cost."""

    cycles: float
    tiling: Tiling
    repacked: tuple[int, ...] = ()  # which factors to copy first, so that they lie along the lanes


def is_near(access: Node, vector: int, is_store: bool, host: Host) -> bool:
    """Whether its lanes lie apart, but so close that they are moved as masked vectors and then shuffled."""
    stride = access.value.strides[vector]
    can_mask = host.masks_stores if is_store else host.lanes > 4
    return can_mask and not access.args and stride not in (0, 1) and abs(stride) <= NEAR


def choose(kernel: Kernel, host: Host, steady: Collection[Buffer] = ()) -> Choice:
    """A `steady` buffer is repacked only once for many runs of the kernel."""
    # Beside float32, float64 is mostly a long sum's type. LLVM gives it two registers.
    narrowest = min((node.dtype.itemsize for node in kernel.nodes if node.dtype.kind == "f"), default=4)
    lanes = host.lanes * 4 // narrowest
    # Where both factors run along the lanes, as in a depthwise convolution, a tile has no loads to share.
    if not kernel.factors or any(all(x.value.strides[k] == 1 for x in kernel.factors) for k in kernel.kept):
        return min(_maps(kernel, lanes, host), key=lambda choice: choice.cycles)
    ends = [node for node in kernel.nodes if node.op == "load" and node not in kernel.body]
    views = tuple(View(None, x.value.axes) for x in (*kernel.factors, kernel.late[0].target, *ends))
    homes = tuple(_Home(x.value.buffer.whole.scratch, x.value.buffer in steady) for x in kernel.factors)
    return _best_product(views, kernel.reduced, tuple(overhangs(kernel)), homes, lanes, host.registers)


def _maps(kernel: Kernel, lanes: int, host: Host) -> Iterator[Choice]:
    shape, order = kernel.shape, tuple(range(len(kernel.shape)))
    accesses = [node for node in kernel.body if node.op == "load"] + [target for target, _ in kernel.early]
    work = sum(CYCLES.get(node.op, 0.5) for node in kernel.body) + 2 * len(kernel.early) + 1
    is_serial = any(x.op in TRANSCENDENTAL for x in kernel.body) and not any(x.args for x in accesses)
    wide = 4 * lanes
    yield Choice(prod(shape) * work, Tiling(None, 1, (1,) * len(shape), order, order))

    for vector in reversed(kernel.kept if kernel.ordered else order):
        apart = [x for x in accesses if x.value.strides[vector] not in (0, 1) or _offset_varies(x, vector)]
        steps = [1] * len(shape)
        tiling = Tiling(vector, lanes, (), order, order)
        loads = [x.value for x in apart if x not in kernel.writes]
        adjacent = [view.strides.index(1) for view in loads if 1 in view.strides]
        fits_wide = vector not in kernel.reduced and shape[vector] % wide <= shape[vector] // 16
        if adjacent and work < HEAVY and not kernel.ordered and 2 * shape[adjacent[0]] > lanes:
            tiling = tiling._replace(across=adjacent[0])
            steps[vector] = steps[adjacent[0]] = lanes
        elif is_serial and fits_wide and not apart:
            # LLVM cuts so wide a vector up, and the pieces' long chains of operations then run side by side.
            steps[vector], tiling = wide, tiling._replace(lanes=wide)
        else:
            # Several vectors to a tile hide the latency of its sums, and short loops are written out.
            room = 8 if work < 24 else 4 if work < 40 else 1
            vectors = min(ceil_divide(shape[vector], lanes), 4, room)
            steps[vector], room = vectors * lanes, room // vectors
            for loop in reversed(order):
                if loop != vector and not kernel.ordered and shape[loop] <= min(room, 3):
                    steps[loop], room = shape[loop], room // shape[loop]
        cycles = work
        for x in apart:
            if tiling.crosses(x) and x not in kernel.writes:
                cycles += 2
            elif is_near(x, vector, x in kernel.writes, host):
                cycles += 2 * abs(x.value.strides[vector])
            else:
                cycles += 1.2 * lanes
        cycles *= prod(shape) // shape[vector] * ceil_divide(shape[vector], lanes)
        if vector in kernel.reduced:
            cycles += FOLD * len(kernel.reductions) * prod(shape[loop] for loop in kernel.kept)
        yield Choice(cycles, tiling._replace(steps=tuple(steps)))


def _offset_varies(load: Node, loop: int) -> bool:
    return any(arg.has_view and arg.value.varies(loop) or _offset_varies(arg, loop) for arg in load.args)


class _Home(NamedTuple):
    """What kind of memory a factor lies in."""

    is_scratch: bool  # which has room for a vector after its end
    is_steady: bool


class _Side(NamedTuple):
    """How far some loops of a product are unrolled."""

    factors: dict[int, int]
    most: int  # in a whole tile
    mean: float  # counting the ragged ones


@lru_cache(REMEMBERED)
def _sides(loops: Shape, sizes: Shape, limits: Shape, registers: int) -> list[_Side]:
    """For each number of registers, the best way to fill them from one or two of these loops."""
    best = {1: _Side({}, 1, 1)}
    even = {k: _even_steps(sizes[k], limits[k]) for k in loops}
    for chosen in [*combinations(reversed(loops), 1), *combinations(reversed(loops), 2)]:
        for factors in product(*(even[loop] for loop in chosen)):
            if (most := prod(factors)) <= registers // 2:
                mean = prod(sizes[k] / ceil_divide(sizes[k], n) for k, n in zip(chosen, factors, strict=True))
                if most not in best or mean > best[most].mean:
                    best[most] = _Side(dict(zip(chosen, factors, strict=True)), most, mean)
    return list(best.values())


def _even_steps(size: int, most: int) -> list[int]:
    """For each number of tiles into which a step of at most `most` cuts a loop, the least step that does so."""
    return sorted({ceil_divide(size, ceil_divide(size, step)) for step in range(1, most + 1)})


def _load_cycles(factor: View, side: _Side, vector: int, turn: int) -> float:
    """What one factor's loads add to each turn of the innermost loop."""
    if factor.varies(vector):
        return side.mean * VECTOR_LOAD
    adjacent = prod(n for loop, n in side.factors.items() if abs(factor.strides[loop]) == 1)
    new_lines = side.mean / adjacent * min(abs(factor.strides[turn]) // 16, 1)
    return side.mean * SCALAR_LOAD + new_lines * VECTOR_LOAD


@lru_cache(REMEMBERED)
def _best_product(
    views: tuple[View, ...],
    reduced: frozenset[int],
    padded: tuple[Overhang, ...],
    homes: tuple[_Home, ...],
    lanes: int,
    registers: int,
) -> Choice:
    """The views are those of the two factors, the result, and all that is touched after the sums."""
    (a, b, result, *ends), left, choices = views, cache(Overhang.share), []
    shape, loops = a.shape, range(len(a.axes))
    kept = [loop for loop in loops if loop not in reduced]
    order = (*sorted(kept, key=lambda loop: -abs(result.strides[loop])), *sorted(reduced))
    if shape[order[-1]] < SHORT and any(x.reduced == order[-1] for x in padded):
        longest = max(sorted(reduced), key=shape.__getitem__)
        order = (*(loop for loop in order if loop != longest), longest)
    own = [[k for k in kept if x.varies(k) and not other.varies(k)] for x, other in ((a, b), (b, a))]
    # Rows a multiple of 4 kB apart all fall in one set of the first cache.
    limits = [6 if any(x.strides[k] and x.strides[k] % 1024 == 0 for x in (a, b)) else 14 for k in loops]

    def share(side: _Side, loops: Sequence[int], vector: int) -> float:
        """Of the terms, those left once padding is skipped. A tile that is short along an edge skips more."""
        steps = {k: side.factors.get(k, 1) * (lanes if k == vector else 1) for k in loops}
        return prod(left(x, steps[x.kept]) for x in padded if x.kept in loops)

    for vector in loops:
        sizes = [ceil_divide(size, lanes) if loop == vector else size for loop, size in enumerate(shape)]
        sides = [
            [
                (side, _load_cycles(x, side, vector, order[-1]), share(side, only, vector))
                for side in _sides(tuple(only), tuple(sizes), tuple(limits), registers)
            ]
            for x, only in zip((a, b), own, strict=True)
        ]
        # The factors along the lanes, with what a copy would cost. That also lines ragged rows up with the cache's.
        along = {k: x for k, x in enumerate((a, b)) if x.strides[vector]}
        copies = {k: x.count / (8 if homes[k].is_steady else 1) for k, x in along.items()}
        is_ragged = bool(shape[vector] % lanes) and vector not in reduced
        dense = [k for k, x in along.items() if x.count <= x.span[1] + 1]  # windows would grow in a copy
        reused = [k for k in dense if prod(shape) >= REUSE * copies[k]]
        repacked = tuple(k for k in copies if views[k].strides[vector] != 1 or (is_ragged and k in reused))
        overreads = is_ragged and all(k in repacked or homes[k].is_scratch for k in copies)
        # One register is for the longer side's load, and another for any mask.
        spare = 1 + bool(shape[vector] % lanes and not overreads)
        fitting = [
            ((max(m.mean * n.mean * FMA, LATENCY) + loads_m + loads_n + 1) / (m.mean * n.mean) * p * q, m, n)
            for (m, loads_m, p), (n, loads_n, q) in product(*sides)
            if m.most * n.most + min(m.most, n.most) + spare <= registers
        ]
        each, rows, columns = min(fitting, key=lambda option: option[0])
        factors = rows.factors | columns.factors
        steps = tuple(factors.get(loop, 1) * (lanes if loop == vector else 1) for loop in loops)
        held = own[rows.most >= columns.most]  # the shorter side stays in registers
        nesting = tuple(sorted(loops, key=lambda loop: loop in held))

        scattered = sum(abs(x.strides[vector]) > 1 for x in ends)
        finish = FOLD if vector in reduced else 1 + 1.5 * lanes * scattered
        cycles = prod(sizes) * each + prod(sizes[loop] for loop in kept) * finish
        cycles += REPACK * sum(copies[k] for k in repacked)
        tiling = Tiling(vector, lanes, steps, order, nesting, overreads=overreads)
        choices.append(Choice(cycles, tiling, repacked))
    return min(choices, key=lambda choice: choice.cycles)
