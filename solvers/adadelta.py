from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from .checks import Fraction, NonNegative
from .parts import WithMomentum, average
from .rule import State


class Adadelta(WithMomentum):
    """v ← ρv + (1 − ρ)g²;  d = g·√(u + ε)/√(v + ε);  u ← ρu + (1 − ρ)d². Zeiler, 2012."""

    lr: NonNegative = 1.0
    _: KW_ONLY
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6

    buffers = ("v", "u")

    def direction(self, w: Any, g: Any, state: State) -> Any:
        state.v = average(state.v, g * g, self.rho)
        denominator = np.sqrt(state.v + self.eps) / np.sqrt(state.u + self.eps)
        state.u = average(state.u, (g / denominator) ** 2, self.rho)
        return g, denominator
