"""Tries a layer, with random weights, on sequences that are padded and on the same ones alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from solvers.compiler import Plan, Tensor, backend_for, scramble
from solvers.compiler.autodiff import Variable, ancestors
from solvers.registry import is_built_in

from ..layers.axes import Several, members, shaped_like
from ..layers.layer import Layer, Shape, trace_alone, trace_layer, with_random_arrays
from ..layers.passes import Pass
from ..layers.traceable import arguments_of, is_function

MEANS = (0, -5, 5)  # of the sequences, so that zeros are not lost among their values
SPREADS = (1, 30, 1000)  # of the whole numbers that are also tried, if a threshold may lie far from 0
THRESHOLDS = ("less", "less_equal", "equal", "not_equal", "maximum", "minimum", "floor", "rint")
SOFTMAXES = ("softmax", "log_softmax", "exp")
# Random numbers by each element's indices; or, since padding may shift those, all of them low and then high.
DRAWS = ([None], [0.1, 0.9])
LEAST_WINDOW = 64  # positions that any function is taken to look at
EAGER_WINDOW = 256  # the same for a `forward`, which has no trace to show its window
TOLERANCE, NOISE = 1e-4, 1e-6  # of a number, and of its sample's largest: room for the ε of a masked mean

Rows = Callable[[Shape], np.ndarray]  # makes a batch of random samples of that shape


class Trial:
    """`shape` is that of a padded sample. Its member number `first` has its positions along `axis`."""

    def __init__(self, layer: Layer, shape: Shape, first: int, axis: int, training: bool) -> None:
        self._rng = np.random.default_rng(0)
        self._layer = with_random_arrays(layer, shape, self._rng)
        self._layer._meet(shape)
        self._shape, self._first, self._axis, self._training = shape, first, axis, training
        self._is_own = not is_built_in(type(layer))
        self._named = arguments_of(layer.function) if is_function(layer) else []  # type: ignore[attr-defined]

    def ignores_padding(self, fill: float | None, shorter: Sequence[Shape]) -> bool:
        """Whether samples of these shapes keep their results when padded with `fill`, or with anything if None."""
        kinds = list(self._kinds_of_rows())
        with np.errstate(all="ignore"):
            return any(
                all(
                    self._agrees(rows, shape, fill, draw)
                    for rows, shape, draw in product(kinds, shorter, draws)
                )
                for draws in DRAWS[: 1 + ("rng" in self._named)]
            )

    def widest_window(self, room: int) -> int:
        """The largest number below `room` at which the layer slices anything, or with which it compares it."""
        if not is_function(self._layer):
            return EAGER_WINDOW
        _, tape = self._trace()
        ends = [end for x in tape if x.op == "slice" for end in x.details if end]
        numbers = map(abs, [*ends, *_numbers_in(x for x in tape if x.op in THRESHOLDS)])
        return max([LEAST_WINDOW, *(int(number) + 1 for number in numbers if number < room)])

    def _trace(self) -> tuple[Any, list[Variable]]:
        """The function's input, and all that it computes."""
        shapes = [(2, *shape) for shape in _shapes(self._shape)]
        batch = Several(shapes) if isinstance(self._shape, Several) else shapes[0]
        params = {name: p.value.shape for name, p in self._layer.params.items()}
        x, _, y = trace_alone(self._layer, batch, params, self._training)
        return x, ancestors([y], lambda each: [*each.operands, *getattr(each, "body", ())])

    def _ordinary(self, shape: Shape) -> np.ndarray:
        """The last sample could be probabilities, for a layer that takes no other numbers."""
        return np.array([*(self._rng.normal(mean, 1, shape) for mean in MEANS), self._rng.random(shape)])

    def _kinds_of_rows(self) -> Iterator[Rows]:
        yield self._ordinary
        if self._is_own and "mask" not in self._named and (levels := self._levels()):

            def far_flung(shape: Shape) -> np.ndarray:
                near_levels = self._rng.choice(levels, shape) * self._rng.choice([1, -1, 2, -2], shape)
                return np.array([*(self._rng.normal(0, x, shape).round() for x in SPREADS), near_levels])

            yield far_flung

    def _levels(self) -> list[float]:
        """The numbers at which the layer may have a threshold, which call for a trial on far-flung values.

        There are none if it compares no input, or if it has a softmax, where such values would outweigh a mask of −10⁴.
        """
        if not is_function(self._layer):
            return [0]
        x, tape = self._trace()
        varying = set(members(x))
        for each in tape:
            if each.is_in_loop or not varying.isdisjoint(each.operands):
                varying.add(each)
        if (ops := {each.op for each in varying}).isdisjoint(THRESHOLDS) or not ops.isdisjoint(SOFTMAXES):
            return []
        return sorted(
            {0, *_numbers_in(each for each in varying if each.op in (*THRESHOLDS, "add", "subtract"))}
        )

    def _agrees(self, rows: Rows, shape: Shape, fill: float | None, draw: float | None) -> bool:
        alone, padded = [rows(x) for x in _shapes(shape)], [rows(x) for x in _shapes(self._shape)]
        for whole, part in zip(padded, alone, strict=True):
            whole[:] = whole**3 if fill is None else fill  # larger, but of the same sign and side of 1
            whole[_corner(part.shape)] = part
        length, room = (_shapes(x)[self._first][self._axis] for x in (shape, self._shape))
        mask = np.tile(np.arange(room) < length, (len(alone[0]), 1)).astype(float)

        is_ordinary = rows == self._ordinary
        has_backward = is_ordinary and self._training and self._is_own and is_function(self._layer)
        y, *gradients = self._results(alone, draw, has_backward)
        may_draw = self._training and not is_function(self._layer)
        if may_draw and not np.array_equal(y, self._results(alone, draw, seed=1)[0], True):
            return True  # its `forward` draws random numbers, so only its inference can be judged
        found, *found_gradients = self._results(padded, draw, has_backward, mask, y.shape)
        return _is_close(found, y, is_ordinary) and all(map(_is_close, found_gradients, gradients))

    def _results(
        self,
        x: Sequence[np.ndarray],
        draw: float | None,
        has_backward: bool = False,
        mask: np.ndarray | None = None,
        real: Shape = (),
        seed: int = 0,
    ) -> list[np.ndarray]:
        """The outputs, and perhaps the gradients of x and the parameters, from the outputs' `real` corner."""
        plan = Plan(backend := backend_for("numpy"), np.float64)
        wanted = {p: np.zeros(p.value.shape) for p in self._layer.params.values() if has_backward}
        run = _Steady(plan, self._training, wanted, entropy=[seed], needs_gradient=has_backward, draw=draw)  # type: ignore[arg-type]
        run.mask = None if mask is None else plan.array(mask)
        link = self._shape if isinstance(self._shape, Several) else None
        y, backward = trace_layer(
            self._layer, shaped_like(link, [plan.array(part.copy()) for part in x]), run
        )
        tensors = [y]
        if has_backward:
            part = (dy := np.zeros(y.shape))[_corner(real)]
            part[:] = np.random.default_rng(0).normal(size=part.shape)
            tensors += members(backward(plan.array(dy)))
        results = [np.zeros(each.shape) for each in tensors]
        for result, tensor in zip(results, tensors, strict=True):
            plan.assign((plan.array(result), tensor))
        backend.program(plan.compile())(1)
        return [*results, *wanted.values()]


