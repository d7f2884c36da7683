"""Losses that pay little or no heed to outputs that are already nearly right."""

from typing import Any

import numpy as np

from solvers.checks import NonNegative

from .classification import BinaryCrossEntropy
from .loss import Loss


def _sample_means(losses: Any) -> Any:
    return losses.reshape(len(losses), -1).mean(1)


class EpsilonInsensitive(Loss):
    """The mean of max(0, |output − target| − epsilon)."""

    epsilon: NonNegative = 1.0

    def function(self, outputs: Any, targets: Any) -> Any:
        return _sample_means(np.maximum(abs(outputs - targets) - self.epsilon, 0))


class FocalLoss(BinaryCrossEntropy):
    """The mean of −w·t·(1 − p)^gamma·log p − (1 − t)·p^gamma·log(1 − p), where p = σ(output).

    Lin and others, 2017. Targets t are from 0 to 1, and w is `pos_weight`.
    """

    gamma: NonNegative = 2.0

    def function(self, outputs: Any, targets: Any) -> Any:
        yes, no = np.logaddexp(-outputs, 0), np.logaddexp(outputs, 0)  # −log p and −log(1 − p)
        weight = self._pos_weight_for(outputs)
        positive, negative = np.exp(-self.gamma * no) * yes, np.exp(-self.gamma * yes) * no
        return _sample_means(weight * targets * positive + (1 - targets) * negative)
