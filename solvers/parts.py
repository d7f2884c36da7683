"""Pieces that several rules are built from."""

from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from .checks import NonNegative
from .rule import State
from .solver import Solver

EpsMode = Literal["outside", "inside"]


def average(old: Any, new: Any, decay: Any) -> Any:
    return decay * old + (1 - decay) * new


def denominator(v: Any, eps: Any, mode: str, correction: Any = 1) -> Any:
    """√(v/c) + ε ("outside"), √(v/c + ε) ("inside") or (√v + ε)/√c ("uncorrected")."""
    if mode == "inside":
        return np.sqrt(v / correction + eps)
    if mode == "outside":
        return np.sqrt(v) / np.sqrt(correction) + eps
    return (np.sqrt(v) + eps) / np.sqrt(correction)


def follow_moments(state: State, g: Any, betas: tuple[Any, Any]) -> tuple[Any, Any]:
    """m ← β₁m + (1 − β₁)g and v ← β₂v + (1 − β₂)g². Returns each 1 − βᵗ, by which they are too small at first."""
    state.m, state.v = average(state.m, g, betas[0]), average(state.v, g * g, betas[1])
    return 1 - betas[0] ** state.step, 1 - betas[1] ** state.step


class WithMomentum(Solver):
    """b ← momentum·b + (1 − dampening)·d, with b = d at the first step; then w ← w − lr·b.

    With `nesterov` the step is along d + momentum·b. With `lr_in_momentum`, as in dlib and TensorFlow,
    the buffer collects lr·d instead, so that a change of rate takes hold gradually.
    """

    _: KW_ONLY
    momentum: NonNegative = 0.0
    dampening = 0.0  # these three are options only where a subclass declares them
    nesterov = False
    lr_in_momentum = False

    @property
    def _buffers(self) -> list[str]:
        return [*super()._buffers, "momentum"] if self.momentum else super()._buffers

    @property
    def _meaning(self) -> object:
        return super()._meaning, self.lr_in_momentum and bool(self.momentum)

    def _move(self, d: Any, state: State) -> Any:
        if not self.momentum:
            return self.lr * d
        x = self.lr * d if self.lr_in_momentum else d
        damped = np.where(state.step == 1, 1, 1 - self.dampening) * x if self.dampening else x
        state.momentum = self.momentum * state.momentum + damped
        x = x + self.momentum * state.momentum if self.nesterov else state.momentum
        return x if self.lr_in_momentum else self.lr * x
