"""Cuts a kernel into chunks that fit the cache and can run on any thread.

The cut depends on shapes alone, so the order of every sum is the same on any number of threads.
"""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import NamedTuple

import numpy as np

from ..kernel import Kernel, Node, Store, load
from ..view import Buffer, View, ceil_divide
from .host import Host
from .padding import bands, overhangs
from .tiling import Choice, Tiling, choose

GRAIN = 5000  # cycles: with n chunks, each does at least n times this much work
WAKING = 16_000  # cycles that sharing a kernel costs, mostly in moving its data between caches
NEARBY = 16 * 1024  # elements that a kernel finds in the first cache
FETCH = 2  # cycles to bring each further one, often from another core
CALL = 300  # cycles that a further call must save
MOST_CALLS = 2**14  # each has a record, and a wide window would ask for millions
MOST_CHUNKS = 64
CACHE = 128 * 1024  # elements that a product's chunk may touch, to stay in any second-level cache


class Job(NamedTuple):
    """A tiled kernel, cut into chunks of calls."""

    kernel: Kernel
    tiling: Tiling
    offsets: np.ndarray  # (chunks, calls, views): where each call starts in each view
    trips: np.ndarray  # (chunks, calls, 2·loops): its whole tiles along each loop, and any ragged one


def jobs_for(kernel: Kernel, host: Host, steady: Collection[Buffer] | None = None) -> list[Job]:
    """The jobs that compute a flattened kernel: any repacking, itself, and any sum of partial results.

    Given the buffers that are `steady` from slice to slice of a chain, it is cut for one thread alone.
    """
    choice, before, after = choose(kernel, host, steady or ()), [], []
    for factor in [x for k, x in enumerate(kernel.factors or ()) if k in choice.repacked]:
        kernel, copy = _repacked(kernel, factor, choice.tiling)
        before += jobs_for(copy.flattened(), host, None if factor.value.buffer in (steady or ()) else steady)

    pieces = _pieces(kernel, choice, is_shared=steady is None)
    parts, partials = prod(pieces[loop] for loop in kernel.reduced), []
    if parts > 1:
        kernel, finish = kernel.in_two_stages(parts, along_lanes(kernel, choice.tiling))
        partials, after = [target.value for target, _ in kernel.late], jobs_for(finish, host)

    shape, steps = np.array(kernel.shape, int), np.array(choice.tiling.steps, int)
    index, counts = np.indices(pieces).reshape(len(pieces), prod(pieces)).T, -(-shape // steps)
    low, high = ((index[:, None] + end) * counts // np.array(pieces, int) for end in (0, 1))
    for overhang in overhangs(kernel):
        boxes = bands(overhang, choice.tiling.steps, counts)
        saved = choice.cycles * (1 - overhang.share(steps[overhang.kept]))
        calls = prod(low.shape[:2]) * len(boxes)
        if calls <= MOST_CALLS and saved > CALL * calls:
            low, high = np.maximum(low[:, :, None], boxes[:, 0]), np.minimum(high[:, :, None], boxes[:, 1])
            low, high = (x.reshape(len(index), -1, len(shape)) for x in (np.minimum(low, high), high))
    whole = np.minimum(high, shape // steps) - np.minimum(low, shape // steps)
    strides = np.array([view.strides for view in kernel.views], int).reshape(len(kernel.views), len(shape))
    offsets = (low * steps) @ strides.T
    for view in partials:
        reduced = sorted(kernel.reduced)
        part = np.ravel_multi_index(tuple(index[:, reduced].T), [pieces[loop] for loop in reduced])
        offsets[:, :, kernel.views.index(view)] += part[:, None] * view.count
    trips = np.stack([whole, high - low - whole], axis=3).reshape(*low.shape[:2], 2 * len(shape))
    return [*before, Job(kernel, choice.tiling, offsets, trips), *after]


def _pieces(kernel: Kernel, choice: Choice, is_shared: bool) -> list[int]:
    """Into how many pieces to cut each loop: halve, again and again, the one that adds the least traffic."""
    shape, steps = kernel.shape, choice.tiling.steps
    counts = [ceil_divide(size, step) for size, step in zip(shape, steps, strict=True)]
    results = [target.value for target, _ in kernel.late]

    def touched(view: View, pieces: list[int]) -> float:
        """The elements that one chunk touches. Short runs cost extra, as they defeat prefetching."""
        modes = sorted(
            (abs(stride), min(size, ceil_divide(count, cut) * step))
            for stride, size, count, cut, step in zip(view.strides, shape, counts, pieces, steps, strict=True)
            if stride
        )
        run, runs = 1, 1
        for stride, extent in modes:
            if stride <= run:
                run += stride * (extent - 1)
            else:
                runs *= extent
        return runs * (run + 32)

    def footprint(pieces: list[int]) -> float:
        return sum(touched(view, pieces) for view in kernel.views if view.buffer)

    def traffic(pieces: list[int]) -> float:
        is_split = any(pieces[loop] > 1 for loop in kernel.reduced)
        return prod(pieces) * (footprint(pieces) + is_split * 3 * sum(touched(x, pieces) for x in results))

    pieces = [1] * len(shape)
    cycles = choice.cycles + FETCH * max(0, footprint(pieces) - NEARBY)
    loops = range(len(shape)) if is_shared and kernel.reductions else kernel.kept
    while True:
        chunks = prod(pieces)
        has_work = is_shared and WAKING + (2 * chunks) ** 2 * GRAIN <= cycles and chunks < MOST_CHUNKS
        if not (has_work or (kernel.factors and footprint(pieces) > CACHE and chunks < 8 * MOST_CHUNKS)):
            return pieces
        options = [
            [*pieces[:loop], min(2 * pieces[loop], counts[loop]), *pieces[loop + 1 :]]
            for loop in loops
            if pieces[loop] < counts[loop]
        ]
        if not options:
            return pieces
        pieces = min(options, key=traffic)


def _ordered_view(kernel: Kernel, loops: list[int], buffer: Buffer | None, row: int = 1) -> View:
    """Packed along these loops, outermost first, with the innermost padded to a multiple of `row`."""
    strides, step = [0] * len(kernel.shape), 1
    for loop in reversed(loops):
        strides[loop], step = step, ceil_divide(step * kernel.shape[loop], row) * row
    return View.strided(buffer, kernel.shape, strides)


def along_lanes(kernel: Kernel, tiling: Tiling) -> View:
    kept = [loop for loop in tiling.order if loop not in kernel.reduced]
    return _ordered_view(kernel, sorted(kept, key=lambda loop: loop == tiling.vector), None)


def _repacked(kernel: Kernel, factor: Node, tiling: Tiling) -> tuple[Kernel, Kernel]:
    """The kernel reading a copy of one factor, laid out as it will be read; and the kernel that copies."""
    loops = [loop for loop in tiling.order if factor.value.varies(loop)]
    loops.sort(key=lambda loop: loop == tiling.vector)
    view = _ordered_view(kernel, loops, None, tiling.lanes)
    view = view._replace(buffer=Buffer(factor.dtype, view.span[1] + 1))
    store = Store(load(view.transposed(loops)), load(factor.value.transposed(loops)))
    return kernel.rewritten(swaps={factor: load(view)}), Kernel(store.target.value.shape, (store,))
