"""The part of the trainer's rules that sets the weight decay. docs/tuning.md has them in full."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf, log, prod, sqrt
from typing import ClassVar

from .. import layers as kinds
from ..layers import Layer
from .reach import Reach
from .situation import NARROW, Situation, clipped
from .traits import has_matrix, least_momenta, weight_count

LEAST_WITHOUT_LABELS = 0.08  # of the misfit, since a regressor soon fits some of the noise
CLEANEST = 0.015  # the misfit of data that has shown no noise, for which that bound falls in proportion
FEW_INPUTS = 4  # a function of no more is more easily flattened than overfitted
TANH_HIDING = 3  # on the hidden misfit of a net with a Tanh, whose low decay would not hold it back
TABLE_DECAY = 2.3  # for a net with an Embedding, which makes many inputs out of one
AMPLE_SAMPLES = 2.5  # for each weight; with more, a net has ever less decay
FEW_TARGETS = 150  # with more, a regressor's last layer has ever less of the decay
SLOW_MOMENTUM = 0.05  # of a batch norm; below it, its statistics lag behind weights that decay quickly
SHRINKING_FOR_MOMENTUM = 0.1  # the share of such a momentum that the decay may take in a step
DECAY_FACTORS: Mapping[tuple[type[Layer], ...], float] = {  # for a net that has any such layer
    (kinds.Tanh, kinds.Sigmoid): 0.35,  # which are linear if their weights are small
    (kinds.Conv, kinds.GRU, kinds.LSTM, kinds.Attention): 0.5,  # whose weights meet each sample many times
    (kinds.BatchNorm,): 2,  # which makes up for smaller weights
    (kinds.Embedding,): TABLE_DECAY,
}


class DecayRules(Situation):
    """The decay follows the misfit: the training loss as a share of the first, which hints at the data's noise."""

    misfits: ClassVar[tuple[float, float]] = 0.04, 0.3  # beyond that, decay would itself keep the loss high
    open_ended_decay: ClassVar[float] = 1.6  # on that of a run of unknown length, which may go on and on

    def telling_loss(self, losses: Sequence[float]) -> float:
        """Of a fit's epochs, the best. Or else a stumble would raise the decay, which would keep the net down."""
        return min(losses)

    def unexplained(self, loss: float, first_loss: float, reaches: Mapping[str, Reach]) -> float:
        """The loss as a share of the first. For a classifier, two things would mislead.

        Many large inputs make its first loss far worse than a blind guess's, and smoothed labels make a floor.
        """
        (name, head), *others = self.model.heads.items()
        if others or not head.class_count:
            return loss / first_loss
        weight = self.model.loss_weights.get(name, 1) or 1
        if self.input_count > 2 * NARROW and any(reach.bias > 1 for reach in reaches.values()):
            first_loss = min(first_loss, weight * log(head.class_count))
        floor = weight * _entropy(getattr(head.loss, "label_smoothing", 0), head.class_count)
        floor = min(floor, loss, first_loss / 2)
        return (loss - floor) / (first_loss - floor)

    def least_misfit(self, share: float, reaches: Mapping[str, Reach]) -> float:
        """A regressor that comes to so small a share of its first loss, in spite of the decay, has clean data.

        That cannot be told if the targets are large, for most of the first loss may then be their mean.
        """
        usual, has_large_targets = self.misfits[0], any(x.targets > 1 for x in reaches.values())
        is_telling = not (self.has_labels or self.is_fine_tuning or has_large_targets)
        return clipped(share / 2, CLEANEST, usual) if is_telling else usual

    def _decay(self) -> float:
        """Data that leaves much of the loss unexplained is noisy, and so needs more decay than clean data.

        With many samples for each input, a high loss more likely means a hard function, which decay would flatten.
        """
        outlook, model = self.outlook, self.model
        if not outlook.epoch_steps or (self.is_fine_tuning and not outlook.repetition):
            return 0.01
        if self.has_labels:
            misfit = self.misfit + self._hidden_misfit
            misfit = min(misfit / self._balance, max(misfit, 1))
        else:
            misfit = max(self.misfit, LEAST_WITHOUT_LABELS * min(self.misfit / self.misfits[0], 1))
        decay = outlook.repetition * misfit ** (2 / 3) * min(self._most_decay, 4 / sqrt(outlook.epoch_steps))
        if outlook.samples:
            scarcity = clipped(self.input_count / self._evidence, 1 / 2000, 1 / 16)
            decay *= (30 * scarcity) ** (1 / 3) if self.has_labels else (100 * scarcity) ** (3 / 4)
        decay *= (1 if outlook.steps else self.open_ended_decay) * self._for_dropout
        decay, layers = decay * min(self.left_to_learn, 1), model.layers.values()
        decay *= prod(x for kind, x in DECAY_FACTORS.items() if any(isinstance(y, kind) for y in layers))
        return min(decay, self._bearable_decay)

    def _for_layer(self, path: str, reach: Reach) -> float:
        """A factor on a new layer's decay. A regressor's last one must keep the targets' size as the others shrink.

        Nor do its other matrices need the further decay that holds its tables back.
        """
        layers = self.model.layers
        if self.has_labels or self.is_fine_tuning or not has_matrix(layers[path]):
            return 1
        if path in self.regressing_layers and path != self.lone_layer and self.crowding == reach.targets == 1:
            return min(FEW_TARGETS / (self.targets or 1), 1)
        return 1 / TABLE_DECAY if any(isinstance(x, kinds.Embedding) for x in layers.values()) else 1

    def _most_shrinking(self) -> dict[str, float]:
        """For some layers, the share of their weights that decay may take in a step, if statistics are to keep up."""
        momenta = least_momenta(self.model.wiring).items()
        return {path: SHRINKING_FOR_MOMENTUM * x for path, x in momenta if x < SLOW_MOMENTUM}

    def _for_spread(self, reaches: Mapping[str, Reach]) -> float:
        """A factor on the decay. Inputs that vary little, as when scaled from 0 to 1, call for large weights.

        Many such inputs together vary enough.
        """
        if self.is_fine_tuning or self.has_labels or not self.is_narrow:
            return 1
        return max((reaches.get(path, Reach()).spread for path in self.first_layers), default=1) ** 0.75

    @property
    def _evidence(self) -> int:
        """How much there is to learn each input's weights from. Every number that a regressor must give counts."""
        return self.outlook.samples if self.has_labels else self.targets or self.outlook.samples

    @property
    def _most_decay(self) -> float:
        """A small batch's steps are mostly noise, so the same decay would outweigh what they have in common.

        A batch that is much of the data has none of the noise that helps against overfitting.
        """
        size, epoch_steps = self.outlook.update_size, self.outlook.epoch_steps
        if self.is_fine_tuning or not (size and epoch_steps):
            return 0.3
        if size < 32:
            return 0.3 * sqrt(size / 32)
        largeness = max(min(size / 32, 32 / epoch_steps), 1) if self.input_count > FEW_INPUTS else 1
        return 0.3 * largeness**0.25

    @property
    def _for_small_net(self) -> float:
        """A factor on its matrices' decay. A new net with several samples for each weight cannot learn their noise."""
        samples = self.outlook.samples * self._balance
        if self.is_fine_tuning or not (samples and self.outlook.steps):
            return 1
        return clipped(AMPLE_SAMPLES * weight_count(self.model.layers.values()) / samples, 1 / 3, 1)

    @property
    def _for_dropout(self) -> float:
        """A factor on the decay. In a regressor dropout acts as a decay itself; a classifier still needs both."""
        return 1 if self.has_labels or self.is_fine_tuning else self.kept_by_dropout

    @property
    def _hidden_misfit(self) -> float:
        """What a classifier's loss fails to show, as a long run learns its labels by heart and grows too sure.

        That comes later among many classes, and with batches that are most of the data. Only a run whose rate
        decays over all that length bears such a decay; in a loop it would unlearn a hard rule.
        """
        enough = 2 * (self.targets or inf) ** 0.4 * sqrt(max(self.class_count / 3, 1))  # epochs
        enough *= 2.7 if self.input_count <= FEW_INPUTS else 1
        epoch_steps = self.outlook.epoch_steps or 1
        passes = (self.outlook.steps or 0) / epoch_steps * min((epoch_steps - 1) / 4, 1)
        least, most = self.misfits
        hidden = clipped(least * (passes / enough) ** (1.1 * self.kept_by_dropout), least, most) - least
        has_tanh = any(isinstance(x, kinds.Tanh) for x in self.model.layers.values())
        return hidden * (TANH_HIDING if has_tanh and self.input_count > FEW_INPUTS else 1)

    @property
    def _balance(self) -> float:
        """A rare class costs little even if it is never found, so a low loss is then no sign of clean data."""
        return self.outlook.balance

    @property
    def _bearable_decay(self) -> float:
        """Among many inputs each weight's gradient is mostly noise, so more would shrink a regressor to a constant."""
        return inf if self.has_labels else max(0.5 * NARROW / self.input_count, 0.015)


def _entropy(smoothing: float, classes: int) -> float:
    """That of a label of which this share is spread evenly over the classes."""
    wrong = smoothing / classes
    right = 1 - smoothing + wrong
    return -right * log(right) - (classes - 1) * wrong * log(wrong) if smoothing else 0
