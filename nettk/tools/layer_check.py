"""Checks a layer's or a loss's gradients against numerical ones, and that it survives a file."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.checks import checked

from ..layers import Layer
from ..layers.layer import Shape
from ..losses import Loss
from ..net import Net, load, model_of

BATCH = 3
PROBES = 24  # elements of each array
NUDGE = 1e-6
TOLERANCE = 1e-5


def check_layer(layer: Layer, input_shape: int | Sequence[int], seed: int = 0) -> bool:
    """Raise AssertionError, saying what is wrong, or return True. It works on a float64 clone of the layer."""
    net = Net(
        [checked("layer", Layer, layer).clone()], input_shape, seed=seed, device="numpy", dtype="float64"
    )
    rng, wiring = np.random.default_rng(seed), model_of(net).wiring  # which has a number for each None
    shape, indices = (BATCH, *wiring.shape_of(0)), wiring.index_count
    x = rng.integers(indices, size=shape) if indices else rng.standard_normal(shape)
    dy = rng.standard_normal((BATCH, *wiring.shape_of(wiring.output)))
    for parameter in net.params.values():  # zeros and ones would hide a missing factor
        parameter.value += 0.1 * rng.standard_normal(parameter.value.shape)

    def total() -> float:
        model_of(net).draws.count = 0  # the same dropout each time
        return (net(x, training=True) * dy).sum()

    dx = net.backward(x, dy)
    arrays = {} if indices else {"x": (x, dx)}
    arrays |= {name: (p.value, p.grad.copy()) for name, p in net.params.items()}
    for name, (values, gradient) in arrays.items():
        for index, slope in _mismatches(total, values, gradient, rng):
            raise AssertionError(
                f"{layer!r}: the backward pass gives {gradient[index]:.6g} for {name}{list(index)}, "
                f"but the forward pass has a slope of {slope:.6g} there"
            )
    return _survives_a_file(layer, net, lambda net: net(x))


def check_loss(loss: Loss, output_shape: int | Sequence[int], seed: int = 0, targets: Any = None) -> bool:
    """As `check_layer`, for a loss on outputs of this shape. Give a few `targets` if random ones will not do."""
    loss, rng = checked("loss", Loss, loss).clone(), np.random.default_rng(seed)
    shape = model_of(Net([], output_shape, loss, device="numpy")).wiring.shape_of(0)
    y = _random_targets(loss, shape, rng) if targets is None else targets
    x = np.zeros((2 * BATCH if y is None else len(y), *shape))  # without y, it may need pairs of views
    net = Net([_Offsets(len(x))], shape, loss, seed=seed, device="numpy", dtype="float64")
    (outputs,) = net.params.values()

    def total() -> float:
        return net.evaluate(x, y)["loss"] * len(x)

    try:
        net.compute_gradients(x, y)
    except NonFiniteError:  # it may want probabilities or rates
        outputs.value = rng.uniform(0.1, 0.9, x.shape)
        net.compute_gradients(x, y)
    gradient = outputs.grad * len(x)
    for index, slope in _mismatches(total, outputs.value, gradient, rng):
        is_off_by_batch = np.isclose(slope, gradient[index] * np.array([len(x), 1 / len(x)]), 1e-3, 0).any()
        advice = f"; that is off by the batch size, {len(x)}: return the gradient of the losses' sum"
        raise AssertionError(
            f"{loss!r} gives a gradient of {gradient[index]:.6g} for outputs{list(index)}, but the sum of its "
            f"losses has a slope of {slope:.6g} there{advice if is_off_by_batch else ''}"
        )
    return _survives_a_file(loss, net, lambda net: net.evaluate(x, y)["loss"])


class _Offsets(Layer):
    """Gives each sample of a batch its own parameters, whose gradient is therefore that of the outputs."""

    batch: int

    def build(self, shape: Shape) -> Shape:
        self.add_param("weight", (self.batch, *shape), "normal")
        return shape

    def function(self, x: Any, weight: Any) -> Any:
        return x + weight[np.arange(len(x)) % self.batch]  # inference may pad the batch


def _random_targets(loss: Loss, shape: Shape, rng: np.random.Generator) -> np.ndarray | None:
    if not loss.takes_targets():
        return None
    wanted = tuple(loss.target_shape(shape))
    are_labels = loss._is_classifier or loss.integer_targets or len(wanted) < len(shape)
    count = loss._class_count(shape) or max(loss._features_first(shape)[:1], default=2)
    return rng.integers(count, size=(BATCH, *wanted)) if are_labels else rng.random((BATCH, *wanted))


def _mismatches(
    total: Callable[[], float], values: np.ndarray, gradient: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Some places in `values` at which the total's slope is not the gradient, with that slope."""
    for place in rng.permutation(values.size)[:PROBES]:
        index = tuple(map(int, np.unravel_index(place, values.shape)))
        centre, sums = values[index], []
        for side in (1, -1):
            values[index] = centre + side * NUDGE
            sums.append(total())
        values[index], slope = centre, (sums[0] - sums[1]) / (2 * NUDGE)
        if not abs(gradient[index] - slope) <= TOLERANCE * max(abs(slope), abs(gradient).max(), 1e-2):
            yield index, slope


def _survives_a_file(thing: Layer | Loss, net: Net, results: Callable[[Net], Any]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        net.save(Path(folder, "net.h5"))
        if not np.array_equal(results(load(Path(folder, "net.h5"), "numpy")), results(net)):
            raise AssertionError(
                f"{thing!r} gives other results once saved and loaded; "
                "all that it depends on must be an annotated option or a parameter"
            )
    return True
