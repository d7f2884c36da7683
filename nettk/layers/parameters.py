"""A layer's parameters: as it asks for them, and as it holds them."""

from typing import Any, NamedTuple

from solvers import Parameter
from solvers.compiler import Array, Backend
from solvers.compiler.view import Shape

from .traceable import TUNABLE


class Bias(str):
    """The name of a parameter that is a bias although it does not end so."""


def is_bias(name: str) -> bool:
    return name.endswith("bias") or isinstance(name, Bias)


class Declaration(NamedTuple):
    """A parameter or a statistic that a layer asks for, before it has any memory."""

    shape: Shape
    init: Any
    order: tuple[int, ...] | None = None  # of the axes in memory, outermost first
    statistic: bool = False
    unit_axis: int | None = None  # along which a weight's output units lie, for counting the dead ones
    lazy_axis: int | None = None  # along which a lazy weight has the features that a batch may leave out


class LayerParameter(Parameter):
    """A parameter whose multipliers its layer sets. It holds no layer, so that a dropped net is freed at once."""

    def __init__(self, name: str, declared: Declaration, value: Array, backend: Backend) -> None:
        self._is_bias, self._frozen = is_bias(name), False
        self._axes = declared.unit_axis, declared.lazy_axis
        self._hold(value, backend)

    def __getattr__(self, name: str) -> Any:
        if layer := vars(self).pop("_layer", None):  # as 0.1.0 pickled it
            follow_layer(self, layer, vars(layer).get("_frozen", False))
        return object.__getattribute__(self, name)

    @property
    def is_trained(self) -> bool:
        return self.lr_mult != 0 and not self._frozen

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TUNABLE:
            raise AttributeError(f"a layer's parameter only shows its {name}; set it on the layer")
        super().__setattr__(name, value)


def follow_layer(parameter: LayerParameter, layer: Any, frozen: bool) -> None:
    """Give a parameter the multipliers and regularizers that its layer has now."""
    lr_mult, wd_mult = (layer.bias_lr_mult, layer.bias_wd_mult) if parameter._is_bias else (1, 1)
    vars(parameter).update(lr_mult=layer.lr_mult * lr_mult, wd_mult=layer.wd_mult * wd_mult)
    vars(parameter).update(regularizers=() if parameter._is_bias else layer.regularizers, _frozen=frozen)


def unit_axis(parameter: LayerParameter) -> int | None:
    return parameter._axes[0]


def lazy_axis(parameter: Parameter) -> int | None:
    """None unless a trainer is to update only the features that a batch touches."""
    return parameter._axes[1] if isinstance(parameter, LayerParameter) else None
