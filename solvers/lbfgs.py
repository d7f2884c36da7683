from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from .checks import Count, NonNegative, checked
from .compiler.backend import to_host
from .line_search import Point, strong_wolfe
from .parameter import Parameter
from .regularizers import Penalty, penalized, penalty
from .solver import Solver
from .state import Buffers
from .stepper import trained

_COUNTS = ("step", "iterations", "evaluations")


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b, dtype=float))  # not BLAS, whose sums depend on its threads


@dataclass
class _Memory:
    """The solver's state, with all parameters as one vector."""

    move: np.ndarray  # the latest change of the parameters,
    gradient: np.ndarray  # and the gradient before it
    s: list[np.ndarray] = field(default_factory=list)  # earlier changes of the parameters,
    y: list[np.ndarray] = field(default_factory=list)  # and of the gradient
    step: int = 0
    iterations: int = 0
    evaluations: int = 0

    def descent(self, gradient: np.ndarray, size: int) -> np.ndarray:
        """−Hg by the two-loop recursion, having first learnt from the latest move."""
        if _dot(change := gradient - self.gradient, self.move) > 1e-10:
            self.s, self.y = [*self.s, self.move][-size:], [*self.y, change][-size:]
        pairs = [(s, y, _dot(s, y)) for s, y in zip(self.s, self.y, strict=True)]
        d, weights = -gradient, []
        for s, y, curvature in reversed(pairs):
            weights.append(_dot(s, d) / curvature)
            d -= weights[-1] * y
        if pairs:
            d *= pairs[-1][2] / _dot(self.y[-1], self.y[-1])
        for s, y, curvature in pairs:
            d += (weights.pop() - _dot(y, d) / curvature) * s
        return d


