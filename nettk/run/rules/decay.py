"""The part of the trainer's rules that sets the weight decay. docs/rules.md has them in full."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import inf, log, prod, sqrt
from typing import ClassVar

from ... import layers as kinds
from ...layers import Layer
from .situation import NARROW, Situation, clipped
from .traits import least_momenta, weight_count

LEAST_WITHOUT_LABELS = 0.08  # a regressor's least misfit, since it soon fits some of the noise
CLEANEST = 0.015  # the misfit of data that has shown no noise, for which that bound falls in proportion
FEW_INPUTS = 4  # a function of so few inputs is more easily flattened than overfitted
TANH_HIDING = 3  # a factor on the hidden misfit of a net with a Tanh, whose low decay would not hold it back
TABLE_DECAY = 2.3  # for a net with an Embedding, which makes many inputs out of one
AMPLE_SAMPLES = 2.5  # for each weight; with more, a net has ever less decay
FEW_TARGETS = 150  # with more, a regressor's last layer has ever less of the decay
SLOW_MOMENTUM = 0.05  # of a batch norm; below it, its statistics lag behind weights that decay quickly
SHRINKAGE_FOR_MOMENTUM = 0.1  # the share of such a momentum that the decay may take in a step
DECAY_FACTORS: Mapping[tuple[type[Layer], ...], float] = {  # for a net that has any such layer
    (kinds.Tanh, kinds.Sigmoid): 0.35,  # which are linear if their weights are small
    (kinds.Conv, kinds.GRU, kinds.LSTM, kinds.Attention): 0.5,  # whose weights meet each sample many times
    (kinds.BatchNorm,): 2,  # which makes up for smaller weights
    (kinds.Embedding,): TABLE_DECAY,
}


class DecayRules(Situation):
    """The decay follows the misfit: the training loss as a share of the first, which hints at the data's noise."""

    misfits: ClassVar[tuple[float, float]] = 0.04, 0.3  # beyond that, decay would itself keep the loss high
    open_ended_decay: ClassVar[float] = 1.6  # a factor for a run of unknown length, which may go on and on

    # The misfit

    def telling_loss(self, losses: Sequence[float]) -> float:
        """The best of the epochs' losses. If the latest counted, a stumble would raise the decay, and so last."""
        return min(losses)

    def unexplained(self, loss: float, first_loss: float) -> float:
        """The loss as a share of the first, with two corrections for a classifier.

        Many large inputs make its first loss far worse than a blind guess's, and smoothed labels make a floor.
        """
        (name, head), *others = self.model.heads.items()
        if others or not head.class_count:
            return loss / first_loss
        weight = self.model.loss_weights.get(name, 1) or 1
        if not self.is_narrow and any(reach.bias > 1 for reach in self.reaches.values()):
            first_loss = min(first_loss, weight * log(head.class_count))
        floor = weight * _entropy(getattr(head.loss, "label_smoothing", 0), head.class_count)
        floor = min(floor, loss, first_loss / 2)
        return (loss - floor) / (first_loss - floor)

    def least_misfit(self, unexplained: float) -> float:
        """The misfit's lower bound. It falls for a regressor that leaves little unexplained, whose data is clean.

        That cannot be told if the targets are large, for most of the first loss may then be their mean.
        """
        usual, has_large_targets = self.misfits[0], any(x.targets > 1 for x in self.reaches.values())
        is_telling = not (self.has_labels or self.is_fine_tuning or has_large_targets)
        return clipped(unexplained / 2, CLEANEST, usual) if is_telling else usual

    @property
    def _hidden_misfit(self) -> float:
        """The misfit that a classifier's loss fails to show, as a long run memorises its labels and grows too sure.

        That comes later among many classes, and with batches that are most of the data. Only a run whose rate
        decays over all that length can take so much weight decay; in a loop it would unlearn a hard rule.
        """
        epochs_to_memorise = 2 * (self.targets or inf) ** 0.4 * sqrt(max(self.class_count / 3, 1))
        epochs_to_memorise *= 2.7 if self.input_count <= FEW_INPUTS else 1
        epoch_steps = self.outlook.epoch_steps or 1
        epochs = (self.outlook.steps or 0) / epoch_steps * min((epoch_steps - 1) / 4, 1)
        (least, most), power = self.misfits, 1.1 * self.kept_by_dropout
        hidden = clipped(least * (epochs / epochs_to_memorise) ** power, least, most) - least
        return hidden * (TANH_HIDING if self._has_any(kinds.Tanh) and self.input_count > FEW_INPUTS else 1)

    @property
    def _label_balance(self) -> float:
        """The misfit's divisor. Missing a rare class costs little, so a low loss is then no sign of clean data."""
        return self.outlook.balance

    # The whole net

    @property
    def _net_decay(self) -> float:
        """The decay from which each layer's is derived. Noisy data, which has a high misfit, needs more of it.

        With many samples for each input, a high loss more likely means a hard function, which decay would flatten.
        """
        outlook = self.outlook
        if not outlook.epoch_steps or (self.is_fine_tuning and not outlook.repetition):
            return 0.01
        if self.has_labels:
            misfit = self.misfit + self._hidden_misfit
            misfit = min(misfit / self._label_balance, max(misfit, 1))
        else:
            misfit = max(self.misfit, LEAST_WITHOUT_LABELS * min(self.misfit / self.misfits[0], 1))
        scale = min(self._decay_for_batch_size, 4 / sqrt(outlook.epoch_steps))
        decay = outlook.repetition * misfit ** (2 / 3) * scale
        if outlook.samples:
            scarcity = clipped(self.input_count / self._evidence, 1 / 2000, 1 / 16)
            decay *= (30 * scarcity) ** (1 / 3) if self.has_labels else (100 * scarcity) ** (3 / 4)
        decay *= (1 if outlook.steps else self.open_ended_decay) * self._decay_factor_for_dropout
        decay *= min(self.left_to_learn, 1)
        decay *= prod(factor for kind, factor in DECAY_FACTORS.items() if self._has_any(*kind))
        return min(decay, self._max_decay)

    def _has_any(self, *classes: type[Layer]) -> bool:
        return any(isinstance(layer, classes) for layer in self.model.layers.values())

    @property
    def _evidence(self) -> int:
        """How much there is to learn each input's weights from: a classifier's samples, or a regressor's targets."""
        return self.outlook.samples if self.has_labels else self.targets or self.outlook.samples

    @property
    def _decay_for_batch_size(self) -> float:
        """The decay at a misfit of 1. A small batch's steps are mostly noise, which the usual decay would outweigh.

        A batch that is much of the data has none of the noise that helps against overfitting, and so gets more.
        """
        size, epoch_steps = self.outlook.update_size, self.outlook.epoch_steps
        if self.is_fine_tuning or not (size and epoch_steps):
            return 0.3
        if size < 32:
            return 0.3 * sqrt(size / 32)
        largeness = max(min(size / 32, 32 / epoch_steps), 1) if self.input_count > FEW_INPUTS else 1
        return 0.3 * largeness**0.25

    @property
    def _decay_factor_for_dropout(self) -> float:
        """In a regressor dropout acts as a decay itself. A classifier still needs both."""
        return 1 if self.has_labels or self.is_fine_tuning else self.kept_by_dropout

    @property
    def _decay_factor_for_spread(self) -> float:
        """Inputs that vary little, as when scaled from 0 to 1, need large weights, unless there are many of them."""
        if self.is_fine_tuning or self.has_labels or not self.is_narrow:
            return 1
        return max((self.reach_of(path).spread for path in self.first_layers), default=1) ** 0.75

    @property
    def _max_decay(self) -> float:
        """Among many inputs each weight's gradient is mostly noise, so more would shrink a regressor to a constant."""
        return inf if self.has_labels else max(0.5 * NARROW / self.input_count, 0.015)

    # Each matrix

    @property
    def _decay_factor_for_small_net(self) -> float:
        """A new net with several samples for each weight cannot learn their noise."""
        samples = self.outlook.samples * self._label_balance
        if self.is_fine_tuning or not (samples and self.outlook.steps):
            return 1
        return clipped(AMPLE_SAMPLES * weight_count(self.model.layers.values()) / samples, 1 / 3, 1)

    def _decay_factor_for_new_layer(self, path: str) -> float:
        """A regressor's last layer decays less, as it must keep the targets' size while the others shrink.

        Nor do its other matrices need the further decay that holds its tables back.
        """
        if self.has_labels or self.is_fine_tuning:
            return 1
        is_last = path in self.regressing_layers and path != self.lone_layer
        if is_last and self.crowding == self.reach_of(path).targets == 1:
            return min(FEW_TARGETS / (self.targets or 1), 1)
        return 1 / TABLE_DECAY if self._has_any(kinds.Embedding) else 1

    def _max_shrinkage(self, path: str) -> float:
        """The share of a layer's weights that decay may take in a step, if a later batch norm is to keep up."""
        momentum = self._least_momenta.get(path, inf)
        return SHRINKAGE_FOR_MOMENTUM * momentum if momentum < SLOW_MOMENTUM else inf

    @cached_property
    def _least_momenta(self) -> dict[str, float]:
        return least_momenta(self.model.wiring)


def _entropy(smoothing: float, classes: int) -> float:
    """The entropy of a label of which this share is spread evenly over the classes."""
    wrong = smoothing / classes
    right = 1 - smoothing + wrong
    return -right * log(right) - (classes - 1) * wrong * log(wrong) if smoothing else 0
