"""The part of the trainer's rules for weights whose size does not suit the data. docs/rules.md has them in full."""

from __future__ import annotations

from math import inf, log, log2, prod, sqrt
from typing import ClassVar, NamedTuple

from solvers.registry import is_built_in

from ...layers import Activation, Softmax
from . import traits
from .ends import normalised_nodes
from .reach import Reach
from .situation import Situation

SHRINKING_STEPS = 1000  # over which a weight is shrunk, if the run's length is unknown
MOST_SHRINKAGE = 0.2  # the share of such a weight that may go in one step
FAINT_BOOST = 2  # a factor on the rate of the last layer of a net that starts small throughout
# The highest rates of a layer that is trained alone, if an activation follows it, or its loss levels off.
BEFORE_ACTIVATION, BEFORE_BOUNDED_LOSS = 0.25, 1


class Boost(NamedTuple):
    """A factor on a layer's rate, and a further factor on its bias's."""

    rate: float = 1
    bias: float = 1

    def times(self, other: Boost) -> Boost:
        return Boost(self.rate * other.rate, self.bias * other.bias)


class SizingRules(Situation):
    """A weight that must grow gets larger steps. One that must shrink gets smaller ones, and a decay to shrink it."""

    compounds_boosts: ClassVar[bool] = False  # whether a linear model's multiplies that for large targets

    # Weights that must grow

    def _weight_growth(self, path: str) -> float:
        """The factor on the rate of a layer's weight, but not of its bias."""
        for_inputs = self.reach_of(path).inputs
        if path in self.pretrained:
            return for_inputs
        growth = self._growth_for_small_start(path)
        if growth > 1 and (path in self.classifying_layers or path in self.regressing_layers):
            growth *= self._growth_for_faint_features(path)
        return for_inputs * growth / self._slowing(path)

    def _growth_for_small_start(self, path: str) -> float:
        """WhitenedAdam would keep the steps of a weight that starts small as small, so it gets about 1/gain.

        It need not grow if a normalisation follows, or if other weights are large, or its inputs, or any of a
        classifier's. Nor may it where a user's layer could multiply its outputs, as in a SIREN.
        """
        layers, gain = self.model.layers, self.gains.get(path, 1)
        if gain >= 1 or not all(is_built_in(type(x)) for x in layers.values()):
            return 1
        if any(self.model.wiring.nodes[k].path == path for k in normalised_nodes(self.model.wiring)):
            return 1
        reaches = self.reaches.values() if self.has_labels else [self.reach_of(path)]
        inputs = max((reach.bias for reach in reaches), default=1)
        others = prod(max(self.gains.get(other, 1), 1) for other in layers)
        others *= 1 if self.has_labels and path == self.lone_layer else inputs  # whose boost allows for them
        return 2.0 ** round(log2(max(1 / (gain * others), 1)))

    def _growth_for_faint_features(self, last: str) -> float:
        """If other layers start small too, the last grows sooner, or they would lose units in enlarging the outputs.

        That pays only in a run whose rate decays to its end.
        """
        is_faint = any(self._growth_for_small_start(path) > 1 for path in self.gains if path != last)
        return FAINT_BOOST if is_faint and self.outlook.steps else 1

    # Weights that must shrink

    def _excess(self, path: str) -> float:
        """The root of how many times too large a first weight is for inputs such as raw pixels.

        A linear model would keep the bias of a decay, which pays only for a classifier of offset inputs.
        The weight of a single input has a rule of its own.
        """
        reach = self.reach_of(path)
        if reach.columns == 1 or (path == self.lone_layer and not (self.has_labels and reach.is_offset)):
            return 1
        size = reach.columns * min(self.gains.get(path, 1), 1)
        return sqrt(size) if size > 1 and traits.fan_in(self.model.layers[path]) > 1 else 1

    def _slowing(self, path: str) -> float:
        """The divisor of such a weight's rate. A linear model gets only the decay."""
        return 1 if path == self.lone_layer else self._excess(path)

    def _min_shrinkage(self, path: str) -> float:
        """The share of such a weight that decay must take at each step, for its random start to be gone by the end.

        The gradient alone would take far longer, and leave the outputs noisy.
        """
        steps = self.outlook.steps or SHRINKING_STEPS
        share = min(5 * log(self._excess(path)) / steps, MOST_SHRINKAGE) if self.is_first else 0
        return share / max(self.model.layers[path].wd_mult, 1)  # which is meant for the usual decay

    # Biases

    def _first_layer_boost(self, path: str, vector_scale: float) -> Boost:
        """Beside large inputs, or only one, a first layer's bias must move far, for its units to find their places.

        The weights of a single input set how fast the outputs wave, and so need small steps.
        """
        inputs, size = traits.fan_in(self.model.layers[path]), self.reach_of(path).bias
        if inputs > 1 and size == 1:
            return Boost()
        slowing = min(2 * size, 8) if inputs == 1 and not self.lone_layer else 1
        scale = self._bias_reach(path) / (2 * inputs)
        return Boost(1 / slowing, slowing * max(scale / vector_scale, 1))

    def _bias_reach(self, path: str) -> float:
        """How far a first bias must go. It is less beside a weight that shrinks, where more would kill the units."""
        return self.reach_of(path).bias / self._slowing(path)

    def _bias_growth(self, path: str) -> float:
        """The factor on the rate of a trained regressor's last bias, which may have to go as far as its weights did."""
        if path not in self.regressing_layers:
            return 1
        return max(self.gains.get(path, 1) * min(self.novelty or 0, 1), 1)

    # A last layer that is trained alone

    def _lone_boost(self, path: str) -> float:
        """The factor on its rate, since it must do all the moving.

        Large inputs make logits of small weights. For large targets it has a factor that moves it far enough.
        """
        reach = self.reach_of(path)
        if self.novelty is None and reach.targets > 1 and reach.bias == 1 and not self.compounds_boosts:
            return 1
        boost = 4 * 2**self.outlook.repetition
        if self.novelty is None:
            return boost / (_input_size(reach) if self.has_labels else 1)
        # A trained layer would keep the noise of a brief fit, so it gets the boost only if it has far to go.
        # A regressor's targets may lie anywhere, while logits need never be large.
        novelty = min(self.novelty, 1)
        way_to_go = sqrt(novelty) * max(self.settling**2, novelty) * (1 if self.has_labels else 4)
        # Its gain does the same work, unless that has been cut back, or falls far short of the targets.
        kept_gain = max(self.lone_regressors_gain * min(reach.targets, 1 / reach.targets), 1)
        return max(boost * way_to_go / kept_gain, 1)

    def _max_lone_rate(self, path: str) -> float:
        """A linear model recovers if it overshoots, but an output that saturates gets no gradient to bring it back."""
        later, reach = traits.layers_after(self.model.wiring, path), self.reach_of(path)
        is_bent, size = any(isinstance(layer, Activation) for layer in later), _input_size(reach)
        if reach.targets > 1:  # that factor allows for the inputs' size, but has too wide a margin
            size = 2
        elif is_bent and path in self.regressing_layers:  # outputs that a ReLU passes on need time to shrink
            size = sqrt(size)
        if is_bent and not self.has_labels:
            return BEFORE_ACTIVATION / size
        may_saturate = any(isinstance(x, Activation | Softmax) or not is_built_in(type(x)) for x in later)
        return BEFORE_BOUNDED_LOSS / size if may_saturate or self.model.has_bounded_loss else inf


def _input_size(reach: Reach) -> float:
    """By how much large inputs slow a linear model. If only a few are large, the others' weights must still move."""
    return min(reach.bias, max(reach.bias**0.75, reach.columns / 2))
