from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from .checks import BelowOne, NonNegative
from .parts import denominator, follow_moments
from .rule import State
from .solver import Solver


class Lamb(Solver):
    """u = Adam's direction + weight_decay·w;  d = u·‖w‖/‖u‖, for each tensor. You et al., 2020.

    The defaults are ktorch's. `global_norm` first divides g by the norm of all gradients whose solvers
    ask for it. `trust_clip` keeps the ratio within [trust_min, trust_max]; it is 1 where a norm is 0.
    Without `unbiased` the moments are not corrected.
    """

    _: KW_ONLY
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    unbiased: bool = True
    global_norm: bool = True
    trust_clip: bool = True
    trust_min: NonNegative = 0.0
    trust_max: NonNegative = 1.0

    buffers = ("m", "v")
    decoupled: ClassVar[bool]  # type: ignore[misc]
    decay_times_lr: ClassVar[bool]  # type: ignore[misc]
    _shares_norm = property(lambda self: self.global_norm)

    def direction(self, w: Any, g: Any, state: State) -> Any:
        corrections = follow_moments(state, g, self.betas)
        c1, c2 = corrections if self.unbiased else (1, 1)
        scale = denominator(state.v, self.eps, "outside", c2)
        u = state.m / c1 / scale + self.weight_decay * w
        w_norm, u_norm = np.linalg.norm(w), np.linalg.norm(u)
        trust = np.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1)
        if self.trust_clip:
            trust = np.clip(trust, self.trust_min, self.trust_max)
        return u * scale, scale / trust  # as a fraction, which tells L1 each element's rate

    def _decayed(self, w: Any, g: Any) -> tuple[Any, Any]:
        return w, g  # decay joins u instead

    def _check(self) -> None:
        super()._check()
        if self.trust_min > self.trust_max:
            raise ValueError(
                f"Lamb's trust_min ({self.trust_min}) must not exceed trust_max ({self.trust_max})"
            )
