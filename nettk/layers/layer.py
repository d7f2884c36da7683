"""What every layer is: options, parameters with dlib's four multipliers, and a forward and backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY
from itertools import count
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from solvers.checks import MustBe, NonNegative, checked, warn
from solvers.compiler import Array, Backend, Plan, Tensor, backend_for
from solvers.compiler.autodiff import Variable, ancestors, gradients
from solvers.compiler.view import Shape
from solvers.options import Configurable, Edits, attributes_of, encoded, with_attributes
from solvers.registry import is_built_in, overrides
from solvers.regularizers import Regularizers, check_fit

from .axes import FeaturesLast, Several, each, marked_like, members, sample_shape, shaped_like
from .eager import Eager
from .initializers import Init
from .parameters import Bias as Bias  # where older pickles look for it
from .parameters import Declaration, LayerParameter, follow_layer, is_bias
from .passes import Pass, Random
from .traceable import TUNABLE, Traceable, arguments_of, noting_lost_state

Backward = Callable[[Tensor], Any]  # to the gradient of x, which is a tuple if x is
Traced = tuple[Tensor, Backward]


def _is_name(text: str) -> bool:
    return bool(text) and text.isprintable() and not set(text) & set("./*?[]")


Name = Annotated[str, MustBe("printable text without any of . / * ? [ ]", _is_name)]


class Layer(Traceable, Configurable):
    """To write a layer, declare its options as annotated attributes, and define `function` and perhaps `build`.

    `function(self, x, ...)` returns a batch's outputs, in NumPy that is traced, differentiated and compiled.
    It takes each parameter by name, and may also name `training`, `rng` and `mask`. For what cannot be
    traced, define `forward` instead. After `From(a, b)`, x is a tuple, and so is the shape that `build` gets.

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
    _built_for: Shape | None = None

    def _begin(self, args: Sequence[Any]) -> None:
        cls = type(self)
        base = next(base for base in cls.__mro__ if is_built_in(base))
        is_compiled = cls._trace is not Layer._trace or hasattr(base, "function")
        if overrides(cls, "forward") and is_compiled and not overrides(cls, "function"):
            raise TypeError(
                f"{cls.__name__}.forward would never be called, since {base.__name__} runs as compiled kernels; "
                "subclass nt.Layer instead"
            )
        self._declared: dict[str, Declaration] = {}
        self._params: dict[str, LayerParameter] = {}
        self._buffers: dict[str, Array] = {}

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

    def build(self, shape: Shape) -> Shape:
        """Given the shape of one sample, declare any parameters with `add_param`, and return the output's.

        A layer with a `function` may return nothing.
        """
        return shape

    def add_param(self, name: str, shape: Shape, init: Any = "pytorch") -> None:
        """Declare a parameter. `init` is a number, or anything that the `init` option takes."""
        if not (isinstance(name, str) and name.isidentifier()) or name in ("x", "training", "rng"):
            raise ValueError(
                f"a parameter's name must be an identifier other than x, training and rng, not {name!r}"
            )
        sizes = (shape,) if isinstance(shape, int | np.integer) else shape
        shape = checked(f"the shape of {name}", tuple[int, ...], sizes)
        # A traced `init` is a float option, in a stand-in whose values are long since set.
        is_traced = isinstance(init, Variable)
        self._declared[name] = Declaration(shape, init if is_traced else checked("init", float | Init, init))

    def forward(self, x: Array, **params: Any) -> tuple[Array, Callable[[Array], Any]]:
        """Return the batch's outputs, and a function from their gradient to the gradients of the inputs.

        Each parameter's array comes as a keyword argument, and the function returns the gradient of x and
        then theirs, in the order declared. Name `training` (a bool) or `rng` (a seeded NumPy generator)
        as arguments to be given those too. The arrays are CuPy's on a GPU.
        """
        if type(self)._trace is not Layer._trace or self._has_function:
            raise TypeError(
                f"{type(self).__name__} runs as compiled kernels, and has no forward; call a Net of it"
            )
        raise NotImplementedError(f"{type(self).__name__} must define function(self, x, ...) or forward")

    @property
    def _is_derived(self) -> bool:
        """Whether its backward pass is derived from its `function`."""
        return self._has_function

    def _apply(self, x: Any, params: Mapping[str, Variable], run: Pass) -> Variable:
        """Trace `function` on a batch."""
        named = [name for name in arguments_of(self.function)[1:] if name not in params]  # type: ignore[attr-defined]
        key, first = run.key(self._path) if "rng" in named else None, members(x)[0]

        def use(layer: Any) -> Any:
            if overrides(type(self), "build"):
                layer._rebuild(sample_shape(x), params)
            mask = None if run.mask is None else Variable(run.mask)
            extras = {"training": run.training, "rng": Random(run, key, len(first)), "mask": mask}
            given: dict[str, Any] = {name: value.copy() for name, value in params.items()}
            given |= {name: extras[name] for name in named if name in extras}
            with noting_lost_state(layer):
                return layer.function(each(Variable.copy, x), **given)

        y = self._traced(run.plan, use)
        if y.shape[:1] != first.shape[:1]:
            raise ValueError(
                f"{type(self).__name__}.function gives shape {y.shape} for a batch of shape {first.shape}; "
                "its first axis must stay the batch's"
            )
        return y

    def _rebuild(self, shape: Shape, params: Mapping[str, Variable]) -> None:
        """What a user's `build` works out must suit the present sizes and options."""
        self._declared = {}
        self.build(shape)
        for name, parameter in params.items():
            if (needed := self._declared[name].shape) != parameter.shape:
                raise ValueError(
                    f"layer {self._path!r} has a {name} of {parameter.shape}, but now needs {needed}"
                )

    def _trace_derived(self, x: Any, run: Pass) -> Traced:
        batch = each(lambda part: Variable.input(part, run.needs_gradient), x)
        params = {name: Variable.input(run.read(p), p in run.wanted) for name, p in self._params.items()}
        y, inputs = self._apply(batch, params, run), [*members(batch), *params.values()]
        return y.tensor, lambda dy: self._handed_over(gradients(y, dy, inputs), x, run)

    def _handed_over(self, found: Sequence[Tensor], x: Any, run: Pass) -> Any:
        """Of the gradients of x and then of the parameters, the pass takes the latter. Returns that of x."""
        inputs = len(members(x))
        for parameter, gradient in zip(self._params.values(), found[inputs:], strict=True):
            run.add_gradient(parameter, gradient)
        return shaped_like(x, found)

    def _trace(self, x: Any, run: Pass) -> Traced:
        """Add the layer to a plan. Built-in layers do so with kernels; this calls `forward` between them."""
        shape = sample_shape(x)

        def prepare() -> None:
            if self._built_for != shape:  # what its `build` works out must suit these sizes
                self._build(shape)

        call = Eager(self._path, prepare, self.forward, arguments_of(self.forward), self._params)
        y, backward = call.trace(x, self._build(shape), run)
        return y, lambda dy: self._handed_over(backward(dy), x, run)

    def _meet(self, shape: Shape) -> None:
        """Before each use is traced, it is shown the wiring's shape, whose class tells what a batch's cannot."""

    def _forget_shapes(self) -> None:
        """Its net is about to be wired anew, so it drops whatever it has concluded from the shapes that it met."""

    def _build(self, shape: Shape) -> Shape:
        self._built_for = shape
        return self.build(shape)

    # Options

    def _is_editable(self, name: str) -> bool:
        return name in (*TUNABLE, *self._adjustable, *self._float_options()) or not self._path

    def _check(self) -> None:
        for name, parameter in self._params.items():
            check_fit(() if is_bias(name) else self.regularizers, parameter.value.shape)
        for parameter in self._params.values():
            follow_layer(parameter, self, self._frozen)

    def _values(self) -> dict[str, Any]:
        values = super()._values()
        if self._path and not isinstance(values.get("init"), str | None):
            values["init"] = "given"  # its work is done, and a function could not be saved
        return values

    def clone(self, **changes: Any) -> Self:
        """A fresh layer with the same options, but for those changed."""
        return with_attributes(type(self)(**(super()._values() | changes)), attributes_of(self))

    def __copy__(self) -> Self:
        """It shares the arrays, but not the parameters that hold them, since those follow its multipliers."""
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__(), _params={name: copy(x) for name, x in self._params.items()})
        return twin

    # What its net does to it

    def _inside(self) -> Iterator[Layer]:
        """The layer, and all that it holds."""
        yield self

    def _declare(self, shape: Shape) -> tuple[Shape, dict[str, Declaration]]:
        """The shape of its output for such a sample, and the arrays that it would need."""
        self._declared = {}
        output = self._build(shape)
        declared, self._declared = self._declared, {}
        if is_built_in(type(self)):
            return output, declared
        if self._is_derived:
            traced = self._try_out(shape, declared)
            if output is not None and overrides(type(self), "build") and tuple(output) != traced:
                raise ValueError(f"its build returns {tuple(output)}, but its function gives {traced}")
            output = output if output == traced else traced
        if isinstance(shape, FeaturesLast) and type(output) is tuple and len(output) == len(shape):
            keeps_axes = output[:-1] == shape[:-1] or output[-1] == shape[-1]
            output = marked_like(shape, output) if keeps_axes else output
        return output, declared

    def _try_out(self, shape: Shape, declared: Mapping[str, Declaration]) -> Shape:
        """Trace `function` with no data, so that its faults come up early. This gives its output's shape."""
        inputs = shape if isinstance(shape, Several) else [shape]
        size = next(n for n in count(3) if not any(n in x for x in inputs))  # so that it is no other axis's
        batch = Several((size, *x) for x in inputs) if inputs is shape else (size, *shape)
        shapes, unused = {name: each.shape for name, each in declared.items()}, list(declared)
        results = []
        for training in (True, False):
            _, params, y = trace_alone(self, batch, shapes, training)
            unused = [name for name in unused if params[name] not in set(ancestors([y]))]
            results.append(y)
        if not (self._path or self._is_repeatable(results, batch, shapes)):
            warn(
                f"{type(self).__name__} differs from call to call, but is traced once for each shape and "
                "replayed; name `rng` in its function for noise, and give a seed to what `build` draws"
            )
        if unused:
            raise ValueError(
                f"its function never uses the parameter {unused[0]!r}; use it, or do not declare it"
            )
        return y.shape[1:]

    def _is_repeatable(self, results: list[Variable], batch: Shape, shapes: Mapping[str, Shape]) -> bool:
        """Whether `function` seems to compute the same at each call, given its results in the two modes.

        A user's `build` is not called again for this, as that would move on any generator that it draws from.
        """
        if not overrides(type(self), "build"):
            results = [trace_alone(self, batch, shapes, training=True)[2] for _ in results]
        elif self._floats_are_built_in or {"training", "rng"} & {*arguments_of(self.function)}:  # type: ignore[attr-defined]
            return True
        first, second = (y.tensor.stored_anew().plan.fingerprint() for y in results)
        return first == second

    def _attach(
        self, path: str, declared: Mapping[str, Declaration], arrays: Mapping[str, Array], backend: Backend
    ) -> None:
        """Join a net at this path, with an array for each declaration."""
        for name, array in arrays.items():
            if declared[name].statistic:
                self._buffers[name] = array
            else:
                self._params[name] = LayerParameter(name, declared[name], array, backend)
        self.name = path.rpartition(".")[2]  # fixed, so that replacing a layer renames no other
        self._path = path

    def _freeze(self, frozen: bool) -> None:
        self._frozen = frozen
        self._check()
        Edits.count += 1

    def _can_stand_for(self, other: Layer) -> bool:
        """Whether it differs from the other only in what `_follow` copies."""

        def outline(layer: Layer) -> object:
            fixed = {name: x for name, x in layer._values().items() if not layer._is_editable(name)}
            return type(layer), encoded(fixed), {name: x.shape for name, x in arrays_of(layer).items()}

        return outline(self) == outline(other)

    def _follow(self, other: Layer, backend: Backend) -> None:
        """Take the values and the editable options of a layer that it can stand for."""
        for name, array in arrays_of(self).items():
            backend.write(array, arrays_of(other)[name])
        vars(self).update({name: x for name, x in other._values().items() if self._is_editable(name)})
        with_attributes(self, attributes_of(other))._freeze(other._frozen)
        self._upload_floats()


