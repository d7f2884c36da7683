from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from .checks import Fraction, NonNegative
from .parts import EpsMode, WithMomentum, average, denominator
from .rule import State


class RMSprop(WithMomentum):
    """v ← αv + (1 − α)g², from `initial_accumulator`;  d = g/(√v + ε).

    `centered` also keeps m ← αm + (1 − α)g, and uses the variance v − m² in place of v.
    """

    lr: NonNegative = 0.01
    _: KW_ONLY
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    centered: bool = False
    initial_accumulator: NonNegative = 0.0
    eps_mode: EpsMode = "outside"
    lr_in_momentum: bool = False

    buffers = property(lambda self: ("m", "v") if self.centered else ("v",))
    # Step 1 sets it too, but a lazy layer's feature may first be touched later.
    _fills = property(lambda self: {"v": self.initial_accumulator} if self.initial_accumulator else {})

    def direction(self, w: Any, g: Any, state: State) -> Any:
        if self.initial_accumulator:
            state.v = np.where(state.step == 1, self.initial_accumulator, state.v)
        state.v = v = average(state.v, g * g, self.alpha)
        if self.centered:
            state.m = average(state.m, g, self.alpha)
            v = np.maximum(v - state.m**2, 0)  # rounding can take it below zero
        return g, denominator(v, self.eps, self.eps_mode)
