from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from .checks import BelowOne, Count, NonNegative
from .parts import average, denominator, follow_moments
from .rule import State
from .solver import Solver


class Muon(Solver):
    """m ← μm + (1 − μ)g;  d = m with its singular values brought near 1. Jordan et al., 2024.

    The options are PyTorch's. With `nesterov`, μm + (1 − μ)g stands for m in d. A weight counts as a matrix
    (outputs, n), and d is scaled by √max(1, outputs/n), or with "match_rms_adamw" by 0.2·√max(outputs, n).
    A vector takes AdamW's rule, with `vector_lr`, `vector_betas` and `vector_eps`.
    """

    _: KW_ONLY
    momentum: BelowOne = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: NonNegative = 1e-7
    ns_steps: Count = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    vector_lr: NonNegative = 1e-3
    vector_betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    vector_eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.1
    decoupled: bool = True

    def buffers(self, w: np.ndarray) -> dict[str, Any]:
        return {"m": w.shape} if w.ndim > 1 else {"m": w.shape, "v": w.shape}

    def direction(self, w: Any, g: Any, state: State) -> Any:
        if w.ndim < 2:
            c1, c2 = follow_moments(state, g, self.vector_betas)
            return state.m / c1, denominator(state.v, self.vector_eps, "outside", c2)
        state.m = average(state.m, g, self.momentum)
        x = (average(state.m, g, self.momentum) if self.nesterov else state.m).reshape(len(w), -1)
        outputs, n = x.shape
        x = self._orthogonalized(x.T).T if outputs > n else self._orthogonalized(x)
        if self.adjust_lr_fn == "match_rms_adamw":
            return x.reshape(w.shape) * (0.2 * max(outputs, n) ** 0.5)
        return x.reshape(w.shape) * max(1, outputs / n) ** 0.5

    def _orthogonalized(self, x: Any) -> Any:
        """Newton and Schulz's iteration: each singular value s becomes as + bs³ + cs⁵, again and again."""
        a, b, c = self.ns_coefficients
        x = x / np.maximum(np.linalg.norm(x), self.eps)
        for _ in range(self.ns_steps):
            x = x.stored()
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x

    def _rate_for(self, shape: tuple[int, ...]) -> float:
        return self.lr if len(shape) > 1 else self.vector_lr
