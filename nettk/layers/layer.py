"""What every layer is: options, parameters with dlib's four multipliers, and a forward and backward pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from itertools import product
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np

from solvers import Parameter
from solvers.kernels import Array, Backend, Tensor
from solvers.kernels.backend import is_on_gpu
from solvers.kernels.view import Shape
from solvers.options import Configurable, NonNegative, checked, must_be
from solvers.regularizers import Regularizer, Regularizers

from .initializers import Init

if TYPE_CHECKING:
    from .passes import Pass

Backward = Callable[[Tensor], Tensor]
Traced = tuple[Tensor, Backward]

TUNABLE = ("lr_mult", "wd_mult", "bias_lr_mult", "bias_wd_mult", "regularizers")
Name = Annotated[
    str,
    must_be(
        "printable text without any of . / * ? [ ]",
        lambda name: bool(name) and name.isprintable() and not set(name) & set("./*?[]"),
    ),
]


class Channels(tuple[int, ...]):
    """The shape of a sample that is known to have channels first, such as a convolution's output."""


def has_channels(shape: Shape) -> bool:
    return len(shape) > 2 or isinstance(shape, Channels)


def is_bias(name: str) -> bool:
    return name.endswith("bias")


class Declaration(NamedTuple):
    shape: Shape
    init: Any
    order: tuple[int, ...] | None  # of the axes in memory, outermost first
    statistic: bool = False


class LayerParameter(Parameter):
    """A parameter that shows its layer's multipliers."""

    def __init__(self, layer: Layer, is_bias: bool, value: Array, backend: Backend) -> None:
        self._layer, self._is_bias = layer, is_bias
        self._hold(value, backend)

    @property
    def lr_mult(self) -> float:  # type: ignore[override]
        return self._layer.lr_mult * (self._layer.bias_lr_mult if self._is_bias else 1)

    @property
    def wd_mult(self) -> float:  # type: ignore[override]
        return self._layer.wd_mult * (self._layer.bias_wd_mult if self._is_bias else 1)

    @property
    def regularizers(self) -> tuple[Regularizer, ...]:  # type: ignore[override]
        return () if self._is_bias else self._layer.regularizers  # type: ignore[return-value]

    @property
    def _is_trained(self) -> bool:
        return self.lr_mult != 0 and not self._layer._frozen

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TUNABLE:
            raise AttributeError(f"a layer's parameter only shows its {name}; set it on the layer")
        super().__setattr__(name, value)


