"""The geometry that convolutions and pools share: windows sliding along the axes after the channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import ClassVar, NamedTuple

from solvers.checks import Count, Whole
from solvers.compiler import Tensor
from solvers.compiler.view import ceil_divide

from .layer import Shape

Sizes = Count | tuple[Count, ...]
Margins = Whole | tuple[Whole, ...]

CHANNELS_LAST = "; if samples are (height, width, channels), transpose them"


class TooShort(ValueError):
    """A window does not fit, as it might in a larger input."""


def per_axis(name: str, value: int | Sequence[int], shape: Shape) -> tuple[int, ...]:
    if len(shape) not in (2, 3):
        raise ValueError("it needs samples of shape (channels, length) or (channels, height, width)")
    values = (value,) * (len(shape) - 1) if isinstance(value, int) else tuple(value)
    if len(values) != len(shape) - 1:
        raise ValueError(
            f"its {name} is {value}, but the input is {len(shape) - 1}-D; give one number for each axis"
        )
    return values


class Phase(NamedTuple):
    """The inputs of one remainder by the stride. Number q meets outputs first + q + j·step by taps[j]."""

    inputs: slice
    length: int
    taps: range
    first: int
    step: int


class Slide(NamedTuple):
    """A window's path along one axis: output o sees input o·stride + tap·dilation − before."""

    inputs: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def outputs(self) -> int:
        span = self.dilation * (self.size - 1) + 1
        return (self.before + self.inputs + self.after - span) // self.stride + 1

    @property
    def terms(self) -> int:
        """The pairs of an output and a tap that meet an input, and not padding."""
        margins = self.before, self.after
        ends = [margin - tap * self.dilation for margin in margins for tap in range(self.size)]
        return self.size * self.outputs - sum(max(ceil_divide(end, self.stride), 0) for end in ends)

    def phases(self) -> list[Phase]:
        result = []
        for start in range(min(self.stride, self.inputs)):
            reach = {tap: start + self.before - tap * self.dilation for tap in reversed(range(self.size))}
            taps = [tap for tap in reach if reach[tap] % self.stride == 0]
            skip = taps[0] - taps[1] if len(taps) > 1 else 1
            inputs, length = slice(start, None, self.stride), len(range(start, self.inputs, self.stride))
            run = range(taps[0], taps[-1] - 1, -skip) if taps else range(0)
            first = reach[taps[0]] // self.stride if taps else 0
            result.append(Phase(inputs, length, run, first, skip * self.dilation // self.stride))
        return result


class Sliding:
    """A mixin for a layer whose outputs each come from one window of its input."""

    _blank: ClassVar[float] = 0.0  # what its padding holds

    def _windows(self, shape: Shape) -> Windows:
        raise NotImplementedError

    def _fills(self, shape: Shape, axis: int) -> list[float | None]:
        """A list of what must follow a sequence along this axis for it to keep its results, if anything will do so.

        That is None if no window reaches past its end.
        """
        lengths = range(shape[axis], shape[axis] + self._windows(shape)[axis - 1].stride)
        slides = [self._windows((*shape[:axis], n, *shape[axis + 1 :]))[axis - 1] for n in lengths]
        if len({slide.before for slide in slides}) > 1:
            return []
        return [self._blank if any(slide.after for slide in slides) else None]


class Windows(tuple[Slide, ...]):
    """A window's path along each axis after the channels."""

    @staticmethod
    def over(
        shape: Shape, size: Sizes, stride: Sizes, padding: Margins | str, dilation: Sizes = 1
    ) -> Windows:
        sizes, strides = per_axis("size", size, shape), per_axis("stride", stride, shape)
        dilations = per_axis("dilation", dilation, shape)
        axes = list(zip(shape[1:], sizes, strides, dilations, strict=True))
        if padding == "causal":
            if len(axes) > 1:
                raise ValueError('padding="causal" needs samples of shape (channels, length)')
            margins = [(dilations[0] * (sizes[0] - 1), 0)]
        elif isinstance(padding, str):  # "same": ⌈inputs/stride⌉ outputs, with any odd zero after the input
            totals = [max(0, d * (k - 1) - (n - 1) % s) for n, k, s, d in axes]
            margins = [(total // 2, total - total // 2) for total in totals]
        else:
            margins = [(margin, margin) for margin in per_axis("padding", padding, shape)]
        windows = Windows(Slide(*axis, *margin) for axis, margin in zip(axes, margins, strict=True))
        if min(windows.outputs) < 1:
            hint = CHANNELS_LAST if len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4 else ""
            raise TooShort(
                f"its window of {sizes} does not fit in {shape[1:]}; add padding or use a smaller one{hint}"
            )
        return windows

    inputs = property(lambda self: tuple(slide.inputs for slide in self))
    outputs = property(lambda self: tuple(slide.outputs for slide in self))
    sizes = property(lambda self: tuple(slide.size for slide in self))
    margins = property(lambda self: [(slide.before, slide.after) for slide in self])
    tap_axes = property(lambda self: tuple(range(-len(self), 0)))

    def of(self, padded: Tensor) -> Tensor:
        """(..., *padded inputs) seen as (..., *outputs, *taps)."""
        return _sliding(padded, [(0, (s.outputs, s.stride), (s.size, s.dilation)) for s in self])

    def pad_outputs(self, y: Tensor, like: Tensor) -> Tensor:
        """y with the zeros that `transposed` reads around it."""
        return y.plan.padded(y, self._output_margins(), like)

    def _output_margins(self) -> list[tuple[int, int]]:
        margins = []
        for slide in self:
            phases = [phase for phase in slide.phases() if phase.taps]
            ends = [(p.first, p.first + p.length + (len(p.taps) - 1) * p.step) for p in phases]
            low, high = zip((0, slide.outputs), *ends, strict=True)
            margins.append((-min(low), max(high) - slide.outputs))
        return margins

    def transposed(
        self, total: Callable[..., Tensor], by_output: Sequence[Tensor], by_tap: Tensor, result: Tensor
    ) -> Tensor:
        """For each input, a sum over the (output, tap) pairs that see it: the backward pass of `of`.

        total(*outputs, taps, like) is given the padded `by_output` as (..., *inputs, *taps) and `by_tap`
        cut to match, and sums over the taps. Taking one remainder by the stride at a time wastes no work.
        """
        befores = [before for before, _ in self._output_margins()]
        for phases in product(*(slide.phases() for slide in self)):
            target = result[(..., *(phase.inputs for phase in phases))]
            if not all(phase.taps for phase in phases):
                result.plan.assign((target, 0))
                continue
            walks = [
                (before + p.first, (p.length, 1), (len(p.taps), p.step))
                for before, p in zip(befores, phases, strict=True)
            ]
            taps = by_tap
            for axis, phase in enumerate(phases, by_tap.ndim - len(self)):
                taps = taps.sampled(axis, phase.taps.start, (len(phase.taps), phase.taps.step))
            part = total(*(_sliding(y, walks) for y in by_output), taps, target).reshape(target.shape)
            if target.shape == result.shape:
                return part
            result.plan.assign((target, part))
        return result


def _sliding(x: Tensor, walks: Sequence[tuple[int, tuple[int, int], tuple[int, int]]]) -> Tensor:
    lead = x.ndim - len(walks)
    for index, (start, *steps) in enumerate(walks):
        x = x.sampled(lead + 2 * index, start, *steps)
    return x.transpose(*range(lead), *range(lead, x.ndim, 2), *range(lead + 1, x.ndim, 2))
