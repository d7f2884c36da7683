"""Runs a net in inference mode over any number of samples, in batches of a few planned sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from solvers.kernels import Array, Plan
from solvers.kernels.backend import is_on_gpu

from .batch import Batch, total
from .data import Capacity, Column
from .layers import Layer
from .layers.passes import Pass
from .step import mean

if TYPE_CHECKING:
    from .net import Net

LARGEST_BATCH = 256
LARGEST_OUTPUT = 2**23  # numbers from any one layer; it bounds a plan's memory
CACHED_OUTPUT = 2**19  # so many stay in a processor's cache on their way to the next layer


class Inference:
    """Fills `result` with the outputs of the net or of one layer, or with the loss's sums."""

    def __init__(
        self, net: Net, size: int, columns: Sequence[Column], layer: Layer | None, capacity: Capacity | None
    ) -> None:
        backend = net._backend
        plan, self.batch = Plan(backend, net.dtype), Batch(backend, size, columns, capacity)
        x, *rest = self.batch.tensors(plan)
        y = Pass(plan).output(net.layers, x, layer)
        if rest:
            terms = net._require_loss()._trace(y, rest[0])
            sums = [
                total(x, rest[1])
                for x in (terms.losses, terms.weights, terms.hits, terms.counted)
                if x is not None
            ]
            self.result = backend.zeros((len(sums),), net.dtype)
            for index, value in enumerate(sums):
                plan.assign((plan.array(self.result)[index], value))
        else:
            self.result = backend.zeros(y.shape, net.dtype)
            plan.assign((plan.array(self.result), y))
        segment = plan.compile()
        self.run = backend.program(segment)
        self._run_on = None if rest or capacity else backend.borrowing(segment, self.batch.arrays[0])

    def direct(self, x: np.ndarray) -> np.ndarray:
        """A whole batch on the host, with nothing to check: for one sample, checks would cost more than the net."""
        if (
            self._run_on
            and x.dtype == self.batch.arrays[0].dtype
            and x.flags.c_contiguous
            and x.flags.aligned
        ):
            self._run_on(x)
        else:
            self.batch.arrays[0][...] = x
            self.run(1)
        return self.result.copy()


def _spans(net: Net, count: int) -> Iterator[tuple[int, int, int]]:
    """Each batch's first and last rows, and the size of its plan: a power of two, so that few are needed."""
    widest = max((prod(place.output_shape) for place in net._wiring.places), default=1)
    room = max(CACHED_OUTPUT, 32 * widest) if net.device == "cpu" else LARGEST_OUTPUT
    step = min(LARGEST_BATCH, 1 << max(0, (min(room, LARGEST_OUTPUT) // widest).bit_length() - 1))
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield start, stop, 1 << (stop - start - 1).bit_length()


def planned(
    net: Net,
    size: int,
    columns: Sequence[Column],
    layer: Layer | None = None,
    capacity: Capacity | None = None,
) -> Inference:
    return net._plans.get_or_make(
        (size, len(columns), layer, capacity), lambda: Inference(net, size, columns, layer, capacity), 12
    )


def outputs(net: Net, x: Column, layer: Layer | None) -> Array:
    """On the device if x is, and otherwise on the host."""
    places = [place for place in net._wiring.places if place.layer is layer]
    shape, backend = (len(x), *(places[0].output_shape if places else net.output_shape)), net._backend
    stays = is_on_gpu(x.source) and backend.name.startswith("cuda")
    result = backend.zeros(shape, net.dtype) if stays else np.empty(shape, net.dtype)
    for start, stop, size in _spans(net, len(x)):
        inference = planned(net, size, [x], layer, capacity := x.capacity(start, stop))
        inference.batch.load([x.read(start, stop)])
        inference.run(1)
        if len(x) == size and not (layer or capacity or x.convert or is_on_gpu(inference.result)):
            net._direct[(size, *x.shape), x.source.dtype] = inference.direct
        if stays:
            backend.write(result[start:stop], inference.result[: stop - start])
        else:
            result[start:stop] = backend.read(inference.result)[: stop - start]
    return result


def scores(net: Net, x: Column, y: Column, weights: Column | None = None) -> dict[str, float]:
    sums = np.zeros(())
    for start, stop, size in _spans(net, len(x)):
        inference = planned(net, size, [x, y, Column(None, (), net.dtype)], None, x.capacity(start, stop))
        share = np.zeros(size)  # padding counts for nothing
        share[: stop - start] = weights.read(start, stop) if weights else 1
        inference.batch.load([x.read(start, stop), y.read(start, stop), share])
        inference.run(1)
        sums = sums + net._backend.read(inference.result).astype(float)
    if sums[1] == 0:
        raise ValueError("there is nothing to score: every label is ignored, or has a weight of 0")
    pairs = zip(("loss", "accuracy"), sums[::2].tolist(), sums[1::2].tolist(), strict=False)
    return {name: mean(top, bottom) for name, top, bottom in pairs}
