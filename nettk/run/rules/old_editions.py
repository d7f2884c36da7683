"""The choice as earlier releases made it. A run that began under one of these editions ends as it would have."""

from collections.abc import Collection, Sequence
from functools import cached_property
from math import inf, sqrt
from statistics import median

import numpy as np

from solvers import Solver
from solvers.whitened_adam import POWER, gain

from ...layers import Embedding, Layer
from ...model.heads import Head
from .current import HEAD_BOOST, Rules, rounded
from .ends import BOUNDING, input_ends
from .reach import Reach
from .situation import USUAL_NOVELTY, clipped
from .sizing import Boost
from .traits import has_matrix, is_structured, matrices, weight_count
from .whitening import BETAS


class TwelfthEdition(Rules):
    """The rules of release 0.3.16, with none for long fine-tuning."""

    _rate_factor_for_long_fine_tuning = 1


class EleventhEdition(TwelfthEdition):
    """The rules of release 0.3.15, with none for small nets, users' last layers, frozen new ones, or runaway gains."""

    tries_own_layers = curbs_gain_when_brief = False
    _decay_factor_for_small_net = lone_regressors_gain = 1

    def has_new_layer(self, loaded: Collection[str]) -> bool:
        return len(loaded) < len(self.model.layers_with_params)


class TenthEdition(EleventhEdition):
    """The rules of releases 0.3.13 and 0.3.14, with none for curves, or for a lone layer's targets and outputs."""

    compounds_boosts, _fits_a_curve = True, False

    def _max_lone_rate(self, path: str) -> float:
        return inf


class NinthEdition(TenthEdition):
    """The rules of release 0.3.12, with none for a batch norm's slow statistics, or for faint features."""

    def _growth_for_faint_features(self, last: str) -> float:
        return 1

    def _max_shrinkage(self, path: str) -> float:
        return inf


class EighthEdition(NinthEdition):
    """The rules of release 0.3.11, with none for a regressor's brief rounds or new units, or for assigned rates."""

    resizes_ends, assigned_leeway = False, inf

    def _max_rate_when_brief(self, path: str) -> float:
        return inf

    def _bias_reach(self, path: str) -> float:
        return self.reach_of(path).bias


class SeventhEdition(EighthEdition):
    """The rules of release 0.3.10, with none for early stopping, rounds of training, small starts or raw pixels."""

    heeds_early_stopping = renews_at_stages = False
    first_novelty = USUAL_NOVELTY
    share_seen = settling = _rate_factor_for_unlearning = _rate_factor_for_high_ending = 1

    def classes_of(self, head: Head) -> int:
        return head.class_count

    def look_trained(self, paths: Collection[str]) -> bool:
        return any(is_structured(w) for path in paths for w in matrices(self.model.layers[path]))

    def _rate_factor_for_gain(self, path: str) -> float:
        return 1

    def _decay_factor_for_new_layer(self, path: str) -> float:
        return 1

    def unexplained(self, loss: float, first_loss: float) -> float:
        return loss / first_loss

    def _lone_boost(self, path: str) -> float:
        return 4 * 2**self.outlook.repetition / (self.reach_of(path).bias if self.has_labels else 1)

    def _bias_growth(self, path: str) -> float:
        return 1

    def _excess(self, path: str) -> float:
        return 1

    def _growth_for_small_start(self, path: str) -> float:
        return 1


class SixthEdition(SeventhEdition):
    """The rules of release 0.3.9, with none for small tables, joined or faint inputs, or a rising loss."""

    restarts = measures_data = _is_small_table = False
    _decay_factor_for_spread = 1

    @cached_property
    def first_layers(self) -> set[str]:
        paths = [end.path for end in input_ends(self.model.wiring)]
        return {path for path in paths if paths.count(path) == 1}

    def _leans_on_whitening(self, reach: Reach) -> bool:
        return reach.bias > 1


class FifthEdition(SixthEdition):
    """The rules of release 0.3.8, with none for deep nets' highest rate, wide data, rare classes or later fits."""

    follows_epochs, trusts_loaded_sizes = False, True
    crowding = _rate_factor_for_later_fit = _rate_factor_for_reached_targets = _label_balance = 1
    _max_decay = _max_rate = inf


