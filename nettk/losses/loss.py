"""What every loss is. It gives a sum and a weight, so that batches of any size combine exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from solvers.checks import warn
from solvers.compiler import Array, Tensor
from solvers.compiler.autodiff import Variable, ancestors, gradients
from solvers.compiler.backend import to_host
from solvers.options import Configurable
from solvers.registry import is_built_in, overrides

from ..data.arrays import numbers
from ..data.columns import Column, Shape, refuse_rows
from ..layers.axes import AlongAxis
from ..layers.eager import fill
from ..layers.traceable import Traceable, arguments_of

Classes = tuple[Any, ...] | None  # the labels that a classifier's outputs stand for, if not 0, 1, 2, ...


class Terms(NamedTuple):
    """The loss is Σ losses / Σ weights. All but `gradient` may have any shape that starts with the batch."""

    losses: Tensor
    weights: Tensor
    # Of Σ losses, by the outputs. Where a sample's loss may depend on other samples' outputs, it is instead
    # a function from a factor on each sample's loss to the gradient of that weighted sum.
    gradient: Tensor | Callable[[Tensor], Tensor]
    hits: Tensor | None = None  # a classifier's accuracy is Σ hits / Σ counted
    counted: Tensor | None = None
    is_per_sample: bool = True  # or else it is one number for the batch, repeated


class Loss(AlongAxis, Traceable, Configurable):
    """To write a loss, declare its options as annotated attributes and define `function`.

    `function(self, outputs, targets)` returns each sample's loss, or one number for the batch, in NumPy that
    is traced, differentiated and compiled. It need not take targets. For what cannot be traced, define
    `forward` instead.
    """

    integer_targets: ClassVar[bool] = False  # whether `function` takes them as int64, not in the net's type

    _is_classifier: ClassVar[bool] = False

    def takes_targets(self) -> bool:
        """False if its `function` takes only the outputs, so that it needs no y."""
        return not self._has_function or len(self._function_arguments()) > 1

    def _function_arguments(self) -> list[str]:
        return [name for name in arguments_of(self.function) if name != "mask"]  # type: ignore[attr-defined]

    def _is_editable(self, name: str) -> bool:
        return name in self._float_options()

    def forward(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        """Return each sample's loss, of shape (batch,), and the gradient of their sum by the outputs."""
        if type(self)._trace is not Loss._trace or self._has_function:
            base = next(base for base in type(self).__mro__ if is_built_in(base)).__name__
            raise TypeError(
                f"{base} runs as compiled kernels, and has no forward to call; for its value use net.evaluate, "
                "and in a forward of your own write out the formula"
            )
        name = type(self).__name__
        raise NotImplementedError(f"{name} must define function(self, outputs, targets) or forward")

    def target_shape(self, shape: Shape) -> Shape:
        """The shape of one sample's target, given that of its output. Raise if the output will not do.

        By default it is the output's, but whole numbers are taken to be labels, which lack its classes' axis.
        """
        return self._features_first(shape)[1:] if self._has_function and self.integer_targets else shape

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

    def _trace_derived(self, outputs: Tensor, targets: Tensor | None, mask: Tensor | None) -> Terms:
        plan, batch = outputs.plan, outputs.shape[:1]
        inputs = [Variable.input(outputs, needs_gradient=True)]
        if targets is not None and self.takes_targets():
            inputs.append(Variable(targets))
        takes_mask = "mask" in arguments_of(self.function)  # type: ignore[attr-defined]
        extras = {"mask": None if mask is None else Variable(mask)} if takes_mask else {}
        found = self._traced(plan, lambda loss: loss.function(*(x.copy() for x in inputs), **extras))  # type: ignore[attr-defined]
        if found.shape not in (batch, ()):
            raise ValueError(
                f"{type(self).__name__}.function gives shape {found.shape} for outputs of shape {outputs.shape}; "
                f"return each sample's loss, of shape {batch}, by a sum or mean over the other axes"
            )
        if len(inputs) > 1 and _crosses(found, *inputs):
            warn(
                f"{type(self).__name__}.function sets every output against every target, by broadcasting shapes "
                f"{batch} and {(*batch, 1)}; the outputs have shape {outputs.shape}, and the targets "
                f"{inputs[1].shape}. Index both alike, or if that is meant, give the first a [None]"
            )

        def gradient(factors: Tensor) -> Tensor:
            seed = factors.broadcast_to(batch) if found.ndim else factors * batch[0]
            return gradients(found, seed, inputs[:1])[0]

        losses = found.tensor.broadcast_to(batch)
        return Terms(losses, plan.full(batch, 1), gradient, is_per_sample=bool(found.ndim))

    def _rearranged(self, outputs: Tensor, rearrange: Callable[[Tensor], Tensor]) -> Loss:
        """The loss for these outputs, once their features have been moved like this."""
        return self

    def _targets(self, y: Any, shape: Shape, dtype: np.dtype, classes: Classes) -> tuple[Column, Classes]:
        """The targets for outputs of this shape, and the classes as they stand having seen them."""
        array = numbers(y, "y")
        if not (self._has_function and self.integer_targets):
            return Column(array, self._matched(array, shape), dtype), classes
        is_like_outputs = array.shape[1:] == shape and not overrides(type(self), "target_shape")
        wanted = shape if is_like_outputs else self._matched(array, shape)
        return Column(array, wanted, np.dtype(np.int64), _whole_numbers).checked(), classes

    def _matched(self, y: Any, shape: Shape) -> Shape:
        """Axes of length 1 may come and go, but nothing is ever broadcast."""
        wanted = tuple(self.target_shape(shape))
        if [size for size in y.shape[1:] if size != 1] != [size for size in wanted if size != 1]:
            is_own = not is_built_in(type(self))
            advice = "; if y is right, define the loss's target_shape(shape)" if is_own else ""
            if self._is_classifier and y.shape[1:] == shape:
                advice = "; give class numbers, as with y.argmax(1), or set the loss's soft_labels"
            raise ValueError(
                f"y has shape {y.shape}, but {type(self).__name__} on outputs of shape {(len(y), *shape)} "
                f"needs {(len(y), *wanted)}{advice}"
            )
        return wanted

    def _class_count(self, shape: Shape) -> int:
        """How many class names such outputs can take."""
        return 0


