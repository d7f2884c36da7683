"""A convolution as direct sums of products, and the layout in memory that suits them."""

from __future__ import annotations

from math import prod

from solvers.compiler import Tensor
from solvers.compiler.view import filled_share

from .layer import Shape
from .windows import Windows

TRANSPOSING = 6  # what changing an element's layout costs, in vector multiply-adds


class Correlation:
    """The three products of a convolution. Their axes are (batch, group, out, in, *positions, *taps).

    So many samples as `block` says lie side by side in each image, or if that is 1, the channels do.
    """

    def __init__(self, windows: Windows, weight: Tensor, groups: int, batch: int, block: int) -> None:
        self.windows, self.groups, self.batch, self.block = windows, groups, batch, block
        self.weight = weight.reshape(groups, -1, weight.shape[1], *[1] * len(windows), *windows.sizes)
        self.plan, (_, self.outs, self.ins) = weight.plan, self.weight.shape[:3]

    @staticmethod
    def suited_to(x: Tensor, windows: Windows, weight: Tensor, groups: int, both_ways: bool) -> Correlation:
        """Vectors run along the channels, unless those would leave many more lanes empty than the batch."""
        batch, lanes, outs, ins = len(x), x.plan.backend.lanes, len(weight) // groups, weight.shape[1]
        widths = [groups] if outs == ins == 1 else [outs, ins][: 1 + both_ways]
        # Ragged batches load across cache lines.
        worth = 0.65 * filled_share(batch, lanes) if batch % lanes else 0.8
        fill = min(filled_share(width, lanes) for width in widths)
        is_narrow = fill < worth
        if x.layout.innermost == (1, 1):  # it comes channels-last, and turning it must pay
            idle = batch * weight.size * prod(windows.outputs) / lanes * (1 / fill - 1)
            is_narrow &= idle > TRANSPOSING * x.size
        return Correlation(windows, weight, groups, batch, _block(batch, lanes) if is_narrow else 1)

    @property
    def filled_lanes(self) -> float:
        lanes, widths = self.plan.backend.lanes, [self.block] if self.block > 1 else [self.outs, self.ins]
        return lanes * min(filled_share(width, lanes) for width in widths)

    def image(self, channels: int, positions: Shape) -> Tensor:
        """Memory for (batch, group·channels, *positions), in the layout that these products want."""
        shape, axes = (self.batch, self.groups * channels, *positions), range(1, len(positions) + 1)
        if self.block == 1:
            return self.plan.empty((self.batch, *positions, shape[1])).transpose(0, -1, *axes)
        blocks = self.plan.empty((self.batch // self.block, *shape[1:], self.block))
        return blocks.transpose(0, -1, *axes, -2).reshape(shape)

    def patches(self, x: Tensor) -> Tensor:
        padded = self.plan.padded(x, self.windows.margins, self.image(self.ins, self.windows.inputs))
        return self.windows.of(padded.reshape(self.batch, self.groups, 1, self.ins, *padded.shape[2:]))

    def forward(self, patches: Tensor) -> Tensor:
        like = self.image(self.outs, self.windows.outputs)
        return (patches * self.weight).sum((3, *self.windows.tap_axes), like=like).reshape(like.shape)

    def pad(self, y: Tensor, passes_down: bool = True) -> Tensor:
        """y in memory, with the zeros that `backward` reads if that is to follow. y itself then lies there too."""
        like = self.image(self.outs, self.windows.outputs)
        return self.windows.pad_outputs(y, like) if passes_down else y.stored(like)

    def backward(self, padded: Tensor) -> Tensor:
        def total(y: Tensor, weight: Tensor, like: Tensor) -> Tensor:
            return (y * weight).sum((2, *self.windows.tap_axes), like=like)

        grouped = padded.reshape(self.batch, self.groups, self.outs, 1, *padded.shape[2:])
        result = self.image(self.ins, self.windows.inputs)
        return self.windows.transposed(total, [grouped], self.weight, result)

    def weight_gradient(self, patches: Tensor, y: Tensor) -> Tensor:
        y = y.stored(self.image(self.outs, self.windows.outputs))
        y = y.reshape(self.batch, self.groups, self.outs, 1, *y.shape[2:], *[1] * len(self.windows))
        return (patches * y).sum((0, *range(4, 4 + len(self.windows))), like=self.weight)

    def gradients(self, patches: Tensor, dy: Tensor, padded: Tensor, passes_down: bool) -> Gradients:
        gradient = self.weight_gradient(patches, dy)
        return self.backward(padded) if passes_down else None, gradient


Gradients = tuple[Tensor | None, Tensor]  # of x, if it is wanted, and of the weight


def _block(batch: int, lanes: int) -> int:
    """How many samples lie side by side. Few are best, as then one block's images stay in the cache."""
    sizes = [n for n in range(1, 8 * lanes + 1) if batch % n == 0 and filled_share(n, lanes) >= 0.75]
    return max(sizes, key=lambda size: (size <= 2 * lanes, filled_share(size, lanes)), default=batch)