class Plain(Layer):
    """A layer without parameters."""

    lr_mult: ClassVar[float]  # type: ignore[misc]
    wd_mult: ClassVar[float]  # type: ignore[misc]
    bias_lr_mult: ClassVar[float]  # type: ignore[misc]
    bias_wd_mult: ClassVar[float]  # type: ignore[misc]
    regularizers: ClassVar[tuple[()]]  # type: ignore[misc]
    init: ClassVar[None]  # type: ignore[misc]


def path_of(layer: Layer) -> str:
    """Empty until it belongs to a net."""
    return layer._path


def inside(*layers: Layer) -> list[Layer]:
    """These layers, and all that they hold."""
    return [inner for layer in layers for inner in layer._inside()]


def arrays_of(layer: Layer) -> dict[str, Array]:
    """Its parameters' values and its statistics, on the device."""
    return {name: parameter.value for name, parameter in layer._params.items()} | layer._buffers


def move(layers: Sequence[Layer], backend: Backend) -> None:
    """Take the layers to another device. All is copied before anything is changed, in case memory runs out."""
    parameters = [parameter for layer in layers for parameter in layer._params.values()]
    copies = [(backend.copy_of(parameter.value), backend.copy_of(parameter.grad)) for parameter in parameters]
    buffers = [{name: backend.copy_of(x) for name, x in layer._buffers.items()} for layer in layers]
    for parameter, (value, grad) in zip(parameters, copies, strict=True):
        parameter._hold(value, backend, grad)
    for layer, moved in zip(layers, buffers, strict=True):
        layer._buffers.update(moved)