class LBFGS(Solver):
    """Limited-memory BFGS over all the parameters at once, as in PyTorch. Step it with `minimize`.

    One call takes up to `max_iter` iterations and `max_eval` evaluations (by default 1.25·max_iter). It
    stops early when max|g| ≤ tolerance_grad, or a move or the loss's change is within tolerance_change.
    Its history and vector arithmetic are on the host, whatever the device.
    """

    lr: NonNegative = 1.0
    _: KW_ONLY
    max_iter: Count = 20
    max_eval: Count | None = None
    tolerance_grad: NonNegative = 1e-7
    tolerance_change: NonNegative = 1e-9
    history_size: Count = 100
    line_search_fn: Literal["strong_wolfe"] | None = None

    buffers = ("move", "gradient", "s", "y", "iterations", "evaluations")
    weight_decay: ClassVar[float]  # type: ignore[misc]
    decoupled: ClassVar[bool]  # type: ignore[misc]
    decay_times_lr: ClassVar[bool]  # type: ignore[misc]
    state_dtype: ClassVar[None]  # type: ignore[misc]

    def step(self, params: Mapping[str, Parameter], lr_scale: float = 1.0, grad_scale: float = 1.0) -> None:
        raise TypeError("LBFGS evaluates the loss several times in a step; use minimize(params, closure)")

    def minimize(
        self, params: Mapping[str, Parameter], closure: Callable[[], Any], lr_scale: float = 1.0
    ) -> float:
        """One step. On any error the parameters are put back, and the state is as it was."""
        active, rate = trained(params), self.lr * checked("lr_scale", NonNegative, lr_scale)
        self.check_parameters(active)
        if not active:
            return self._evaluate(params, closure)
        start = _flat([to_host(p.value) for p in active.values()])
        memory, losses = self._recall(active, start), []

        def place(w: np.ndarray) -> None:
            for parameter, values in zip(active.values(), _split(w, active), strict=True):
                parameter.value = values

        def evaluate(w: np.ndarray) -> tuple[float, np.ndarray]:
            place(w)
            losses.append(loss := self._evaluate(params, closure))
            memory.evaluations += 1
            gradients = []
            for p, values in zip(active.values(), _split(w, active), strict=True):
                loss += float(penalty(p.regularizers, values))
                gradients.append(penalized(p.regularizers, values, to_host(p.grad)))
            return loss, _flat(gradients).astype(w.dtype)

        try:
            place(self._descend(start, evaluate, memory, rate))
        except BaseException:
            place(start)
            raise
        self._remember(active, memory)
        return losses[0]

    def _descend(
        self,
        w: np.ndarray,
        evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
        memory: _Memory,
        rate: float,
    ) -> np.ndarray:
        budget = memory.evaluations + (self.max_eval or self.max_iter * 5 // 4)
        loss, g = evaluate(w)
        for left in reversed(range(self.max_iter)):
            if abs(g).max() <= self.tolerance_grad or not rate:
                break
            memory.iterations += 1
            d = memory.descent(g, self.history_size)
            length = rate * min(1.0, 1 / float(abs(g).sum())) if memory.iterations == 1 else rate
            here = Point(0.0, loss, _dot(g, d), g)
            memory.move, memory.gradient = length * d, g
            if here.slope > -self.tolerance_change:
                break

            def probe(length: float, w: np.ndarray = w, d: np.ndarray = d) -> Point:
                loss, g = evaluate(w + length * d)
                return Point(length, loss, _dot(g, d), g)

            if self.line_search_fn:
                there = strong_wolfe(probe, here, length, float(abs(d).max()), budget - memory.evaluations)
            else:
                there = probe(length) if left else here._replace(length=length)
            memory.move = there.length * d
            w, loss, g = w + memory.move, there.loss, there.gradient
            is_still = abs(memory.move).max() <= self.tolerance_change
            if is_still or abs(loss - here.loss) < self.tolerance_change or memory.evaluations >= budget:
                break
        return w

    def check_parameters(self, params: Mapping[str, Parameter]) -> None:
        """Raise unless it can train these, and its state fits them."""
        for name, parameter in params.items():
            if parameter.lr_mult != 1:
                raise ValueError(
                    f"{name!r} has a rate multiplier of {parameter.lr_mult}, but LBFGS moves all parameters along "
                    "one direction with one length; use 1, or 0 to hold it still"
                )
            if proximal := [prior for prior in parameter.regularizers if not isinstance(prior, Penalty)]:
                raise ValueError(
                    f"{name!r} has {proximal[0]!r}, whose move after each step would spoil the curvature that "
                    "LBFGS estimates; use L2, or another solver"
                )
            self._check_shapes(name, self._state.get(name, {}), parameter.value.shape)

    def _check_shapes(self, name: str, buffers: Buffers, shape: tuple[int, ...]) -> None:
        pairs = buffers["s"].shape[:1] if buffers else ()
        for key, array in buffers.items():
            super()._check_shapes(name, {key: array}, () if key in _COUNTS else pairs * (key in "sy") + shape)

    def _recall(self, params: Mapping[str, Parameter], w: np.ndarray) -> _Memory:
        if set(params) != set(self._state):  # the curvature of other parameters says nothing of these
            return _Memory(np.zeros_like(w), np.zeros_like(w))
        held = [self._state[name] for name in params]

        def joined(parts: Any) -> np.ndarray:
            return _flat(parts).astype(w.dtype)

        move, gradient = (joined(x[key] for x in held) for key in ("move", "gradient"))
        s, y = (list(map(joined, zip(*(x[key] for x in held), strict=True))) for key in "sy")
        return _Memory(move, gradient, s, y, *(int(held[0][key]) for key in _COUNTS))

    def _remember(self, params: Mapping[str, Parameter], memory: _Memory) -> None:
        memory.step += 1
        self._state = {name: {key: np.array(getattr(memory, key)) for key in _COUNTS} for name in params}
        self._shapes = {name: parameter.value.shape for name, parameter in params.items()}
        for key in ("move", "gradient", "s", "y"):
            vectors = np.array(getattr(memory, key), memory.move.dtype)
            vectors = vectors.reshape(-1, memory.move.size) if key in "sy" else vectors
            for name, part in zip(params, _split(vectors, params), strict=True):
                self._state[name][key] = part


def _flat(arrays: Any) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _split(vectors: np.ndarray, params: Mapping[str, Parameter]) -> list[np.ndarray]:
    """The last axis cut up among the parameters, and given their shapes."""
    values = [parameter.value for parameter in params.values()]
    parts = np.split(vectors, np.cumsum([value.size for value in values])[:-1], axis=-1)
    return [part.reshape(vectors.shape[:-1] + value.shape) for part, value in zip(parts, values, strict=True)]
