"""How sequences of unequal lengths share a batch, each with the result that it would get alone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from solvers.compiler import Plan, backend_for
from solvers.registry import is_built_in

from ..data.columns import fits
from ..data.ragged import room_for
from ..layers import Embedding, Layer, RandomCrop, RandomFlip
from ..layers.axes import members, shaped_like
from ..layers.layer import Shape, trace_layer, with_random_arrays
from ..layers.passes import Pass
from .sizes import FreeShape, filled
from .wiring import Wiring

FILLS = (None, 0.0, -np.inf)  # what a layer may need its padding to be: anything, zeros, or for a maximum
MEANS = (0, -5, 5)  # of the sequences that a layer is tried on, so that zeros are not lost among their values


class Padding:
    """A *track* is an input with one free axis, or a layer's output whose length differs from its input's."""

    def __init__(self, chain: Sequence[Layer], inputs: Mapping[str, FreeShape], wiring: Wiring) -> None:
        self.wiring, self._chain, self._inputs = wiring, chain, inputs
        self.axes: dict[int, int] = {}  # of each node that is a sequence: the axis of its positions
        self.tracks: dict[int, int] = {}  # and its track
        self._origins: dict[int, int] = {}  # and the input that it comes from
        self._fills: dict[tuple[int, bool], float | None] = {}
        self._lengths: dict[tuple[Shape, ...], dict[int, int]] = {}  # of the tracks, by the inputs' shapes
        self._trials = self._trial_wirings()
        for number, node in enumerate(wiring.nodes):
            shape, sources = wiring.free_shape(number), self.sequences_into(number)
            if shape.count(None) == 1 and (sources or not node.layer):
                self.axes[number] = shape.index(None)
                is_alike = sources and self._trial_lengths(sources[0]) == self._trial_lengths(number)
                self.tracks[number] = self.tracks[sources[0]] if is_alike else number
                self._origins[number] = self._origins[sources[0]] if sources else number

    def sequences_into(self, number: int) -> list[int]:
        return [source for source in members(self.wiring.nodes[number].sources) if source in self.axes]

    def _trial_wirings(self) -> list[Wiring]:
        """For a few lengths, odd and even, and the longest first."""
        found, free = [], list(self._inputs.values())
        number = next(k for k, shape in enumerate(free) if None in shape)
        sizes = {
            x.nodes[number].shape[free[number].index(None)] for x in (self.wiring, self.wiring.twin) if x
        }
        for size in sorted({*sizes, *range(max(1, min(sizes) - 3), min(sizes))}, reverse=True):
            with suppress(ValueError):
                found.append(
                    Wiring(self._chain, {k: filled(x, [size] * len(x)) for k, x in self._inputs.items()})
                )
        return found

    def _trial_lengths(self, number: int) -> list[int]:
        return [wiring.nodes[number].shape[self.axes[number]] for wiring in self._trials]

    # Lengths

    def measure(
        self, lengths: Mapping[int, np.ndarray], shapes: Sequence[Shape]
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each track's lengths, and the room that each sequence asks for there.

        `lengths` has those of each input that is a sequence, and `shapes` each input's largest sample.
        """
        found: dict[int, Any] = {number: (own, own) for number, own in lengths.items()}
        self._require_alike(found)
        for origin, own in lengths.items():
            group = [number for number, other in lengths.items() if np.array_equal(own, other)]
            tracks = [track for track in set(self.tracks.values()) if self._origins[track] == origin]
            distinct, rows, places = np.unique(own, return_index=True, return_inverse=True)
            table = []
            for length, row in zip(distinct.tolist(), rows.tolist(), strict=True):
                real = room = {origin: length}
                try:
                    if len(tracks) > 1 or length in (distinct[0], distinct[-1]):
                        real = room = self._tracks_at(shapes, group, length)
                except ValueError as error:
                    raise ValueError(f"the sequence in row {row} has length {length}, and {error}") from None
                for size in (distinct[-1].item(), room_for(length)) if len(distinct) > 1 else ():
                    with suppress(ValueError):  # it may be more than Positions allows
                        room = self._tracks_at(shapes, group, size)
                table.append([(real[track], room[track]) for track in tracks])
            found |= dict(zip(tracks, map(tuple, np.array(table)[places].transpose(1, 2, 0)), strict=True))
        self._require_alike(found)
        return found

    def _tracks_at(self, shapes: Sequence[Shape], group: Sequence[int], length: int) -> dict[int, int]:
        """Their lengths, if this group of inputs has that length."""
        inputs = {
            name: filled(free, [length] * len(free) if number in group else shapes[number])
            for number, (name, free) in enumerate(self._inputs.items())
        }
        if (key := tuple(inputs.values())) not in self._lengths:
            nodes = Wiring(self._chain, inputs).nodes
            lengths = {track: nodes[track].shape[self.axes[track]] for track in self.tracks.values()}
            for number, node in enumerate(nodes):  # a slice, say, may cut only some lengths
                free = self.wiring.free_shape(number)
                own = lengths[self.tracks[number]] if number in self.tracks else None
                if not fits(node.shape, tuple(size or own for size in free)):
                    raise ValueError(
                        f"layer {node.path!r} shapes it unlike sequences of other lengths; "
                        "cut them beforehand, or give it batches in which all have one length"
                    )
            self._lengths[key] = lengths
        return self._lengths[key]

    def _require_alike(self, found: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
        for number, node in enumerate(self.wiring.nodes):
            tracks = {self.tracks[source] for source in self.sequences_into(number)} & found.keys()
            if len(tracks) > 1 and (gaps := np.ptp([found[track][0] for track in tracks], axis=0)).any():
                raise ValueError(
                    f"layer {node.path!r} joins sequences whose lengths differ, as in row {gaps.nonzero()[0][0]}; "
                    "pool each of them first, or give it batches in which each input has one length"
                )

    # What the padding must hold

    def fill_for(self, number: int, training: bool) -> float | None:
        """The first of `FILLS` with which that node's layer does not notice the padding. Raises if there is none."""
        layer, path = self.wiring.nodes[number][:2]
        assert layer
        is_normalising = layer.buffers and not (layer.frozen or getattr(layer, "fixed_statistics", False))
        is_mixing = training and (is_normalising or isinstance(layer, RandomCrop | RandomFlip))
        may_differ = training and not (is_built_in(type(layer)) or layer.buffers)  # from its inference
        if (key := (number, may_differ)) not in self._fills:
            fills = (x for x in FILLS if all(self._is_blind(number, x, mode) for mode in {False, may_differ}))
            with suppress(StopIteration), np.errstate(all="ignore"):
                self._fills[key] = None if isinstance(layer, Embedding) else next(fills)
        if is_mixing or key not in self._fills:
            advice = (
                "use LayerNorm" if is_normalising else "in a function of your own, name `mask` and use it"
            )
            raise ValueError(
                f"layer {path!r} cannot give each of these sequences of unequal lengths its own result; "
                f"{advice}, or give it batches in which all have one length"
            )
        return self._fills[key]

    def _is_blind(self, number: int, fill: float | None, training: bool) -> bool:
        """Try that node's layer, with random weights, on sequences that are padded and that are not."""
        (longest, *others), rng = self._trials, np.random.default_rng(0)
        (layer, _, sources, _), first = self.wiring.nodes[number], self.sequences_into(number)[0]
        assert layer
        if number not in self.axes and None in self.wiring.free_shape(number):
            return False
        layer = with_random_arrays(layer, longest.shape_of(sources), rng)
        whole = [
            rng.normal(MEANS, 1, (*longest.nodes[k].shape[::-1], len(MEANS))).T for k in members(sources)
        ]
        for wiring, length in zip(others, self._trial_lengths(first)[1:], strict=True):
            corners = [_corner(wiring.nodes[source].shape) for source in members(sources)]
            alone = [x[corner] for x, corner in zip(whole, corners, strict=True)]
            padded = [rng.normal(0, 10, x.shape) if fill is None else np.full_like(x, fill) for x in whole]
            for x, corner, part in zip(padded, corners, alone, strict=True):
                x[corner] = part
            mask = np.tile(np.arange(self._trial_lengths(first)[0]) < length, (len(MEANS), 1)).astype(float)
            outputs = partial(_outputs, layer, training)
            expected = outputs(shaped_like(sources, alone))
            if training and not np.array_equal(expected, outputs(shaped_like(sources, alone), seed=1), True):
                return True  # it draws random numbers, so only its inference can be judged
            found = outputs(shaped_like(sources, padded), mask)[_corner(expected.shape[1:])]
            if found.shape != expected.shape or not np.allclose(found, expected, 1e-7, 1e-9, equal_nan=True):
                return False
        return True


def _corner(shape: Shape) -> tuple[slice, ...]:
    return slice(None), *map(slice, shape)


def _outputs(layer: Layer, training: bool, x: Any, mask: Any = None, seed: int = 0) -> np.ndarray:
    plan = Plan(backend := backend_for("numpy"), np.float64)
    run = Pass(plan, training, entropy=[seed], mask=None if mask is None else plan.array(mask))
    y, _ = trace_layer(layer, shaped_like(x, [plan.array(part.copy()) for part in members(x)]), run)
    plan.assign((plan.array(result := np.zeros(y.shape)), y))
    backend.program(plan.compile())(1)
    return result
