"""The part of the trainer's rules for weights that have been trained before. docs/rules.md has them in full."""

from __future__ import annotations

from collections.abc import Collection
from math import inf, sqrt
from typing import ClassVar

from ...layers import Embedding
from . import traits
from .reach import Reach
from .situation import BRIEF_FINE_TUNING, FEWEST_COLUMNS, NARROW, USUAL_TARGETS, Situation, clipped
from .traits import weight_count

NEW_HEAD_NOVELTY = 0.8  # assumed for a classifier with a new layer, since its first loss cannot show it
LEAST_FINE_TUNING = 0.15  # the least share of the rate for weights that have been trained before
AMPLE_TARGETS = 50  # for each weight of a trained table, which with fewer gets less of the rate
SAME_TASK = 0.6  # a factor on the rate, besides the novelty, if no layer is new
NEW_TASK = 1.4, 2  # factors on trained layers' rate and decay if a layer is new, for they must unlearn things
BRIEF_RATE = 0.03  # times a fit's steps, the highest rate for a trained regressor


class FineTuningRules(Situation):
    """Trained weights move as far as the new data asks, and as it can make up for what they forget."""

    curbs_gain_when_brief: ClassVar[bool] = True  # for what one brief fit overshoots, the next finds as gain

    # Which layers have been trained

    def look_trained(self, paths: Collection[str]) -> bool:
        """Whether these layers, whose weights are not as they were drawn, have learnt something.

        Narrow matrices cannot show it, but no usual initialiser would make them large, nor a classifier's last alone.
        """
        layers = self.model.layers_with_params
        weights = [w for path in paths for w in traits.matrices(layers[path])]
        if any(map(traits.is_structured, weights)) or any(map(traits.is_uneven, weights)):
            return True
        grown = {path for path in paths if traits.gain_of(layers[path]) > 1}
        are_narrow = all(min(len(w), w.size // len(w)) < NARROW for w in weights)
        is_telling = are_narrow or grown <= self.classifying_layers.keys()
        return bool(grown) and is_telling and not self.has_new_layer(paths)

    def has_new_layer(self, loaded: Collection[str]) -> bool:
        """Whether any layer but these has yet to be trained. One that is frozen as it was drawn never will be."""
        others = (layer for path, layer in self.model.layers_with_params.items() if path not in loaded)
        return any(p.is_trained for layer in others for p in layer.params.values())

    # Their rates

    def _rate_factor_for_trained_layer(self, path: str) -> float:
        for_data = self._rate_factor_for_forgetting * self._rate_factor_for_unlearning
        return self._factors_for_new_task[0] * for_data * self._rate_factor_for_gain(path)

    @property
    def _factors_for_new_task(self) -> tuple[float, float]:
        """The factors on trained layers' rate and decay under a new layer. Most regressors do worse with them."""
        return NEW_TASK if self.novelty is None and self.has_labels else (1, 1)

    @property
    def _rate_factor_for_forgetting(self) -> float:
        """The fewer targets there are for each trained weight, the more a net can lose that it cannot learn again."""
        care = clipped(sqrt(5 * self.targets_per_weight), LEAST_FINE_TUNING, 1)
        return care if self.novelty is None else care * SAME_TASK * self.left_to_learn

    @property
    def _rate_factor_for_unlearning(self) -> float:
        """In a brief fit, weights that suit the data badly must move quickly. A deep net can take little of that."""
        if not (self.is_fine_tuning and self.is_first and self.outlook.steps):
            return 1
        distance = min(self.novelty or NEW_HEAD_NOVELTY * self.has_labels, 1)
        power = 2 * distance / max(traits.longest_chain(self.model.wiring), 4)
        return clipped(BRIEF_FINE_TUNING / self.outlook.steps, 1, 20) ** power

    @property
    def _rate_factor_for_long_fine_tuning(self) -> float:
        """A net with little to learn soon learns it. Further epochs at the same rate would only memorise the data.

        A regressor overfits far later than a classifier, which grows too sure. Early stopping guards against both.
        """
        steps, epoch_steps = self.outlook.steps, self.outlook.epoch_steps
        may_overfit = self.input_count >= FEWEST_COLUMNS and not self.outlook.may_stop_early
        if self.novelty is None or not (may_overfit and steps and epoch_steps):
            return 1
        useful_epochs = max(self.novelty * (20 if self.has_labels else 400), 10)
        return clipped((useful_epochs * epoch_steps / steps) ** 0.75, 0.1, 1)

    def _rate_factor_for_gain(self, path: str) -> float:
        """WhitenedAdam scales its steps by a weight's gain. This takes some back, lest each round multiply the weights.

        A regressor's last layer keeps its gain, which is in the targets' units. The others need some to unlearn,
        but one that is trained alone would run away with it.
        """
        gain = self.gains.get(path, 1)
        if gain <= 1 or self.novelty is None or path in self.regressing_layers:
            return 1
        power_kept = clipped(0 if path == self.lone_layer else self.novelty / 2, 0.3, 1)
        return gain ** (power_kept * (self.settling if self.curbs_gain_when_brief else 1) - 1)

    def _rate_factor_for_trained_table(self, table: Embedding) -> float:
        """Decay would wipe out the rows that the data lacks, so only a low rate can keep a table from overfitting."""
        share = sqrt((self.targets or USUAL_TARGETS) / weight_count([table]) / AMPLE_TARGETS)
        if self.novelty and self.has_matrices and not self.has_labels:
            share = max(share, self.novelty)  # such a regressor's loss shows how far its rows have drifted
        return min(share, 1)

    def _max_rate_when_brief(self, path: str) -> float:
        """A trained regressor's highest rate. A fit of a few steps cannot take back what its first ones do.

        The next round would then find larger weights and a worse loss, and for both reasons take larger steps.
        """
        if self.novelty is None or not self.regressing_layers:
            return inf
        return BRIEF_RATE * (self.outlook.steps or inf) * (4 if path == self.lone_layer else 1)

    # Data in other units

    @property
    def resizes_ends(self) -> bool:
        """Whether a trained regressor is no better than a blind guess, and so may not suit the data's units."""
        return bool(self.regressing_layers) and (self.novelty or 0) >= 1

    def reach_beyond_gain(self, path: str, reach: Reach) -> Reach:
        """What is left of an untrained layer's `reach` for one whose weights have already grown or shrunk.

        A lone layer loses any gain that the data's units do not explain, or rounds of training would feed on it.
        """
        gain, left = self.gains.get(path, 1), Reach()
        if self.resizes_ends:
            targets, bias = reach.targets / max(gain, 1), reach.bias * min(gain, 1)
            left = Reach(targets=max(targets * self.settling, 1), bias=max(bias * self.settling, 1))
        explained = reach.targets * reach.inputs / self.lone_regressors_gain
        return left._replace(targets=explained) if path == self.lone_layer and explained < 1 else left
