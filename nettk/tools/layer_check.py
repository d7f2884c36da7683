"""Checks a layer's backward pass against numerical gradients, and that it survives a file."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..layers import Layer
from ..net import Net, load, model_of

BATCH = 3
PROBES = 24  # elements of each array
NUDGE = 1e-6
TOLERANCE = 1e-5


def check_layer(layer: Layer, input_shape: int | Sequence[int], seed: int = 0) -> bool:
    """Raise AssertionError, saying what is wrong, or return True. It works on a float64 clone of the layer."""
    net = Net([layer.clone()], input_shape, seed=seed, device="numpy", dtype="float64")
    rng, shape, indices = (
        np.random.default_rng(seed),
        (BATCH, *net.input_shape),
        model_of(net).wiring.index_count,
    )
    x = rng.integers(indices, size=shape) if indices else rng.standard_normal(shape)
    dy = rng.standard_normal((BATCH, *net.output_shape))
    for parameter in net.params.values():  # zeros and ones would hide a missing factor
        parameter.value += 0.1 * rng.standard_normal(parameter.value.shape)

    def outputs() -> np.ndarray:
        model_of(net).draws = 0  # the same dropout each time
        return net(x, training=True)

    dx = net.backward(x, dy)
    arrays = {} if indices else {"x": (x, dx)}
    arrays |= {name: (p.value, p.grad.copy()) for name, p in net.params.items()}
    for name, (values, gradient) in arrays.items():
        for place in rng.permutation(values.size)[:PROBES]:
            index = tuple(map(int, np.unravel_index(place, values.shape)))
            centre, sums = values[index], []
            for side in (1, -1):
                values[index] = centre + side * NUDGE
                sums.append((outputs() * dy).sum())
            values[index], slope = centre, (sums[0] - sums[1]) / (2 * NUDGE)
            if not abs(gradient[index] - slope) <= TOLERANCE * max(abs(slope), abs(gradient).max(), 1e-2):
                raise AssertionError(
                    f"{layer!r}: the backward pass gives {gradient[index]:.6g} for {name}{list(index)}, "
                    f"but the forward pass has a slope of {slope:.6g} there"
                )

    with tempfile.TemporaryDirectory() as folder:
        net.save(Path(folder, "layer.h5"))
        if not np.array_equal(load(Path(folder, "layer.h5"), "numpy")(x), net(x)):
            raise AssertionError(
                f"{layer!r} gives other outputs once saved and loaded; "
                "all that it depends on must be an annotated option or a parameter"
            )
    return True