@dataclass
class _Steady(Pass):
    """A pass whose random numbers do not follow an element's place in the flattened batch, which padding changes."""

    draw: float | None = None  # all of them, if it is given

    def random_bits(self, key: Tensor, shape: Shape, is_batch: bool = True) -> Tensor:
        if self.draw is not None:
            return self.plan.full(shape, int(self.draw * 2**32), np.uint32)
        indices = (
            self.plan.positions((size, *[1] * axis), np.uint32) for axis, size in enumerate(reversed(shape))
        )
        return scramble(key, *indices)


def _numbers_in(operations: Iterable[Variable]) -> list[float]:
    """The finite, plain numbers that they take."""
    numbers = (float(x.details[0]) for each in operations for x in each.operands if x.op == "full")
    return list(filter(np.isfinite, numbers))


def _shapes(shape: Shape) -> Sequence[Any]:
    return shape if isinstance(shape, Several) else [shape]


def _corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _is_close(found: np.ndarray, expected: np.ndarray, is_strict: bool = False) -> bool:
    """Whether `found` begins with `expected`. Unless it is strict, what is not finite in either proves nothing."""
    if (found := found[_corner(expected.shape)]).shape != expected.shape:
        return False
    sizes = np.where(np.isfinite(expected), abs(expected), 0)
    noise = NOISE * sizes.max(tuple(range(1, sizes.ndim)), keepdims=True, initial=1)
    agrees = np.isclose(found, expected, TOLERANCE, noise, equal_nan=True)
    return bool((agrees | ~(is_strict | np.isfinite(found - expected))).all())
