"""What is known of a net and its run when solvers are chosen, and the figures that follow from it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import ClassVar

from ... import layers as kinds
from ...model.heads import Head
from ...model.model import Model
from ..outlook import Outlook
from . import traits
from .ends import input_ends, last_layers, target_ends
from .reach import Reach
from .traits import has_matrix, weight_count

USUAL_TARGETS = 2000  # how many there are taken to be, if that is not known
LEAST_NOVELTY, USUAL_NOVELTY = 0.1, 0.75  # the second is assumed if the first batch cannot show it
BRIEF_FINE_TUNING = 200  # steps, below which the rate rises only if there is something to unlearn
NARROW = 16  # inputs, beyond which a regressor bears ever less decay
FEWEST_COLUMNS = 4  # a function of fewer inputs is more often hard than overfitted
AMPLE_FOR_AN_INPUT = 200  # targets


@dataclass(frozen=True)
class Situation:
    """The facts that every edition of the rules goes by."""

    tries_own_layers: ClassVar[bool] = True  # whether a user's layer may be, or follow, a regressor's last

    model: Model
    outlook: Outlook
    is_first: bool  # whether the solvers have taken no step before this fit or loop
    is_fine_tuning: bool
    novelty: float | None  # if no layer is new, the first loss as a share of a blind guess's
    misfit: float  # the training loss, as a share of the first
    is_counted: bool  # whether the epochs' length was found only on the way
    gains: Mapping[str, float]  # of the layers' weights when their solvers started; any that is missing is 1
    reaches: Mapping[str, Reach]  # of the first and last layers, if the data is not standardised
    pretrained: Collection[str]  # the paths of the layers that came with trained weights

    def reach_of(self, path: str) -> Reach:
        return self.reaches.get(path, Reach())

    def classes_of(self, head: Head) -> int:
        return self.model.classes_of(head)

    @cached_property
    def class_count(self) -> int:
        """The most classes that any head tells apart, or 0 if the net is no classifier."""
        return max(map(self.classes_of, self.model.heads.values()), default=0)

    @property
    def has_labels(self) -> bool:
        return self.class_count > 0

    @property
    def has_matrices(self) -> bool:
        return any(map(has_matrix, self.model.layers.values()))

    @cached_property
    def first_layers(self) -> set[str]:
        return {end.path for end in input_ends(self.model.wiring)}

    @cached_property
    def lone_layer(self) -> str | None:
        return traits.lone_layer(self.model.wiring)

    @cached_property
    def classifying_layers(self) -> dict[str, int]:
        """The layers whose outputs are logits, each with its number of classes."""
        heads = filter(self.classes_of, self.model.heads.values())
        return {path: self.classes_of(x) for x in heads for path in last_layers(self.model.wiring, x.node)}

    @cached_property
    def regressing_layers(self) -> set[str]:
        """The layers whose outputs must match the targets. A classifier has none."""
        return set() if self.has_labels else {x.path for x in target_ends(self.model, self.tries_own_layers)}

    @property
    def lone_regressors_gain(self) -> float:
        """The gain of a trained regressor's last layer, if that is trained alone and has grown; or else 1."""
        is_one = self.novelty is not None and self.lone_layer in self.regressing_layers
        return max(self.gains.get(self.lone_layer or "", 1), 1) if is_one else 1

    @cached_property
    def input_count(self) -> int:
        return sum(prod(node.shape) for node in self.model.wiring.nodes if not node.layer)

    @property
    def is_narrow(self) -> bool:
        """Whether the net has no more inputs than an ordinary table has columns."""
        return self.input_count <= 2 * NARROW

    @property
    def kept_by_dropout(self) -> float:
        """The share of its inputs that the net's strongest dropout lets through."""
        rates = [x.rate for x in self.model.layers.values() if isinstance(x, kinds.Dropout)]
        return 1 - max(rates, default=0)

    @cached_property
    def shallowness(self) -> float:
        """3/depth, and at most 1. A deep net gains less from a high rate, as its layers multiply their noise."""
        return 3 / max(traits.depth(self.model.wiring), 3)

    @cached_property
    def targets(self) -> int:
        """How many labels or numbers there are to learn from, or 0 if that is not known."""
        return self.outlook.samples * sum(map(self._targets_of, self.model.heads.values()))

    def _targets_of(self, head: Head) -> int:
        """How many targets one sample has for this head. A distribution over the classes counts as one."""
        shape, classes = self.model.wiring.shape_of(head.node), self.classes_of(head)
        count = prod(head.loss.target_shape(shape))
        return count // classes if classes > 2 and count == prod(shape) and not head.class_count else count

    @property
    def targets_per_weight(self) -> float:
        """How many targets there are for each weight."""
        return (self.targets or USUAL_TARGETS) / weight_count(self.model.layers.values())

    @property
    def share_seen(self) -> float:
        """The share of the data that will have been seen by the end of this fit."""
        return min(self.outlook.epochs or 1, 1)

    @property
    def settling(self) -> float:
        """√(steps/200), and at most 1. A briefer fit has no time to settle the weights that it stirs up."""
        return min((self.outlook.steps or inf) / BRIEF_FINE_TUNING, 1) ** 0.5

    @property
    def first_novelty(self) -> float:
        """The novelty to assume until it is measured. It is low at first, as a new solver's first step is large."""
        return LEAST_NOVELTY if self.is_first else USUAL_NOVELTY

    @property
    def left_to_learn(self) -> float:
        """A trained net's novelty, but no less than what it could learn again from the data; or 1 for a new net."""
        if self.novelty is None:
            return 1
        relearnable = min(self.targets_per_weight * self.share_seen, 1) * self.settling
        return clipped(max(self.novelty, relearnable), LEAST_NOVELTY, 2)

    @property
    def crowding(self) -> float:
        """How many times wider than a narrow one a new net is, if it has few targets for each input; or else 1."""
        is_scarce = 0 < self.targets < AMPLE_FOR_AN_INPUT * self.input_count
        return max(self.input_count / NARROW, 1) if is_scarce and not self.is_fine_tuning else 1

    @cached_property
    def labels_per_weight(self) -> float:
        """How many labels there are for each trained weight, if the run will meet them many times over; else inf.

        A net that has few can learn them by heart, wrong ones too, and whitening would help it to.
        """
        if not (self.targets and self.has_labels and self.outlook.repetition >= 0.4):
            return inf
        return self.targets / weight_count(x for x in self.model.layers.values() if not x.frozen)


def clipped(number: float, low: float, high: float) -> float:
    return min(max(number, low), high)
