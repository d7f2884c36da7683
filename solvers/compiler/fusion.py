"""Fewer, larger kernels: drop what nobody reads, and merge neighbours that walk the same elements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from .backend import buffers_of
from .kernel import TRANSCENDENTAL, Instruction, Kernel, Loop, Store, clashes, load, overlap, rewritten
from .view import Buffer, Irregular, View, joined

LOOK_BACK = 6  # how many kernels one may pass on its way to the one that it joins
LARGEST = 200  # nodes in a merged kernel
LARGEST_EPILOGUE = 12  # nodes after a matrix product, which are repeated for each register of its tile
SMALL = 256  # elements below which a launch costs more than any layout


def optimized(instructions: Sequence[Instruction | None]) -> list[Instruction]:
    """What a back end is to run for a plan's instructions, among which None is a fence."""
    merged = [each for each in _without_dead_work(_fused(_without_dead_work(instructions))) if each]
    _forget_unread_turns(merged)
    return merged


def _without_dead_work(instructions: Sequence[Any], needed: set[Buffer] | None = None) -> list[Any]:
    """Drop the stores that nothing reads. This is why a frozen prefix costs no backward work."""
    needed, alive = set() if needed is None else needed, []
    for instruction in reversed(instructions):
        if isinstance(instruction, Loop):
            count = -1
            while count < (count := len(needed)):  # a turn may need what the one before it wrote
                body = _without_dead_work(instruction.body, needed)
            if not body:
                continue
            instruction = replace(instruction, body=tuple(body))
        elif instruction:
            used = [
                x for x in instruction.writes if x.value.buffer.whole in needed or not x.value.buffer.scratch
            ]
            if not used:
                continue
            if isinstance(instruction, Kernel) and len(used) < len(instruction.stores):
                stores = tuple(store for store in instruction.stores if store.target in used)
                instruction = _without_idle_loops(replace(instruction, stores=stores))
            needed.update(read.value.buffer.whole for read in instruction.reads)
        alive.append(instruction)
    return alive[::-1]


def _without_idle_loops(kernel: Kernel) -> Kernel:
    """A kernel that has lost its reductions, as a plain map."""
    if kernel.reductions or (kernel.early and kernel.late):
        return kernel
    return kernel.along(kernel.kept) if kernel.late else replace(kernel, reduced=frozenset())


def _forget_unread_turns(instructions: Sequence[Instruction]) -> None:
    """What a loop writes for its own use alone needs room for only one turn."""
    loops = [instruction for instruction in instructions if isinstance(instruction, Loop)]
    users = Counter(buffer for each in instructions if loops for buffer in buffers_of([each]))
    for loop in loops:
        parts = Counter(buffer.whole for buffer in loop.moving)
        for buffer in list(loop.moving):
            if users[buffer.whole] == parts[buffer.whole] == 1:
                buffer.by_turn = None


def _fused(instructions: Sequence[Instruction | None]) -> list[Any]:
    done: list[Instruction | None] = []
    for instruction in instructions:
        if isinstance(instruction, Loop):
            done.append(replace(instruction, body=tuple(_fused(instruction.body))))
        elif not (isinstance(instruction, Kernel) and _join_earlier(done, instruction)):
            done.append(instruction)
    return done


def _join_earlier(done: list[Instruction | None], kernel: Kernel) -> bool:
    for back, earlier in enumerate(reversed(done[-LOOK_BACK:]), 1):
        if not isinstance(earlier, Kernel):
            break
        if merged := _merged(earlier, kernel):
            done[-back] = merged
            return True
        if clashes(earlier, kernel):
            break
    return False


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    if first.ordered or second.ordered or first.guard != second.guard or second.factors:
        return None
    is_epilogue = first.shape != second.shape
    if (is_epilogue or prod(second.shape) > SMALL) and first.buffers.isdisjoint(second.buffers):
        return None
    if is_epilogue:
        if second.reduced or prod(second.shape) != prod(first.shape[axis] for axis in first.kept):
            return None
        try:
            second = second.rewritten(partial(_spread, first), shape=first.shape, reduced=first.reduced)
        except Irregular:
            return None
    elif first.factors or (first.reduced and second.reduced and first.reduced != second.reduced):
        return None

    # Each index must depend only on what the same index did, and not on a reduction still under way.
    if any(a is not b for a, b in clashes(first, second)) or any(x.args for x in first.writes):
        return None
    if any(target in second.body for target, _ in first.late):
        return None
    if first.guard and any(overlap(x, load(first.guard)) for x in first.writes):
        return None

    stores = [store for store in first.stores if store.target not in second.writes]
    for target, value in second.stores:
        *offset, value = rewritten([*target.args, value], swaps=dict(first.stores))
        if tuple(offset) != target.args:
            return None
        stores.append(Store(target, value))
    merged = replace(first, stores=tuple(stores), reduced=first.reduced | second.reduced)
    return merged if _pays(first, second, merged, is_epilogue) else None


def _spread(kernel: Kernel, view: View) -> View:
    """A view of a kernel's results in any shape, as one of all its indices."""
    kept = iter(view.reshaped([kernel.shape[axis] for axis in kernel.kept]).axes)
    axes = (joined([(n, 0)]) if axis in kernel.reduced else next(kept) for axis, n in enumerate(kernel.shape))
    return view._replace(axes=tuple(axes))


def _pays(first: Kernel, second: Kernel, merged: Kernel, is_epilogue: bool) -> bool:
    try:
        merged.modes()
    except Irregular:
        return False
    if len(merged.nodes) > LARGEST or len(merged.reductions) < len(first.reductions):
        return False
    size = prod(second.shape[axis] for axis in second.kept) if is_epilogue else prod(second.shape)
    if not is_epilogue and size <= SMALL:
        return True
    if not any(x.value.count == size for x in {*first.reads, *first.writes} & {*second.reads}):
        return False
    if first.factors:
        extra = set(merged.nodes) - set(merged.body)
        if len(extra) > LARGEST_EPILOGUE or any(node.op in TRANSCENDENTAL for node in extra):
            return False
    accesses = first.writes + second.reads + second.writes
    return size <= SMALL or len({x.value.innermost for x in accesses if x.value.count == size}) == 1
