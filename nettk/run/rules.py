"""The solvers, rates and schedule that `Trainer(net)` gives. docs/tuning.md has the rules and their evidence."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf, sqrt
from typing import ClassVar

import numpy as np

from solvers import AdamW, Solver, WhitenedAdam
from solvers.whitened_adam import POWER

from .. import layers as kinds
from ..layers import Embedding, Layer
from . import traits
from .decay import DecayRules
from .ends import fed_by
from .fine_tuning import FineTuningRules
from .plateau import Plateau
from .reach import Reach
from .schedules import Linear, Schedule
from .situation import BRIEF_FINE_TUNING, clipped
from .sizing import Boost, SizingRules
from .traits import has_matrix, is_lazy, matrices, weight_count
from .whitening import WhiteningRules

RATE, LEAST_RATE = 0.075, 0.04  # for 1,000 steps, and for any number
TAPERED_STEPS = 485  # so a run of unknown length has a rate of 0.1, from which its schedule tapers
USUAL_BATCH = 20  # the size of update for which those rates hold
HIGHEST_FOR_BATCHES = 0.2  # the rate beyond which larger ones add nothing, for a brief run would be unstable
HEAD_BOOST = 2  # on the rate of a classifier's last layer
FULL_BOOST = 1.3  # on the rate of a layer that is whitened in full
FINE_TUNING_BOOST = 1.4  # in the place of that for many passes, which would wipe out what has been learnt
FACTOR_BOOST = 3  # on the rates of tables that no matrix follows, which alone must make the outputs
LAZY_SHARE = 0.125  # of a lazy table's rate, whose rare rows get few decays and so would be learnt by heart
SMALLEST_TABLE = 0.2  # the RMS that a new embedding's rate assumes, however small it starts
BIAS_BOOST = 2.5  # on the rate of a new net's biases, for whitening slows what else could move a layer's mean
CROWDED_DECAY = 2  # on that of a classifier with crowded layers, unless their inputs are offset
MOST_TABLE_SHRINKING = 0.05  # the share of its weights that a table's decay may take in one step


class Rules(DecayRules, FineTuningRules, SizingRules, WhiteningRules):
    """The solvers that suit a situation."""

    table_share: ClassVar[float] = 0.8  # of the rate, times the table's RMS
    vector_share: ClassVar[float] = 0.15
    positions_share: ClassVar[float] = 0.5  # for they start small, and must grow to be noticed
    filter_power: ClassVar[float] = 0.15  # of that across a convolution's filters; more ends in a higher loss
    recalls_new_layers: ClassVar[bool] = True  # whether a new layer still counts as new in later stages
    completes_outlook: ClassVar[bool] = True  # whether the user's own batches and schedule may add to it
    follows_epochs: ClassVar[bool] = True  # whether a fit's end is foreseen anew from each of its epochs
    measures_data: ClassVar[bool] = True  # whether its real length bounds a batch, and corrects a census
    heeds_early_stopping: ClassVar[bool] = True
    renews_at_stages: ClassVar[bool] = True  # whether each is chosen for as a new trainer's run would be
    trusts_loaded_sizes: ClassVar[bool] = False  # whether even untrained ones are taken to suit the data
    assigned_leeway: ClassVar[float] = 2  # times the chosen rate; a higher one lowers the decay
    least_warmup: ClassVar[int] = 4  # steps, in which the whitening finds its first directions
    tapers: ClassVar[bool] = True  # whether the schedule of a run of unknown length does
    restarts: ClassVar[bool] = True  # whether that schedule does, if the loss rises
    open_ended_hurry: ClassVar[float] = 0.5  # on such a run's power for many passes, as it may stop at once

    def schedule(self, steps: int | None) -> Schedule:
        """For so many steps, if that is known."""
        if steps:
            likely = min(steps, self.outlook.steps or steps) if self.outlook.may_stop_early else steps
            warmup = max(likely // 50, min(likely // 20, 10), min(likely // 3, self.least_warmup))
            return Linear(steps, warmup=warmup)
        patience = min(1000, 100 * (self.outlook.epoch_steps or 10))
        return Plateau(patience, 0.3, 0.02, warmup=50, taper=self.tapers, restarts=self.restarts)

    def share(self, layer: Layer, is_pretrained: bool) -> float:
        """Of the rate. WhitenedAdam scales its steps to the weights itself. AdamW, for tables and vectors, does not."""
        if isinstance(layer, Embedding):
            size = rounded(np.sqrt(np.mean(matrices(layer)[0] ** 2))) or 1
            return self.table_share * max(size, 0 if is_pretrained else SMALLEST_TABLE)
        if isinstance(layer, kinds.Positions) and not is_pretrained:
            return self.positions_share
        return 1 if has_matrix(layer) or (self._fits_a_curve and not is_pretrained) else self.vector_share

    @property
    def _fits_a_curve(self) -> bool:
        """Whether it has only vectors and single numbers, which must then do all the moving."""
        return all(parameter.value.ndim < 2 for parameter in self.model.parameters.values())

    def solvers(
        self, shares: Mapping[str, float], reaches: Mapping[str, Reach], pretrained: set[str]
    ) -> dict[str, Solver]:
        """A solver for each layer that has a share."""
        usual_rate = min(self._rate(), self._bearable_rate) * self._for_last_factor
        decay = self._decay() * self._for_spread(reaches)
        crowded = self._crowded_layers(reaches)
        if self.has_labels and not all(reaches.get(path, Reach()).is_offset for path in crowded):
            decay *= CROWDED_DECAY
        full_sizes = {} if self.labels_per_weight() < 1 or self.is_fine_tuning else self._full_sizes()
        boosts, whitenings = self._boosts(full_sizes), self._whitenings(full_sizes, reaches)
        vector_scale = 0.1 * (1 if full_sizes else BIAS_BOOST**self._freshness)
        most_shrinking = self._most_shrinking()
        chosen: dict[str, Solver] = {}
        for path, share in shares.items():
            layer = self.model.layers[path]
            reach, boost = reaches.get(path, Reach()), boosts.get(path, Boost())
            needs_sizing = path not in pretrained or (self.resizes_ends and reach.bias > 1)
            if path in self.first_layers and needs_sizing:
                boost = boost.times(self._first_boost(path, reach, vector_scale))
            boost = boost.times(Boost(bias=self._bias_growth(path)))
            # Weights that must grow larger get larger steps, but shrink by the same share at each of them.
            weight_growth = self._weight_growth(path, reaches, path in pretrained)
            growth = weight_growth * reach.targets
            own_decay = decay * self._for_small_net
            own_decay *= self._for_other_task[1] if path in pretrained else self._for_layer(path, reach)
            if path == self.lone_layer:
                linear = self._linear_boost(reach)
                caution = min(self._bearable_alone(path, reach) / (usual_rate * linear), 1)
                growth *= linear * caution
                own_decay *= caution if reach.bias == 1 else 1  # beside large inputs its start must shrink
            rate = usual_rate * share * growth * boost.rate
            rate *= self._trained_share(path) if path in pretrained else 1
            rate = min(rate, self._bearable_when_brief(path) * reach.targets)
            rate *= self._for_reached_targets if reach.targets > 1 else 1
            if isinstance(layer, Embedding) and path in pretrained:
                chosen[path] = self._table_solver(layer, rate * self._trained_table_share(layer), 0)
            elif isinstance(layer, Embedding):
                chosen[path] = self._table_solver(layer, rate, decay)
            elif not has_matrix(layer):
                chosen[path] = self._adamw(rate, 0)
            else:
                own_decay = min(own_decay / growth, most_shrinking.get(path, inf) / rate)
                chosen[path] = WhitenedAdam(
                    rounded(rate),
                    vector_scale=rounded(vector_scale * boost.bias) / weight_growth,
                    weight_decay=rounded(max(own_decay, self._shrinking(path, reach) / rate)),
                    left_power=self.filter_power if traits.has_filters(layer) else POWER,
                    every=100,
                    **whitenings[path]._asdict(),
                )
        return chosen

    def _adamw(self, rate: float, decay: float) -> AdamW:
        return AdamW(rounded(rate), betas=self._betas, eps=1e-12, weight_decay=rounded(decay))

    def _boosts(self, full_sizes: Mapping[str, int]) -> dict[str, Boost]:
        boosts = dict.fromkeys(full_sizes, Boost(FULL_BOOST))
        for path in self.classifying_layers.keys() - {self.lone_layer}:
            boosts[path] = self._head_boost(path, self.classifying_layers[path])
        return boosts

    def _head_boost(self, path: str, classes: int) -> Boost:
        """For a classifier's last layer. Among many classes each is rare, and so its row's steps are noisy.

        A recurrent state's numbers are small, so logits need large weights. And unless the bias soon learns how
        common each class is, the state saturates to supply that, and is slow to recover.
        """
        if self.is_fine_tuning:
            return Boost(HEAD_BOOST)
        if path in fed_by(self.model.wiring, (kinds.GRU, kinds.LSTM)):
            return Boost(2 * HEAD_BOOST, bias=clipped(classes / 10, 1, 10))
        return Boost(clipped(100 / classes, 1, HEAD_BOOST))

    def _table_solver(self, table: Embedding, rate: float, decay: float) -> Solver:
        """A table can learn each rare token's few samples by heart, so the larger it is the more it decays."""
        rate *= 1 if self.has_matrices else FACTOR_BOOST
        rate *= LAZY_SHARE**self.outlook.repetition if is_lazy(table) else 1
        excess = clipped(8 * weight_count([table]) / self.targets, 0.02, 50) if self.targets else 0
        return self._adamw(rate, min(decay * excess**0.6, MOST_TABLE_SHRINKING / rate))

    def _rate(self) -> float:
        """The fewer the steps, the larger they must be; but a net that has been trained has less far to go.

        Decay keeps the weights small, so many passes over little data bear a higher rate.
        """
        outlook = self.outlook
        steps = outlook.steps or (TAPERED_STEPS if self.tapers and not outlook.has_own_schedule else inf)
        steps = max(steps, (BRIEF_FINE_TUNING if self.is_fine_tuning else 25) if self.is_first else 1000)
        rate = max(RATE * (1000 / steps) ** 0.4, LEAST_RATE)
        rate = min(rate * self._for_batches, max(rate, HIGHEST_FOR_BATCHES))
        rate *= self._for_extension
        rate *= 1 if self.has_labels else max(self.crowding**-0.4, 0.35) ** outlook.repetition
        if self.is_fine_tuning or not outlook.epoch_steps:
            return rate * FINE_TUNING_BOOST**outlook.repetition
        power = 0.62 * outlook.repetition * self.shallowness * (1 if outlook.steps else self.open_ended_hurry)
        return rate * clipped(300 / outlook.epoch_steps, 1, 10) ** power

    @property
    def _bearable_rate(self) -> float:
        """Beyond it the layers' steps compound until the units die, and a brief run has no time to recover."""
        if self.is_fine_tuning or self.lone_layer:
            return inf
        wiring, steps = self.model.wiring, self.outlook.steps or TAPERED_STEPS
        chain, norms = max(traits.longest_chain(wiring), 2), max(traits.unavoidable_norms(wiring), 1)
        return 0.45 * (steps / 100) ** 0.3 * (3 / chain) ** (2 / 3) / norms ** (1 / 3)

    @property
    def _for_last_factor(self) -> float:
        """A factor on the rate. A fit whose schedule does not decay keeps the noise of its last steps."""
        bearable = clipped(0.33 * (1000 / (self.outlook.steps or 1)) ** 0.25, 0.25, 1)
        return bearable / clipped(self.outlook.last_factor, bearable, 1)

    @property
    def _for_extension(self) -> float:
        """A factor on the rate of a later fit. A brief one has no time to rebuild what a high rate knocks down."""
        return clipped((3 * self.outlook.share_of_stage) ** 0.6, 0.1, 1)

    @property
    def _for_reached_targets(self) -> float:
        """A further one for a layer that has grown to large targets in the earlier fits, and need not do so again."""
        return max(self.outlook.share_of_stage, 0.05)

    @property
    def _for_batches(self) -> float:
        """A factor on the rate, since a larger batch has a less noisy gradient, which can be followed further.

        It fades as the samples repeat. The rate then goes by the steps in an epoch, and so by the batch already.
        """
        size, weights = self.outlook.update_size, weight_count(self.model.layers.values())
        if self.is_fine_tuning or not (size and self.outlook.steps):
            return 1
        usual = max(USUAL_BATCH, min(sqrt(weights) / 6, size))  # a large net gains less from it
        return (size / usual) ** (0.28 * (1 - self.outlook.repetition) * self.shallowness)


def rounded(number: float) -> float:
    return float(f"{number:.2g}")
