"""What is measured at the end of each epoch: the validation data's scores, and the user's metrics."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from solvers.checks import warn
from solvers.compiler.backend import to_host

from ..data.columns import Column, as_array
from ..losses import Loss
from ..model.samples import Samples, held_out
from ..net.net import Net, model_of, sums_of
from ..runtime.sums import scores_from

Metric = Callable[..., Any]


class Scorer:
    """Metrics are taken on the validation data, or without any, on the training data."""

    def __init__(
        self, net: Net, training: Sequence[Any], validation: Any, metrics: Any, seen: Samples
    ) -> None:
        """`seen` is the training data, and becomes what the net will have seen with the validation data too."""
        self.net, self.model, self.data, self.validation, self.seen = net, model_of(net), training, None, seen
        self.held_out: list[Column] = []
        if validation is not None:
            self.validation, self.seen = held_out(self.model, validation, seen)
            self.held_out, self.data = self.seen.columns, self.validation
        prefix = "val_" if self.held_out else ""
        self.metrics = {prefix + name: metric for name, metric in _named(metrics).items()}
        if self.metrics and self.data[1] is None:
            raise ValueError("with an iterable of batches, metrics need validation=(x, y)")
        if self.metrics and self.seen.columns[0].shape != self.model.input_shape:
            raise ValueError("where augment changes the samples' size, metrics need validation=(x, y)")

    @property
    def names(self) -> list[str]:
        own = ["val_loss", "val_accuracy"] if self.model.class_count else ["val_loss"]
        return [*(own if self.held_out else ()), *self.metrics]

    def scores(self) -> dict[str, float]:
        own = scores_from(sums_of(self.net, self.held_out)) if self.held_out else {}
        scores = {f"val_{name}": value for name, value in own.items()}
        judged = Judged(self.net, *self.data) if self.metrics else None
        for name, metric in self.metrics.items():
            assert judged
            if np.size(value := judged.by(metric, name)) != 1:
                raise ValueError(
                    f"the metric {name!r} must give one number, not an array of shape {np.shape(value)}"
                )
            scores[name] = float(value.item() if hasattr(value, "item") else value)
        return scores


class Judged:
    """A net's answers for some samples, in the forms that scikit-learn's metrics take.

    As in the built-in scores, ignored labels and samples of no weight are left out.
    """

    def __init__(self, net: Net, x: Any, y: Any, sample_weight: Any = None) -> None:
        self.net, self.x, self.predicted = net, x, to_host(net.predict(x))
        truth = to_host(as_array(y, "y")[:])
        if truth.size > self.predicted.size and getattr(net.loss, "soft_labels", False):
            truth = truth.argmax(1)
        # In the predictions' shape, so that comparing them can never broadcast
        truth = truth.reshape(self.predicted.shape) if truth.size == self.predicted.size else truth
        self.weights = (
            None if sample_weight is None else to_host(as_array(sample_weight, "sample_weight")[:]).ravel()
        )
        self.counted = np.full(len(truth), True) if self.weights is None else self.weights > 0
        ignored = getattr(net.loss, "ignore_label", None)
        if ignored is not None and truth.dtype.kind != "U" and (truth == ignored).any():
            along_samples = (-1, *[1] * (truth.ndim - 1))
            self.counted = (truth != ignored) & self.counted.reshape(along_samples)
            if self.weights is not None:
                self.weights = np.broadcast_to(self.weights.reshape(along_samples), truth.shape)
        self.truth = truth[self.counted]
        if self.predicted.dtype.kind == "U" and truth.dtype.kind != "U":
            self.truth = np.array(net.classes)[self.truth.astype(int)]

    def by(self, metric: Metric, name: str) -> Any:
        """The metric's value. One that labels would silently spoil says so by the name of its second argument."""
        arguments, extra = _arguments(metric), {}
        wanted = [*arguments, "", ""][1]
        if re.search("score|prob|decision", wanted):
            positive = arguments["pos_label"].default if "pos_label" in arguments else None
            given = self._class_scores("decision" in wanted, positive)
        else:
            given = self.predicted[self.counted]
        if self.weights is not None and np.ptp(weights := self.weights[self.counted]):
            if "sample_weight" in arguments:
                extra["sample_weight"] = weights
            else:
                warn(
                    f"the metric {name!r} weighs all samples alike, unlike the loss; give it a sample_weight argument"
                )
        return metric(self.truth.copy(), given, **extra)

    def _class_scores(self, is_raw: bool, positive: Any) -> np.ndarray:
        """A column for each class, in sorted order; or of two classes, that of the `positive` or else the later."""
        net, classes = self.net, self.net.classes
        is_raw = is_raw or type(model_of(net).require_loss()).predict_proba is Loss.predict_proba
        scores = to_host(net(self.x) if is_raw else net.predict_proba(self.x))
        has_class_axis = scores.ndim > self.predicted.ndim
        if has_class_axis and classes and scores.shape[1] == len(classes):
            scores = scores[:, np.argsort(classes)]
        elif classes and classes != sorted(classes):  # each output is for the net's second class
            scores = -scores if is_raw else 1 - scores
        scores = (np.moveaxis(scores, 1, -1) if self.counted.ndim > 1 and has_class_axis else scores)[
            self.counted
        ]
        if self.truth.ndim > 1 or scores.shape[1:] not in ((1,), (2,)):
            return scores
        later = scores[:, 1] - scores[:, 0] if is_raw and scores.shape[1] == 2 else scores[:, -1]
        if positive is not None and positive == min(classes or [0]):
            return -later if is_raw else 1 - later
        return later


def _arguments(metric: Metric) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(metric).parameters
    except (TypeError, ValueError):  # it has no signature
        return {}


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
