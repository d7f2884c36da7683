from collections.abc import Sequence
from math import prod
from typing import Any, Literal

from solvers.checks import Count, warn
from solvers.compiler import Tensor

from .axes import Channels
from .dense import Affine
from .layer import Shape, Traced
from .passes import Pass
from .windows import Margins, Sizes, Slide, Windows, per_axis
from .winograd import Winograd, best_tile

TRANSPOSING = 6  # what changing an element's layout costs, in vector multiply-adds


class _Correlation:
    """The three products of a convolution. Their axes are (batch, group, out, in, *positions, *taps)."""

    def __init__(self, windows: Windows, weight: Tensor, groups: int, x: Tensor, both_ways: bool) -> None:
        batch = len(x)
        self.windows, self.groups, self.batch, self.plan = windows, groups, batch, weight.plan
        self.weight = weight.reshape(groups, -1, weight.shape[1], *[1] * len(windows), *windows.sizes)
        _, self.outs, self.ins = self.weight.shape[:3]

        # Vectors run along the channels, unless those would leave many more lanes empty than the batch.
        lanes = self.plan.backend.lanes
        widths = [groups] if self.outs == self.ins == 1 else [self.outs, self.ins][: 1 + both_ways]
        worth = 0.65 * _fill(batch, lanes) if batch % lanes else 0.8  # ragged batches load across cache lines
        fill = min(_fill(width, lanes) for width in widths)
        is_narrow = fill < worth
        if x.layout.innermost == (1, 1):  # it comes channels-last, and turning it must pay
            idle = batch * weight.size * prod(windows.outputs) / lanes * (1 / fill - 1)
            is_narrow &= idle > TRANSPOSING * x.size
        self.block = _block(batch, lanes) if is_narrow else 1
        self.filled_lanes = lanes * (_fill(self.block, lanes) if is_narrow else fill)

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

    def pad(self, y: Tensor) -> Tensor:
        return self.windows.pad_outputs(y, self.image(self.outs, self.windows.outputs))

    def backward(self, padded: Tensor) -> Tensor:
        def total(y: Tensor, weight: Tensor, like: Tensor) -> Tensor:
            return (y * weight).sum((2, *self.windows.tap_axes), like=like)

        grouped = padded.reshape(self.batch, self.groups, self.outs, 1, *padded.shape[2:])
        return self.windows.transposed(
            total, [grouped], self.weight, self.image(self.ins, self.windows.inputs)
        )

    def weight_gradient(self, patches: Tensor, y: Tensor) -> Tensor:
        y = y.stored(self.image(self.outs, self.windows.outputs))
        y = y.reshape(self.batch, self.groups, self.outs, 1, *y.shape[2:], *[1] * len(self.windows))
        return (patches * y).sum((0, *range(4, 4 + len(self.windows))), like=self.weight)


def _fill(width: int, lanes: int) -> float:
    return width / (width + -width % lanes)


def _block(batch: int, lanes: int) -> int:
    """How many samples lie side by side. Few are best, as then one block's images stay in the cache."""
    sizes = [n for n in range(1, 2 * lanes + 1) if batch % n == 0 and _fill(n, lanes) >= 0.75]
    return max(sizes, key=lambda size: _fill(size, lanes), default=batch)


class _Convolution(Affine):
    def _begin(self, args: Sequence[Any]) -> None:
        super()._begin(args)
        self._leading = args[:3]

    def _warn_if_pytorchs(self, channels: int) -> None:
        """PyTorch's (1, 16, 3) is valid here too, as one filter of 16x16 at a stride of 3."""
        match self._leading:
            case (int(filters), int(size), int(stride)) if filters == channels and size > max(filters, 5):
                warn(
                    f"{self!r} is what {self._leading} means, as the input's channels are not an argument; "
                    f"write {type(self).__name__}({size}, {stride}), or if it is meant, name the stride",
                )
        self._leading = ()


