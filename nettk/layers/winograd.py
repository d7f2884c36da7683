"""A 3x3 convolution in a quarter of the multiplications, by Winograd's method (Lavin and Gray, 2016).

A tile of outputs is Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A, where x is the tile of inputs that it sees. The sum over the
channels comes between the transforms, as one matrix product for each place in x.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from solvers.compiler import Tensor
from solvers.compiler.view import ceil_divide

from .correlation import Correlation, Gradients
from .layer import Shape

# By a tile's side: where its polynomials are evaluated, besides infinity. These round less than 0, ±1, ±2.
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 0.5), 4: (0, 0.75, -0.75, 1.5, -1.5)}
TRANSFORM = 12  # the cost of one vector of a transformed tile or strip, in vector multiply-adds


@cache
def matrices(where: tuple[float, ...], size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aᵀ, G and Bᵀ for so many taps. The first two evaluate polynomials at the points, and the last interpolates."""
    points, side = np.array(where, float), len(where) + 2 - size
    others = [np.delete(points, k) for k in range(len(points))]
    a, g = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (side, size))
    g[:-1] /= np.prod(points[:, None] - others, 1, keepdims=True)
    return a.T, g, np.vstack([*([*polyfromroots(roots), 0] for roots in others), polyfromroots(points)])


class Tiles:
    """The products of a convolution, in square tiles of this side. Its methods are those of a `Correlation`."""

    def __init__(self, conv: Correlation, weight: Tensor, side: int) -> None:
        self.windows, self.weight, self.side = conv.windows, weight, side
        self.plan, self.image = weight.plan, conv.image
        self.a, self.g, self.b = matrices(POINTS[side], 3)

    @staticmethod
    def costs(conv: Correlation) -> dict[int, float]:
        """The multiply-adds for each side that could serve."""
        kinds = [(s.size, s.stride, s.dilation, max(s.before, s.after) < 3) for s in conv.windows]

        def cost(side: int) -> float:
            tiles, ins, outs = conv.batch * prod(_counts(conv.windows.outputs, side)), conv.ins, conv.outs
            return (side + 2) ** 2 * (tiles * ins * outs + TRANSFORM * (tiles * (ins + outs) + ins * outs))

        return {side: cost(side) for side in POINTS} if kinds == [(3, 1, 1, True)] * 2 else {}

    def patches(self, x: Tensor) -> Tensor:
        return self._padded(x, [s.before for s in self.windows], self.windows.outputs)

    def pad(self, dy: Tensor, passes_down: bool) -> Tensor:
        return self._padded(dy, [2 - s.before for s in self.windows], self.windows.inputs)

    def _padded(self, x: Tensor, befores: Sequence[int], outputs: Shape) -> Tensor:
        """With the zeros that whole tiles of these outputs see, and those that fill its own last tiles."""
        margins = [
            (before, max(count * self.side + 2 - before - size, -size % self.side))
            for before, count, size in zip(befores, _counts(outputs, self.side), x.shape[2:], strict=True)
        ]
        return self.plan.padded(x, margins, self.image(x.shape[1], x.shape[2:]))

    def forward(self, patches: Tensor) -> Tensor:
        filters = self._filters(self.weight)
        x = self._transformed(self.b, patches, self.windows.outputs)
        return self._correlated(x, filters, self.windows.outputs)

    def gradients(self, patches: Tensor, dy: Tensor, padded: Tensor, passes_down: bool) -> Gradients:
        """The gradients of x and of the weight. The first is a convolution with the weight reversed.

        The second is the gradient of that convolution's filters, so the two share the transformed dy.
        """
        plan, (top, left) = self.plan, (s.before for s in self.windows)
        filters = self._filters(_reversed(self.weight))
        dy = self._transformed(self.b, padded, self.windows.inputs)
        dx = self._correlated(dy, filters, self.windows.inputs)
        x = self._transformed(self.a.T, patches[:, :, top:, left:], self.windows.inputs)
        total = plan.several(len(filters), filters[0])
        plan.assign((total, (x[:, :, :, None] * dy[:, :, None]).sum((1, 4, 5), like=total)))
        gradient = plan.empty(self.weight.shape, like=self.weight)
        plan.assign(*zip(_taps(_reversed(gradient)), _both_ways(self.g.T, _each(total)), strict=True))
        return dx, gradient

    def _filters(self, weight: Tensor) -> Tensor:
        """(places, outs, ins)."""
        return _stacked(_both_ways(self.g, _taps(weight)), self.plan.empty(weight.shape[1::-1]).T)

    def _transformed(self, matrix: np.ndarray, images: Tensor, sizes: Shape) -> Tensor:
        """The tiles, as (places, batch, channels, *tiles)."""
        counts = _counts(sizes, self.side)
        parts = _both_ways(matrix, self._places(images, matrix.shape[1], counts))
        return _stacked(parts, self.image(images.shape[1], counts))

    def _correlated(self, tiles: Tensor, filters: Tensor, sizes: Shape) -> Tensor:
        """Images of these sizes."""
        channels, counts = filters.shape[1], tiles.shape[3:]
        sums = self.plan.several(len(filters), self.image(channels, counts))
        self.plan.assign((sums, (tiles[:, :, None] * filters[:, None, :, :, None, None]).sum(3, like=sums)))
        y = self.image(channels, tuple(count * self.side for count in counts))
        places = self._places(y, self.side, counts)
        self.plan.assign(*zip(places, _both_ways(self.a, _each(sums)), strict=True))
        return y[:, :, : sizes[0], : sizes[1]]

    def _places(self, images: Tensor, width: int, counts: Shape) -> list[Tensor]:
        """For each place in a square of this width, the number there in each tile."""
        rows = [images.sampled(2, i, (counts[0], self.side)) for i in range(width)]
        return [row.sampled(3, j, (counts[1], self.side)) for row in rows for j in range(width)]


def _counts(sizes: Shape, side: int) -> Shape:
    return tuple(ceil_divide(size, side) for size in sizes)


def _reversed(weight: Tensor) -> Tensor:
    return weight[:, :, ::-1, ::-1].transpose(1, 0, 2, 3)


def _taps(weight: Tensor) -> list[Tensor]:
    return [weight[:, :, i, j] for i, j in product(range(3), repeat=2)]


def _each(x: Tensor) -> list[Tensor]:
    return [x.sampled(0, place) for place in range(len(x))]


def _stacked(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    whole = like.plan.several(len(parts), like)
    like.plan.assign(*zip(_each(whole), parts, strict=True))
    return whole


def _both_ways(matrix: np.ndarray, square: Sequence[Tensor]) -> list[Tensor]:
    """matrix·square·matrixᵀ, with each square as a list of its places, row by row."""
    width = matrix.shape[1]
    half = [[_dot(row, square[j::width]) for j in range(width)] for row in matrix]
    return [_dot(row, line) for line in half for row in matrix]


def _dot(row: np.ndarray, xs: Sequence[Tensor]) -> Any:
    """Σ row·xs, with one multiplication for each size of factor. Rows then share their sums and differences."""
    alike = defaultdict(list)
    for factor, x in zip(row.tolist(), xs, strict=True):
        alike[abs(factor)].append((factor, x))
    total = None
    for size in sorted(alike.keys() - {0}, key=lambda size: size != 1):
        (factor, term), *rest = alike[size]
        for other, x in rest:
            term = term + x if other == factor else term - x
        term = term if factor == 1 else term * factor
        total = term if total is None else total + term
    return total
