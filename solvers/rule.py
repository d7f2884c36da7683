"""What all solvers share: their options, their state, and the stages of an update around `direction`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .checks import NonNegative, nearest
from .compiler import Array, Tensor, TraceError, backend_for
from .compiler.backend import to_host
from .options import Configurable, Edits
from .parameter import Parameter
from .regularizers import Regularizer, moved, penalized
from .state import STORAGE, Buffers, StateDtype, checked_buffers, narrowed, shown, widened

State = SimpleNamespace


class Rule(Configurable):
    """A solver's arithmetic and its memory of each parameter. `Solver` describes the options."""

    lr: NonNegative = 1e-3
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    decoupled: bool = False
    decay_times_lr: bool = True
    state_dtype: StateDtype = None

    buffers: ClassVar[Any] = ()  # the names of the arrays to keep for each parameter; they start at zero
    _most_positional, _is_copied = 1, True

    def _begin(self, args: Sequence[Any]) -> None:
        self._state: dict[str, Buffers] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the parameters met so far
        self._devices: dict[str, str] = {}  # where their buffers have been laid out for kernels
        self._stepper: Any = None  # the plan with which it last stepped on its own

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
    def state(self, source: Rule | Mapping[str, Mapping[str, Array]]) -> None:
        if isinstance(source, Rule):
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
        held, backend = self._state.get(name, {}), backend_for(parameter.device)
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
        """Rules are equal when their class and options are, whatever their state."""
        return isinstance(other, Rule) and self.config() == other.config()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: {key: to_host(array) for key, array in held.items()} for name, held in self._state.items()
        }
        return vars(self) | {"_state": state, "_shapes": dict(self._shapes), "_devices": {}, "_stepper": None}


class Trainee(NamedTuple):
    """A parameter that is being trained, its solver, and the name under which that keeps its state."""

    solver: Rule
    name: str
    parameter: Parameter

    @property
    def buffer_names(self) -> list[str]:
        return self.solver._buffers

    @property
    def shares_norm(self) -> bool:
        return self.solver._shares_norm

    @property
    def held(self) -> Buffers:
        """The buffers as they are stored now: none before the first update."""
        return self.solver._state.get(self.name, {})

    def check_shapes(self) -> None:
        self.solver._check_shapes(self.name, self.held, self.parameter.value.shape)

    def buffers(self) -> Buffers:
        """The buffers, made or moved so as to lie as the parameter does."""
        return self.solver._buffers_for(self.name, self.parameter)

    def stepped(self, priors: Sequence[Regularizer], w: Tensor, g: Tensor, state: State) -> Tensor:
        """The new weights, by the stages that all rules share: penalties, decay, direction, momentum, moves."""
        rule, names = self.solver, set(vars(state))
        w, g = rule._decayed(w, penalized(priors, w, g))
        w, kind = w.copy(), type(rule).__name__
        for array in (w, g, *(x for name, x in vars(state).items() if name != "step")):
            array.is_array = True
        try:
            d = rule.direction(w, g, state)
        except (TraceError, AttributeError) as error:
            hint = f"; list it in {kind}.buffers" if getattr(error, "obj", None) is state else ""
            raise TraceError(f"in {kind}.direction: {error}{hint}") from error
        if d is None:
            raise TypeError(f"{kind}.direction must return the direction")
        if unknown := set(vars(state)) - names:
            raise TypeError(f"{kind}.direction sets state.{min(unknown)}; list it in {kind}.buffers")
        numerator, denominator = d if isinstance(d, tuple) else (d, None)
        w = w - rule._move(numerator if denominator is None else numerator / denominator, state)
        return moved(priors, w, rule.lr if denominator is None else rule.lr / denominator) if priors else w


def take_over(solver: Rule, other: Rule) -> None:
    """Give a solver the options and the state of another of its class, which is used up."""
    vars(solver).update(vars(other))


def follow(solver: Rule, parameters: Mapping[str, Parameter]) -> None:
    """Tell a solver its parameters, and bring any state that it has into line with them and its options."""
    solver._shapes.update({name: parameter.value.shape for name, parameter in parameters.items()})
    for name in list(solver._state):
        solver._buffers_for(name, parameters[name])
