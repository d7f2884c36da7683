import numpy as np

from solvers.checks import Positive
from solvers.compiler import Tensor

from .loss import Loss, Terms


class MeanSquaredError(Loss):
    """The mean of (output − target)², over all elements."""

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        error = outputs - targets
        return Terms(error**2, outputs.plan.full(error.shape, 1), 2 * error)


class Huber(Loss):
    """The mean of e²/2 where |e| ≤ delta, and of delta·(|e| − delta/2) beyond, with e = output − target."""

    delta: Positive = 1.0

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        error = outputs - targets
        slope = np.clip(error, -self.delta, self.delta)
        return Terms(slope * (error - slope / 2), outputs.plan.full(error.shape, 1), slope)
