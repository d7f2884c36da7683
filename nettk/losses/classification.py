from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from functools import partial
from math import prod
from typing import Annotated, Any

import numpy as np

from solvers.checks import Fraction, MustBe, NonNegative, nearest, warn
from solvers.compiler import Array, Tensor
from solvers.compiler.autodiff import Variable, log_softmax, sigmoid
from solvers.compiler.backend import to_host
from solvers.compiler.view import LINE, fills_vectors_better
from solvers.registry import is_built_in

from ..data.arrays import as_array, numbers
from ..data.columns import Column, Shape, indices, refuse_rows
from ..layers.axes import Axis, FeaturesLast, SequenceShape
from ..layers.traceable import warn_of_other_order
from .loss import Classes, Loss, Terms

TELLING_LABELS = 32  # fewer say too little of which class is the commoner

ClassWeights = Annotated[np.ndarray, MustBe("a list of numbers, 0 or more", lambda w: w.ndim == 1 and w >= 0)]


class _Classifier(Loss):
    _is_classifier = True

    def _numbered(self, y: Any, shape: Shape, classes: Classes) -> tuple[Any, Classes]:
        """Labels as numbers. Strings take their places among the classes, which the first ones decide."""
        labels = as_array(y, "y")
        if labels.dtype.kind != "U":
            return numbers(labels, "y"), classes
        names, places = np.unique(labels, return_inverse=True)
        if classes is None:
            if len(names) != self._class_count(shape):
                raise ValueError(
                    f"y has {len(names)} classes, but the net's outputs tell {self._class_count(shape)} apart; "
                    "change its last layer, or if these labels lack some, set net.classes to the list of all"
                )
            classes = tuple(names.tolist())
        known = {name: number for number, name in enumerate(classes)}
        numbered = np.array([known.get(name, -1) for name in names.tolist()], np.int64)[places]
        if (numbered < 0).any():
            advice = f"is not one of the net's classes; {nearest(labels[numbered < 0][0], map(str, classes))}"
            refuse_rows(numbered < 0, labels, 0, "the label", advice)
        return numbered, classes


