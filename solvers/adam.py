from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from .checks import BelowOne, NonNegative
from .parts import denominator, follow_moments
from .rule import State
from .solver import Solver


class Adam(Solver):
    """m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  d = (m/c₁)/(√(v/c₂) + ε), where cᵢ = 1 − βᵢᵗ.

    Kingma and Ba, 2015. `amsgrad` uses the largest v so far. dlib's ε sits as in `eps_mode="uncorrected"`.
    """

    _: KW_ONLY
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    amsgrad: bool = False
    eps_mode: Literal["outside", "inside", "uncorrected"] = "outside"

    buffers = property(lambda self: ("m", "v", "v_max") if self.amsgrad else ("m", "v"))

    def direction(self, w: Any, g: Any, state: State) -> Any:
        c1, c2 = follow_moments(state, g, self.betas)
        if self.amsgrad:
            state.v_max = np.maximum(state.v_max, state.v)
        v = state.v_max if self.amsgrad else state.v
        return state.m / c1, denominator(v, self.eps, self.eps_mode, c2)


class AdamW(Adam):
    """Adam with decoupled decay, w ← w·(1 − lr·weight_decay). Loshchilov and Hutter, 2019."""

    _: KW_ONLY
    weight_decay: NonNegative = 0.01
    decoupled: bool = True
