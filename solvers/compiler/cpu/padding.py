"""Finds the terms of a convolution that multiply its padding, so that they can be left out.

On a small image, or in the backward pass of an unpadded layer, they are up to half of the work.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..kernel import Kernel


class Overhang(NamedTuple):
    """A factor is zero unless low <= a·i + b·j < high, for i along the kept loop and j along the reduced."""

    kept: int
    reduced: int
    sizes: tuple[int, int]
    strides: tuple[int, int]  # a and b
    low: int
    high: int

    def spans(self, step: int) -> np.ndarray:
        """(tiles, 2): the range of j that matters to each tile of so many i."""
        (size, length), (a, b) = self.sizes, self.strides
        first = np.arange(0, size, step)
        last = np.minimum(first + step, size) - 1
        return np.clip(-(np.stack([a * last - self.low, a * first - self.high], 1) // b), 0, length)

    def share(self, step: int) -> float:
        """Of the terms, those that are left."""
        return float(np.diff(self.spans(step)).mean()) / self.sizes[1]


def overhangs(kernel: Kernel) -> list[Overhang]:
    found = []
    for view in (factor.value for factor in kernel.factors or ()):
        for stride, length, first, end in view.buffer.padding:
            period = stride * length
            strides, start = [x % period for x in view.strides], view.offset % period
            reaches = [x * (size - 1) for x, size in zip(strides, kernel.shape, strict=True)]
            i, j = (max(loops, key=reaches.__getitem__, default=0) for loops in (kernel.kept, kernel.reduced))
            # A walk that runs on into the next row or image is not a window's.
            if start + sum(reaches) < period and min(reaches[i], reaches[j]) >= stride:
                low = first * stride - start - (sum(reaches) - reaches[i] - reaches[j])
                sizes = kernel.shape[i], kernel.shape[j]
                found.append(Overhang(i, j, sizes, (strides[i], strides[j]), low, end * stride - start))
    return found


def bands(overhang: Overhang, steps: tuple[int, ...], counts: np.ndarray) -> np.ndarray:
    """(bands, 2, loops): boxes of tiles, from first to end, that between them hold every term that matters."""
    kept, reduced = overhang.kept, overhang.reduced
    spans = (overhang.spans(steps[kept]) + [0, steps[reduced] - 1]) // steps[reduced]
    edges = [0, *np.flatnonzero(np.diff(spans, axis=0).any(1)) + 1, len(spans)]
    boxes = np.tile([0 * counts, counts], (len(edges) - 1, 1, 1))
    boxes[:, :, kept] = list(pairwise(edges))
    if counts[reduced] > 1:  # a loop of one tile is written out, and always runs
        boxes[:, :, reduced] = spans[edges[:-1]]
    return boxes