class SoftmaxCrossEntropy(_Classifier):
    """−log softmax(outputs)[label], with a label for each pixel or position.

    The classes lie along `axis`: 1, or by default -1 in a sequence.

    As in PyTorch, the mean is weighted by `class_weights[label]`, `label_smoothing` spreads that share of
    the target over all classes, and `ignore_label` marks samples or pixels that do not count. With
    `soft_labels` a target may also be a distribution over the classes, in the outputs' shape.
    """

    class_weights: ClassWeights | None = None
    label_smoothing: Fraction = 0.0
    ignore_label: int | None = None
    _: KW_ONLY
    soft_labels: bool = False
    axis: Axis = None

    def _checked(self, name: str, value: Any) -> Any:
        if name == "class_weights" and isinstance(value, Mapping):
            if set(value) != set(range(len(value))):
                raise ValueError(
                    f"class_weights needs a key for each class number from 0 on, not {list(value)!r:.200}; "
                    "for named classes give a list, in the order of the sorted names or of net.classes"
                )
            value = [value[number] for number in range(len(value))]
        return super()._checked(name, value)

    def _check(self) -> None:
        if self.soft_labels and self.ignore_label is not None:
            raise ValueError("ignore_label does not combine with soft_labels; use a sample_weight of 0")

    def target_shape(self, shape: Shape) -> Shape:
        shape = self._features_first(shape)
        if not shape or shape[0] < 2:
            raise ValueError(
                "it needs an output for each of two or more classes; for one, use BinaryCrossEntropy"
            )
        if self.class_weights is not None and len(self.class_weights) != shape[0]:
            raise ValueError(f"it has {len(self.class_weights)} class weights for {shape[0]} outputs")
        return shape[1:]

    def predict(self, outputs: Array) -> Array:
        return outputs.argmax(self._feature_axis)

    def predict_proba(self, outputs: Array) -> Array:
        return np.exp(log_softmax(outputs, self._feature_axis))

    def _class_count(self, shape: Shape) -> int:
        return self._features_first(shape)[0]

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        labels, classes = self._numbered(y, shape, classes)
        warn_of_other_order(self, classes or range(self._class_count(shape)), "the classes")
        if self.soft_labels and labels.shape[1:] == shape:
            check = partial(_distributions, self._feature_axis)
            return Column(labels, shape, dtype, check).checked(), classes
        count, *rest = self._features_first(shape)
        convert = partial(indices, count=count, what="the label", allowed=self.ignore_label)
        column = Column(labels, self._matched(labels, shape), np.dtype(np.int64), convert).checked()
        if not self.soft_labels:
            return column, classes

        def one_hot(rows: Array, start: int) -> np.ndarray:
            numbered = convert(rows, start).reshape(len(rows), 1, *rest)
            return self._from_first(numbered == np.arange(count).reshape(-1, *[1] * len(rest)))

        return Column(labels, shape, dtype, one_hot), classes

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        outputs = self._to_first(outputs)
        plan, count, smoothing = outputs.plan, outputs.shape[1], self.label_smoothing
        along_classes = (count, *[1] * (outputs.ndim - 2))
        classes = plan.positions(along_classes, plan.dtype)
        weight = counted = plan.full((len(outputs), 1, *outputs.shape[2:]), 1)
        share: Any = 1.0 if self.class_weights is None else self.class_weights.reshape(along_classes)

        def likeliest(scores: Tensor) -> Tensor:
            places: Any = np.where(scores == scores.max(1, keepdims=True), classes, np.inf)
            return places.min(1, keepdims=True)

        # The target distribution q, unnormalised: the loss is −Σ q·log p, and its gradient p·Σq − q.
        if self.soft_labels:
            targets = self._to_first(targets)
            label, q = likeliest(targets), targets * share
            weight = q.sum(1, keepdims=True).stored()
        else:
            labels = targets[:, None]
            label = labels.astype(plan.dtype).stored()
            if self.ignore_label is not None:
                weight = counted = (labels != self.ignore_label).astype(plan.dtype).stored()
            if self.class_weights is not None:
                weight = (counted * plan.constant(self.class_weights).rows(labels)).stored()
            q = np.where(classes == label, weight, 0)
        mass = weight
        if smoothing:
            q = (1 - smoothing) * q + counted * (smoothing / count * share)
            mass = (1 - smoothing) * weight + counted * (smoothing * float(np.mean(share)))
        outputs = outputs.stored()
        is_narrow = outputs.ndim == 2 and count < LINE and fills_vectors_better(len(outputs), than=count)
        if is_narrow and plan.backend.lanes > 1:
            outputs = outputs.stored(plan.empty(outputs.shape[::-1]).T)  # so that vectors run along the batch
        log_p: Any = log_softmax(outputs, 1)
        if self.ignore_label is not None:  # an ignored sample may have all its classes ruled out
            log_p = np.where(outputs == -np.inf, -np.inf, log_p)
        hits = counted * (likeliest(outputs) == label)
        # A class that is ruled out costs nothing.
        losses: Any = np.where((q == 0) & (log_p == -np.inf), 0, -q * log_p)
        return Terms(losses, weight, self._from_first(np.exp(log_p) * mass - q), hits, counted)


def _distributions(axis: int, rows: Array, start: int) -> np.ndarray:
    rows = to_host(rows)
    refuse_rows(~(rows >= 0), rows, start, "the probability", "is not 0 or more")
    sums = rows.sum(axis, dtype=float)
    refuse_rows(abs(sums - 1) > 0.01, sums, start, "the sum", "of the classes' probabilities is not 1")
    return rows


class _Binary(_Classifier):
    """Each output answers its own yes-or-no question."""

    def predict(self, outputs: Array) -> Array:
        labels = (outputs > 0).astype(np.int64)
        return labels.reshape(-1) if prod(labels.shape[1:]) == 1 else labels

    def _class_count(self, shape: Shape) -> int:
        return 2

    def _terms(self, outputs: Tensor, targets: Tensor, losses: Any, gradient: Any) -> Terms:
        ones = outputs.plan.full(outputs.shape, 1)
        return Terms(losses, ones, gradient, ((outputs > 0) == (targets > 0.5)).astype(outputs.dtype), ones)


