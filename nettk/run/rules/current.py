"""The solvers, rates and schedule that `Trainer(net)` gives. docs/rules.md has them in words."""

from __future__ import annotations

from functools import cached_property
from math import inf, sqrt
from typing import ClassVar

import numpy as np

from solvers import AdamW, Solver, WhitenedAdam
from solvers.whitened_adam import POWER

from ... import layers as kinds
from ...layers import Embedding, Layer
from ..plateau import Plateau
from ..schedules import Linear, Schedule
from . import traits
from .decay import DecayRules
from .ends import fed_by
from .fine_tuning import FineTuningRules
from .situation import BRIEF_FINE_TUNING, clipped
from .sizing import Boost, SizingRules
from .traits import has_matrix, is_lazy, matrices, weight_count
from .whitening import WhiteningRules

RATE, LEAST_RATE = 0.075, 0.04  # for 1,000 steps, and for any number
TAPERED_STEPS = 485  # so a run of unknown length has a rate of 0.1, from which its schedule tapers
USUAL_BATCH = 20  # the size of update for which those rates hold
HIGHEST_FOR_BATCHES = 0.2  # larger batches raise no rate beyond this, for a brief run would be unstable
SMALLEST_TABLE = 0.2  # the RMS that a new embedding's rate assumes, however small it starts
MOST_TABLE_SHRINKAGE = 0.05  # the share of its weights that a table's decay may take in one step

# Factors on rates
HEAD_BOOST = 2  # for a classifier's last layer
FULL_BOOST = 1.3  # for a layer that is whitened in full
FINE_TUNING_BOOST = 1.4  # for a trained net's many passes; a new net's factor would wipe out what it knows
FACTORISATION_BOOST = 3  # for tables that no matrix follows, which alone must make the outputs
LAZY_SHARE = 0.125  # for a lazy table, whose rare rows get few decays and so would be learnt by heart
BIAS_BOOST = 2.5  # for a new net's biases, since whitening slows what else could move a layer's mean

CROWDED_DECAY = 2  # a factor on the decay of a classifier with crowded layers, unless their inputs are offset


