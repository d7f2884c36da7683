"""A batch's loss as a weighted sum and a sum of weights, which are divided only once for each update."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from solvers.checks import warn
from solvers.compiler import Tensor
from solvers.compiler.operations import accurate_sum
from solvers.registry import is_built_in

from ..layers.axes import FeaturesLast, marked_like
from ..layers.layer import Shape
from ..layers.traceable import arguments_of, is_function
from .classification import BinaryCrossEntropy
from .loss import Loss, trace_loss
from .trials import changes_when_cut


class Sums(NamedTuple):
    """One head's totals over a batch. Its mean loss is loss / weight."""

    loss: Any
    weight: Any
    hits: Any  # a classifier's accuracy is hits / counted
    counted: Any
    gradient: Callable[[Any], Tensor]  # from a factor, to the gradient of factor·loss by the outputs


def trace_sums(
    loss: Loss, outputs: Tensor, targets: Any, weights: Tensor | None, mask: Tensor | None, counts_hits: bool
) -> Sums:
    """`weights` has one for each sample, or like `mask` has the outputs' axes, with size 1 where it does not vary.

    With a weight for each position, the loss is shown each position as a sample of its own.
    """
    takes_mask = is_function(loss) and "mask" in arguments_of(loss.function)  # type: ignore[attr-defined]
    is_by_position = weights is not None and weights.ndim > 1
    if mask is not None and (is_by_position or not takes_mask):
        weights, mask = weighted(mask, weights), None
    shape = outputs.shape
    axes = [] if weights is None else [k for k in range(1, weights.ndim) if weights.shape[k] > 1]
    if axes:
        loss, outputs, targets = _by_position(loss, outputs, targets, axes, takes_mask)
    weights = None if weights is None else _folded(weights, axes).reshape(-1)
    if weights is not None and loss._is_classifier:  # a mask may rule out all the classes of a filler
        outputs = _zeroed(outputs, outputs == -np.inf, weights)
    if weights is not None and targets is not None and targets.dtype.kind == "f":
        targets = _zeroed(targets, np.isnan(targets), weights)
    terms = trace_loss(loss, outputs, targets, None if mask is None else mask.reshape(len(mask), -1))
    if weights is not None and not terms.is_per_sample:
        raise ValueError(
            "this loss is one number for the whole batch, so it takes no sample_weight, and no outputs of "
            "unequal lengths; return each sample's"
        )

    def gradient(factor: Any) -> Tensor:
        if callable(terms.gradient):
            found = terms.gradient((outputs.plan.full((), 1) if weights is None else weights) * factor)
        else:
            found = weighted(terms.gradient, weights) * factor
        found = found if is_built_in(type(loss)) else _dropped(found, weights)
        if not axes:
            return found
        order = _order(len(shape), axes)
        return found.reshape([shape[k] for k in order]).transpose(np.argsort(order).tolist())

    losses = terms.losses if is_built_in(type(loss)) else _dropped(terms.losses, weights)
    parts = losses, terms.weights, *((terms.hits, terms.counted) if counts_hits else (None, None))
    summed, weight, hits, counted = (0 if part is None else _total(part, weights) for part in parts)
    return Sums(summed, weight, hits, counted, gradient)


def _by_position(
    loss: Loss, outputs: Tensor, targets: Any, axes: Sequence[int], takes_mask: bool
) -> tuple[Loss, Tensor, Any]:
    """The three, with each place along these axes of the outputs as a sample of its own."""
    shape, wanted = outputs.shape, (outputs if targets is None else targets).shape
    target_axes = _target_axes(loss, shape, wanted, axes)

    def cut(outputs: Tensor, targets: Any) -> tuple[Tensor, Any]:
        return _folded(outputs, axes), None if targets is None else _folded(targets, target_axes)

    if takes_mask or changes_when_cut(loss, shape[1:], wanted[1:], cut, prod(shape[k] for k in axes)):
        warn(
            f"{type(loss).__name__} {'names `mask`' if takes_mask else 'needs whole samples'}, but with a weight "
            "for each output or position, or with unequal lengths, it is shown each alone; give one weight for "
            "each sample and put any others in the targets, and for unequal lengths use `mask` in its function"
        )
    if loss._feature_axis % len(shape) in axes:
        loss = loss._rearranged(outputs, lambda x: _folded(x, axes))
    return loss, *cut(outputs, targets)


