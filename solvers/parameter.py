"""An array to be trained, with its gradient and its own multipliers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .checks import NonNegative, checked
from .compiler import Array, Backend, backend_for, backend_of
from .compiler.backend import is_on_gpu, to_host
from .options import Edits
from .regularizers import Regularizer, Regularizers, check_fit


class Parameter:
    """Wraps a float32 or float64 NumPy or CuPy array, which solvers update in place.

    Its rate is `solver.lr * lr_scale * lr_mult` and its decay is `solver.weight_decay * wd_mult`.
    With `lr_mult == 0` it is skipped whole: no decay, and no change to the solver's state.
    """

    lr_mult: float
    wd_mult: float
    regularizers: tuple[Regularizer, ...]

    def __init__(
        self,
        value: Array,
        *,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        regularizers: Sequence[Regularizer] = (),
    ) -> None:
        if not (isinstance(value, np.ndarray) or is_on_gpu(value)):
            raise TypeError(
                f"a Parameter updates a NumPy or CuPy array in place, not a {type(value).__name__}"
            )
        if value.dtype not in (np.float32, np.float64):
            raise TypeError(
                f"a Parameter must be float32 or float64, not {value.dtype}; use .astype(np.float32)"
            )
        repeats = any(size > 1 and not step for size, step in zip(value.shape, value.strides, strict=True))
        is_writable = is_on_gpu(value) or (value.flags.writeable and value.flags.aligned)
        if repeats or not (value.size and is_writable):
            raise ValueError("a Parameter's array must be writable, aligned and not empty; give it a .copy()")
        self._hold(value, backend_of(value))
        self.lr_mult, self.wd_mult, self.regularizers = lr_mult, wd_mult, regularizers  # type: ignore[assignment]

    def _hold(self, value: Array, backend: Backend, grad: Array = None) -> None:
        self._value, self._device = value, backend.name
        self._grad = backend.zeros_like(value) if grad is None else grad
        Edits.count += 1

    @property
    def device(self) -> str:
        """Where its updates run, such as "cpu" or "cuda:0"."""
        return self._device

    @property
    def is_trained(self) -> bool:
        """Whether solvers update it."""
        return self.lr_mult != 0

    @property
    def value(self) -> Array:
        """The array itself. Assigning copies into it."""
        return self._value

    @value.setter
    def value(self, values: Any) -> None:
        self._copy_into(self._value, values, "value")

    @property
    def grad(self) -> Array:
        """The gradient, of the same shape. Assigning copies into it."""
        return self._grad

    @grad.setter
    def grad(self, values: Any) -> None:
        self._copy_into(self._grad, values, "gradient")

    def _copy_into(self, target: Array, values: Any, what: str) -> None:
        if values is target:  # as after `parameter.grad += g`
            return
        values = values if is_on_gpu(values) else to_host(values)
        if values.dtype.kind not in "biuf":
            raise TypeError(f"a {what} must be real numbers, not {values.dtype}")
        if values.shape != target.shape and values.ndim:
            raise ValueError(f"the {what} has shape {values.shape}, but the parameter has {target.shape}")
        values = values if values.ndim else np.broadcast_to(values.item(), target.shape)
        backend_for(self._device).write(target, values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lr_mult", "wd_mult"):
            value = checked(name, NonNegative, value)
        elif name == "regularizers":
            value = checked(name, Regularizers, value)
            check_fit(value, self._value.shape)
        elif not (name.startswith("_") or name in ("value", "grad")):
            raise AttributeError(
                f"a Parameter has value, grad, lr_mult, wd_mult and regularizers, but no {name!r}"
            )
        super().__setattr__(name, value)
        if name in ("lr_mult", "wd_mult", "regularizers"):
            Edits.count += 1

    def __repr__(self) -> str:
        return f"<Parameter {self._value.shape} {self._value.dtype}, lr_mult={self.lr_mult}, wd_mult={self.wd_mult}>"
