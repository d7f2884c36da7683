from collections.abc import Sequence
from math import prod
from typing import Any, Literal

from solvers.checks import Count, warn
from solvers.compiler import Tensor
from solvers.compiler.kernel import FLOAT32

from .axes import Channels
from .correlation import Correlation
from .dense import Affine
from .layer import Shape, Traced
from .passes import Pass
from .strips import Strips
from .windows import Margins, Sizes, Slide, Sliding, Windows, per_axis
from .winograd import Tiles

PLANNING = 10**5  # vector multiply-adds that a method must save, for its further kernels to plan and compile


def _cheapest(conv: Correlation, weight: Tensor) -> Correlation | Strips | Tiles:
    """Winograd's method in the form that costs the least, or else the direct one."""
    if conv.groups > 1 or conv.plan.backend.lanes == 1 or weight.dtype != FLOAT32:
        return conv  # the costs are a vector processor's, and float64 is asked for to be exact
    direct = conv.batch * conv.ins * conv.outs * prod(slide.terms for slide in conv.windows)
    costs = {(kind, side): cost for kind in (Strips, Tiles) for side, cost in kind.costs(conv).items()}
    if not costs or (direct - min(costs.values())) / conv.filled_lanes < PLANNING:
        return conv
    kind, side = min(costs, key=costs.__getitem__)
    return kind(conv, weight, side)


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


class Conv(Sliding, _Convolution):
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
        padding = 0 if self.padding == "valid" else self.padding
        return Windows.over(shape, self.size, self.stride, padding, self.dilation)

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
        passes_down, weight = run.needs_gradient, run.read(self.params["weight"])
        direct = Correlation.suited_to(x, self._windows(x.shape[1:]), weight, self.groups, passes_down)
        # Winograd's method lets a little rounding through from positions that an output must not see.
        is_exact = self.padding == "causal" or run.mask is not None
        conv = direct if is_exact else _cheapest(direct, weight)
        patches = conv.patches(x)
        y, bias_backward = self._biased(conv.forward(patches), run)

        def backward(dy: Tensor) -> Tensor:
            padded = conv.pad(dy, passes_down)
            dx, gradient = conv.gradients(patches, bias_backward(dy), padded, passes_down)
            run.add_gradient(self.params["weight"], gradient)
            return run.plan.full(x.shape, 0) if dx is None else dx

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
        names, slides = ("size", "stride", "padding", "output_padding"), []
        options = [per_axis(name, getattr(self, name), shape) for name in names]
        for length, size, stride, padding, extra in zip(shape[1:], *options, strict=True):
            if extra >= stride:
                raise ValueError(f"its output_padding ({extra}) must be smaller than its stride ({stride})")
            outputs = (length - 1) * stride - 2 * padding + size + extra
            slides.append(Slide(outputs, size, stride, 1, padding, padding))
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
        conv = Correlation.suited_to(x, self._windows(x.shape[1:]), run.read(weight), 1, both_ways=True)
        y, bias_backward = self._biased(conv.backward(conv.pad(x)), run)

        def backward(dy: Tensor) -> Tensor:
            patches = conv.patches(dy)
            bias_backward(dy)
            run.add_gradient(weight, conv.weight_gradient(patches, x))
            return conv.forward(patches)

        return y, backward
