"""Winograd's method along a convolution's first axis alone, for windows of any size and for fewer channels.

A strip of output rows is Aᵀ·[(G·w) ∗ (Bᵀ·x)], where x is the strip of input rows that it sees. Between the
transforms lies a direct convolution along any other axis, with a group of channels for each place in x.
"""

from __future__ import annotations

from math import prod

import numpy as np

from solvers.compiler import Tensor
from solvers.compiler.view import ceil_divide

from .correlation import Correlation, Gradients
from .layer import Shape
from .windows import Slide, Windows
from .winograd import TRANSFORM, matrices

MOST_PLACES = 9  # rows of input to a strip. Each further one multiplies the rounding error by 1.6


def _points(places: int) -> tuple[float, ...]:
    """With infinity, they lie around a circle. Drawn a little towards ±1, they round the least."""
    slopes = np.tan(np.pi * (np.arange(1, places) / places - 0.5))
    return tuple(np.sign(slopes) * abs(slopes) ** 0.7)


class _Places(Correlation):
    """A correlation whose groups lie apart, so that a transform walks along whole rows however few the channels are."""

    def image(self, channels: int, positions: Shape) -> Tensor:
        if self.block > 1:
            return super().image(channels, positions)
        image = self.plan.empty((self.batch, self.groups, *positions, channels))
        return image.transpose(0, 1, -1, *range(2, image.ndim - 1)).reshape(self.batch, -1, *positions)


class Strips:
    """The products of a convolution, in strips of `side` rows. Its methods are those of a `Correlation`."""

    def __init__(self, conv: Correlation, weight: Tensor, side: int) -> None:
        self.conv, self.weight, self.side, self.plan = conv, weight, side, weight.plan
        self.rows, *others = conv.windows
        self.count, self.places = ceil_divide(self.rows.outputs, side), side + self.rows.size - 1
        self.a, self.g, self.b = matrices(_points(self.places), self.rows.size)
        like = self.plan.empty((self.places, *weight.shape[3:], conv.ins, conv.outs))
        like = like.transpose(0, -1, -2, *range(1, like.ndim - 2))
        filters = (self._along(self.g, 0, 3) * weight).sum(3, like=like)
        windows = Windows([Slide(self.count, 1, 1, 1, 0, 0), *others])
        filters = filters.reshape(-1, conv.ins, *windows.sizes)
        self.inner = _Places(windows, filters, self.places, conv.batch, conv.block)

    @staticmethod
    def costs(conv: Correlation) -> dict[int, float]:
        """The multiply-adds for each side that could serve."""
        (rows, *others), ins, outs = conv.windows, conv.ins, conv.outs
        if (rows.stride, rows.dilation) != (1, 1) or max(rows.before, rows.after) >= rows.size:
            return {}
        transformed = ins * prod(x.inputs for x in others) + outs * prod(x.outputs for x in others)
        each = conv.batch * (ins * outs * prod(x.terms for x in others) + TRANSFORM * transformed)
        filters = 2 * TRANSFORM * ins * outs * prod(x.size for x in others)
        places = {side: side + rows.size - 1 for side in range(2, MOST_PLACES + 2 - rows.size)}
        return {side: n * (ceil_divide(rows.outputs, side) * each + filters) for side, n in places.items()}

    def patches(self, x: Tensor) -> Tensor:
        padded = self._padded(x, self.rows.before, (self.count - 1) * self.side + self.places)
        return self.inner.patches(self._transformed(self.b, padded))

    def forward(self, patches: Tensor) -> Tensor:
        sums = self._by_place(self.inner.forward(patches))[:, :, :, :, None]
        y = self.conv.image(self.conv.outs, (self.count * self.side, *sums.shape[5:]))
        return (sums * self._along(self.a.T, 1, 4)).sum(1, like=y).reshape(y.shape)[:, :, : self.rows.outputs]

    def pad(self, dy: Tensor, passes_down: bool) -> Tensor:
        return self._padded(dy, 0, self.count * self.side)

    def gradients(self, patches: Tensor, dy: Tensor, padded: Tensor, passes_down: bool) -> Gradients:
        """Each of the three transforms is undone by its transpose."""
        dy = self._transformed(self.a.T, padded)
        dx, total = self.inner.gradients(patches, dy, self.inner.pad(dy, passes_down), passes_down)
        total = total.reshape(self.places, *self.weight.shape[:2], 1, *self.weight.shape[3:])
        gradient = (total * self._along(self.g, 0, 3)).sum(0, like=self.weight)
        return None if dx is None else self._overlapped(dx), gradient

    def _overlapped(self, strips: Tensor) -> Tensor:
        """B·strip for each, added up where they overlap. Each row gathers from the few strips that reach it."""
        rows, side, others = self.rows, self.side, strips.shape[3:]
        reach, count = ceil_divide(self.places, side), ceil_divide(rows.before + rows.inputs, side)
        padded = self.plan.padded(strips, [(reach - 1, max(count - self.count, 0))] + [(0, 0)] * len(others))
        near = self._by_place(padded).sampled(3, 0, (count, 1), (reach, 1))[:, :, :, :, :, None]
        b = np.pad(self.b, [(0, 0), (0, reach * side - self.places)]).reshape(-1, reach, side)[:, ::-1]
        factors = self.plan.constant(b).reshape(-1, 1, 1, reach, side, *[1] * len(others))
        x = self.conv.image(self.conv.ins, (count * side, *others))
        return (near * factors).sum((1, 4), like=x).reshape(x.shape)[:, :, rows.before :][:, :, : rows.inputs]

    def _padded(self, x: Tensor, before: int, rows: int) -> Tensor:
        margins = [(before, rows - before - x.shape[2])] + [(0, 0)] * (x.ndim - 3)
        return self.plan.padded(x, margins, self.conv.image(x.shape[1], x.shape[2:]))

    def _transformed(self, matrix: np.ndarray, images: Tensor) -> Tensor:
        """matrix·strip for each, as (batch, places·channels, strips, ...)."""
        like = self.inner.image(images.shape[1], (self.count, *images.shape[3:]))
        strips = images.sampled(2, 0, (self.count, self.side), (matrix.shape[1], 1))[:, None]
        return (strips * self._along(matrix, 1, 4)).sum(4, like=like).reshape(like.shape)

    def _by_place(self, strips: Tensor) -> Tensor:
        return strips.reshape(len(strips), self.places, -1, *strips.shape[2:])

    def _along(self, matrix: np.ndarray, first: int, second: int) -> Tensor:
        """The matrix on those two axes. After the second comes one for each other axis of the windows."""
        shape = [1] * (second + len(self.conv.windows))
        shape[first], shape[second] = matrix.shape
        return self.plan.constant(matrix).reshape(shape)
