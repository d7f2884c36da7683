from dataclasses import KW_ONLY
from typing import Any

from .checks import NonNegative
from .parts import EpsMode, WithMomentum, denominator
from .rule import State


class Adagrad(WithMomentum):
    """v ← v + g²;  d = g/((√(v + initial_accumulator) + ε)·(1 + (t − 1)·lr_decay)). Duchi et al., 2011."""

    lr: NonNegative = 0.01
    _: KW_ONLY
    lr_decay: NonNegative = 0.0
    initial_accumulator: NonNegative = 0.0
    eps: NonNegative = 1e-10
    eps_mode: EpsMode = "outside"

    buffers = ("v",)

    def direction(self, w: Any, g: Any, state: State) -> Any:
        state.v = state.v + g * g
        slowing = 1 + (state.step - 1) * self.lr_decay
        return g, denominator(state.v + self.initial_accumulator, self.eps, self.eps_mode) * slowing
