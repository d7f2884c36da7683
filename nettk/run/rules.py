"""The rates, decays and whitening that `Trainer(net)` gives. docs/tuning.md has the rules and their evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, prod, sqrt
from typing import ClassVar, NamedTuple

import numpy as np

from solvers import AdamW, Solver, WhitenedAdam
from solvers.whitened_adam import POWER

from .. import layers as kinds
from ..layers import Embedding, Layer
from . import traits
from .plateau import Plateau
from .reach import Reach, fed_by, last_layers
from .schedules import Linear, Schedule
from .situation import USUAL_TARGETS, Situation, clipped
from .traits import has_matrix, is_lazy, matrices, weight_count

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
LEAST_FINE_TUNING = 0.15  # of the rate, for weights that have been trained before
AMPLE_TARGETS = 50  # for each weight of a trained table, which with fewer gets less of the rate
SAME_TASK = 0.6  # a further share, times the novelty, if no layer is new
OTHER_TASK = 1.4, 2  # on trained layers' rate and decay if a layer is new, for they must unlearn things
RANK = 8  # of the whitening, given labels enough
FEWEST_ROWS = 400  # that a weight must multiply in each update, for whitening in full to pay
BETAS = 0.875, 0.99
BIAS_BOOST = 2.5  # on the rate of a new net's biases, for whitening slows what else could move a layer's mean
FULL_BETAS = 0.8, 0.95  # a gradient from so many rows needs less averaging
FINE_TUNING_BETAS = 0.7, 0.99  # a trained classifier ends lower with less momentum
LEAST_WITHOUT_LABELS = 0.08  # of the misfit, since a regressor soon fits some of the noise
CLEANEST = 0.015  # the misfit of data that has shown no noise, for which that bound falls in proportion
FEW_INPUTS = 4  # a function of no more is more easily flattened than overfitted
NARROW = 16  # inputs, beyond which a regressor bears ever less decay
FEW_CLASSES = 3
CROWDED_DECAY = 2  # on that of a classifier with crowded layers, unless their inputs are offset
AMPLE_FOR_AN_INPUT = 200  # targets
TANH_HIDING = 3  # on the hidden misfit of a net with a Tanh, whose low decay would not hold it back
MOST_TABLE_SHRINKING = 0.05  # the share of its weights that a table's decay may take in one step
DECAY_FACTORS: Mapping[tuple[type[Layer], ...], float] = {  # for a net that has any such layer
    (kinds.Tanh, kinds.Sigmoid): 0.35,  # which are linear if their weights are small
    (kinds.Conv, kinds.GRU, kinds.LSTM, kinds.Attention): 0.5,  # whose weights meet each sample many times
    (kinds.BatchNorm,): 2,  # which makes up for smaller weights
    (kinds.Embedding,): 2.3,  # which makes many inputs out of one
}


class Boost(NamedTuple):
    """A factor on a layer's rate, and a further one on its bias's."""

    rate: float = 1
    bias: float = 1

    def times(self, other: Boost) -> Boost:
        return Boost(self.rate * other.rate, self.bias * other.bias)


class Whitening(NamedTuple):
    """The options of WhitenedAdam that go by how much of it a layer can afford."""

    betas: tuple[float, float]
    rank: int
    full_size: int = 0
    tracked: bool = False


SMALL_HEAD = Whitening((0.7, 0.95), rank=32, full_size=16)


@dataclass(frozen=True)
class Rules(Situation):
    """The solvers that suit a situation."""

    misfits: ClassVar[tuple[float, float]] = 0.04, 0.3  # beyond that, decay would itself keep the loss high
    table_share: ClassVar[float] = 0.8  # of the rate, times the table's RMS
    vector_share: ClassVar[float] = 0.15
    positions_share: ClassVar[float] = 0.5  # for they start small, and must grow to be noticed
    filter_power: ClassVar[float] = 0.15  # of that across a convolution's filters; more ends in a higher loss
    recalls_new_layers: ClassVar[bool] = True  # whether a new layer still counts as new in later stages
    completes_outlook: ClassVar[bool] = True  # whether the user's own batches and schedule may add to it
    follows_epochs: ClassVar[bool] = True  # whether a fit's end is foreseen anew from each of its epochs
    trusts_loaded_sizes: ClassVar[bool] = (
        False  # whether any loaded weights are taken to suit the data's units
    )
    least_warmup: ClassVar[int] = 4  # steps, in which the whitening finds its first directions
    tapers: ClassVar[bool] = True  # whether the schedule of a run of unknown length does
    open_ended_hurry: ClassVar[float] = (
        0.5  # on such a run's power for many passes, as it may stop at any step
    )
    open_ended_decay: ClassVar[float] = 1.6  # on its decay, as it may also go on and on

    def schedule(self, steps: int | None) -> Schedule:
        """For so many steps, if that is known."""
        if steps:
            warmup = max(steps // 50, min(steps // 20, 10), min(steps // 3, self.least_warmup))
            return Linear(steps, warmup=warmup)
        patience = min(1000, 100 * (self.outlook.epoch_steps or 10))
        return Plateau(patience, 0.3, 0.02, warmup=50, taper=self.tapers)

    def share(self, layer: Layer, is_pretrained: bool) -> float:
        """Of the rate. WhitenedAdam scales its steps to the weights itself. AdamW, for tables and vectors, does not."""
        if isinstance(layer, Embedding):
            size = rounded(np.sqrt(np.mean(matrices(layer)[0] ** 2))) or 1
            return self.table_share * max(size, 0 if is_pretrained else SMALLEST_TABLE)
        if isinstance(layer, kinds.Positions) and not is_pretrained:
            return self.positions_share
        return 1 if has_matrix(layer) else self.vector_share

    def telling_loss(self, losses: Sequence[float]) -> float:
        """Of a fit's epochs, the best. Or else a stumble would raise the decay, which would keep the net down."""
        return min(losses)

    def least_misfit(self, share: float, reaches: Mapping[str, Reach]) -> float:
        """A regressor that comes to so small a share of its first loss, in spite of the decay, has clean data.

        That cannot be told if the targets are large, for most of the first loss may then be their mean.
        """
        usual, has_large_targets = self.misfits[0], any(x.targets > 1 for x in reaches.values())
        is_telling = not (self.has_labels or self.is_fine_tuning or has_large_targets)
        return clipped(share / 2, CLEANEST, usual) if is_telling else usual

    def solvers(
        self, shares: Mapping[str, float], reaches: Mapping[str, Reach], pretrained: set[str]
    ) -> dict[str, Solver]:
        """A solver for each layer that has a share."""
        usual_rate, decay = min(self._rate(), self._bearable_rate), self._decay()
        if self.has_labels and not all(reaches.get(x, Reach()).is_offset for x in self._crowded_layers):
            decay *= CROWDED_DECAY
        full_sizes = {} if self.labels_a_weight() < 1 or self.is_fine_tuning else self._full_sizes()
        lone = traits.lone_layer(self.model.wiring)
        boosts, whitenings = self._boosts(full_sizes, lone), self._whitenings(full_sizes, lone, reaches)
        trained_rate_factor, trained_decay_factor = self._for_other_task
        trained_rate_factor *= self._pretrained_share()
        vector_scale = 0.1 * (1 if full_sizes else BIAS_BOOST**self._freshness)
        chosen: dict[str, Solver] = {}
        for path, share in shares.items():
            layer = self.model.layers[path]
            reach, boost = reaches.get(path, Reach()), boosts.get(path, Boost())
            if path in self.first_layers - pretrained:
                boost = boost.times(self._first_boost(path, reach, vector_scale))
            # Weights that must grow larger get larger steps, but shrink by the same share at each of them.
            growth = reach.inputs * reach.targets * (self._linear_boost(reach) if path == lone else 1)
            rate = usual_rate * share * growth * boost.rate
            rate *= trained_rate_factor if path in pretrained else 1
            own_decay = decay * trained_decay_factor if path in pretrained else decay
            if isinstance(layer, Embedding) and path in pretrained:
                chosen[path] = self._trained_table_solver(layer, rate)
            elif isinstance(layer, Embedding):
                chosen[path] = self._table_solver(layer, rate, decay)
            elif not has_matrix(layer):
                chosen[path] = self._adamw(rate, 0)
            else:
                chosen[path] = WhitenedAdam(
                    rounded(rate),
                    vector_scale=rounded(vector_scale * boost.bias) / reach.inputs,
                    weight_decay=rounded(own_decay / growth),
                    left_power=self.filter_power if traits.has_filters(layer) else POWER,
                    every=100,
                    **whitenings[path]._asdict(),
                )
        return chosen

    def _first_boost(self, path: str, reach: Reach, vector_scale: float) -> Boost:
        """Beside large inputs, or only one, a first layer's bias must move far, for its units to find their places.

        The weights of a single input set how fast the outputs wave, and so bear only small steps.
        """
        inputs = traits.fan_in(self.model.layers[path])
        if inputs > 1 and reach.bias == 1:
            return Boost()
        slowing = min(2 * reach.bias, 8) if inputs == 1 and not traits.lone_layer(self.model.wiring) else 1
        return Boost(1 / slowing, slowing * max(reach.bias / (2 * inputs) / vector_scale, 1))

    def _whitenings(
        self, full_sizes: Mapping[str, int], lone: str | None, reaches: Mapping[str, Reach]
    ) -> dict[str, Whitening]:
        """For each layer. Beside layers that are whitened in full, a small head's costs next to nothing."""
        layers, usual, labels = self.model.layers, Whitening(self._betas, RANK), self.labels_a_weight()
        special = dict.fromkeys(self._small_heads if full_sizes else (), SMALL_HEAD)
        special |= {path: Whitening(FULL_BETAS, RANK, size) for path, size in full_sizes.items() if size}
        found, tracked, crowded = {}, self._tracked, self._crowded_layers
        for path, layer in layers.items():
            betas, rank, full_size, _ = usual if is_lazy(layer) else special.get(path, usual)
            reach = reaches.get(path, Reach())
            if is_lazy(layer) or path == lone:
                rank = 0
            elif path in crowded and reach.bias == 1:
                rank = int(reach.is_offset)  # for the inputs' mean
            elif not (
                self.is_counted and reach.bias > 1
            ):  # which, losing it at the full rate, would be thrown off
                rank = ceil(min(4 * labels, rank))
            found[path] = Whitening(betas, rank, full_size, path in tracked and rank >= RANK)
        return found

    @property
    def _crowding(self) -> float:
        """How many times wider than a narrow one a new net is, if it has few targets for each input; or else 1."""
        is_scarce = 0 < self.targets < AMPLE_FOR_AN_INPUT * self.input_count
        return max(self.input_count / NARROW, 1) if is_scarce and not self.is_fine_tuning else 1

    @property
    def _crowded_layers(self) -> set[str]:
        """Those that take many inputs to few outputs, and will meet the samples again.

        Their gradient's strongest directions are the very signal, so whitening would turn them to the noise.
        """
        if self._crowding <= 2 or self.outlook.repetition < 0.4 or self.class_count > FEW_CLASSES:
            return set()
        firsts = traits.first_matrices(self.model.wiring)
        return {path for path in firsts if traits.fan_in(self.model.layers[path]) > 2 * NARROW}

    @property
    def _tracked(self) -> Collection[str]:
        """The layers whose whitening may be tracked. That helps a net to learn anew, but also to learn by heart.

        So among many passes it is left to the first layers, whose inputs may be of very unlike sizes.
        """
        if self.is_fine_tuning:
            return ()
        return self.model.layers if self.outlook.repetition < 1 else self.first_layers

    @property
    def _small_heads(self) -> Sequence[str]:
        """The last layers of classifiers that have few classes."""
        heads = (x for x in self.model.heads.values() if 0 < (x.class_count or 0) <= SMALL_HEAD.full_size)
        return [path for head in heads for path in last_layers(self.model.wiring, head.node)]

    @property
    def _freshness(self) -> float:
        """From 1 for a new net that meets each sample at most twice, to 0 if they recur, or may."""
        return 1 - self.outlook.repetition if self.outlook.steps and not self.is_fine_tuning else 0

    @property
    def _betas(self) -> tuple[float, float]:
        """For any layer that is not whitened in full."""
        is_retrained = self.is_fine_tuning and self.has_labels and not traits.lone_layer(self.model.wiring)
        return FINE_TUNING_BETAS if is_retrained else (BETAS[0], self._beta2)

    @property
    def _beta2(self) -> float:
        """A brief run's gradients change quickly. But on samples that recur, a short memory helps to overfit."""
        haste = clipped(20 / (self.outlook.steps or inf) - 0.01, 0, 0.03)
        return round(BETAS[1] - haste * self._freshness, 3)

    @property
    def _for_other_task(self) -> tuple[float, float]:
        """The factors on trained layers' rate and decay under a new layer. Most regressors do worse with them."""
        return OTHER_TASK if self.novelty is None and self.has_labels else (1, 1)

    def _adamw(self, rate: float, decay: float) -> AdamW:
        return AdamW(rounded(rate), betas=self._betas, eps=1e-12, weight_decay=rounded(decay))

    def _linear_boost(self, reach: Reach) -> float:
        """On the rate of a last layer that is trained alone, and so must do all the moving.

        Large inputs make logits of small weights.
        """
        return 4 * 2**self.outlook.repetition / (reach.bias if self.has_labels else 1)

    def _boosts(self, full_sizes: Mapping[str, int], lone: str | None) -> dict[str, Boost]:
        boosts, wiring = dict.fromkeys(full_sizes, Boost(FULL_BOOST)), self.model.wiring
        for head in (head for head in self.model.heads.values() if head.class_count):
            for path in set(last_layers(wiring, head.node)) - {lone}:
                boosts[path] = self._head_boost(path, head.class_count)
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

    def _trained_table_solver(self, table: Embedding, rate: float) -> Solver:
        """Decay would wipe out the rows that the new data lacks, so only a low rate can keep it from overfitting."""
        share = sqrt((self.targets or USUAL_TARGETS) / weight_count([table]) / AMPLE_TARGETS)
        if self.novelty and self.has_matrices and not self.has_labels:
            share = max(share, self.novelty)  # such a regressor's loss shows how far its rows have drifted
        return self._table_solver(table, rate * min(share, 1), 0)

    def _full_sizes(self) -> dict[str, int]:
        """For each layer, the longest side that can be whitened in full for a small share of the layer's own work.

        Such a side of d costs 3d multiply-adds a weight, against 3 for each row that the weight multiplies,
        and then an eigenproblem of d³ on the host, for which a GPU would stand idle.
        """
        rows = Counter[str]()
        for place in () if self.model.backend.name.startswith("cuda") else self.model.wiring.places:
            if has_matrix(place.layer) and not is_lazy(place.layer):
                rows[place.path] += (self.outlook.update_size or 0) * traits.positions(place)
        sizes = {path: max(p.value.size for p in self.model.layers[path].params.values()) for path in rows}
        return {
            path: int(min(count / 4, (count * sizes[path]) ** (1 / 3), 256))
            for path, count in rows.items()
            if count >= FEWEST_ROWS
        }

    def _rate(self) -> float:
        """The fewer the steps, the larger they must be; but a net that has been trained has less far to go.

        Decay keeps the weights small, so many passes over little data bear a higher rate.
        """
        outlook = self.outlook
        steps = outlook.steps or (TAPERED_STEPS if self.tapers and not outlook.has_own_schedule else inf)
        steps = max(steps, (200 if self.is_fine_tuning else 25) if self.is_first else 1000)
        rate = max(RATE * (1000 / steps) ** 0.4, LEAST_RATE)
        rate = min(rate * self._for_batches, max(rate, HIGHEST_FOR_BATCHES))
        rate *= self._for_extension
        rate *= 1 if self.has_labels else max(self._crowding**-0.4, 0.35) ** outlook.repetition
        if self.is_fine_tuning or not outlook.epoch_steps:
            return rate * FINE_TUNING_BOOST**outlook.repetition
        power = 0.62 * outlook.repetition * self.shallowness * (1 if outlook.steps else self.open_ended_hurry)
        return rate * clipped(300 / outlook.epoch_steps, 1, 10) ** power

    @property
    def _bearable_rate(self) -> float:
        """Beyond it the layers' steps compound until the units die, and a brief run has no time to recover."""
        if self.is_fine_tuning or traits.lone_layer(self.model.wiring):
            return inf
        wiring, steps = self.model.wiring, self.outlook.steps or TAPERED_STEPS
        chain, norms = max(traits.longest_chain(wiring), 2), max(traits.unavoidable_norms(wiring), 1)
        return 0.45 * (steps / 100) ** 0.3 * (3 / chain) ** (2 / 3) / norms ** (1 / 3)

    @property
    def _for_extension(self) -> float:
        """A factor on the rate of a later fit. A brief one has no time to rebuild what a high rate knocks down."""
        return clipped((3 * self.outlook.share_of_stage) ** 0.6, 0.1, 1)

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

    def _pretrained_share(self) -> float:
        """The share of the rate for trained weights. The fewer targets there are for each, the more they can lose."""
        care = clipped(sqrt(5 * self.targets_a_weight), LEAST_FINE_TUNING, 1)
        return care if self.novelty is None else care * SAME_TASK * self._left_to_learn

    @property
    def _left_to_learn(self) -> float:
        """Below 1 if a net already suits its data, and has too little of it to learn again what it forgets."""
        return (
            1 if self.novelty is None else clipped(max(self.novelty, min(self.targets_a_weight, 1)), 0.1, 2)
        )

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
        decay, layers = decay * min(self._left_to_learn, 1), model.layers.values()
        decay *= prod(x for kind, x in DECAY_FACTORS.items() if any(isinstance(y, kind) for y in layers))
        return min(decay, self._bearable_decay)

    @property
    def _bearable_decay(self) -> float:
        """Among many inputs each weight's gradient is mostly noise, so more would shrink a regressor to a constant."""
        return inf if self.has_labels else max(0.5 * NARROW / self.input_count, 0.015)


def rounded(number: float) -> float:
    return float(f"{number:.2g}")
