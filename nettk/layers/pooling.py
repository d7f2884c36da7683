from dataclasses import KW_ONLY
from math import prod
from operator import mul
from typing import Any, Literal

import numpy as np

from solvers.compiler import Tensor
from solvers.compiler.tracer import UNROLLED
from solvers.registry import overrides

from .axes import AlongAxis, Axis, Channels
from .layer import Plain, Shape, Traced
from .passes import Pass
from .resizing import resized
from .windows import Margins, Sizes, Sliding, Windows, per_axis


class _Pool(Sliding, Plain):
    size: Sizes
    stride: Sizes | None = None
    padding: Margins = 0

    def _windows(self, shape: Shape) -> Windows:
        return Windows.over(shape, self.size, self.stride or self.size, self.padding)

    def build(self, shape: Shape) -> Shape:
        windows = self._windows(shape)
        if any(2 * slide.before > slide.size for slide in windows):
            raise ValueError(f"its padding ({self.padding}) must be at most half its size ({self.size})")
        return Channels((shape[0], *windows.outputs))


def _patches(x: Tensor, windows: Windows) -> Tensor:
    """Small unpadded windows stay lazy, so that the layers before fuse with the pool."""
    is_lazy = prod(windows.sizes) <= UNROLLED and not np.any(windows.margins)
    return windows.of(x if is_lazy else x.plan.padded(x, windows.margins))


def _taps(windows: Windows, like: Tensor) -> Tensor:
    return like.plan.positions(windows.sizes, like.dtype)


def _unpooled(windows: Windows, share: Any, by_output: list[Tensor], x: Tensor) -> Tensor:
    """For each input, the sum of share(*by_output, tap) over the windows that hold it."""
    taps = _taps(windows, x)
    if all(s.size == s.stride and not s.before and s.inputs % s.size == 0 for s in windows):  # they tile x
        spread = (y[(..., *[None] * len(windows))] for y in by_output)
        return _interleaved(share(*spread, taps), windows.sizes)

    def total(*parts: Tensor) -> Tensor:
        return share(*parts[:-1]).sum(windows.tap_axes)

    padded = [windows.pad_outputs(y, x) for y in by_output]
    return windows.transposed(total, padded, taps, x.plan.empty(x.shape, like=x))


def _interleaved(blocks: Tensor, sizes: Shape) -> Tensor:
    """(batch, channels, *blocks, *places in a block) as one image."""
    rank = len(sizes)
    blocks = blocks.broadcast_to(blocks.shape[:-rank] + sizes)
    image = blocks.transpose(0, 1, *(axis + half for axis in range(2, 2 + rank) for half in (0, rank)))
    return image.reshape(*blocks.shape[:2], *np.multiply(blocks.shape[2:-rank], sizes))


def _largest(patches: Any, windows: Windows) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and the first tap that has it. For small windows that is one pass in one kernel."""
    if prod(windows.sizes) > UNROLLED:
        y = patches.max(windows.tap_axes)
        is_largest = patches == y.repeated(windows.sizes)
        return y, np.where(is_largest, _taps(windows, y), np.inf).min(windows.tap_axes).stored()
    y, *others = (patches[(..., *tap)] for tap in np.ndindex(windows.sizes))
    winner: Any = np.zeros_like(y)
    for tap, x in enumerate(others, 1):
        y, winner = np.maximum(y, x), np.where(y < x, tap, winner)
    return y, winner.stored(y)


class MaxPool(_Pool):
    """The largest in each window, and the gradient to the first of them. The stride defaults to the size."""

    _blank = -np.inf

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        windows = self._windows(x.shape[1:])
        patches: Any = _patches(x, windows)
        padded = tuple(slide.before + slide.inputs + slide.after for slide in windows)
        for axis, slide in enumerate(windows):
            if slide.before:  # padding must never win
                line = run.plan.positions((padded[axis], *[1] * (len(windows) - axis - 1)), x.dtype)
                place = windows.of(line.broadcast_to(padded)) - slide.before
                patches = np.where((place >= 0) & (place < slide.inputs), patches, -np.inf)
        if not run.needs_gradient:
            return patches.max(windows.tap_axes), lambda dy: dy
        y, winner = _largest(patches, windows)

        def share(dy: Tensor, winner: Tensor, tap: Tensor) -> Any:
            return np.where(winner == tap, dy, 0)

        return y.stored(), lambda dy: _unpooled(windows, share, [dy.stored(winner), winner], x)


class AvgPool(_Pool):
    """The mean of each window, counting the padding. The stride defaults to the size."""

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        windows = self._windows(x.shape[1:])

        def share(dy: Tensor, tap: Tensor) -> Tensor:
            return dy * (1 / prod(windows.sizes))

        y = _patches(x, windows).mean(windows.tap_axes).stored()
        return y, lambda dy: _unpooled(windows, share, [dy], x)


class GlobalAvgPool(AlongAxis, Plain):
    """The mean of each channel or feature, which lie along `axis`: 1, or by default -1 in a sequence."""

    _: KW_ONLY
    axis: Axis = None

    def build(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise ValueError("it needs channels with positions to average over")
        return (shape[0 if self._axis_for(shape) == 1 else -1],)

    def function(self, x: Any, mask: Any) -> Any:
        mean = self._to_first(x).mean(tuple(range(2, x.ndim)))
        return mean if mask is None else mean / mask.mean(1, keepdims=True)  # its padding is made zeros


class Upsample(Plain):
    """Makes each axis `factor` times as long, by repeating each position or by interpolating as PyTorch does."""

    factor: Sizes
    mode: Literal["nearest", "bilinear"] = "nearest"
    _: KW_ONLY
    align_corners: bool = False

    @property
    def _is_derived(self) -> bool:
        return self.mode == "bilinear" or overrides(type(self), "function")

    def function(self, x: Any) -> Any:
        return resized(x, self.build(x.shape[1:])[1:], self.align_corners)

    def build(self, shape: Shape) -> Shape:
        factors = per_axis("factor", self.factor, shape)
        return Channels((shape[0], *map(mul, shape[1:], factors)))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        factors = per_axis("factor", self.factor, x.shape[1:])
        y = _interleaved(x.stored().repeated(factors), factors)
        windows = Windows.over(y.shape[1:], factors, factors, 0)
        return y, lambda dy: windows.of(dy).sum(windows.tap_axes)