class Rules(DecayRules, FineTuningRules, SizingRules, WhiteningRules):
    """Works out a rate and a decay for the whole net, and from those each layer's solver."""

    table_share: ClassVar[float] = 0.8  # of the rate, times the table's RMS
    vector_share: ClassVar[float] = 0.15
    positions_share: ClassVar[float] = 0.5  # for they start small, and must grow to be noticed
    filter_power: ClassVar[float] = 0.15  # a convolution's `left_power`; more ends in a higher loss
    assigned_leeway: ClassVar[float] = (
        2  # an assigned rate over so many times the chosen one lowers the decay
    )
    least_warmup: ClassVar[int] = 4  # steps, in which the whitening finds its first directions
    open_ended_hurry: ClassVar[float] = 0.5  # on the power for many passes, in a run that may stop at once

    # Whether...
    recalls_new_layers: ClassVar[bool] = True  # a new layer still counts as new in later stages
    completes_outlook: ClassVar[bool] = True  # the user's own batches and schedule may add to the outlook
    follows_epochs: ClassVar[bool] = True  # a fit's end is foreseen anew from each of its epochs
    measures_data: ClassVar[bool] = True  # the data's real length bounds a batch, and corrects a census
    heeds_early_stopping: ClassVar[bool] = True  # the rate is cut before a fit stops early
    renews_at_stages: ClassVar[bool] = True  # each stage gets the choice that a new trainer would make
    trusts_loaded_sizes: ClassVar[bool] = (
        False  # loaded weights are taken to suit the data, even if untrained
    )
    tapers: ClassVar[bool] = True  # the schedule of a run of unknown length tapers
    restarts: ClassVar[bool] = True  # that schedule restarts if the loss rises

    def schedule(self, steps: int | None) -> Schedule:
        """A warm-up and a linear decay over so many steps; or, if their number is not known, a `Plateau`."""
        if steps:
            likely = min(steps, self.outlook.steps or steps) if self.outlook.may_stop_early else steps
            warmup = max(likely // 50, min(likely // 20, 10), min(likely // 3, self.least_warmup))
            return Linear(steps, warmup=warmup)
        patience = min(1000, 100 * (self.outlook.epoch_steps or 10))
        return Plateau(patience, 0.3, 0.02, warmup=50, taper=self.tapers, restarts=self.restarts)

    def share(self, layer: Layer, is_pretrained: bool) -> float:
        """A layer's share of the net's rate. It is 1 for a matrix, since WhitenedAdam scales its own steps."""
        if isinstance(layer, Embedding):
            size = rounded(np.sqrt(np.mean(matrices(layer)[0] ** 2))) or 1
            return self.table_share * max(size, 0 if is_pretrained else SMALLEST_TABLE)
        if isinstance(layer, kinds.Positions) and not is_pretrained:
            return self.positions_share
        return 1 if has_matrix(layer) or (self._fits_a_curve and not is_pretrained) else self.vector_share

    @property
    def _fits_a_curve(self) -> bool:
        """Whether the net has only vectors and single numbers, which must then do all the moving."""
        return all(parameter.value.ndim < 2 for parameter in self.model.parameters.values())

    # Each layer

    def solver(self, path: str, share: float) -> Solver:
        """The solver of a layer that has this share of the net's rate."""
        layer, boost, growth = self.model.layers[path], self._boost(path), self._growth(path)
        targets, is_pretrained = self.reach_of(path).targets, path in self.pretrained
        rate = self._rate * share * growth * boost.rate
        rate *= self._rate_factor_for_trained_layer(path) if is_pretrained else 1
        rate = min(rate, self._max_rate_when_brief(path) * targets)
        rate *= self._rate_factor_for_reached_targets if targets > 1 else 1
        if isinstance(layer, Embedding) and is_pretrained:
            return self._table_solver(layer, rate * self._rate_factor_for_trained_table(layer), 0)
        if isinstance(layer, Embedding):
            return self._table_solver(layer, rate, self._decay)
        if not has_matrix(layer):
            return self._adamw(rate, 0)
        # Weights that must grow get larger steps, but shrink by the same share at each of them.
        decay = min(self._matrix_decay(path) / growth, self._max_shrinkage(path) / rate)
        return WhitenedAdam(
            rounded(rate),
            vector_scale=rounded(self._vector_scale * boost.bias) / self._weight_growth(path),
            weight_decay=rounded(max(decay, self._min_shrinkage(path) / rate)),
            left_power=self.filter_power if traits.has_filters(layer) else POWER,
            every=100,
            **self._whitening(path)._asdict(),
        )

    def _table_solver(self, table: Embedding, rate: float, decay: float) -> Solver:
        """A table can learn each rare token's few samples by heart, so the larger it is the more it decays."""
        rate *= 1 if self.has_matrices else FACTORISATION_BOOST
        rate *= LAZY_SHARE**self.outlook.repetition if is_lazy(table) else 1
        excess = clipped(8 * weight_count([table]) / self.targets, 0.02, 50) if self.targets else 0
        return self._adamw(rate, min(decay * excess**0.6, MOST_TABLE_SHRINKAGE / rate))

    def _adamw(self, rate: float, decay: float) -> AdamW:
        return AdamW(rounded(rate), betas=self._betas, eps=1e-12, weight_decay=rounded(decay))

    def _boost(self, path: str) -> Boost:
        """The factors on a layer's rates that leave its decay as it is."""
        boost = self._boost_for_role(path)
        needs_sizing = path not in self.pretrained or (self.resizes_ends and self.reach_of(path).bias > 1)
        if path in self.first_layers and needs_sizing:
            boost = boost.times(self._first_layer_boost(path, self._vector_scale))
        return boost.times(Boost(bias=self._bias_growth(path)))

    def _boost_for_role(self, path: str) -> Boost:
        if path in self.classifying_layers and path != self.lone_layer:
            return self._head_boost(path, self.classifying_layers[path])
        return Boost(FULL_BOOST if path in self._full_sizes else 1)

    def _head_boost(self, path: str, classes: int) -> Boost:
        """A classifier's last layer moves faster, unless there are so many classes that each row's steps are noisy.

        A recurrent state's numbers are small, so logits need large weights. And unless the bias soon learns how
        common each class is, the state saturates to supply that, and is slow to recover.
        """
        if self.is_fine_tuning:
            return Boost(HEAD_BOOST)
        if path in fed_by(self.model.wiring, (kinds.GRU, kinds.LSTM)):
            return Boost(2 * HEAD_BOOST, bias=clipped(classes / 10, 1, 10))
        return Boost(clipped(100 / classes, 1, HEAD_BOOST))

    def _growth(self, path: str) -> float:
        """The factor on a layer's rate that is divided out of its decay, so that its weights can grow."""
        growth = self._weight_growth(path) * self.reach_of(path).targets
        return growth * (self._lone_boost(path) * self._caution(path)) if path == self.lone_layer else growth

    def _caution(self, path: str) -> float:
        """The factor that keeps a layer that is trained alone within its highest rate."""
        return min(self._max_lone_rate(path) / (self._rate * self._lone_boost(path)), 1)

    def _matrix_decay(self, path: str) -> float:
        decay = self._decay * self._decay_factor_for_small_net
        if path in self.pretrained:
            decay *= self._factors_for_new_task[1]
        else:
            decay *= self._decay_factor_for_new_layer(path)
        # A lone layer's decay slows with its rate, unless its inputs are large and its start must shrink.
        is_slowed = path == self.lone_layer and self.reach_of(path).bias == 1
        return decay * self._caution(path) if is_slowed else decay

    # The whole net

    @cached_property
    def _rate(self) -> float:
        return min(self._wanted_rate, self._max_rate) * self._rate_factor_for_high_ending

    @cached_property
    def _decay(self) -> float:
        is_crowded = self.has_labels and not all(self.reach_of(x).is_offset for x in self._crowded_layers)
        return self._net_decay * self._decay_factor_for_spread * (CROWDED_DECAY if is_crowded else 1)

    @property
    def _vector_scale(self) -> float:
        return 0.1 * (1 if self._full_sizes else BIAS_BOOST**self._freshness)

    @property
    def _wanted_rate(self) -> float:
        """The fewer the steps, the larger they must be; but a net that has been trained has less far to go.

        Decay keeps the weights small, so many passes over little data allow a higher rate.
        """
        outlook = self.outlook
        steps = outlook.steps or (TAPERED_STEPS if self.tapers and not outlook.has_own_schedule else inf)
        steps = max(steps, (BRIEF_FINE_TUNING if self.is_fine_tuning else 25) if self.is_first else 1000)
        rate = max(RATE * (1000 / steps) ** 0.4, LEAST_RATE)
        rate = min(rate * self._rate_factor_for_batch_size, max(rate, HIGHEST_FOR_BATCHES))
        rate *= self._rate_factor_for_later_fit * self._rate_factor_for_long_fine_tuning
        rate *= 1 if self.has_labels else max(self.crowding**-0.4, 0.35) ** outlook.repetition
        if self.is_fine_tuning or not outlook.epoch_steps:
            return rate * FINE_TUNING_BOOST**outlook.repetition
        power = 0.62 * outlook.repetition * self.shallowness * (1 if outlook.steps else self.open_ended_hurry)
        return rate * clipped(300 / outlook.epoch_steps, 1, 10) ** power

    @property
    def _max_rate(self) -> float:
        """Beyond this the layers' steps compound until the units die, and a brief run has no time to recover."""
        if self.is_fine_tuning or self.lone_layer:
            return inf
        wiring, steps = self.model.wiring, self.outlook.steps or TAPERED_STEPS
        chain, norms = max(traits.longest_chain(wiring), 2), max(traits.unavoidable_norms(wiring), 1)
        return 0.45 * (steps / 100) ** 0.3 * (3 / chain) ** (2 / 3) / norms ** (1 / 3)

    @property
    def _rate_factor_for_batch_size(self) -> float:
        """A larger batch has a less noisy gradient, which can be followed further.

        This fades as the samples repeat. The rate then goes by the steps in an epoch, and so by the batch already.
        """
        size, weights = self.outlook.update_size, weight_count(self.model.layers.values())
        if self.is_fine_tuning or not (size and self.outlook.steps):
            return 1
        usual = max(USUAL_BATCH, min(sqrt(weights) / 6, size))  # a large net gains less from it
        return (size / usual) ** (0.28 * (1 - self.outlook.repetition) * self.shallowness)

    @property
    def _rate_factor_for_high_ending(self) -> float:
        """A fit whose schedule does not decay keeps the noise of its last steps."""
        harmless = clipped(0.33 * (1000 / (self.outlook.steps or 1)) ** 0.25, 0.25, 1)  # as a last factor
        return harmless / clipped(self.outlook.last_factor, harmless, 1)

    @property
    def _rate_factor_for_later_fit(self) -> float:
        """A brief fit that follows a long one has no time to rebuild what a high rate would knock down."""
        return clipped((3 * self.outlook.share_of_stage) ** 0.6, 0.1, 1)

    @property
    def _rate_factor_for_reached_targets(self) -> float:
        """A layer that has grown to large targets in the stage's earlier fits need not do so again."""
        return max(self.outlook.share_of_stage, 0.05)


def rounded(number: float) -> float:
    return float(f"{number:.2g}")