class BinaryCrossEntropy(_Binary):
    """The mean of −w·t·log σ(output) − (1 − t)·log(1 − σ(output)), for targets t from 0 to 1.

    w is `pos_weight`: a number, or one for each output along the first axis; or the last, in a sequence or
    after a `Dense` whose outputs alone it fits.
    """

    _: KW_ONLY
    pos_weight: NonNegative | ClassWeights = 1.0

    _laid_out: Tensor | None = None  # the pos_weight of each number in a rearranged batch

    def target_shape(self, shape: Shape) -> Shape:
        if not (given := np.shape(self.pos_weight)):
            return shape
        is_last = type(shape) is FeaturesLast and given == shape[-1:]
        if is_last and given == shape[:1] and not self._default_axis:
            warn(
                f"pos_weight lies along axis 1, but the outputs of samples of shape {shape} are last; "
                "if it is meant for those, put a Transpose last and transpose y"
            )
        is_last &= given != shape[:1] or self._default_axis == -1
        if given != (found := self._features_first(SequenceShape(shape) if is_last else shape)[:1]):
            raise ValueError(
                f"it has {given[0]} pos_weights; give one, or one for each output along axis "
                f"{self._feature_axis}, which has {prod(found)}"
            )
        return shape

    def predict_proba(self, outputs: Array) -> Array:
        return sigmoid(outputs)

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        def convert(rows: Array, start: int) -> np.ndarray:
            rows = to_host(rows)
            refuse_rows(~((rows >= 0) & (rows <= 1)), rows, start, "the target", "is not from 0 to 1")
            return rows

        labels, found = self._numbered(y, shape, classes)
        is_newly_named = not classes and labels.size >= TELLING_LABELS
        if found and is_newly_named and np.all(np.greater(self.pos_weight, 1)) and labels.mean() > 0.5:
            warn(
                f"pos_weight weighs up {found[1]!r}, which is the later name but the commoner class; "
                f"to make {found[0]!r} the positive one, set net.classes = {[*found[::-1]]}"
            )
        return Column(labels, self._matched(labels, shape), dtype, convert).checked(), found

    def _pos_weight_for(self, outputs: Any) -> Any:
        """Shaped to broadcast over such a batch."""
        if self._laid_out is not None:
            return Variable(self._laid_out) if isinstance(outputs, Variable) else self._laid_out
        if np.ndim(weight := self.pos_weight) and self._feature_axis == 1:
            return np.reshape(weight, (-1, *[1] * (outputs.ndim - 2)))
        return weight

    def _rearranged(self, outputs: Tensor, rearrange: Callable[[Tensor], Tensor]) -> Loss:
        if not (np.ndim(self.pos_weight) and is_built_in(type(self))):
            return self
        weight = outputs.plan.constant(self._pos_weight_for(outputs)).broadcast_to(outputs.shape)
        return self._stand_in({"_laid_out": rearrange(weight)})

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        weight = self._pos_weight_for(outputs)
        positive = targets * weight
        mass = 1 + targets * (weight - 1)
        straight = (1 - targets) * np.maximum(outputs.stored(), 0) + positive * np.maximum(-outputs, 0)
        losses = straight + mass * np.log1p(np.exp(-abs(outputs)))
        return self._terms(outputs, targets, losses, mass * sigmoid(outputs) - positive)


class Hinge(_Binary):
    """The mean of max(0, 1 − s·output), where s is 1 for a label of 1 and −1 for a label of 0 or −1."""

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        def convert(rows: Array, start: int) -> np.ndarray:
            rows = to_host(rows)
            refuse_rows(~np.isin(rows, (-1, 0, 1)), rows, start, "the label", "is not 1, 0 or -1")
            return rows > 0

        labels, classes = self._numbered(y, shape, classes)
        wanted = self._matched(labels, shape)
        if classes is None and any((rows < 0).any() for rows in Column(labels, wanted, dtype).pieces()):
            classes = (-1, 1)  # so that `predict` answers in the same terms
        return Column(labels, wanted, dtype, convert).checked(), classes

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        sign = 2 * targets - 1
        shortfall = np.maximum(1 - sign * outputs, 0)
        return self._terms(outputs, targets, shortfall, np.where(shortfall > 0, -sign, 0))
