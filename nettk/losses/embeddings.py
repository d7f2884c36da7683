"""Losses that shape an embedding by comparing the samples of a batch with each other."""

from typing import Any

import numpy as np

from solvers.checks import NonNegative, Positive
from solvers.compiler.autodiff import stop_gradient
from solvers.compiler.backend import to_host

from ..data.arrays import as_array
from ..data.columns import Column, Shape, refuse_rows
from .loss import Classes, Loss

_BRACKETS, _ROUNDS = 8, 10  # which narrow a range by 2³⁰, past the resolution of float32


def _kth_smallest(values: Any, k: Any, bound: float) -> Any:
    """Of values that are 0 or more; or if that is past the bound, one that is too. Kernels cannot sort."""
    below: Any = -1e-30  # fewer than k values are at most this
    for width in bound / _BRACKETS ** np.arange(1.0, _ROUNDS + 1):
        marks = below + width * np.arange(_BRACKETS + 1)
        below = np.where((values <= marks[:, None, None]).sum((1, 2)) < k, marks, -1e-30).max()
    return np.where(values > below, values, np.inf).min()


def _require_vectors(shape: Shape) -> None:
    if len(shape) != 1:
        raise ValueError("it needs one vector for each sample; end the net with Flatten or GlobalAvgPool")


class MetricLoss(Loss):
    """dlib's `loss_metric`: samples with the same label lie within `threshold` of each other, and others beyond.

    With d the distance of a pair, it is (Σ max(0, d − threshold + margin) + Σ max(0, threshold + margin − d))/P.
    The first sum is over the batch's P pairs with equal labels, and the second over the P nearest other pairs.
    A batch in which no label repeats has a loss of 0, so train with `fit(..., per_class=k)`.
    """

    margin: Positive = 0.04
    threshold: Positive = 0.6

    def target_shape(self, shape: Shape) -> Shape:
        _require_vectors(shape)
        return ()

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        """Only equality matters, so labels of any kind are numbered afresh."""
        labels = to_host(as_array(y, "y"))
        refuse_rows(labels != labels, labels, 0, "the label", "names no identity; drop or fill it")
        numbered = np.unique(labels, return_inverse=True)[1].astype(np.int64)
        return Column(numbered, self._matched(labels, shape), numbered.dtype), classes

    def function(self, outputs: Any, targets: Any) -> Any:
        squares = ((outputs[:, None] - outputs[None]) ** 2).sum(2)
        distances = np.sqrt(np.maximum(squares, 1e-20))  # whose slope at 0 would be infinite
        places, reach = np.arange(len(outputs)), self.threshold + self.margin
        is_pair = stop_gradient(targets * 0 + places)[:, None] < places
        is_same, is_other = is_pair & (targets[:, None] == targets), is_pair & (targets[:, None] != targets)
        others, count = stop_gradient(np.where(is_other, distances, np.inf)), is_same.sum()
        is_hard = is_other & (others <= _kth_smallest(others, count, reach)) & (count > 0)
        pulls = is_same * np.maximum(distances - (self.threshold - self.margin), 0)
        pushes = is_hard * np.maximum(reach - distances, 0)
        return (pulls + pushes).sum() / np.maximum(count, 1)


class BarlowTwins(Loss):
    """Σ (Cᵢᵢ − 1)² + off_diagonal·Σ Cᵢⱼ², where C correlates the features of two views of the same samples.

    Zbontar and others, 2021. A batch is n first views and then their n second views, and has no labels.
    """

    off_diagonal: NonNegative = 0.0051

    def target_shape(self, shape: Shape) -> Shape:
        _require_vectors(shape)
        return ()

    def function(self, outputs: Any) -> Any:
        if len(outputs) % 2:
            raise ValueError(
                f"BarlowTwins needs two views of each sample, but the batch has {len(outputs)} rows"
            )
        first, second = ((z - z.mean(0)) / np.sqrt(z.var(0) + 1e-4) for z in np.split(outputs, 2))
        correlations, identity = first.T @ second / len(first), np.eye(outputs.shape[1])
        return (np.where(identity, 1, self.off_diagonal) * (correlations - identity) ** 2).sum()
