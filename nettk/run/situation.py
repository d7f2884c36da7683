"""What is known of a net and its run when solvers are chosen, and the figures that follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import ClassVar, NamedTuple

from .. import layers as kinds
from ..model.heads import Head
from ..model.model import Model
from . import traits
from .ends import input_ends, last_layers, target_ends
from .traits import has_matrix, weight_count

USUAL_TARGETS = 2000  # how many there are taken to be, if that is not known
LEAST_NOVELTY, USUAL_NOVELTY = 0.1, 0.75  # the second is assumed if the first batch cannot show it
BRIEF_FINE_TUNING = 200  # steps, below which the rate rises only if there is something to unlearn
NARROW = 16  # inputs, beyond which a regressor bears ever less decay
AMPLE_FOR_AN_INPUT = 200  # targets
LIKELY_EPOCHS = 60  # the most that a fit is taken to last if it may stop early, as its target is only a bound

Target = tuple[int | None, int | None]  # a fit's `epochs` and `steps`


class Outlook(NamedTuple):
    """What is known of the training to come."""

    target: Target = (None, None)
    steps: int | None = None
    epochs: float | None = None  # in all, by its end
    epoch_steps: int | None = None
    update_size: int | None = None  # in samples
    has_own_schedule: bool = False  # one that the user gave
    balance: float = 1  # of a classifier's labels; see balance.py
    may_stop_early: bool = False
    last_factor: float = 0  # that of the user's schedule at the fit's end, if that can be foreseen

    @property
    def likely(self) -> Outlook:
        """The same, with the length that the fit is likely to have."""
        if not (self.may_stop_early and self.steps and self.epochs and self.epoch_steps):
            return self
        spare = max(self.steps - LIKELY_EPOCHS * self.epoch_steps, 0)
        return self._replace(steps=self.steps - spare, epochs=self.epochs - spare / self.epoch_steps)

    @property
    def samples(self) -> int:
        """How many there are in an epoch, or 0 if that is not known."""
        return (self.epoch_steps or 0) * (self.update_size or 0)

    @property
    def share_of_stage(self) -> float:
        """This fit's steps, over those of all the stage's fits up to its end; or 1 if that is not known."""
        in_all = round((self.epochs or 0) * (self.epoch_steps or 0))
        return min(self.steps / in_all, 1) if self.steps and in_all else 1

    @property
    def repetition(self) -> float:
        """From 0, for a run that sees its samples at most twice, to 1 for one that could learn them by heart."""
        epochs = self.epochs or (inf if self.epoch_steps else 0)
        return clipped((epochs - 2) / 10, 0, 1)


@dataclass(frozen=True)
class Situation:
    """The facts that every edition of the rules goes by."""

    tries_own_layers: ClassVar[bool] = True  # whether a user's may be, or follow, a regressor's last layer

    model: Model
    outlook: Outlook
    is_first: bool  # whether the solvers have taken no step before this fit or loop
    is_fine_tuning: bool
    novelty: float | None  # if no layer is new, the first loss as a share of a blind guess's
    misfit: float  # the training loss, as a share of the first
    is_counted: bool  # whether the epochs' length was found only on the way
    gains: Mapping[str, float]  # of the layers' weights when their solvers started; any that is missing is 1

    def classes_of(self, head: Head) -> int:
        return self.model.classes_of(head)

    @cached_property
    def class_count(self) -> int:
        """The most classes that any head tells apart; 0 if none is a classifier's."""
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
        """Those whose outputs are logits, with the number of classes for each."""
        heads = filter(self.classes_of, self.model.heads.values())
        return {path: self.classes_of(x) for x in heads for path in last_layers(self.model.wiring, x.node)}

    @cached_property
    def regressing_layers(self) -> set[str]:
        """Those whose outputs must match the targets, in any net but a classifier."""
        return set() if self.has_labels else {x.path for x in target_ends(self.model, self.tries_own_layers)}

    @property
    def lone_regressors_gain(self) -> float:
        """That of a regressor's last layer that is trained alone, if it has grown and no layer is new; or else 1."""
        is_one = self.novelty is not None and self.lone_layer in self.regressing_layers
        return max(self.gains.get(self.lone_layer or "", 1), 1) if is_one else 1

    @cached_property
    def input_count(self) -> int:
        return sum(prod(node.shape) for node in self.model.wiring.nodes if not node.layer)

    @property
    def is_narrow(self) -> bool:
        """Whether it has no more inputs than an ordinary table has columns."""
        return self.input_count <= 2 * NARROW

    @property
    def kept_by_dropout(self) -> float:
        """The share of its inputs that the net's strongest dropout lets through."""
        rates = [x.rate for x in self.model.layers.values() if isinstance(x, kinds.Dropout)]
        return 1 - max(rates, default=0)

    @cached_property
    def shallowness(self) -> float:
        """Below 1 for a deep net, which bears less of a high rate, since its layers multiply one another's noise."""
        return 3 / max(traits.depth(self.model.wiring), 3)

    @cached_property
    def targets(self) -> int:
        """How many labels or numbers there are to learn from, or 0 if that is not known."""
        return self.outlook.samples * sum(map(self._targets_of, self.model.heads.values()))

    def _targets_of(self, head: Head) -> int:
        """For one sample. A user's loss may take each label as a distribution over the classes."""
        shape, classes = self.model.wiring.shape_of(head.node), self.classes_of(head)
        count = prod(head.loss.target_shape(shape))
        return count // classes if classes > 2 and count == prod(shape) and not head.class_count else count

    @property
    def targets_per_weight(self) -> float:
        """How many targets there are for each weight."""
        return (self.targets or USUAL_TARGETS) / weight_count(self.model.layers.values())

    @property
    def share_seen(self) -> float:
        """Of the data, by the end of the stage's latest fit."""
        return min(self.outlook.epochs or 1, 1)

    @property
    def settling(self) -> float:
        """Below 1 for a fit that is too brief to settle again, once its steps have stirred the weights."""
        return min((self.outlook.steps or inf) / BRIEF_FINE_TUNING, 1) ** 0.5

    @property
    def first_novelty(self) -> float:
        """What it is taken to be until it is measured. A new solver's first step is large, whatever the gradient."""
        return LEAST_NOVELTY if self.is_first else USUAL_NOVELTY

    @property
    def left_to_learn(self) -> float:
        """Below 1 if a net already suits its data, and will see too little of it to learn again what it forgets."""
        if self.novelty is None:
            return 1
        return clipped(
            max(self.novelty, min(self.targets_per_weight * self.share_seen, 1) * self.settling),
            LEAST_NOVELTY,
            2,
        )

    @property
    def crowding(self) -> float:
        """How many times wider than a narrow one a new net is, if it has few targets for each input; or else 1."""
        is_scarce = 0 < self.targets < AMPLE_FOR_AN_INPUT * self.input_count
        return max(self.input_count / NARROW, 1) if is_scarce and not self.is_fine_tuning else 1

    def labels_per_weight(self) -> float:
        """How many labels there are for each trained weight, if the run will meet them many times over; else inf.

        A net that has few can learn them by heart, wrong ones too, and whitening would help it to.
        """
        if not (self.targets and self.has_labels and self.outlook.repetition >= 0.4):
            return inf
        return self.targets / weight_count(x for x in self.model.layers.values() if not x.frozen)


def clipped(number: float, low: float, high: float) -> float:
    return min(max(number, low), high)
