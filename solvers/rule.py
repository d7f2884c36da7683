"""What all solvers share: their options, their state, and the stages of an update around `direction`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .checks import NonNegative, nearest, warn
from .compiler import Array, Tensor, TraceError, backend_for
from .compiler.backend import to_host
from .compiler.view import Shape, broadcasts_to
from .options import Configurable, Edits
from .parameter import Parameter
from .regularizers import Regularizer, moved, penalized
from .state import STORAGE, Buffers, StateDtype, checked_buffers, narrowed, shown, widened

State = SimpleNamespace


class Divided(NamedTuple):
    """A direction in which the denominator is included already. It is given only to tell L1 each element's rate."""

    direction: Any
    denominator: Any


@cache
def timings_of(cls: type) -> dict[str, tuple[Any, ...]]:
    """By each periodic method's name. A subclass may override one without marking it again."""
    functions = ((name, x) for base in cls.__mro__[::-1] for name, x in vars(base).items())
    return {name: x.periodic for name, x in functions if callable(x) and hasattr(x, "periodic")}


class Rule(Configurable):
    """A solver's arithmetic and its memory of each parameter. `Solver` describes the options."""

    lr: NonNegative = 1e-3
    _: KW_ONLY
    weight_decay: NonNegative = 0.0
    decoupled: bool = False
    decay_times_lr: bool = True
    state_dtype: StateDtype = None

    buffers: ClassVar[Any] = ()  # the arrays to keep for each parameter, as `Solver` describes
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

    def _rate_for(self, shape: Shape) -> float:
        return self.lr

    @property
    def _buffers(self) -> list[str]:
        """Those that every parameter has, in its own shape."""
        return [] if callable(self.buffers) else list(self.buffers)

    @property
    def _fills(self) -> dict[str, float]:
        """Those of them that start at another number than 0."""
        return {}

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
        another solver, to replace the state. Ask for it afresh to edit a "step", so that periodic work follows.
        """
        if timings_of(type(self)):  # type: ignore[arg-type]
            Edits.looks += 1
        return self._mapped_state(shown)

    @state.setter
    def state(self, source: Rule | Mapping[str, Mapping[str, Array]]) -> None:
        if isinstance(source, Rule):
            if source._meaning != self._meaning:
                raise ValueError(f"the buffers of {source!r} do not mean the same as those of {self!r}")
            source = source.state
        if not isinstance(source, Mapping):
            raise TypeError(f"state must be a solver or a mapping from parameter names, not {source!r:.80}")
        names = None if callable(self.buffers) else self._buffers
        state = {name: checked_buffers(f"the state of {name!r}", source[name], names) for name in source}
        for name, buffers in state.items():
            if name in self._shapes:
                self._check_shapes(name, buffers, self._shapes[name])
        if unknown := [name for name in state if self._shapes and name not in self._shapes]:
            raise ValueError(
                f"this solver has no parameter {unknown[0]!r}; {nearest(unknown[0], self._shapes)}"
            )
        self._state, self._devices, self._stepper = state, {}, None
        Edits.count += 1

    def _mapped_state(self, change: Callable[[Array], Array]) -> dict[str, Buffers]:
        return {name: {key: change(x) for key, x in held.items()} for name, held in self._state.items()}

    @property
    def state_bytes(self) -> int:
        return sum(array.nbytes for buffers in self._state.values() for array in buffers.values())

    def _starts(self, w: np.ndarray) -> dict[str, np.ndarray]:
        """Each buffer's starting value, for these weights."""
        fills = {key: np.broadcast_to(value, w.shape) for key, value in self._fills.items()}
        own = self.buffers(w) if callable(self.buffers) else fills
        try:
            declared = dict.fromkeys(self._buffers, w.shape) | own
            starts = {key: _start(x) for key, x in declared.items()}
            if all(key.isidentifier() and key != "step" and starts[key].size for key in own):
                return starts
        except (TypeError, ValueError, AttributeError):
            pass
        raise ValueError(
            f'{type(self).__name__}.buffers must map names other than "step" to shapes or arrays, like '
            f'{{"rows": w.shape[:1]}}; for a parameter of shape {w.shape} it gave {own!r:.200}'
        )

    def _buffer_shapes(self, shape: Shape) -> dict[str, Shape]:
        if not callable(self.buffers):
            return dict.fromkeys(self._buffers, shape)
        return {key: x.shape for key, x in self._starts(np.broadcast_to(np.float32(1), shape)).items()}

    def _check_shapes(self, name: str, buffers: Buffers, shape: Shape) -> None:
        """Raise unless these buffers suit a parameter of this shape."""
        found = {key: array.shape for key, array in buffers.items() if key != "step"}
        has_own_shapes = buffers and callable(self.buffers)
        needed = self._buffer_shapes(shape) if has_own_shapes else dict.fromkeys(found, shape)
        for key in found | needed:
            if found.get(key) != needed.get(key):
                has = f"has shape {found[key]}" if key in found else "is missing"
                needs = f"needs {needed[key]}" if key in needed else "has no such buffer"
                raise ValueError(
                    f"{type(self).__name__}'s {key!r} for {name!r} {has}, but a parameter of shape {shape} {needs}; "
                    "give each layer its own solver, as with solver.clone()"
                )

    def _check_state(self, name: str, shape: Shape) -> None:
        """State that it has laid out itself can be out of line only with edited options, which it will follow."""
        if name not in self._devices or self._shapes[name] != shape:
            self._check_shapes(name, self._state.get(name, {}), shape)

    def _buffers_for(self, name: str, parameter: Parameter) -> Buffers:
        """The parameter's buffers, made or moved so as to lie as it does. Reshaped ones start again."""
        w, backend = parameter.value, backend_for(parameter.device)
        self._check_state(name, w.shape)
        shapes = self._buffer_shapes(w.shape) | {"step": ()}
        held = {key: x for key, x in self._state.get(name, {}).items() if x.shape == shapes.get(key)}
        has_starts = callable(self.buffers) or self._fills
        starts = self._starts(backend.read(w)) if has_starts and shapes.keys() - held else {}
        buffers = {}
        for key, shape in shapes.items():
            is_full = shape == w.shape and key != "step"
            dtype = self._stored_type(key, is_full) or w.dtype
            if key in held and held[key].dtype == dtype and self._devices.get(name) == backend.name:
                buffers[key] = held[key]
                continue
            buffers[key] = backend.zeros_like(w, dtype) if is_full else backend.zeros(shape, dtype)
            if key in held or key in starts:
                values = widened(to_host(held[key])) if key in held else starts[key]
                backend.write(buffers[key], np.asarray(narrowed(values, dtype)))
        self._state[name], self._shapes[name], self._devices[name] = buffers, w.shape, backend.name
        return buffers

    def _stored_type(self, key: str, is_full: bool) -> Any:
        """That of a buffer, if not its parameter's. A small one has no memory to save, and needs its digits."""
        if key == "step":
            return np.dtype(np.int64)
        if isinstance(self.state_dtype, Mapping):
            return STORAGE.get(str(self.state_dtype.get(key)))
        return STORAGE.get(str(self.state_dtype)) if is_full else None

    # Options

    def _is_editable(self, name: str) -> bool:
        return True

    def _check(self) -> None:
        if isinstance(self.buffers, str) or "step" in self._buffers:
            raise ValueError(
                f'{type(self).__name__}.buffers must be a tuple of names other than "step", like ("m",)'
            )
        for name in self.state_dtype if isinstance(self.state_dtype, Mapping) else ():
            samples = (256,), (256, 256), (2, 2)  # since a parameter's shape may decide which buffers it has
            names = {key: None for shape in samples for key in self._buffer_shapes(shape)}
            if name not in names:
                raise ValueError(
                    f"state_dtype names {name!r}, which is no buffer here; {nearest(name, names)}"
                )

    def __eq__(self, other: object) -> bool:
        """Rules are equal when their class and options are, whatever their state."""
        return isinstance(other, Rule) and self.config() == other.config()

    def __getstate__(self) -> dict[str, Any]:
        state = self._mapped_state(lambda buffer: np.array(to_host(buffer)))
        nowhere = dict.fromkeys(self._devices, "")  # they are still its own, and so follow edited options
        return dict(vars(self), _state=state, _shapes=dict(self._shapes), _devices=nowhere, _stepper=None)


