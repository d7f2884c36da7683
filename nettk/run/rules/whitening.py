"""The part of the trainer's rules that sets each layer's whitening and betas. docs/rules.md has them in full."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

from . import traits
from .reach import Reach
from .situation import FEWEST_COLUMNS, NARROW, Situation, clipped
from .traits import has_matrix, is_lazy

RANK = 8  # of the whitening, if there are labels enough
FEWEST_ROWS = 400  # that a weight must multiply in each update, for whitening in full to pay
FEW_CLASSES = 3  # with more, a gradient has too many strong directions for the whitening to hide them
SCARCE_LABELS = 64  # for each input of a narrow table
BETAS = 0.875, 0.99
FULL_BETAS = 0.8, 0.95  # a gradient from so many rows needs less averaging
FINE_TUNING_BETAS = 0.7, 0.99  # a trained classifier ends lower with less momentum


class Whitening(NamedTuple):
    """The options of WhitenedAdam that depend on how much whitening a layer can afford."""

    betas: tuple[float, float]
    rank: int
    full_size: int = 0
    tracked: bool = False


SMALL_HEAD = Whitening((0.7, 0.95), rank=32, full_size=16)


class WhiteningRules(Situation):
    """A layer gets as much whitening as it can afford, and as will not help it to learn noise."""

    def _whitening(self, path: str) -> Whitening:
        layer, reach = self.model.layers[path], self.reach_of(path)
        if is_lazy(layer):
            return Whitening(self._betas, 0)
        betas, rank, full_size, _ = self._affordable_whitening(path)
        if path == self.lone_layer:
            rank = 0
        elif path in self._crowded_layers and reach.bias == 1:
            rank = int(reach.is_offset)  # for the inputs' mean
        elif not (self.is_counted and self._leans_on_whitening(reach)):
            rank = ceil(min(4 * self.labels_per_weight, rank))
        return Whitening(betas, rank, full_size, path in self._tracked and rank >= RANK)

    def _affordable_whitening(self, path: str) -> Whitening:
        """Beside layers that are whitened in full, a small head's whitening costs next to nothing."""
        if full_size := self._full_sizes.get(path):
            return Whitening(FULL_BETAS, RANK, full_size)
        return SMALL_HEAD if self._full_sizes and path in self._small_heads else Whitening(self._betas, RANK)

    @property
    def _small_heads(self) -> Sequence[str]:
        """The last layers of classifiers that have few classes."""
        return [path for path, classes in self.classifying_layers.items() if classes <= SMALL_HEAD.full_size]

    @cached_property
    def _full_sizes(self) -> dict[str, int]:
        """For each layer, the longest side that can be whitened in full for a small share of the layer's own work.

        Such a side of d costs 3d multiply-adds a weight, against 3 for each row that the weight multiplies,
        and then an eigenproblem of d³ on the host, for which a GPU would stand idle.
        """
        if self.labels_per_weight < 1 or self.is_fine_tuning or self.model.backend.name.startswith("cuda"):
            return {}
        rows = Counter[str]()
        for place in self.model.wiring.places:
            if has_matrix(place.layer) and not is_lazy(place.layer):
                rows[place.path] += (self.outlook.update_size or 0) * traits.positions(place)
        sizes = {path: max(p.value.size for p in self.model.layers[path].params.values()) for path in rows}
        return {
            path: int(min(count / 4, (count * sizes[path]) ** (1 / 3), 256))
            for path, count in rows.items()
            if count >= FEWEST_ROWS
        }

    def _leans_on_whitening(self, reach: Reach) -> bool:
        """Whether a layer would be thrown far off if it lost its whitening on the way.

        One with large inputs would. So would one with offset inputs, at the higher rate of a run whose end is known.
        """
        return reach.bias > 1 or (reach.is_offset and bool(self.outlook.steps))

    @cached_property
    def _crowded_layers(self) -> set[str]:
        """The layers that take many inputs to few outputs, and will meet the samples again.

        Their gradient's strongest directions are the very signal, so whitening would turn them to the noise.
        """
        if self.outlook.repetition < 0.4 or self.class_count > FEW_CLASSES:
            return set()
        if self._is_small_table:  # but it needs its whitening if the inputs are far from standardised
            found = {path: self.reach_of(path) for path in self.first_layers}
            return {path for path, reach in found.items() if reach.bias == 1 and not reach.is_offset}
        if self.crowding <= 2:
            return set()
        firsts = traits.first_matrices(self.model.wiring)
        return {path for path in firsts if traits.fan_in(self.model.layers[path]) > 2 * NARROW}

    @property
    def _is_small_table(self) -> bool:
        """Whether a new classifier has so few labels that even a handful of inputs are many."""
        is_table = self.has_labels and self.is_narrow and self.input_count >= FEWEST_COLUMNS
        return is_table and not self.is_fine_tuning and 0 < self.targets < SCARCE_LABELS * self.input_count

    @property
    def _tracked(self) -> Collection[str]:
        """The layers whose whitening may be tracked. That helps a net to learn anew, but also to learn by heart.

        So among many passes it is left to the first layers, whose inputs may be of very unlike sizes.
        """
        if self.is_fine_tuning:
            return ()
        return self.model.layers if self.outlook.repetition < 1 else self.first_layers

    @property
    def _freshness(self) -> float:
        """How new each batch is: 1 for a new net that meets each sample at most twice, and 0 if they may recur."""
        return 1 - self.outlook.repetition if self.outlook.steps and not self.is_fine_tuning else 0

    @property
    def _betas(self) -> tuple[float, float]:
        """The betas of any layer that is not whitened in full."""
        if self.is_fine_tuning and self.has_labels and not self.lone_layer:
            return FINE_TUNING_BETAS
        # A brief run's gradients change quickly. But on samples that recur, a short memory helps to overfit.
        haste = clipped(20 / (self.outlook.steps or inf) - 0.01, 0, 0.03)
        return BETAS[0], round(BETAS[1] - haste * self._freshness, 3)