class FourthEdition(FifthEdition):
    """The rules of release 0.3.7."""

    completes_outlook = tapers = False
    open_ended_hurry = open_ended_decay = _decay_factor_for_dropout = 1
    least_warmup, _decay_for_batch_size, _hidden_misfit = 0, 0.3, 0

    def least_misfit(self, unexplained: float) -> float:
        return self.misfits[0]

    def _first_layer_boost(self, path: str, vector_scale: float) -> Boost:
        return Boost()

    def _lone_boost(self, path: str) -> float:
        return 4 * 2**self.outlook.repetition


class ThirdEdition(FourthEdition):
    """The rules of release 0.3.6."""

    _freshness, _small_heads, _tracked = 0, (), ()
    filter_power = POWER


class SecondEdition(ThirdEdition):
    """The rules of release 0.3.5."""

    _betas, _factors_for_new_task, recalls_new_layers = BETAS, (1, 1), False
    _rate_factor_for_batch_size, positions_share = 1, 0.15

    def _head_boost(self, path: str, classes: int) -> Boost:
        return Boost(HEAD_BOOST)

    @property
    def _evidence(self) -> int:
        return self.outlook.samples

    def _rate_factor_for_trained_table(self, table: Embedding) -> float:
        return 1


class FirstEdition(SecondEdition):
    """The rules of releases up to 0.3.4."""

    misfits, _betas = (0.015, 0.3), (0.9, 0.99)
    table_share, vector_share, positions_share = 0.5, 0.1, 0.1
    _rate_factor_for_forgetting = 1

    def share(self, layer: Layer, is_pretrained: bool) -> float:
        care = max((10_000 / weight_count(self.model.layers.values())) ** 0.2, 0.25)
        if has_matrix(layer):
            w = matrices(layer)[0]
            care *= max(float(np.linalg.norm(w)) * sqrt(3 / len(w)) / gain(w), 1)
        return super().share(layer, is_pretrained) * (rounded(min(care, 0.9)) if is_pretrained else 1)

    def telling_loss(self, losses: Sequence[float]) -> float:
        return losses[-1]

    @property
    def _wanted_rate(self) -> float:
        return 0.08 * self._net_boost * clipped((2000 / (self.outlook.steps or inf)) ** 0.25, 0.5, 1)

    def _boost_for_role(self, path: str) -> Boost:
        return Boost(max(1.6 / self._net_boost, 1) if path in self._full_sizes else 1)

    @property
    def _net_boost(self) -> float:
        outlook, layers = self.outlook, self.model.layers.values()
        weights = [p.value for layer in filter(has_matrix, layers) for p in layer.params.values()]
        width = median([min(len(w), w.size // len(w)) for w in weights if w.ndim > 1] or [inf])
        for_bounds = clipped(14 / sqrt(width), 1, 3) if any(isinstance(x, BOUNDING) for x in layers) else 1
        for_repetition = min(6, (330 / (outlook.epoch_steps or 1)) ** 0.7) ** outlook.repetition
        for_brevity = min((400 / outlook.steps) ** 0.4, 2) if outlook.steps and self.is_first else 1
        return 1 if self.is_fine_tuning else max(for_repetition, for_brevity, for_bounds)

    def _lone_boost(self, path: str) -> float:
        return 4

    def _table_solver(self, table: Embedding, rate: float, decay: float) -> Solver:
        return self._adamw(rate, 0)

    @property
    def _net_decay(self) -> float:
        outlook = self.outlook
        if not outlook.epoch_steps or (self.is_fine_tuning and not outlook.repetition):
            return 0.01
        misfit = max(self.misfit, 0.05) if self.has_labels else self.misfit
        decay = outlook.repetition * misfit**0.75 * min(0.3, 4 / sqrt(outlook.epoch_steps))
        return decay * (2.5 if self.is_fine_tuning else 1)


OLD_EDITIONS = (
    FirstEdition,
    SecondEdition,
    ThirdEdition,
    FourthEdition,
    FifthEdition,
    SixthEdition,
    SeventhEdition,
    EighthEdition,
    NinthEdition,
    TenthEdition,
    EleventhEdition,
    TwelfthEdition,
)