def weighted(terms: Tensor, weights: Tensor | None) -> Tensor:
    """weights[sample]·terms[sample, ...]"""
    if weights is None:
        return terms
    return terms * weights.reshape(*weights.shape, *[1] * (terms.ndim - weights.ndim))


def _dropped(terms: Tensor, weights: Tensor | None) -> Any:
    """With 0 for what has no weight and is not finite, as a user's loss may be on padding."""
    return terms if weights is None else _zeroed(terms, ~np.isfinite(terms), weights)


def _zeroed(x: Any, is_missing: Any, weights: Tensor) -> Any:
    """What is missing and has a weight of 0 becomes 0, since 0·NaN would spoil the sums."""
    return np.where((weights.reshape(-1, *[1] * (x.ndim - 1)) == 0) & is_missing, 0, x)


def _total(terms: Tensor, weights: Tensor | None) -> Any:
    """Σ weights[sample]·terms[sample, ...]"""
    if terms.node.op == "const":
        each = terms.node.value * prod(terms.shape[1:])
        return terms.plan.full((), each * len(terms)) if weights is None else each * weights.sum()
    return accurate_sum(weighted(terms, weights))


def _order(ndim: int, axes: Sequence[int]) -> list[int]:
    return [0, *axes, *(k for k in range(1, ndim) if k not in axes)]


def _folded(x: Tensor, axes: Sequence[int]) -> Tensor:
    """These axes go into the batch's, and are left with size 1."""
    rest = [1 if k in axes else x.shape[k] for k in range(1, x.ndim)]
    return x.transpose(_order(x.ndim, axes)).reshape(-1, *rest) if axes else x


def _target_axes(loss: Loss, outputs: Shape, targets: Shape, axes: Sequence[int]) -> list[int]:
    """Where a batch's targets have these axes of its outputs. Labels lack the classes' axis."""
    rest = _order(len(outputs), axes)[1 + len(axes) :]
    are_labels = rest and len(targets) < len(outputs)
    lost = rest[0 if loss._feature_axis == 1 else -1] if are_labels else len(outputs)
    found = [k - (k > lost) for k in axes]
    if [targets[k : k + 1] for k in found] != [outputs[k : k + 1] for k in axes]:
        raise ValueError(
            f"{type(loss).__name__} has targets of shape {targets} for outputs of shape {outputs}, "
            "so it cannot be taken position by position; give it one weight for each sample, and one length"
        )
    return found


def weight_shape(loss: Loss, given: Shape, output: Shape) -> Shape:
    """What one sample's weights are reshaped to: () for one number, or else the output's axes."""
    if prod(given) == 1:
        return ()
    is_last = loss._feature_axis == -1 or isinstance(output, FeaturesLast)
    first, last = (1, *output[1:]), (*output[:-1], 1)
    shapes = sorted([last, first] if is_last else [first, last], key=lambda shape: shape != given)
    for shape in [*shapes, output] if is_built_in(type(loss)) or len(output) == 1 else shapes:
        if [size for size in shape if size > 1] == [size for size in given if size > 1]:
            folded = (1 if own > 1 else size for own, size in zip(shape, output, strict=True))
            try:
                if not (isinstance(loss, BinaryCrossEntropy) and is_built_in(type(loss))):
                    loss.target_shape(marked_like(output, folded))
            except ValueError:  # the weights would lie along its classes
                continue
            return tuple(shape)
    raise ValueError(
        f"sample_weight has rows of shape {given}; give one number for each sample, "
        f"or for each position of outputs of shape {tuple(output)}. They cannot vary along the classes"
    )
