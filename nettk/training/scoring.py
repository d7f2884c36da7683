"""What is measured at the end of each epoch: the validation data's scores, and the user's metrics."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from solvers.checks import nearest, warn
from solvers.compiler.backend import to_host

from ..data.arrays import as_array
from ..data.columns import Column, Shape, fits
from ..data.loaders import concatenated
from ..layers.axes import has_channels, marked_like
from ..losses.weighting import weight_shape
from ..model.samples import Samples
from ..model.sizes import FreeShape
from ..model.validation import held_out
from ..net.net import Net, model_of, sums_of
from ..runtime.sums import evaluated, score_names
from .habits import require_arguments

Metric = Callable[..., Any]


class Scorer:
    """Metrics are taken on the validation data, or without any, on the training data."""

    def __init__(
        self, net: Net, training: Sequence[Any], validation: Any, metrics: Any, seen: Samples
    ) -> None:
        """`seen` is the checked training data. `self.seen` adds any classes and names in the validation data."""
        self.net, self.model, self.seen = net, model_of(net), seen
        self.batches, self.held_out = [training], list[list[Column]]()
        if validation is not None:
            self.batches, checked = held_out(self.model, validation, seen)
            self.seen, self.held_out = checked[-1], [samples.columns for samples in checked]
        self.validation = self.batches if self.held_out else None
        self.metrics = _by_head(metrics, self.model.loss_weights, "val_" if self.held_out else "")
        losses = {f"val_{name}" for name in score_names(self.model) if name.endswith("loss")}
        for name in self.metrics.keys() & losses:
            warn(
                f"the metric {name!r} takes the place of the built-in score; to keep both, give it another name"
            )
        if self.metrics and not self.seen.columns:
            raise ValueError("with an iterable of batches, metrics need validation=(x, y)")
        shapes = zip(self.seen.columns, self.model.inputs.values(), strict=False)
        if self.metrics and not all(fits(column.shape, shape) for column, shape in shapes):
            raise ValueError("where augment changes the samples' size, metrics need validation=(x, y)")

    @property
    def names(self) -> list[str]:
        return [*(f"val_{name}" for name in score_names(self.model) if self.held_out), *self.metrics]

    def scores(self) -> dict[str, float]:
        own = evaluated(self.model, sum(sums_of(self.net, x) for x in self.held_out)) if self.held_out else {}
        scores = {f"val_{name}": value for name, value in own.items()}
        judged = cache(partial(Judged, self.net, self.batches))
        for name, (path, metric) in self.metrics.items():
            value = judged(path, _wants_rows(metric)).by(metric, name)
            try:
                scores[name] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):  # the last is PyTorch's, for several numbers
                found = f"an array of shape {value.shape}" if hasattr(value, "shape") else f"{value!r:.60}"
                raise ValueError(f"the metric {name!r} must give one number, not {found}") from None
        return scores


class Judged:
    """A net's answers for some samples, or one head's, in the forms that scikit-learn's metrics take.

    As in the built-in scores, ignored labels and samples of no weight are left out. Dicts are handed on as they
    are, and so are lists of samples of unequal sizes, unless the metric wants rows.
    """

    def __init__(self, net: Net, batches: Sequence[Sequence[Any]], path: str, wants_rows: bool) -> None:
        """For a metric that `wants_rows`, each pixel or position is a sample of its own."""
        self.net, self.path, self._inputs = net, path, [batch[0] for batch in batches]
        self._free: FreeShape = ()  # the head's output shape, if its samples are taken apart into rows
        self._row_axis = 0  # that of the features, if a metric's table must be made from more axes
        targets, weights = (self._own([[*batch, None, None][k] for batch in batches]) for k in (1, 2))
        self.truth, self.weights = concatenated(targets), concatenated(_completed(weights, targets))
        self.predicted, model = self._answers(net.predict), model_of(net)
        self._has_probabilities = any(x.has_probabilities for k, x in model.heads.items() if path in ("", k))
        handed_on = dict if wants_rows else dict | list
        self.is_plain = self.truth is not None and not isinstance(self.predicted, handed_on)
        if self.is_plain:
            self.loss, node, self._class_count = model.heads[path]
            self.classes, output = list(model.classes.get(path) or ()), model.wiring.shape_of(node)
            if isinstance(self.predicted, list):
                self._free = model.wiring.free_shape(node)
                self._unroll()
                output = np.shape(self.predicted)[1:]
            self._align(output)
            self._keep_counted(output, wants_rows)

    def _align(self, output: Shape) -> None:
        """Give the targets and weights the predictions' shape, so that comparing them can never broadcast."""
        truth = to_host(as_array(self.truth, "y")[:])
        if truth.size > self.predicted.size and getattr(self.loss, "soft_labels", False):
            truth = self.loss.predict(truth)
        self.truth = truth.reshape(self.predicted.shape) if truth.size == self.predicted.size else truth
        if self.weights is not None:
            weights = to_host(as_array(self.weights, "sample_weight")[:])
            self.weights = self._laid_out(weights, self.truth.shape, output)

    def _keep_counted(self, output: Shape, wants_rows: bool) -> None:
        """Leave out what does not count, and name the true labels as the predicted ones are named."""
        truth, ignored = self.truth, getattr(self.loss, "ignore_label", None)
        self.counted = np.full(len(truth), True) if self.weights is None else self.weights > 0
        if truth.dtype.kind == "U":
            ignored = dict(enumerate(self.classes)).get(ignored)  # type: ignore[arg-type]
        elif self.classes == [-1, 1]:  # a hinge's labels, of which 0 is another name for the first
            truth = np.where(truth > 0, 1, -1)
        feature_axis = 1 if has_channels(output) else -1
        has_label_maps = self._class_count and truth.ndim == len(output) > 1
        has_number_maps = truth.ndim > 2 and truth.shape[feature_axis] == 1
        has_ignored = ignored is not None and (truth == ignored).any()
        if has_ignored or (wants_rows and (has_label_maps or has_number_maps)):
            along_samples = (*self.counted.shape, *[1] * (truth.ndim - self.counted.ndim))
            self.counted = (truth != ignored) & self.counted.reshape(along_samples)
            if self.weights is not None:
                self.weights = np.broadcast_to(self.weights.reshape(along_samples), truth.shape)
        self.truth = truth[self.counted]
        if self.predicted.dtype.kind == "U" and truth.dtype.kind != "U":
            self.truth = np.array(self.classes)[self.truth.astype(int)]
        self.predicted, self._label_axes = self.predicted[self.counted], self.predicted.ndim
        if wants_rows and self.truth.ndim > 2:  # each position has several numbers or tags
            self._row_axis = feature_axis
        if self.weights is not None:
            weights = self.weights[self.counted]
            self.weights = weights if (weights != weights[:1]).any() else None

    def _unroll(self) -> None:
        """Lay the predictions, targets and weights of samples of unequal sizes end to end."""
        if self.weights is not None and not np.ndim(next(iter(self.weights))):
            self.weights = np.repeat(self.weights, [len(self._rows([sample])) for sample in self.predicted])
        elif self.weights is not None:
            self.weights = self._rows(self.weights)
        self.predicted, self.truth = self._rows(self.predicted), self._rows(self.truth)

    def _rows(self, samples: Any) -> np.ndarray:
        """A row for each position or pixel of each sample, with its features if it has an axis of them."""
        parts = [to_host(as_array(sample, "y")) for sample in samples]
        if not parts[0].ndim == len(self._free) > 1:
            return np.concatenate(parts, axis=None)
        axis = 0 if self._free[0] else -1
        return np.concatenate([np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in parts])

    def _own(self, parts: Sequence[Any]) -> list[Any]:
        return [x.get(self.path) if self.path and isinstance(x, Mapping) else x for x in parts]

    def _laid_out(self, weights: np.ndarray, shape: Shape, output: Shape) -> np.ndarray:
        """The weights of targets of this shape, along their first axes. `output` is the head's."""
        if weights.size in (shape[0], prod(shape)):
            return weights.reshape(-1 if weights.size == shape[0] else shape)
        own = weight_shape(self.loss, weights.shape[1:], marked_like(output, shape[1:]))
        weights = weights.reshape(-1, *own)
        return (
            weights[..., 0] if own[-1] == 1 and own[:-1] == shape[1:-1] else np.broadcast_to(weights, shape)
        )

    def _answers(self, ask: Callable[[Any], Any]) -> Any:
        found = concatenated(self._own(list(map(ask, self._inputs))))
        found = self._rows(found) if self._free else found
        return found if isinstance(found, dict | list) else to_host(found)

    def by(self, metric: Metric, name: str) -> Any:
        """The metric's value. The name of its second argument tells whether it wants scores in place of labels."""
        arguments, extra, given = _arguments(metric), {}, self.predicted
        if re.search("score|prob|decision", wanted := [*arguments, "", ""][1]):
            is_raw = "decision" in wanted or not self._has_probabilities
            given = self._answers(self.net if is_raw else self.net.predict_proba)
            positive = arguments["pos_label"].default if "pos_label" in arguments else None
            given = self._class_scores(given, is_raw, positive) if self.is_plain else given
        truth, weights = self.truth, self.weights
        if axis := self._row_axis:
            truth, given = (np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (truth, given))
            weights = None if weights is None else np.repeat(weights, len(truth) // len(weights))
        if weights is not None:
            if "sample_weight" in arguments:
                extra["sample_weight"] = weights
            else:
                warn(
                    f"the metric {name!r} weighs all samples alike, unlike the loss; give it a sample_weight argument"
                )
        try:
            return metric(copy(truth), copy(given), **extra)
        except Exception as error:
            form = f"shape {given.shape}" if hasattr(given, "shape") else f"a {type(given).__name__}"
            advice = "; for one head's, give metrics={path: metrics}" if isinstance(given, dict) else ""
            error.add_note(f"The metric {name!r} was given predictions as {form}{advice}")
            raise

    def _class_scores(self, scores: np.ndarray, is_raw: bool, positive: Any) -> np.ndarray:
        """A column for each class, in sorted order; or of two classes, that of the `positive` or else the later."""
        classes, axis, has_class_axis = self.classes, self.loss._feature_axis, scores.ndim > self._label_axes
        if has_class_axis and classes and scores.shape[axis] == len(classes):
            scores = scores.take(np.argsort(classes), axis)
        elif classes and classes != sorted(classes):  # each output is for the net's second class
            scores = -scores if is_raw else 1 - scores
        if self.counted.ndim > 1 and has_class_axis:
            scores = np.moveaxis(scores, axis, -1)
        scores = scores[self.counted]
        if self.truth.ndim > 1 or scores.shape[1:] not in ((1,), (2,)):
            return scores
        later = scores[:, 1] - scores[:, 0] if is_raw and scores.shape[1] == 2 else scores[:, -1]
        if positive is not None and positive == min(classes or [0]):
            return -later if is_raw else 1 - later
        return later


def _completed(weights: Sequence[Any], targets: Sequence[Any]) -> Sequence[Any]:
    """Each batch's weights, with ones for those that have none if others do."""
    if not (given := [x for x in weights if x is not None]) or len(given) == len(weights):
        return weights
    pairs = zip(weights, targets, strict=True)
    return [np.ones((len(y), *np.shape(given[0][0]))) if x is None else x for x, y in pairs]


def _wants_rows(metric: Metric) -> bool:
    """Whether it is one of scikit-learn's, and was not asked for a mean over whole samples.

    Those would take a sequence of labels for one sample's tags, and cannot take an image of them at all.
    """
    if isinstance(metric, partial):
        return metric.keywords.get("average") != "samples" and _wants_rows(metric.func)
    return str(getattr(metric, "__module__", "")).startswith("sklearn.")


def _arguments(metric: Metric) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(metric).parameters
    except (TypeError, ValueError):  # it has no signature
        return {}


def _by_head(metrics: Any, paths: Collection[str], prefix: str) -> dict[str, tuple[str, Metric]]:
    """{name: (path, metric)}. A head's path stands for metrics on that head alone."""
    given = metrics.items() if isinstance(metrics, Mapping) else ()
    heads = {path: own for path, own in given if path in paths or (paths and not callable(own))}
    for path in heads.keys() - set(paths):
        raise ValueError(f"metrics names {path!r}, which has no loss; {nearest(path, paths)}")
    groups = {"": {name: x for name, x in given if name not in heads} if heads else metrics} | heads
    return {
        prefix + (path and f"{path}_") + name: (path, metric)
        for path, group in groups.items()
        for name, metric in _named(group).items()
    }


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if callable(metrics) or isinstance(metrics, str) else metrics or []
        pairs = [(getattr(metric, "__name__", f"metric{k}"), metric) for k, metric in enumerate(listed, 1)]
    taken = {"loss", "steps", "lr_factor", "skipped"}
    for name, metric in pairs:
        is_scorer = [*_arguments(metric)][:2] == ["estimator", "X"]  # as from make_scorer
        if is_scorer or not (isinstance(name, str) and callable(metric)):
            raise TypeError(
                f"a metric is a function(y, predictions), not {metric!r:.80}; "
                'with validation=, a classifier\'s "val_accuracy" is recorded anyway'
            )
        weight = _arguments(metric).get("sample_weight")  # an optional one may be only a wrapped function's
        weights = {"sample_weight": None} if weight and weight.default is weight.empty else {}
        require_arguments(metric, "a metric is a function(y, predictions)", None, None, **weights)
        if name in taken:
            raise ValueError(
                f"the history already has {name!r}; name the metrics, as in metrics={{'mine': function}}"
            )
        taken.add(name)
    return dict(pairs)
