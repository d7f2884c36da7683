"""Finds out, by trying it, what a loss makes of its outputs and targets."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from math import isclose, prod
from typing import Any

import numpy as np

from solvers.compiler import Backend, Plan, backend_for
from solvers.registry import is_built_in, overrides

from ..layers.axes import SequenceShape
from ..layers.layer import Shape
from ..layers.traceable import is_function
from .loss import Loss, trace_loss

TRIAL_ROWS = 12  # so that each half can still be pairs or triplets
LARGEST_TRIED = 2**18  # outputs of one sample
# The right class's logit and the others'. It ends beyond a target of 1, but short of what smoothed labels allow.
RISING_SURENESS = (0.25, -0.25), (0.5, -0.5), (1, -0.5), (1.75, -0.5)


def is_in_units_of_targets(loss: Loss, shape: Shape, size: float, backend: Backend) -> bool:
    """Whether, for targets that all have this size, outputs of that size lose less than much smaller or larger ones.

    That is so for any distance or quantile loss, and not where the outputs are logarithms or only directions.
    `shape` is that of one sample's outputs, and `backend` the one whose arrays a `forward` expects.
    """
    target = np.full(loss.target_shape(shape), float(size))
    matched, *others = losses_at(loss, shape, (size, size / 4, size * 4), target, backend)
    # A loss that only ranks or correlates the outputs gives all three alike, but for rounding.
    return all(matched < x and not isclose(matched, x, rel_tol=1e-6, abs_tol=1e-12) for x in others)


def losses_at(
    loss: Loss, shape: Shape, outputs: Sequence[float], target: np.ndarray, backend: Backend
) -> list[float]:
    """A sample's loss if it has this target and all its outputs are each of these numbers; or 0 if it is refused."""
    targets = np.stack([target, target])
    return _losses(loss, [(np.full((2, *shape), float(x)), targets) for x in outputs], backend)


def compares_samples(loss: Loss, shape: Shape, backend: Backend) -> bool:
    """Whether a batch's loss is not just the mean of its halves', as when it sets samples against each other."""
    if not _can_be_tried(loss, shape):
        return False
    rng, dtype = np.random.default_rng(0), np.int64 if loss.integer_targets else float
    outputs, found = rng.uniform(0.1, 0.9, (TRIAL_ROWS, *shape)), []
    wanted = (TRIAL_ROWS, *(loss.target_shape(shape) if loss.takes_targets() else ()))
    for targets in rng.integers(2, size=wanted), rng.uniform(1, 2, wanted):  # either may be all that it takes
        batch = outputs, targets.astype(dtype)
        batches = [batch, *zip(*(np.split(x, 2) for x in batch), strict=True)]
        whole, *halves = _losses(loss, batches, backend)
        found.append(abs(whole - np.mean(halves)) > 1e-4 * abs(whole))
    return any(found)


def levels_off(loss: Loss, shape: Shape, backend: Backend) -> bool:
    """Whether a user's loss all but stops growing as the outputs go far wrong, as a Dice or Brier score does."""
    if is_built_in(type(loss)) or not _can_be_tried(loss, shape):
        return False
    rng, dtype = np.random.default_rng(0), np.int64 if loss.integer_targets else float
    outputs = rng.normal(size=(TRIAL_ROWS, *shape))
    targets = rng.integers(2, size=(TRIAL_ROWS, *(loss.target_shape(shape) if loss.takes_targets() else ())))
    batches = [(size * outputs, targets.astype(dtype)) for size in (1, 1000, 10_000)]
    near, far, farther = _losses(loss, batches, backend)
    return abs(farther - far) < abs(far - near) + 1e-6 * abs(near)  # which allows for rounding


def changes_when_cut(
    loss: Loss, outputs: Shape, targets: Shape, cut: Callable[[Any, Any], Sequence[Any]], places: int
) -> bool:
    """Whether a user's function is no mean or sum over the places into which cut(outputs, targets) parts a sample.

    The shapes are one sample's. Two batches are set against each other, so that an added constant does not count.
    """
    if is_built_in(type(loss)) or not (is_function(loss) and _can_be_tried(loss, outputs)):
        return False
    rng, batches = np.random.default_rng(0), []
    for _ in range(2):
        x, y = (rng.uniform(0.1, 0.9, (2, *shape)) for shape in (outputs, targets))
        batch = x, y.round().astype(np.int64) if loss.integer_targets else y
        batches += [batch, cut(*batch)]
    whole, parted = np.subtract(*np.reshape(_losses(loss, batches, backend_for("numpy")), (2, 2))).tolist()
    summed = (count for count in range(1, places + 1) if not places % count)
    # The margin allows for a small number that keeps a divisor from being 0.
    return all(abs(whole - count * parted) > 1e-3 * abs(whole) + 1e-12 for count in summed)


def classes_told_apart(loss: Loss, shape: Shape, backend: Backend) -> int:
    """Of how many classes a user's loss takes these outputs to be the logits; or 0 if it is no classifier's.

    A classifier's loss keeps falling, though not below 0, as the outputs grow surer of the right class.
    Outputs that each answer a question of their own count as 2 classes.
    """
    if not (_can_be_tried(loss, shape) and loss.takes_targets() and shape) or is_built_in(type(loss)):
        return 0
    wanted = tuple(loss.target_shape(shape))
    has_classes_last = isinstance(shape, SequenceShape) or (wanted == shape[:-1] and wanted != shape[1:])
    axis = len(shape) if has_classes_last else 1  # of a batch
    count, is_right = shape[axis - 1], np.zeros((2, *shape))
    np.moveaxis(is_right, (0, axis), (-2, -1))[...] = np.eye(2, count)  # a sample of class 0, and one of 1
    takes_indices = prod(wanted) != prod(shape)
    labels = is_right.argmax(axis) if takes_indices else is_right
    if labels.size != 2 * prod(wanted):
        return 0
    targets = labels.reshape(2, *wanted).astype(np.int64 if loss.integer_targets else float)
    logits = [np.where(is_right, right, wrong) for right, wrong in RISING_SURENESS]
    shifted, *losses = _losses(loss, [(x, targets) for x in (logits[0] + 1, *logits)], backend)
    is_falling = losses == sorted(losses, reverse=True) and 0 <= losses[-1] < 0.9 * losses[0]
    if not is_falling or compares_samples(loss, shape, backend):
        return 0
    return max(count, 2) if takes_indices or isclose(shifted, losses[0]) else 2


def _can_be_tried(loss: Loss, shape: Shape) -> bool:
    return (is_function(loss) or overrides(type(loss), "forward")) and prod(shape) <= LARGEST_TRIED


def _losses(loss: Loss, batches: Sequence[Sequence[np.ndarray]], backend: Backend) -> list[float]:
    """For each pair of outputs and targets; or zeros, if any is refused."""
    backend = backend if overrides(type(loss), "forward") else backend_for("numpy")
    plan, losses = Plan(backend, np.float64), backend.zeros((len(batches),), np.float64)
    with _leaving_no_trace():
        twin = deepcopy(loss.clone())  # for it may keep counts of what it meets
        if loss._feature_axis == -1:  # which a clone forgets
            twin._axis_for(SequenceShape((1, 1)))
        for k, (outputs, targets) in enumerate(batches):
            terms = trace_loss(twin, plan.constant(outputs), plan.constant(targets))
            plan.assign((plan.array(losses)[k], terms.losses.sum() / terms.weights.sum()))
        backend.program(plan.compile())(1)
    return backend.read(losses).tolist()


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """A user's loss may draw random numbers, or refuse or warn of a batch that the user never gave."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with suppress(Exception), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)
