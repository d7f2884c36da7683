"""What all solvers share: options, state, decay, and stepping on their own."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from .kernels import Array
from .kernels.backend import to_host
from .options import Configurable, Edits, NonNegative, decoded, nearest
from .parameter import Parameter
from .state import STORAGE, Buffers, StateDtype, checked_buffers, narrowed, shown, widened
from .update import Stepper, trained

State = SimpleNamespace


class NonFiniteError(ArithmeticError):
    """A loss or gradient was NaN or infinite, and the step was not taken."""


class Solver(Configurable):
    """w ← w − lr·d. A subclass declares its options and `buffers`, and computes d in `direction`.

    weight_decay·w joins the gradient, or with `decoupled`, w first shrinks by lr·weight_decay·w
    (without the lr if `decay_times_lr` is off). `state_dtype="bfloat16"` halves the buffers' memory;
    a mapping chooses it by buffer name.
    """

    lr: NonNegative = 1e-3
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    decoupled: bool = False
    decay_times_lr: bool = True
    state_dtype: StateDtype = None

    buffers: ClassVar[Any] = ()  # the names of the arrays to keep for each parameter; they start at zero
    _most_positional, _is_copied = 1, True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._state: dict[str, Buffers] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the parameters met so far
        self._devices: dict[str, str] = {}  # where their buffers have been laid out for kernels
        self._stepper: Stepper | None = None

    def direction(self, w: Any, g: Any, state: State) -> Any:
        """Update the buffers in `state`, and return d, or its numerator and denominator as a pair.

        It is plain NumPy, traced once into a fused kernel. `state.step` counts from 1. In here `self.lr`
        and `self.weight_decay` include the parameter's multipliers and the schedule.
        """
        raise NotImplementedError(f"{type(self).__name__} must define direction(self, w, g, state)")

    # Stages that a built-in solver may replace

    def _decayed(self, w: Any, g: Any) -> tuple[Any, Any]:
        if not self.weight_decay:
            return w, g
        if self.decoupled:
            return w * (1 - self.weight_decay * (self.lr if self.decay_times_lr else 1)), g
        return w, g + self.weight_decay * w

    def _move(self, d: Any, state: State) -> Any:
        return self.lr * d

    @property
    def _buffers(self) -> list[str]:
        return list(self.buffers)

    @property
    def _shares_norm(self) -> bool:
        """Whether the gradient is first divided by the norm of all gradients whose solvers say so."""
        return False

    @property
    def _meaning(self) -> object:
        """Equal for solvers whose buffers mean the same."""
        return type(self).direction, self._buffers

    # Stepping

    def step(self, params: Mapping[str, Parameter], lr_scale: float = 1.0, grad_scale: float = 1.0) -> None:
        """One update of each parameter from its `.grad` times `grad_scale`, not checked for being finite."""
        stepper = self._stepper
        if not (stepper and params == stepper.params and stepper.edits == Edits.count):
            earlier, stepper = stepper, Stepper.fitting(self, params, stepper)
            if earlier and earlier is not stepper:
                self._warn_of_shared_state(earlier.params, params)
            self._stepper = stepper
        if (lr_scale, grad_scale) != stepper.scales:
            stepper.set_scales(lr_scale, grad_scale)
        stepper.run(1)

    def _warn_of_shared_state(self, earlier: Mapping[str, Parameter], now: Mapping[str, Parameter]) -> None:
        for name in earlier.keys() & now.keys() if self._buffers else ():
            if earlier[name] is not now[name] and not np.may_share_memory(
                earlier[name].value, now[name].value
            ):
                warnings.warn(
                    f"{name!r} was another array at the last step, and takes over that one's state; "
                    "give each layer its own solver, as with solver.clone()",
                    stacklevel=3,
                )

    def minimize(
        self, params: Mapping[str, Parameter], closure: Callable[[], Any], lr_scale: float = 1.0
    ) -> float:
        """Zero the gradients, let closure() fill them and return the loss, and update. Returns that loss."""
        loss = self._evaluate(params, closure)
        self.step(params, lr_scale)
        return loss

    def _evaluate(self, params: Mapping[str, Parameter], closure: Callable[[], Any]) -> float:
        active = trained(params)
        for parameter in params.values():
            parameter.grad = 0
        if (loss := closure()) is None:
            raise TypeError("the closure must return the loss")
        if not np.isfinite(loss := float(loss)):
            raise NonFiniteError(
                f"the loss is {loss}, so nothing was changed; check the data, or lower the rate"
            )
        for name, parameter in active.items():
            if not np.isfinite(parameter._backend.read(parameter.grad)).all():
                raise NonFiniteError(f"the gradient of {name!r} is not finite, so nothing was changed")
        return loss

    # State

    @property
    def state(self) -> dict[str, Buffers]:
        """{parameter name: {buffer name: array}}, with the count of updates as "step".

        The arrays may be edited in place, but the dictionaries are copies: assign one back, or assign
        another solver, to replace the state.
        """
        return {
            name: {key: shown(array) for key, array in held.items()} for name, held in self._state.items()
        }

    @state.setter
    def state(self, source: Solver | Mapping[str, Mapping[str, Array]]) -> None:
        if isinstance(source, Solver):
            if source._meaning != self._meaning:
                raise ValueError(f"the buffers of {source!r} do not mean the same as those of {self!r}")
            source = source.state
        if not isinstance(source, Mapping):
            raise TypeError(f"state must be a solver or a mapping from parameter names, not {source!r:.80}")
        state = {
            name: checked_buffers(f"the state of {name!r}", source[name], [*self._buffers, "step"])
            for name in source
        }
        for name, buffers in state.items():
            if name in self._shapes:
                self._check_shapes(name, buffers, self._shapes[name])
        if unknown := [name for name in state if self._shapes and name not in self._shapes]:
            raise ValueError(
                f"this solver has no parameter {unknown[0]!r}; {nearest(unknown[0], self._shapes)}"
            )
        self._state, self._devices, self._stepper = state, {}, None
        Edits.count += 1

    @property
    def state_bytes(self) -> int:
        return sum(array.nbytes for buffers in self._state.values() for array in buffers.values())

    def _check_shapes(self, name: str, buffers: Buffers, shape: tuple[int, ...]) -> None:
        for key, array in buffers.items():
            if key != "step" and array.shape != shape:
                raise ValueError(
                    f"the solver's {key!r} for {name!r} has shape {array.shape}, but the parameter has {shape}; "
                    "give each layer its own solver, as with solver.clone()"
                )

    def _buffers_for(self, name: str, parameter: Parameter) -> Buffers:
        """The parameter's buffers, made or moved so as to lie as it does."""
        held, backend = self._state.get(name, {}), parameter._backend
        self._check_shapes(name, held, parameter.value.shape)
        buffers = {}
        for key in [*self._buffers, "step"]:
            kind = self.state_dtype.get(key) if isinstance(self.state_dtype, Mapping) else self.state_dtype
            dtype: Any = (
                np.dtype(np.int64) if key == "step" else STORAGE.get(str(kind), parameter.value.dtype)
            )
            if key in held and held[key].dtype == dtype and self._devices.get(name) == backend.name:
                buffers[key] = held[key]
                continue
            buffers[key] = (
                backend.zeros((), dtype) if key == "step" else backend.zeros_like(parameter.value, dtype)
            )
            if key in held:
                backend.write(buffers[key], np.asarray(narrowed(widened(to_host(held[key])), dtype)))
        self._state[name], self._shapes[name] = buffers, parameter.value.shape
        self._devices[name] = backend.name
        return buffers

    # Options

    def _is_editable(self, name: str) -> bool:
        return True

    def _check(self) -> None:
        if isinstance(self.buffers, str) or "step" in self._buffers:
            raise ValueError(
                f'{type(self).__name__}.buffers must be a tuple of names other than "step", like ("m",)'
            )
        for name in self.state_dtype if isinstance(self.state_dtype, Mapping) else ():
            if name not in self._buffers:
                raise ValueError(
                    f"state_dtype names {name!r}, which is no buffer here; {nearest(name, self._buffers)}"
                )

    def __eq__(self, other: object) -> bool:
        """Solvers are equal when their class and options are, whatever their state."""
        return isinstance(other, Solver) and self.config() == other.config()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: {key: to_host(array) for key, array in held.items()} for name, held in self._state.items()
        }
        return vars(self) | {"_state": state, "_shapes": dict(self._shapes), "_devices": {}, "_stepper": None}


def from_config(config: Mapping[str, Any]) -> Solver:
    """The solver that `solver.config()` describes."""
    if not isinstance(solver := decoded(config), Solver):
        raise ValueError(f'a solver\'s config is like {{"class": "Adam", "lr": 0.001}}, not {config!r:.200}')
    return solver
