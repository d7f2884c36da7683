"""Smooth and bounded relatives of ReLU. Their derivatives are derived."""

from typing import Any

import numpy as np

from solvers.checks import Positive

from .activations import Activation


class Mish(Activation):
    """x·tanh(log(1 + eˣ))."""

    def function(self, x: Any) -> Any:
        return x * np.tanh(np.logaddexp(x, 0))


class ClippedReLU(Activation):
    """min(max(x, 0), ceiling). The default is PyTorch's ReLU6."""

    ceiling: Positive = 6.0

    def function(self, x: Any) -> Any:
        return np.where(x <= 0, 0, np.where(x >= self.ceiling, self.ceiling, x))


class SmeLU(Activation):
    """0 below −beta, x above beta, and (x + beta)²/(4·beta) between."""

    beta: Positive = 1.0

    def function(self, x: Any) -> Any:
        return np.where(x >= self.beta, x, np.maximum(x + self.beta, 0) ** 2 / (4 * self.beta))