class Layer(Configurable):
    """To write a layer, declare its options as annotated attributes, and define `build` and `forward`.

    The weight's rate and decay are the solver's times `lr_mult` and `wd_mult`. A parameter whose name ends
    in "bias" multiplies those further by `bias_lr_mult` and `bias_wd_mult`, and has no regularizers.
    """

    _: KW_ONLY
    name: Name | None = None
    lr_mult: NonNegative = 1.0
    wd_mult: NonNegative = 1.0
    bias_lr_mult: NonNegative = 1.0
    bias_wd_mult: NonNegative = 0.0
    regularizers: Regularizers = ()
    init: Init | None = None

    _adjustable: ClassVar[tuple[str, ...]] = ()  # further options that may be set at any time
    _takes_indices: ClassVar[bool] = False

    _path = ""  # set once it belongs to a net
    _frozen = False

    def __init__(self, *args: Any, **options: Any) -> None:
        self._declared: dict[str, Declaration] = {}
        self._params: dict[str, LayerParameter] = {}
        self._buffers: dict[str, Array] = {}
        self._staged: dict[str, Array] = {}  # the buffers as they will be if the step is found to be finite
        super().__init__(*args, **options)

    @property
    def params(self) -> MappingProxyType[str, LayerParameter]:
        """The parameters by name, in PyTorch's shapes."""
        return MappingProxyType(self._params)

    @property
    def buffers(self) -> MappingProxyType[str, Array]:
        """The statistics that are saved but not trained."""
        return MappingProxyType(self._buffers)

    @property
    def frozen(self) -> bool:
        """A container is frozen if it holds parameters, and all of them are."""
        holders = [layer for layer in self._inside() if layer._params]
        return all(layer._frozen for layer in holders) if holders else self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        raise AttributeError("use net.freeze(selector) and net.unfreeze(selector)")

    def _inside(self) -> Iterator[Layer]:
        """The layer, and all that it holds."""
        yield self

    def build(self, shape: Shape) -> Shape:
        """Given the shape of one sample, declare any parameters with `add_param`, and return the output's."""
        return shape

    def add_param(self, name: str, shape: Shape, init: Any = "pytorch") -> None:
        """Declare a parameter. `init` is a number, or anything that the `init` option takes."""
        if not (isinstance(name, str) and name.isidentifier()) or name in ("x", "training", "rng"):
            raise ValueError(
                f"a parameter's name must be an identifier other than x, training and rng, not {name!r}"
            )
        shape = checked(
            f"the shape of {name}", tuple[int, ...], (shape,) if isinstance(shape, int) else shape
        )
        self._declared[name] = Declaration(shape, checked("init", float | Init, init), None)

    def forward(self, x: Array, **params: Any) -> tuple[Array, Callable[[Array], Any]]:
        """Return the batch's outputs, and a function from their gradient to the gradients of the inputs.

        Each parameter's array comes as a keyword argument, and the function returns the gradient of x and
        then theirs, in the order declared. Name `training` (a bool) or `rng` (a seeded NumPy generator)
        as arguments to be given those too. The arrays are CuPy's on a GPU.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, ...)")

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        """Add the layer to a plan. Built-in layers do so with kernels; this calls `forward` between them."""
        wanted, latest = inspect.signature(self.forward).parameters, {}
        where, output_shape = f"layer {self._path!r}", (len(x), *self.build(x.shape[1:]))

        def forward(x: Array, key: Array, y: Array) -> None:
            extras: dict[str, Any] = {"training": run.training} if "training" in wanted else {}
            if "rng" in wanted:
                rng = np.random.default_rng(int(key))
                extras["rng"] = _Uploading(rng, run.plan.backend) if is_on_gpu(x) else rng
            result = self.forward(x, **{name: p.value for name, p in self._params.items()}, **extras)
            if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
                raise TypeError(f"{where}: forward must return the outputs and a backward function")
            fill(y, result[0], f"{where}: the output", run.plan.backend)
            latest["backward"] = result[1]

        def backward(dy: Array, x: Array, y: Array, *gradients: Array) -> None:
            results = latest["backward"](dy)
            results = results if isinstance(results, tuple | list) else (results,)
            if len(results) != len(gradients):
                raise TypeError(
                    f"{where}: backward must return the gradients of {', '.join(['x', *self._params])}"
                )
            for name, target, result in zip(["x", *self._params], gradients, results, strict=True):
                fill(target, result, f"{where}: the gradient of {name}", run.plan.backend)

        kept = x.copy().moved_to(run.plan.empty(x.shape))  # its own, to change or to look at again
        (y,) = run.plan.call(forward, [kept, run.key(self)], [output_shape])

        def trace_backward(dy: Tensor) -> Tensor:
            shapes = [x.shape, *(p.value.shape for p in self._params.values())]
            dy = dy.copy().moved_to(run.plan.empty(dy.shape))
            dx, *gradients = run.plan.call(backward, [dy, kept, y], shapes)
            for parameter, gradient in zip(self._params.values(), gradients, strict=True):
                run.add_gradient(parameter, gradient)
            return dx

        for parameter in self._params.values():
            run.read(parameter)
        return y, trace_backward

    def _is_editable(self, name: str) -> bool:
        return name in TUNABLE or name in self._adjustable or not self._path

    def _check(self) -> None:
        weights = [parameter for parameter in self._params.values() if not parameter._is_bias]
        for weight, regularizer in product(weights, self.regularizers):
            regularizer._check_fits(weight.value.shape)

    def _values(self) -> dict[str, Any]:
        values = super()._values()
        if self._path and not isinstance(values.get("init"), str | None):
            values["init"] = "given"  # its work is done, and a function could not be saved
        return values

    def _traced_options(self) -> list[Any]:
        """Those that plans have built in, in a form that can be compared."""
        values = (x for name, x in self._values().items() if name not in TUNABLE)
        return [x.tobytes() if isinstance(x, np.ndarray) else x for x in values]

    def clone(self, **changes: Any) -> Self:
        """A fresh layer with the same options, but for those changed."""
        return type(self)(**(super()._values() | changes))


class Plain(Layer):
    """A layer without parameters."""

    _without = (*TUNABLE, "init")


class _Uploading:
    """A generator whose arrays go to the device, so that a user's layer draws the same numbers on any."""

    def __init__(self, rng: np.random.Generator, backend: Backend) -> None:
        self._rng, self._backend = rng, backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def draw(*args: Any, **options: Any) -> Any:
            drawn = getattr(self._rng, name)(*args, **options)
            return self._backend.upload(drawn) if isinstance(drawn, np.ndarray) else drawn

        return draw


def fill(target: Array, result: Any, what: str, backend: Backend) -> None:
    """Copy what a user's code returned, which must never be broadcast."""
    if getattr(result, "shape", None) != target.shape:
        raise ValueError(f"{what} has shape {getattr(result, 'shape', None)}, but must have {target.shape}")
    backend.write(target, result)