class Conv(_Convolution):
    """y[o, p] = b[o] + Σ W[o, i, t]·x[i, p·stride + t·dilation − padding], in 1-D or 2-D by its input.

    W has shape (filters, inputs/groups, *size). `padding="same"` gives ⌈length/stride⌉ outputs. So does
    "causal", in 1-D, with all the zeros before the input, so that no output sees a later position.
    """

    filters: Count
    size: Sizes
    stride: Sizes = 1
    padding: Margins | Literal["same", "valid", "causal"] = 0
    dilation: Sizes = 1
    groups: Count = 1
    bias: bool = True

    def _windows(self, shape: Shape) -> Windows:
        return Windows.over(
            shape, self.size, self.stride, 0 if self.padding == "valid" else self.padding, self.dilation
        )

    def build(self, shape: Shape) -> Shape:
        windows = self._windows(shape)
        self._warn_if_pytorchs(shape[0])
        if shape[0] % self.groups or self.filters % self.groups:
            raise ValueError(
                f"its {self.groups} groups must divide the {shape[0]} channels and {self.filters} filters"
            )
        weight = (self.filters, shape[0] // self.groups, *windows.sizes)
        self._declare_weight(weight, (*range(2, len(weight)), 1, 0), self.filters * self.bias, unit_axis=0)
        return Channels((self.filters, *windows.outputs))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        passes_down, weight = run.needs_gradient, self.params["weight"]
        conv = _Correlation(self._windows(x.shape[1:]), run.read(weight), self.groups, x, passes_down)
        may_tile = conv.plan.backend.lanes > 1 and self.groups == 1  # the costs are a vector processor's
        if may_tile and (side := best_tile(conv.windows, len(x), conv.ins, conv.outs, conv.filled_lanes)):
            return self._trace_tiles(x, Winograd(conv.windows, run.read(weight), side, conv.image), run)
        patches = conv.patches(x)
        y, bias_backward = self._biased(conv.forward(patches), run)

        def backward(dy: Tensor) -> Tensor:
            padded = conv.pad(dy) if passes_down else None
            dy = bias_backward(dy.stored(y))
            run.add_gradient(weight, conv.weight_gradient(patches, dy))
            return run.plan.full(x.shape, 0) if padded is None else conv.backward(padded)

        return y, backward

    def _trace_tiles(self, x: Tensor, conv: Winograd, run: Pass) -> Traced:
        padded = conv.padded(x)
        y, bias_backward = self._biased(conv.forward(padded), run)

        def backward(dy: Tensor) -> Tensor:
            dx, gradient = conv.backward(padded, conv.padded_gradient(dy))
            run.add_gradient(self.params["weight"], gradient)
            bias_backward(dy)
            return dx

        return y, backward


class ConvTranspose(_Convolution):
    """The adjoint of Conv, giving (length − 1)·stride − 2·padding + size + output_padding outputs.

    W has shape (inputs, filters, *size).
    """

    filters: Count
    size: Sizes
    stride: Sizes = 1
    padding: Margins = 0
    output_padding: Margins = 0
    bias: bool = True

    def _windows(self, shape: Shape) -> Windows:
        """Those of the convolution that leads back from our output to our input."""
        options = [
            per_axis(name, getattr(self, name), shape)
            for name in ("size", "stride", "padding", "output_padding")
        ]
        slides = []
        for length, size, stride, padding, extra in zip(shape[1:], *options, strict=True):
            if extra >= stride:
                raise ValueError(f"its output_padding ({extra}) must be smaller than its stride ({stride})")
            slides.append(
                Slide((length - 1) * stride - 2 * padding + size + extra, size, stride, 1, padding, padding)
            )
        return Windows(slides)

    def build(self, shape: Shape) -> Shape:
        windows = self._windows(shape)
        self._warn_if_pytorchs(shape[0])
        if min(windows.inputs) < 1:
            raise ValueError("its padding leaves no output; use less")
        weight = (shape[0], self.filters, *windows.sizes)
        self._declare_weight(weight, (*range(2, len(weight)), 0, 1), self.filters * self.bias, unit_axis=1)
        return Channels((self.filters, *windows.inputs))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        weight = self.params["weight"]
        conv = _Correlation(self._windows(x.shape[1:]), run.read(weight), 1, x, both_ways=True)
        y, bias_backward = self._biased(conv.backward(conv.pad(x)), run)

        def backward(dy: Tensor) -> Tensor:
            patches = conv.patches(dy)
            bias_backward(dy)
            run.add_gradient(weight, conv.weight_gradient(patches, x))
            return conv.forward(patches)

        return y, backward
