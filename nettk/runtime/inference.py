"""Runs a model in inference mode over any number of samples, in batches of a few planned sizes."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from solvers.compiler import Array, Plan
from solvers.compiler.backend import is_on_gpu
from solvers.registry import is_built_in

from ..data.batch import Batch, BatchShape
from ..data.columns import Column
from ..data.recent import FEWEST_ENTRIES, Recent
from ..layers import Activation
from ..layers.layer import trace_output
from ..layers.passes import Pass
from ..losses.loss import NO_WEIGHTS, trace_loss
from ..model.model import Model
from .sums import total

LARGEST_BATCH = 256
LARGEST_OUTPUT = 2**23  # numbers from any one layer; it bounds a plan's memory
CACHED_OUTPUT = 2**19  # so many stay in a processor's cache on their way to the next layer


class Inference:
    """A model's plans for outputs and scores."""

    def __init__(self, model: Model) -> None:
        self.model, self._plans = model, Recent()
        # By an array's shape and type, once one like it has passed the checks and filled a plan exactly.
        self.shortcuts: dict[object, Callable[[np.ndarray], np.ndarray]] = {}

    def outputs(self, x: Column, path: str | None) -> Array:
        """The outputs of the net, or of the layer at that path. They are on the device if x is."""
        model, backend = self.model, self.model.backend
        places = [place for place in model.wiring.places if place.path == path]
        shape = (len(x), *(places[0].output_shape if places else model.output_shape))
        stays = is_on_gpu(x.source) and backend.name.startswith("cuda")
        result = backend.zeros(shape, model.dtype) if stays else np.empty(shape, model.dtype)
        for start, stop, size in self._spans(len(x)):
            planned = self._planned(BatchShape.of([x], start, stop).resized(size), path)
            planned.batch.load([x.read(start, stop)])
            planned.run(1)
            if len(x) == size and planned.is_plain and not (path or x.convert):
                if len(self.shortcuts) >= FEWEST_ENTRIES:  # each keeps its plan alive
                    self.shortcuts.clear()
                self.shortcuts[(size, *x.shape), x.source.dtype] = planned.unchecked
            if stays:
                backend.write(result[start:stop], planned.result[: stop - start])
            else:
                result[start:stop] = backend.read(planned.result)[: stop - start]
        return result

    def sums(self, x: Column, y: Column, weights: Column | None = None) -> np.ndarray:
        """The summed loss and weight; and for a classifier, the hits and the labels counted."""
        sums, columns = np.zeros(()), [x, y, Column(None, (), self.model.dtype)]
        for start, stop, size in self._spans(len(x)):
            planned = self._planned(BatchShape.of(columns, start, stop).resized(size), None)
            if weights and not planned.is_per_sample:
                raise ValueError(NO_WEIGHTS)
            share = np.zeros(size)  # padding counts for nothing
            share[: stop - start] = weights.read(start, stop) if weights else 1
            planned.batch.load([x.read(start, stop), y.read(start, stop), share])
            planned.run(1)
            sums = sums + self.model.backend.read(planned.result).astype(float)
        return sums

    def _planned(self, shape: BatchShape, path: str | None) -> "_Planned":
        return self._plans.get_or_make(
            (shape, path), lambda: _Planned(self.model, shape, path), 2 * shape.bytes
        )

    def _spans(self, count: int) -> Iterator[tuple[int, int, int]]:
        """Each batch's first and last rows, and the size of its plan.

        That is a power of two, so that few plans are needed. But a user's code may look across the batch,
        so it is never shown padding.
        """
        is_padded = all(is_built_in(type(x)) or isinstance(x, Activation) for x in self.model.parts)
        widest = max((prod(place.output_shape) for place in self.model.wiring.places), default=1)
        numbers = max(CACHED_OUTPUT, 32 * widest) if self.model.backend.name == "cpu" else LARGEST_OUTPUT
        size = min(LARGEST_BATCH, 1 << max(0, (min(numbers, LARGEST_OUTPUT) // widest).bit_length() - 1))
        for start in range(0, count, size):
            stop = min(start + size, count)
            yield start, stop, 1 << (stop - start - 1).bit_length() if is_padded else stop - start


class _Planned:
    """Fills `result` with the outputs of the net or of one layer; or, if the batch has targets, with its sums."""

    def __init__(self, model: Model, shape: BatchShape, path: str | None) -> None:
        backend = model.backend
        plan, self.batch = Plan(backend, model.dtype), Batch(backend, shape)
        x, *rest = self.batch.tensors(plan)
        y = trace_output(model.chain, x, Pass(plan), path)
        if rest:
            terms = trace_loss(model.require_loss(), y, rest[0])
            self.is_per_sample = terms.is_per_sample
            parts = terms.losses, terms.weights, terms.hits, terms.counted
            sums = [total(part, rest[1]) for part in parts if part is not None]
            self.result = backend.zeros((len(sums),), model.dtype)
            for index, value in enumerate(sums):
                plan.assign((plan.array(self.result)[index], value))
        else:
            self.result = backend.zeros(y.shape, model.dtype)
            plan.assign((plan.array(self.result), y))
        segment = plan.compile()
        self.run = backend.program(segment)
        self.is_plain = not (rest or shape.fields[0].capacity or is_on_gpu(self.result))
        self._run_on = backend.borrowing(segment, self.batch.arrays[0]) if self.is_plain else None

    def unchecked(self, x: np.ndarray) -> np.ndarray:
        """The outputs for a whole batch on the host. For one sample, checks would cost more than the net."""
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