class Trainee(NamedTuple):
    """A parameter that is being trained, its solver, and the name under which that keeps its state."""

    solver: Rule
    name: str
    parameter: Parameter
    label: str = ""  # its name in messages, if that is another

    @property
    def title(self) -> str:
        return self.label or self.name

    @property
    def rates(self) -> tuple[float, float]:
        """Its rate and its decay, with its multipliers."""
        solver, parameter = self.solver, self.parameter
        rate = solver._rate_for(parameter.value.shape)
        return rate * parameter.lr_mult, solver.weight_decay * parameter.wd_mult

    @property
    def buffer_shapes(self) -> dict[str, Shape]:
        return self.solver._buffer_shapes(self.parameter.value.shape)

    @property
    def shares_norm(self) -> bool:
        return self.solver._shares_norm

    @property
    def held(self) -> Buffers:
        """The buffers as they are stored now: none before the first update."""
        return self.solver._state.get(self.name, {})

    @property
    def has_started(self) -> bool:
        """Whether it has been updated, or its buffers hold anything but their starting values."""
        if not self.held:
            return False
        if to_host(self.held["step"]):
            return True
        pairs = ((to_host(x), np.broadcast_to(start, x.shape)) for x, start in self._starts())
        return not all(np.array_equal(x, start, equal_nan=True) for x, start in pairs)

    def check_shapes(self) -> None:
        self.solver._check_state(self.name, self.parameter.value.shape)

    def check_results(self, method: str, results: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        """Raise unless these values fit its buffers. Only a buffer that is declared by name alone is broadcast to."""
        kind = type(self.solver).__name__
        for key, value in results.items():
            if key not in shapes:
                raise TypeError(f"{kind}.{method} sets state.{key}; list it in {kind}.buffers")
            shape = getattr(value, "shape", ())
            may_broadcast = not callable(self.solver.buffers) and broadcasts_to(shape, shapes[key])
            if not (shape in ((), shapes[key]) or may_broadcast):
                raise ValueError(
                    f"{kind}.{method} gives state.{key} the shape {shape} for {self.title!r}, "
                    f"but {kind}.buffers gives it {shapes[key]}"
                )

    def buffers(self) -> Buffers:
        """The buffers, made or moved so as to lie as the parameter does."""
        return self.solver._buffers_for(self.name, self.parameter)

    def restart(self) -> None:
        """Give the buffers their starting values again, in place, so that plans that use them still serve."""
        for buffer, start in self._starts():
            backend_for(self.parameter.device).write(buffer, start)

    def forget(self) -> None:
        """Drop the buffers, so that the next update starts them from the weights as they are by then."""
        if self.solver._state.pop(self.name, None):
            Edits.count += 1

    def _starts(self) -> Iterator[tuple[Array, np.ndarray]]:
        """Each buffer, with its starting value as it would be stored."""
        starts = self.solver._starts(backend_for(self.parameter.device).read(self.parameter.value))
        for key, buffer in self.buffers().items():
            yield buffer, np.asarray(narrowed(starts.get(key, np.zeros(())), buffer.dtype), buffer.dtype)

    def stepped(self, priors: Sequence[Regularizer], w: Tensor, g: Tensor, state: State) -> Tensor:
        """The new weights, by the stages that all rules share: penalties, decay, direction, momentum, moves."""
        rule, shapes = self.solver, {name: x.shape for name, x in vars(state).items()}
        w, g = rule._decayed(w, penalized(priors, w, g))
        w, kind = w.copy(), type(rule).__name__
        for array in (w, g, *(x for name, x in vars(state).items() if name != "step")):
            array.is_array = True
        step = state.step
        try:
            d = rule.direction(w, g, state)
        except (TypeError, AttributeError) as error:
            hint = f"; list it in {kind}.buffers" if getattr(error, "obj", None) is state else ""
            raise TraceError(f"in {kind}.direction: {error}{hint}") from error
        except (ValueError, IndexError) as error:
            fault = ValueError if isinstance(error, ValueError) else IndexError
            raise fault(f"in {kind}.direction, for {self.title!r} of shape {w.shape}: {error}") from error
        if d is None or (isinstance(d, tuple) and len(d) != 2):
            raise TypeError(f"{kind}.direction must return the direction, or (numerator, denominator)")
        if state.step is not step:
            warn(f"{kind}.direction sets state.step, which is lost; steps are counted for it, from 1")
        self.check_results("direction", vars(state), shapes)
        if not isinstance(d, Divided):
            d = Divided(d[0] / d[1], d[1]) if isinstance(d, tuple) else Divided(d, None)
        if not broadcasts_to(shape := getattr(d.direction, "shape", ()), w.shape):
            raise ValueError(
                f"{kind}.direction gives the shape {shape} for {self.title!r}, which has {w.shape}"
            )
        w = w - rule._move(d.direction, state)
        rate = rule.lr / d.denominator if priors and d.denominator is not None else rule.lr
        return moved(priors, w, rate)


@lru_cache(256)
def only_zeros(shape: Shape) -> np.ndarray:
    """A read-only array that takes no memory."""
    return np.broadcast_to(np.float32(0), shape)


def _start(declared: Any) -> np.ndarray:
    """A buffer is declared by its shape, or by its starting value."""
    return only_zeros(declared) if isinstance(declared, tuple) else np.asarray(declared, float)


def take_over(solver: Rule, other: Rule) -> None:
    """Give a solver the options and the state of another of its class, which is used up."""
    vars(solver).clear()
    vars(solver).update(vars(other))


def follow(solver: Rule, parameters: Mapping[str, Parameter]) -> None:
    """Tell a solver its parameters, and bring any state that it has into line with them and its options."""
    solver._shapes.update({name: parameter.value.shape for name, parameter in parameters.items()})
    for name in list(solver._state):
        solver._buffers_for(name, parameters[name])
