"""What every loss is. It gives a sum and a weight, so that batches of any size combine exactly."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from solvers.compiler import Array, Tensor
from solvers.options import Configurable
from solvers.registry import is_built_in, overrides

from ..data.columns import Column, Shape, numbers
from ..layers.layer import fill

Classes = tuple[Any, ...] | None  # the labels that a classifier's outputs stand for, if not 0, 1, 2, ...


class Terms(NamedTuple):
    """The loss is Σ losses / Σ weights. All but `gradient` may have any shape that starts with the batch."""

    losses: Tensor
    weights: Tensor
    gradient: Tensor  # of Σ losses, by the outputs
    hits: Tensor | None = None  # a classifier's accuracy is Σ hits / Σ counted
    counted: Tensor | None = None


class Loss(Configurable):
    """To write a loss, declare its options as annotated attributes and define `forward`."""

    _is_classifier: ClassVar[bool] = False

    def forward(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        """Return each sample's loss, of shape (batch,), and the gradient of their sum by the outputs."""
        if type(self)._trace is not Loss._trace:
            base = next(base for base in type(self).__mro__ if is_built_in(base)).__name__
            raise TypeError(
                f"{base} runs as compiled kernels, and has no forward to call; for its value use net.evaluate, "
                "and in a forward of your own write out the formula"
            )
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, outputs, targets)")

    def target_shape(self, shape: Shape) -> Shape:
        """The shape of one sample's target, given that of its output. Raise if the output will not do."""
        return shape

    def predict(self, outputs: Array) -> Array:
        """What `Net.predict` returns for these outputs."""
        return outputs

    def predict_proba(self, outputs: Array) -> Array:
        raise ValueError(
            f"{type(self).__name__} gives no probabilities; use predict, or call the net for raw outputs"
        )

    def _trace(self, outputs: Tensor, targets: Tensor) -> Terms:
        backend, name = outputs.plan.backend, type(self).__name__

        def call(outputs: Array, targets: Array, losses: Array, gradient: Array) -> None:
            results = self.forward(outputs.copy(), targets.copy())
            if not (isinstance(results, tuple) and len(results) == 2):
                raise TypeError(f"{name}.forward must return each sample's loss and the gradient")
            fill(losses, results[0], f"the loss from {name}", backend)
            fill(gradient, results[1], f"the gradient from {name}", backend)

        losses, gradient = outputs.plan.call(call, [outputs, targets], [outputs.shape[:1], outputs.shape])
        return Terms(losses, outputs.plan.full(losses.shape, 1), gradient)

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        """The targets for outputs of this shape, and the classes as they stand having seen them."""
        array = numbers(y, "y")
        return Column(array, self._matched(array, shape), dtype), classes

    def _matched(self, y: Any, shape: Shape) -> Shape:
        """Axes of length 1 may come and go, but nothing is ever broadcast."""
        wanted = tuple(self.target_shape(shape))
        if [size for size in y.shape[1:] if size != 1] != [size for size in wanted if size != 1]:
            is_distribution = self._is_classifier and y.shape[1:] == shape
            advice = "; give class numbers, as with y.argmax(1), or set the loss's soft_labels"
            raise ValueError(
                f"y has shape {y.shape}, but {type(self).__name__} on outputs of shape {(len(y), *shape)} "
                f"needs {(len(y), *wanted)}{advice if is_distribution else ''}"
            )
        return wanted

    def _class_count(self, shape: Shape) -> int:
        """How many class names such outputs can take."""
        return 0


def trace_loss(loss: Loss, outputs: Tensor, targets: Tensor) -> Terms:
    """Add the loss to a plan. A user's `forward` takes the place of a built-in loss, but for its accuracy."""
    terms = loss._trace(outputs, targets)
    if overrides(type(loss), "forward") and type(loss)._trace is not Loss._trace:
        return Loss._trace(loss, outputs, targets)._replace(hits=terms.hits, counted=terms.counted)
    return terms
