from math import pi, sqrt
from typing import Any

import numpy as np

from solvers.compiler import Plan, Tensor, backend_for
from solvers.compiler.autodiff import Variable, erf, sigmoid, softmax

from .axes import has_channels
from .layer import Layer, Plain, Shape, Traced
from .passes import Pass


class Activation(Plain):
    """A function of each number alone. It is plain NumPy, traced and fused with its neighbours."""

    _is_copied = _has_function = True

    def function(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define function(self, x)")

    def derivative(self, x: Any, y: Any) -> Any:
        """The slope at x, where the function's value is y. If it is left out, it is derived."""
        raise NotImplementedError(f"{type(self).__name__} has no derivative of its own")

    @property
    def _is_derived(self) -> bool:
        """A derivative belongs to the function beside it, but may stand in for a subclass's that has no slope."""
        cls = type(self)
        if cls.derivative is Activation.derivative:
            return True
        writer, deriver = (next(x for x in cls.__mro__ if k in vars(x)) for k in ("function", "derivative"))
        return writer is not deriver and "function" in vars(deriver) and self._has_slope()

    def _has_slope(self) -> bool:
        """False for a function of steps alone, such as one that rounds."""
        plan = Plan(backend_for("numpy"), np.float32)
        x = Variable.input(plan.empty((2, 3)), needs_gradient=True)
        return self._apply(x, {}, Pass(plan, training=True)).needs_gradient

    def _is_editable(self, name: str) -> bool:
        return name != "name" or not self._path

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        def slope(layer: Activation) -> Any:
            return layer.derivative(Variable(x.copy()), Variable(y.copy()))

        y = self._apply(Variable(x.copy()), {}, run).tensor
        return y, lambda dy: dy * self._traced(run.plan, slope).tensor


class ReLU(Activation):
    """max(x, 0). A NaN is passed on."""

    def function(self, x: Any) -> Any:
        return np.maximum(x, 0)

    def derivative(self, x: Any, y: Any) -> Any:
        return y > 0


class LeakyReLU(Activation):
    """x where it is positive, and slope·x elsewhere."""

    slope: float = 0.01

    def function(self, x: Any) -> Any:
        return np.where(x > 0, x, self.slope * x)

    def derivative(self, x: Any, y: Any) -> Any:
        return np.where(x > 0, 1, self.slope)


class ELU(Activation):
    """x where it is positive, and eˣ − 1 elsewhere."""

    def function(self, x: Any) -> Any:
        return np.where(x > 0, x, np.expm1(x))

    def derivative(self, x: Any, y: Any) -> Any:
        return np.where(x > 0, 1, np.exp(x))


class GELU(Activation):
    """x·Φ(x), with the exact normal distribution."""

    def function(self, x: Any) -> Any:
        return x * (0.5 + 0.5 * erf(x * sqrt(0.5)))

    def derivative(self, x: Any, y: Any) -> Any:
        return np.where(abs(x) < 1e-20, 0.5, y / x) + x * np.exp(-0.5 * x * x) * (1 / sqrt(2 * pi))


class SiLU(Activation):
    """x·sigmoid(x)."""

    def function(self, x: Any) -> Any:
        return x * sigmoid(x)

    def derivative(self, x: Any, y: Any) -> Any:
        return sigmoid(x) * (1 + x * (1 - sigmoid(x)))


class Sigmoid(Activation):
    """1/(1 + e⁻ˣ)."""

    def function(self, x: Any) -> Any:
        return sigmoid(x)

    def derivative(self, x: Any, y: Any) -> Any:
        return y * (1 - y)


class Tanh(Activation):
    """The hyperbolic tangent."""

    def function(self, x: Any) -> Any:
        return np.tanh(x)

    def derivative(self, x: Any, y: Any) -> Any:
        return 1 - y * y


class PReLU(Layer):
    """A leaky ReLU whose one slope, the weight, is learnt. It starts at 0.25."""

    def build(self, shape: Shape) -> Shape:
        self.add_param("weight", (1,), 0.25)
        return shape

    def function(self, x: Any, weight: Any) -> Any:
        return np.where(x > 0, x, weight * x)


class Softmax(Plain):
    """eˣ/Σeˣ, over a convolution's channels or the first of three or more axes, and otherwise over the last."""

    _axis = 0  # of the use that is being traced
    _built_axis = -1  # for a user's code that calls `build` and `function` itself

    def build(self, shape: Shape) -> Shape:
        self._built_axis = _softmax_axis(shape)
        return shape

    def _meet(self, shape: Shape) -> None:
        self._axis = _softmax_axis(shape)

    def function(self, x: Any) -> Any:
        return softmax(x, self._axis or self._built_axis)


def _softmax_axis(shape: Shape) -> int:
    return 1 if has_channels(shape) else -1
