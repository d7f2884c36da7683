"""How sequences of unequal lengths share a batch, each with the result that it would get alone."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from solvers.registry import is_built_in

from ..data.columns import fits
from ..data.ragged import room_for
from ..layers import Embedding, Layer, RandomCrop, RandomFlip
from ..layers.axes import members
from ..layers.layer import Shape
from ..layers.traceable import build_in_floats, with_floats_nudged
from ..layers.windows import Sliding
from .padding_trial import Trial
from .sizes import FreeShape, filled
from .wiring import Wiring

FILLS = (None, 0.0, -np.inf)  # what a layer may need its padding to be: anything, zeros, or for a maximum
NAME_THE_MASK = (
    "to reduce a sequence use sequence=False or GlobalAvgPool; in a function of your own, name `mask`"
)


class _Findings(NamedTuple):
    """What trials have shown of one layer, while it has these options."""

    options: object
    fills: dict[bool, list[float | None]]  # `_fills_for`, by whether training was tried too
    spans: list[tuple[int, int]]  # of lengths, over which it has passed


class Padding:
    """Works out each sequence's length at each layer, and what each layer needs the padding to hold.

    Nodes whose sequences are always equally long share a *track*. One begins at each input with one free axis,
    and at each layer that changes the length.
    """

    def __init__(self, chain: Sequence[Layer], inputs: Mapping[str, FreeShape], wiring: Wiring) -> None:
        self.wiring, self._chain, self._inputs = wiring, chain, inputs
        self.axes: dict[int, int] = {}  # of each node that is a sequence: the axis of its positions
        self.tracks: dict[int, int] = {}  # and its track
        self._origins: dict[int, int] = {}  # and the input that it comes from
        self._findings: dict[int, _Findings] = {}
        self._lengths: dict[tuple[Shape, ...], dict[int, int]] = {}  # of the tracks, by the inputs' shapes
        self._wirings: dict[int, Wiring | None] = {}  # by the size for each None, if the net takes it
        first, free = next((k, shape) for k, shape in enumerate(inputs.values()) if None in shape)
        sizes = [x.nodes[first].shape[free.index(None)] for x in (wiring, wiring.twin) if x]
        self._least = min(sizes)
        self._sizes = {*sizes, *range(max(1, self._least - 3), self._least)}  # odd and even
        self._trials = self._wired(self._sizes)
        self._joins: dict[int, set[int]] = {}  # the tracks, of each node that takes several
        for number, node in enumerate(wiring.nodes):
            shape, sources = wiring.free_shape(number), self.sequences_into(number)
            if len(joined := {self.tracks[source] for source in sources}) > 1:
                self._joins[number] = joined
            if shape.count(None) == 1 and (sources or not node.layer):
                self.axes[number] = shape.index(None)
                is_alike = sources and self._trial_lengths(sources[0]) == self._trial_lengths(number)
                self.tracks[number] = self.tracks[sources[0]] if is_alike else number
                self._origins[number] = self._origins[sources[0]] if sources else number

    def sequences_into(self, number: int) -> list[int]:
        return [source for source in members(self.wiring.nodes[number].sources) if source in self.axes]

    def _wired(self, sizes: Set[int]) -> list[Wiring]:
        """For those of these sizes that the net takes, with the longest first."""
        for size in sizes - self._wirings.keys():
            inputs = {name: filled(free, [size] * len(free)) for name, free in self._inputs.items()}
            try:
                self._wirings[size] = Wiring(self._chain, inputs)
            except Exception:  # a user's layer may fail in any way at a size that it was not made for
                self._wirings[size] = None
        return [wiring for size in sorted(sizes, reverse=True) if (wiring := self._wirings[size])]

    def _trial_lengths(self, number: int) -> list[int]:
        return [wiring.nodes[number].shape[self.axes[number]] for wiring in self._trials]

    def _trials_for(self, number: int) -> list[Wiring]:
        """Those on which that node's layer is tried. A user's may have windows that mix at only some lengths."""
        if is_built_in(type(self._layer(number))):
            return self._trials

        def is_as_long(size: int) -> bool:
            wirings = self._wired({size, self._least})
            return len(wirings) == 2 and wirings[0].shape_of(number) == wirings[1].shape_of(number)

        source, sizes = self.sequences_into(number)[0], set(self._sizes)
        given, own = (np.ptp(self._trial_lengths(k)).item() for k in (self._origins[source], source))
        if given > own:  # they must be odd and even behind the stride too
            sizes |= {self._least + k * round(given / own) for k in (1, 2, 3)}
        if self.tracks.get(number) == number:  # a last window reaches furthest when it only just fits
            sizes.add(bisect_left(range(self._least), True, lo=1, key=is_as_long))
        return self._wired(sizes)

    # Lengths

    def measure(
        self, lengths: Mapping[int, np.ndarray], shapes: Sequence[Shape]
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each track's lengths, and the room that each sequence asks for there.

        `lengths` has those of each input that is a sequence, and `shapes` each input's largest sample.
        """
        found: dict[int, Any] = {number: (own, own) for number, own in lengths.items()}
        self._require_alike(lengths)
        for origin, own in lengths.items():
            group = _group(lengths, origin)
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
                    with suppress(ValueError):  # it may be more than Positions allows, or set branches apart
                        self._require_alike(padded := self._tracks_at(shapes, group, size))
                        room = padded
                table.append([(real[track], room[track]) for track in tracks])
            found |= dict(zip(tracks, map(tuple, np.array(table)[places].transpose(1, 2, 0)), strict=True))
        self._require_alike({track: own for track, (own, _) in found.items()})
        for number, node in enumerate(self.wiring.nodes):
            if node.layer and not is_built_in(type(node.layer)) and (sources := self.sequences_into(number)):
                own, rooms = found[origin := self._origins[sources[0]]]
                inputs_at = partial(self._inputs_at, shapes, _group(lengths, origin))
                stride = -(-rooms.max() // found[self.tracks[sources[0]]][1].max())
                self._require_blind(number, own.min().item(), rooms.max().item(), stride.item(), inputs_at)
        return found

    def _inputs_at(self, shapes: Sequence[Shape], group: Sequence[int], length: int) -> dict[str, Shape]:
        """The inputs' shapes, if this group of them has that length."""
        return {
            name: filled(free, [length] * len(free) if number in group else shapes[number])
            for number, (name, free) in enumerate(self._inputs.items())
        }

    def _tracks_at(self, shapes: Sequence[Shape], group: Sequence[int], length: int) -> dict[int, int]:
        """The tracks' lengths for those inputs."""
        inputs = self._inputs_at(shapes, group, length)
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

    def _require_alike(self, lengths: Mapping[int, Any]) -> None:
        """`lengths` has one for each of some tracks, or one for each row."""
        for number, tracks in self._joins.items():
            known = [lengths[track] for track in tracks if track in lengths]
            if known and (rows := np.flatnonzero(np.ptp(known, axis=0))).size:
                raise ValueError(
                    f"layer {self.wiring.nodes[number].path!r} joins sequences whose lengths differ, as in row "
                    f"{rows[0]}; pool each of them first, or give it batches in which each input has one length"
                )

    # What the padding must hold

    def fill_for(self, number: int, training: bool) -> float | None:
        """The first of `FILLS` with which that node's layer does not notice the padding. Raises if there is none."""
        layer = self._layer(number)
        is_normalising = layer.buffers and not (layer.frozen or getattr(layer, "fixed_statistics", False))
        if training and is_normalising:
            raise self._refusal(number, "use LayerNorm")
        is_mixing = training and isinstance(layer, RandomCrop | RandomFlip)
        if is_mixing or not (fills := self._fills_for(number, training)):
            raise self._refusal(number)
        return fills[0]

    def _fills_for(self, number: int, training: bool) -> list[float | None]:
        """A list of the first fill that suits, if any does."""
        layer, source = self._layer(number), self.sequences_into(number)[0]
        if isinstance(layer, Sliding) and not layer._is_derived and self.axes[source]:
            # No trial would do, as its windows may reach the padding only at some lengths.
            return layer._fills(self.wiring.shape_of(source), self.axes[source])
        may_differ = training and not (is_built_in(type(layer)) or layer.buffers)  # from its inference

        def suits(layer: Layer, fill: float | None) -> bool:
            wirings = self._trials_for(number)
            return all(self._is_blind(layer, number, fill, mode, wirings) for mode in {False, may_differ})

        if may_differ not in (fills := self._findings_of(number).fills):
            suitable = (fill for fill in FILLS if isinstance(layer, Embedding) or suits(layer, fill))
            first = fills[may_differ] = list(islice(suitable, 1))
            if first and (nudged := with_floats_nudged(layer)) and not suits(nudged, first[0]):
                build_in_floats(layer)  # so that a change to one of them has it tried again
        return fills[may_differ]

    def _require_blind(
        self,
        number: int,
        shortest: int,
        room: int,
        stride: int,
        inputs_at: Callable[[int], Mapping[str, Shape]],
    ) -> None:
        """A user's layer may have a window, which shows only at lengths like those of the data.

        The lengths are the input's, of whose positions `stride` make one of the layer's.
        """
        layer, fills = self._layer(number), self._fills_for(number, training=False)
        spans = self._findings_of(number).spans
        if not fills or any(low <= shortest and room <= high for low, high in spans):
            return
        # Past twice the widest window, greater lengths would show nothing new, and only cost more.
        reach = 2 * stride * self._trial(layer, number, False, self._trials[0]).widest_window(room)
        try:
            sizes = min(room, reach), min(shortest, reach // 2)
            wirings = [Wiring(self._chain, inputs_at(size)) for size in sizes]
        except ValueError:  # the net takes only certain lengths
            wirings = [Wiring(self._chain, inputs_at(size)) for size in (room, shortest)]
        if not self._is_blind(layer, number, fills[0], False, wirings):
            raise self._refusal(number)
        spans.append((min(shortest, reach // 2), room))

    def _is_blind(
        self, layer: Layer, number: int, fill: float | None, training: bool, wirings: Sequence[Wiring]
    ) -> bool:
        """Whether, in that node's place, it gives for the later wirings what it does when padded for the first."""
        if number not in self.axes and None in self.wiring.free_shape(number):
            return False
        shorter = dict.fromkeys(wiring.shape_of(self.wiring.nodes[number].sources) for wiring in wirings[1:])
        return self._trial(layer, number, training, wirings[0]).ignores_padding(fill, list(shorter))

    def _trial(self, layer: Layer, number: int, training: bool, padded: Wiring) -> Trial:
        sources, first = self.wiring.nodes[number].sources, self.sequences_into(number)[0]
        return Trial(
            layer, padded.shape_of(sources), members(sources).index(first), self.axes[first], training
        )

    def _findings_of(self, number: int) -> _Findings:
        options = self._layer(number)._traced_options()
        if number not in self._findings or self._findings[number].options != options:
            self._findings[number] = _Findings(options, {}, [])
        return self._findings[number]

    def _layer(self, number: int) -> Layer:
        layer = self.wiring.nodes[number].layer
        assert layer
        return layer

    def _refusal(self, number: int, advice: str = NAME_THE_MASK) -> ValueError:
        return ValueError(
            f"layer {self.wiring.nodes[number].path!r} cannot give each of these sequences of unequal lengths "
            f"its own result; {advice}, or give it batches in which all have one length"
        )


def _group(lengths: Mapping[int, np.ndarray], origin: int) -> list[int]:
    """The inputs whose sequences are as long as those of this one."""
    return [number for number, other in lengths.items() if np.array_equal(lengths[origin], other)]