def _crosses(result: Variable, outputs: Variable, targets: Variable) -> bool:
    """Whether a row made from only one of these is broadcast against a column made from only the other."""
    count, sources = len(outputs), {outputs.serial: {"outputs"}, targets.serial: {"targets"}}
    for x in ancestors([result]):
        origins = {each.shape: sources[each.serial] for each in x.operands}
        sources.setdefault(x.serial, set().union(*(sources[each.serial] for each in x.operands)))
        row, column = origins.get((count,)), origins.get((count, 1))
        if count > 1 and x.shape == (count, count) and row and column and row.isdisjoint(column):
            return True
    return False


def _whole_numbers(rows: Array, start: int) -> np.ndarray:
    rows = to_host(rows)
    with np.errstate(invalid="ignore"):
        whole = rows.astype(np.int64)
    fault = "is not a whole number, as integer_targets requires"
    refuse_rows(whole != rows, rows, start, "the target", fault)
    return whole


def trace_loss(loss: Loss, outputs: Tensor, targets: Any, mask: Tensor | None = None) -> Terms:
    """Add the loss to a plan. A user's code takes the place of a built-in loss, but for its accuracy."""
    if loss._has_function:
        terms = loss._trace_derived(outputs, targets, mask)
    elif overrides(type(loss), "forward"):
        terms = Loss._trace(loss, outputs, targets)
    else:
        return loss._trace(outputs, targets)
    if loss._is_classifier:
        built_in = loss._trace(outputs, targets)
        return terms._replace(hits=built_in.hits, counted=built_in.counted)
    return terms
