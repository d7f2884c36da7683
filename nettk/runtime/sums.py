"""Losses and scores from their sums, which have a row for each head: loss, weight, hits and labels counted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..model.model import Model


def mean(loss: float, weight: float) -> float:
    """With no weight at all, as when every label is ignored, the loss is 0."""
    return loss / weight if weight else 0.0


def overall(loss_weights: Mapping[str, float], sums: np.ndarray) -> np.ndarray:
    """The net's summed loss and its weight, from its heads'. There may be more axes in front."""
    if not loss_weights:
        return sums[..., 0, :2]
    losses, weights = sums[..., 0], sums[..., 1]
    means = np.divide(losses, weights, out=np.zeros(losses.shape), where=weights > 0)
    return np.stack([(means * list(loss_weights.values())).sum(-1), weights.any(-1)], -1)


def score_names(model: Model) -> list[str]:
    return list(scores_from(model, dict.fromkeys(model.heads, (1.0,) * 4)))


def scores_from(model: Model, sums: Mapping[str, Any]) -> dict[str, float]:
    """The "loss", and for a classifier the "accuracy". Named heads each have their own, by path."""
    scores = {"loss": 0.0}
    for path, (loss, weight, hits, counted) in sums.items():
        prefix = path and f"{path}_"
        scores["loss"] += model.loss_weights.get(path, 1) * mean(loss, weight)
        scores[f"{prefix}loss"] = mean(loss, weight)
        if model.heads[path].class_count:
            scores[f"{prefix}accuracy"] = mean(hits, counted)
    return scores


def evaluated(model: Model, sums: Any) -> dict[str, float]:
    """The scores from what `Inference.sums` gives."""
    if not np.ndim(sums):
        raise ValueError("there are no batches to score")
    if not sums[:, 1].any():
        raise ValueError("there is nothing to score: every label is ignored, or has a weight of 0")
    return scores_from(model, dict(zip(model.heads, sums.tolist(), strict=True)))