def trace_alone(
    layer: Layer, shape: Shape, shapes: Mapping[str, Shape], training: bool = False
) -> tuple[Any, dict[str, Variable], Variable]:
    """The layer's `function` with no data: a batch of this shape or several, parameters of those, and the result."""
    plan = Plan(backend_for("numpy"), np.float32)

    def empty(shape: Shape) -> Variable:
        return Variable(plan.empty(shape))

    x = tuple(map(empty, shape)) if isinstance(shape, Several) else empty(shape)
    params = {name: empty(each) for name, each in shapes.items()}
    return x, params, layer._apply(x, params, Pass(plan, training))


def with_random_arrays(layer: Layer, shape: Shape, rng: np.random.Generator) -> Layer:
    """A layer like this one, for NumPy in float64, in which no weight of 0 hides what it does."""
    if not arrays_of(layer):
        return layer
    _, declared = (twin := layer.clone())._declare(shape)
    arrays = {
        name: np.ones(x.shape) if x.statistic else rng.standard_normal(x.shape) / max((1, *x.shape)) ** 0.5
        for name, x in declared.items()
    }
    twin._attach(layer._path, declared, arrays, backend_for("numpy"))
    return twin


def trace_layer(layer: Layer, x: Any, run: Pass) -> Traced:
    """Add one layer to the pass's plan. x is a batch, or a tuple of them."""
    if not layer._takes_indices:
        x = each(lambda part: part.astype(run.plan.dtype, copy=False), x)
    return (layer._trace_derived if layer._is_derived else layer._trace)(x, run)
