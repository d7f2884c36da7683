"""What is measured at the end of each epoch: the validation data's scores, and the user's metrics."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..data.columns import Column, as_array
from ..losses import Loss
from ..model.samples import Samples, held_out
from ..net.net import Net, model_of, scores_of

Metric = Callable[[Any, Any], float]


class Scorer:
    """Metrics are taken on the validation data, or without any, on the training data."""

    def __init__(
        self, net: Net, training: tuple[Any, Any], validation: Any, metrics: Any, seen: Samples
    ) -> None:
        """`seen` is the training data, and becomes what the net will have seen with the validation data too."""
        self.net, self.model, self.data, self.validation, self.seen = net, model_of(net), training, None, seen
        self.held_out: list[Column] = []
        if validation is not None:
            self.validation, self.seen = held_out(self.model, validation, seen)
            self.held_out, self.data = self.seen.columns, (self.validation[0], self.validation[1])
        prefix = "val_" if self.held_out else ""
        self.metrics = {prefix + name: metric for name, metric in _named(metrics).items()}
        if self.metrics and self.data[1] is None:
            raise ValueError("with an iterable of batches, metrics need validation=(x, y)")

    @property
    def names(self) -> list[str]:
        own = ["val_loss", "val_accuracy"] if self.model.class_count else ["val_loss"]
        return [*(own if self.held_out else ()), *self.metrics]

    def scores(self) -> dict[str, float]:
        own = scores_of(self.net, self.held_out) if self.held_out else {}
        scores = {f"val_{name}": value for name, value in own.items()}
        predicted = self.net.predict(self.data[0]) if self.metrics else None
        for name, metric in self.metrics.items():
            given = self._given(_second_argument(metric), predicted)
            if np.size(value := metric(self._truth(predicted), given)) != 1:
                raise ValueError(
                    f"the metric {name!r} must give one number, not an array of shape {np.shape(value)}"
                )
            scores[name] = float(value.item() if hasattr(value, "item") else value)
        return scores

    def _given(self, wanted: str, predicted: Any) -> Any:
        """scikit-learn's metrics that labels would silently spoil say so by the name of their second argument."""
        if not re.search("score|prob|decision", wanted):
            return predicted
        net, x = self.net, self.data[0]
        has_probabilities = type(self.model.require_loss()).predict_proba is not Loss.predict_proba
        scores = net.predict_proba(x) if has_probabilities and "decision" not in wanted else net(x)
        if predicted.ndim == 1 and scores.shape[1:] == (2,) and "decision" in wanted:
            return scores[:, 1] - scores[:, 0]
        return scores[:, -1] if predicted.ndim == 1 and scores.shape[1:] in ((1,), (2,)) else scores

    def _truth(self, predicted: Any) -> Any:
        """A copy of y in the predictions' shape and terms, so that comparing them can never broadcast."""
        truth = as_array(self.data[1], "y")[:].copy()
        if predicted.dtype.kind == "U" and truth.dtype.kind != "U":
            truth = np.array(self.net.classes)[truth.astype(int)]
        if truth.size > predicted.size and getattr(self.net.loss, "soft_labels", False):
            truth = truth.argmax(1)
        return truth.reshape(predicted.shape) if truth.size == predicted.size else truth


def _second_argument(metric: Metric) -> str:
    try:
        return list(inspect.signature(metric).parameters)[1]
    except (TypeError, ValueError, IndexError):  # it has no signature, or takes *args
        return ""


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if callable(metrics) or isinstance(metrics, str) else metrics or []
        pairs = [(getattr(metric, "__name__", f"metric{k}"), metric) for k, metric in enumerate(listed, 1)]
    taken = {"loss", "steps", "lr_factor", "skipped"}
    for name, metric in pairs:
        if not (isinstance(name, str) and callable(metric)):
            raise TypeError(
                f"a metric is a function(y, predictions), not {metric!r:.80}; "
                'with validation=, a classifier\'s "val_accuracy" is recorded anyway'
            )
        if name in taken:
            raise ValueError(
                f"the history already has {name!r}; name the metrics, as in metrics={{'mine': function}}"
            )
        taken.add(name)
    return dict(pairs)
