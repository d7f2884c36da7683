"""Runs a model in inference mode over any number of samples, in batches of a few planned sizes."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from solvers.checks import warn
from solvers.compiler import Plan
from solvers.compiler.backend import is_on_gpu
from solvers.registry import is_built_in

from ..data.batch import Batch, BatchShape
from ..data.columns import Column, Field, Role
from ..data.recent import PlanCache, size_to_plan
from ..layers import Activation
from ..layers.passes import Pass
from ..model.forms import Form, Recipe, form_of, from_torch
from ..model.model import Model, as_given
from ..model.samples import inputs, unpadded
from .tape import Tape, kept

COUNTED = Role("counted")  # 1 for a sample, and 0 for what fills up its batch

LARGEST_BATCH = 256
MOST_COMPARED = 2048  # samples that a loss may see at once, as its work can grow with their square
SIZE_BITS = 3  # the significant bits of a plan's size on the CPU, so that padding adds less than a quarter
LARGEST_OUTPUT = 2**23  # numbers from any one layer; it bounds a plan's memory
PLAN_BYTES = 2**20  # about what a plan takes besides its arrays, with its code
CACHED_OUTPUT = 2**19  # so many stay in a processor's cache on their way to the next layer


class Inference:
    """A model's plans for outputs and scores."""

    def __init__(self, model: Model) -> None:
        self.model, self._plans = model, PlanCache()
        # Two short ways for an x like one that has passed the checks and needed one batch. The first, by an
        # array's shape and type, is for one that fills a plan's batch.
        self._exact: dict[object, Callable[[np.ndarray], np.ndarray]] = {}
        self._known: dict[Form, tuple[Recipe, _Planned]] = {}
        self._dropped = 0  # how many plans had been let go when those two were last emptied

    def __call__(self, x: Any) -> Any:
        """The net's outputs for x as a user gives it. For a few samples, checks would cost more than the net."""
        x = x if type(x) is np.ndarray else from_torch(x)
        if type(x) is np.ndarray and (run := self._exact.get((x.shape, x.dtype))):
            return run(x)
        (form, arrays), ends = form_of(x), self.model.ends
        recipe, planned = self._known.get(form, (None, None))
        if recipe and planned and (parts := recipe.parts(arrays)):
            results = planned.outputs(parts)
        else:
            results = self.outputs(columns := inputs(self.model, x), tuple(ends.values()))
            if recipe := Recipe.of(columns, form, arrays):
                self._remember(columns, form, recipe)
        return as_given(dict(zip(ends, results, strict=True)))

    def _remember(self, columns: Sequence[Column], form: Form, recipe: Recipe) -> None:
        if len(sizes := [size for _, _, size in self._spans(columns)]) != 1:
            return
        planned = self._planned(recipe.shape.resized(sizes[0]), tuple(self.model.ends.values()))
        if self._dropped != self._plans.dropped:  # the short ways would keep those plans alive
            self._exact, self._known, self._dropped = {}, {}, self._plans.dropped
        self._known[form], x = (recipe, planned), columns[0]
        if planned.is_plain and x.source.shape == planned.batch.arrays[0].shape:
            run, convert = planned.unchecked, x.convert
            self._exact[x.source.shape, x.source.dtype] = (lambda x: run(convert(x, 0))) if convert else run

    def outputs(self, columns: Sequence[Column], ends: tuple[int, ...]) -> list[Any]:
        """The outputs of these nodes. They are on the device if x is."""
        model, backend, x = self.model, self.model.backend, columns[0]
        nodes = model.sized(column.shape for column in columns).nodes
        stays = is_on_gpu(x.source) and backend.name.startswith("cuda")
        new_array = backend.zeros if stays else np.empty
        results = [new_array((len(x), *nodes[k].shape), model.dtype) for k in ends]
        for start, stop, size in self._spans(columns):
            planned = self._planned(BatchShape.of(columns, start, stop).resized(size), ends)
            planned.batch.load([column.read(start, stop) for column in columns])
            planned.run(1)
            for result, part in zip(results, planned.results, strict=True):
                # Other batches' sequences may be longer.
                place = slice(start, stop), *map(slice, part.shape[1:])
                if stays:
                    backend.write(result[place], part[: stop - start])
                else:
                    result[place] = backend.read(part)[: stop - start]
        return [unpadded(model, result, end, columns) for result, end in zip(results, ends, strict=True)]

    def sums(self, columns: Sequence[Column]) -> np.ndarray:
        """For each head, the summed loss and weight; and for a classifier, the hits and the labels counted."""
        sums, extra = np.zeros(()), (Field((), self.model.dtype, COUNTED),) * self._is_padded
        for start, stop, size in self._scored_spans(columns):
            fields = BatchShape.of(columns, start, stop).fields + extra
            planned = self._planned(BatchShape(size, fields), None)
            counted = [np.arange(size) < stop - start] * len(extra)
            planned.batch.load([column.read(start, stop) for column in columns] + counted)
            planned.run(1)
            sums = sums + self.model.backend.read(planned.results[0]).astype(float)
        return sums

    def _planned(self, shape: BatchShape, ends: tuple[int, ...] | None) -> "_Planned":
        size = PLAN_BYTES + 2 * shape.bytes
        return self._plans.get_or_make((shape, ends), lambda: _Planned(self.model, shape, ends), size)

    @property
    def _is_padded(self) -> bool:
        """A user's code, or a loss that is a function, may look across the batch, so it is never shown padding."""
        are_ours = all(is_built_in(type(x)) or isinstance(x, Activation) for x in self.model.parts)
        return are_ours and not any(hasattr(loss, "function") for loss in self.model.losses.values())

    def _widest(self, columns: Sequence[Column]) -> int:
        """The most numbers that any layer gives for one sample."""
        wiring = self.model.sized(column.shape for column in columns)
        return max((prod(node.shape) for node in wiring.nodes if node.layer), default=1)

    def _scored_spans(self, columns: Sequence[Column]) -> list[tuple[int, int, int]]:
        """Like `_spans`, but a loss that compares samples is shown as many at once as memory allows."""
        spans, count = list(self._spans(columns)), len(columns[0])
        if len(spans) == 1 or not (name := self.model.comparing_loss):
            return spans
        size = min(MOST_COMPARED, 1 << (4 * LARGEST_OUTPUT // self._widest(columns) or 1).bit_length() - 1)
        if count > size:
            warn(
                f"{name} compares a batch's samples, and these {count:,} are scored {size:,} at a time, in their "
                "order; to choose which belong together, give a list of batches that are no larger"
            )
        return [(start, stop := min(start + size, count), stop - start) for start in range(0, count, size)]

    def _spans(self, columns: Sequence[Column]) -> Iterator[tuple[int, int, int]]:
        """Each batch's first and last rows, and the size of its plan, rounded up so that few are needed."""
        model, count, is_padded = self.model, len(columns[0]), self._is_padded
        widest = self._widest(columns)
        numbers = max(CACHED_OUTPUT, 32 * widest) if model.backend.name == "cpu" else LARGEST_OUTPUT
        size = min(LARGEST_BATCH, 1 << max(0, (min(numbers, LARGEST_OUTPUT) // widest).bit_length() - 1))
        bits = SIZE_BITS if model.backend.name == "cpu" else 1  # a GPU has cores to spare
        for start in range(0, count, size):
            stop = min(start + size, count)
            yield start, stop, size_to_plan(stop - start, bits) if is_padded else stop - start


class _Planned:
    """Fills `results` with the outputs of these nodes; or, given none, with the heads' sums."""

    def __init__(self, model: Model, shape: BatchShape, ends: tuple[int, ...] | None) -> None:
        backend = model.backend
        plan, self.batch = Plan(backend, model.dtype), Batch(backend, shape)
        tape = Tape(model, tensors := self.batch.tensors(plan), Pass(plan), ends or model.ends.values())
        if ends:
            self.results = [kept(tape.output(end)) for end in ends]
        else:
            self.results = [backend.zeros((len(model.heads), 4), model.dtype)]
            for row, path in enumerate(model.heads):
                for index, value in enumerate(tape.sums(path, True, tensors.get(COUNTED))[:4]):
                    plan.assign((plan.array(self.results[0])[row, index], value))
        segment = plan.compile()
        self.run = backend.program(segment)
        is_chain = ends == (model.ends.get(""),) and list(tensors) == [Role()]
        self.is_plain = is_chain and not (shape.fields[0].capacity or is_on_gpu(self.results[0]))
        self._run_on = backend.borrowing(segment, self.batch.arrays[0]) if self.is_plain else None

    def outputs(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copies of the results for these rows, on the host."""
        self.batch.load(parts)
        self.run(1)
        return [self.batch.backend.read(result)[: len(parts[0])].copy() for result in self.results]

    def unchecked(self, x: np.ndarray) -> np.ndarray:
        """The one output for a whole batch on the host."""
        own = self.batch.arrays[0]
        if self._run_on and x.dtype == own.dtype and x.flags.c_contiguous and x.flags.aligned:
            self._run_on(x)
        else:
            own[...] = x
            self.run(1)
        return self.results[0].copy()
