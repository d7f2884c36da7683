"""A batch's loss as a weighted sum and a sum of weights, which are divided only once for each update."""

from math import prod
from typing import Any

import numpy as np

from solvers.compiler import Tensor

from ..layers.passes import widened

SHORT = 1024  # terms whose sum is accurate as it is


def weighted(terms: Tensor, weights: Tensor | None) -> Tensor:
    """weights[sample]·terms[sample, ...]"""
    return terms if weights is None else terms * weights.reshape(-1, *[1] * (terms.ndim - 1))


def total(terms: Tensor, weights: Tensor | None) -> Any:
    """Σ weights[sample]·terms[sample, ...]"""
    if terms.node.op == "const":
        each = terms.node.value * prod(terms.shape[1:])
        return terms.plan.full((), each * len(terms)) if weights is None else each * weights.sum()
    terms = weighted(terms, weights)
    return terms.sum() if terms.size <= SHORT else widened(terms).sum().astype(terms.dtype)


def mean(loss: float, weight: float) -> float:
    """With no weight at all, as when every label is ignored, the loss is 0."""
    return loss / weight if weight else 0.0


def scores_from(sums: Any) -> dict[str, float]:
    """The "loss", and for a classifier the "accuracy", from what `Inference.sums` gives."""
    if not np.ndim(sums) or sums[1] == 0:
        raise ValueError(
            "there is nothing to score: every label is ignored, or has a weight of 0"
            if np.ndim(sums)
            else "there are no batches to score"
        )
    pairs = zip(("loss", "accuracy"), sums[::2].tolist(), sums[1::2].tolist(), strict=False)
    return {name: mean(top, bottom) for name, top, bottom in pairs}
