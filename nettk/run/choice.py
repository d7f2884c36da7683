"""What `Trainer(net)` chooses when it is given no solver. docs/tuning.md has the rules and their evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import ceil, inf, isnan, log, prod, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from solvers import AdamW, Solver, WhitenedAdam
from solvers.checks import Count, Positive, Whole, checked
from solvers.compiler.backend import to_host
from solvers.whitened_adam import gain

from ..layers import ConvTranspose, Embedding, Layer, Positions
from ..layers.axes import Several
from ..layers.dense import Affine
from ..layers.initializers import initial_values
from ..layers.parameters import is_bias, lazy_axis
from ..model.model import Model
from ..model.wiring import Place
from ..storage import Record
from .plateau import Plateau
from .reach import BOUNDING, EndLayer, Reach, end_layers
from .schedules import Linear, Schedule

RATE = 0.08
LINEAR_BOOST = 4  # on the rate of a last layer that is trained alone, and so must do all the moving
FULL_BOOST = 1.6  # on the rate of a layer that is whitened in full
FEWEST_ROWS = 400  # that a weight must multiply in each update, for that to pay
BETAS, FULL_BETAS = (0.9, 0.99), (0.8, 0.95)  # a gradient from so many rows needs less averaging
LEAST_FINE_TUNING, MOST_FINE_TUNING = 0.25, 0.9  # of the rate, for weights that have been trained before
FINE_TUNING_DECAY = 2.5  # times the usual, since a trained net soon has a low loss, however noisy its data
SMALLEST_TABLE = 0.2  # the RMS that a new embedding's rate assumes, however small it starts
STRUCTURED = 1.1  # times the largest singular value of noise, which training soon leaves behind
SHAPING = "rank", "full_size"  # the options that the shapes of a solver's state depend on
REVISED = "lr", "weight_decay", "betas", *SHAPING, "vector_scale"  # by the outlook and the loss
LEAST_MISFIT, MOST_MISFIT = 0.015, 0.3  # beyond that, decay would itself keep the loss high
LEAST_WITH_LABELS = 0.05  # since a classifier that has no errors left only grows too sure of itself
SETTLING = 0.4  # the share of a run in which the decay follows the loss; after it the rate's fall misleads

Target = tuple[int | None, int | None]  # a fit's `epochs` and `steps`
SavedOutlook = (  # the first is that of format 2
    tuple[tuple[Whole | None, Whole | None], Count | None, Positive | None, Count | None]
    | tuple[tuple[Whole | None, Whole | None], Count | None, Positive | None, Count | None, Count | None]
)


class Outlook(NamedTuple):
    """What is known of the training to come."""

    target: Target = (None, None)
    steps: int | None = None
    epochs: float | None = None  # in all, by its end
    epoch_steps: int | None = None
    update_size: int | None = None  # in samples


class Choice:
    """Each layer's solver follows from the net, from what its weights were like, from the outlook and the loss."""

    def __init__(self, model: Model) -> None:
        self._model, self.outlook = model, Outlook()
        self._factors: dict[str, float] = {}  # on each layer's rate, from the net and its weights
        self.reaches: dict[str, Reach] = {}  # further factors, from the data's units
        self._is_fine_tuning = False
        self.misfit = LEAST_MISFIT  # the training loss, as a share of the first
        self.made_at: int | None = None  # the run's step, once it has been made for a fit or a loop

    def schedule(self) -> Schedule:
        if steps := self.outlook.steps:
            return Linear(steps, warmup=max(steps // 50, min(steps // 20, 10)))
        return Plateau(min(1000, 100 * (self.outlook.epoch_steps or 10)), 0.3, 0.02, warmup=50)

    def solvers_for(self, paths: Collection[str]) -> dict[str, Solver]:
        boost, decay, labels = self._boost(), self._decay(), self._labels_a_weight()
        full_sizes = {} if labels < 1 or self._is_fine_tuning else self._full_sizes()
        steps, lone, chosen = self.outlook.steps, self._lone_layer(), dict[str, Solver]()
        slowing = min(max((2000 / steps) ** 0.25, 0.5), 1) if steps else 0.5
        for path in paths:
            layer, full_size = self._model.layers[path], full_sizes.get(path, 0)
            reach = self.reaches.get(path, Reach())
            # Weights that must grow larger get larger steps, but shrink by the same share at each of them.
            growth = reach.inputs * reach.targets * (LINEAR_BOOST if path == lone else 1)
            share = self._factors[path] * growth
            rate = _rounded(RATE * max(boost, FULL_BOOST if full_size else 0) * slowing * share)
            if not _has_matrix(layer):
                chosen[path] = AdamW(rate, betas=BETAS, eps=1e-12, weight_decay=0)
                continue
            chosen[path] = WhitenedAdam(
                rate,
                betas=FULL_BETAS if full_size else BETAS,
                rank=0 if _is_lazy(layer) or path == lone else ceil(min(4 * labels, 8)),
                full_size=full_size,
                every=100,
                vector_scale=0.1 / reach.inputs,
                weight_decay=_rounded(decay / growth),
            )
        return chosen

    @property
    def _repetition(self) -> float:
        """From 0, for a run that sees its samples at most twice, to 1 for one that could learn them by heart."""
        epochs = self.outlook.epochs or (inf if self.outlook.epoch_steps else 0)
        return min(max((epochs - 2) / 10, 0), 1)

    @property
    def _has_labels(self) -> bool:
        return any(head.class_count for head in self._model.heads.values())

    def _lone_layer(self) -> str | None:
        """The path of the last layer with weights, if it is linear and no other is trained."""
        places = [place for place in self._model.wiring.places if place.layer.params]
        trained = [x.path for x in places if any(p.is_trained for p in x.layer.params.values())]
        is_lone = places and trained == [places[-1].path] and isinstance(places[-1].layer, Affine)
        return trained[0] if is_lone else None

    def _labels_a_weight(self) -> float:
        """How many labels there are for each trained weight, if the run will meet them many times over; else inf.

        A net that has few can learn them by heart, wrong ones too, and whitening would help it to.
        """
        model, samples = self._model, (self.outlook.epoch_steps or 0) * (self.outlook.update_size or 0)
        if not (samples and self._has_labels and self._repetition >= 0.4):
            return inf
        shapes = (loss.target_shape(model.wiring.shape_of(node)) for loss, node, _ in model.heads.values())
        trained = [layer for layer in model.layers.values() if not layer.frozen]
        return samples * sum(map(prod, shapes)) / _weight_count(trained)

    def _full_sizes(self) -> dict[str, int]:
        """For each layer, the longest side that can be whitened in full for a small share of the layer's own work.

        Such a side of d costs 3d multiply-adds a weight, against 3 for each row that the weight multiplies,
        and then an eigenproblem of d³ on the host, for which a GPU would stand idle.
        """
        rows = Counter[str]()
        for place in () if self._model.backend.name.startswith("cuda") else self._model.wiring.places:
            if _has_matrix(place.layer) and not _is_lazy(place.layer):
                rows[place.path] += (self.outlook.update_size or 0) * _positions(place)
        sizes = {path: max(p.value.size for p in self._model.layers[path].params.values()) for path in rows}
        return {
            path: int(min(count / 4, (count * sizes[path]) ** (1 / 3), 256))
            for path, count in rows.items()
            if count >= FEWEST_ROWS
        }

    def _boost(self) -> float:
        """A factor on the rate. Decay keeps the weights small, so many passes over little data bear a high one."""
        if self._is_fine_tuning:
            return 1
        for_repetition = min(6, (330 / (self.outlook.epoch_steps or 1)) ** 0.7) ** self._repetition
        for_brevity = (
            min((400 / self.outlook.steps) ** 0.4, 2) if self.outlook.steps and not self.made_at else 1
        )
        return max(for_repetition, for_brevity, _headroom(self._model.layers.values()))

    def _decay(self) -> float:
        """Data that leaves much of the loss unexplained is noisy, and so needs more decay than clean data."""
        if not self.outlook.epoch_steps or (self._is_fine_tuning and not self._repetition):
            return 0.01
        misfit = max(self.misfit, LEAST_WITH_LABELS) if self._has_labels else self.misfit
        decay = self._repetition * misfit**0.75 * min(0.3, 4 / sqrt(self.outlook.epoch_steps))
        return decay * (FINE_TUNING_DECAY if self._is_fine_tuning else 1)

    def misfit_at(self, step: int, history: Mapping[str, Sequence[float]], first_loss: float) -> float:
        """After an epoch. It is eased in, since early on the loss is high for want of training.

        It follows this fit's best epoch, or else a stumble would raise the decay, which would keep the net down.
        """
        steps, epoch_steps, start = self.outlook.steps, self.outlook.epoch_steps or 0, self.made_at or 0
        done = (step - start) / (SETTLING * steps if steps else max(1000, 12 * epoch_steps))
        if done > 1 or not (self._repetition and first_loss > 0):
            return self.misfit
        epochs = zip(history["loss"], history["steps"], strict=True)
        loss = min((loss for loss, end in epochs if end > start and not isnan(loss)), default=-1)
        if loss < 0:
            return self.misfit
        eased = min(loss / first_loss, 1) * min(done / 0.75, 1) ** 2
        notches = round(log(min(max(eased, LEAST_MISFIT), MOST_MISFIT) / LEAST_MISFIT, 1.25))
        return LEAST_MISFIT * 1.25**notches  # so that few epochs end with an edit

    def look_at_weights(self, paths: Collection[str] | None = None) -> None:
        """Judge from the weights as they are now which layers have been trained, and how large their steps may be."""
        layers = {path: layer for path, layer in self._model.layers.items() if layer.params}
        loaded = {path for path in layers if not self._is_as_drawn(path)}
        is_trained = any(_is_structured(w) for path in loaded for w in _matrices(layers[path]))
        size = _weight_count(layers.values())
        for path in (path for path in layers if paths is None or path in paths):
            if paths is not None:  # a new layer, in the place of one that may have met other data
                self.reaches.pop(path, None)
            elif path in loaded and path in self.reaches:
                self.reaches[path] = _as_far_as_grown(self.reaches[path], layers[path])
            if is_trained and path in loaded:
                self._factors[path] = _own_factor(layers[path], 0) * _fine_tuning(layers[path], size)
            else:
                self._factors[path] = _own_factor(layers[path], SMALLEST_TABLE)
        if paths is None or len(paths) == len(layers):
            self._is_fine_tuning, self.misfit = is_trained, LEAST_MISFIT

    def untrained_ends(self, paths: Collection[str]) -> list[EndLayer]:
        """Those of these layers that have been neither trained, nor made large by hand, to suit the data."""
        fresh = (end for end in end_layers(self._model) if end.path in paths and self._is_as_drawn(end.path))
        return [end for end in fresh if gain(_matrices(self._model.layers[end.path])[0]) <= 1]

    def _is_as_drawn(self, path: str) -> bool:
        """Whether its first weight is still the one that it started with, or a multiple of that."""
        layer = self._model.layers[path]
        name = min(layer.params, key=is_bias)
        w = to_host(layer.params[name].value)
        if isinstance(layer.init, np.ndarray):
            return not any(map(_is_structured, _matrices(layer)))
        if isinstance(layer.init, str) and layer.init == "given":
            return False
        init = (
            layer.init if layer.init and not is_bias(name) else self._model.wiring.declared[path][name].init
        )
        drawn = initial_values(init, w.shape, self._model.seed, f"{path}.{name}")
        return np.allclose(w * np.linalg.norm(drawn), drawn * np.linalg.norm(w), rtol=1e-3, atol=0)

    def save(self, record: Record) -> None:
        if self._factors:
            judged = self._factors, self._is_fine_tuning, self.misfit
            record.settings["choice"] = [list(self.outlook), *judged, self.made_at]
        if self.reaches:
            record.settings["reaches"] = {path: list(reach) for path, reach in self.reaches.items()}

    def restore(self, record: Record) -> None:
        outlook, factors, self._is_fine_tuning, self.misfit, self.made_at = checked(
            "choice",
            tuple[SavedOutlook, Mapping[str, Positive], bool, Positive, Whole | None],
            record.settings.get("choice", (Outlook(), {}, False, LEAST_MISFIT, None)),
        )
        self.outlook, self._factors = Outlook(*outlook), dict(factors)
        reaches = checked(
            "reaches", Mapping[str, tuple[Positive, Positive]], record.settings.get("reaches", {})
        )
        self.reaches = {path: Reach(*factors) for path, factors in reaches.items()}


def _is_lazy(layer: Layer) -> bool:
    return any(lazy_axis(parameter) is not None for parameter in layer.params.values())


def _weight_count(layers: Collection[Layer]) -> int:
    return sum(p.value.size for layer in layers for p in layer.params.values()) or 1


def _positions(place: Place) -> int:
    """At how many pixels, or places in a sequence, a layer uses its weights on one sample."""
    if any(p.value.ndim > 2 for p in place.layer.params.values()):
        return prod((place.input_shape if isinstance(place.layer, ConvTranspose) else place.output_shape)[1:])
    return 1 if isinstance(place.input_shape, Several) else prod(place.input_shape[:-1])


def _headroom(layers: Collection[Layer]) -> float:
    """A factor on the rates of a narrow net whose activations cannot blow up."""
    if not any(isinstance(layer, BOUNDING) for layer in layers):
        return 1
    weights = [p.value for layer in filter(_has_matrix, layers) for p in layer.params.values()]
    widths = [min(len(w), w.size // len(w)) for w in weights if w.ndim > 1]
    return min(max(14 / sqrt(median(widths or [inf])), 1), 3)


def _has_matrix(layer: Layer) -> bool:
    """Whether it multiplies its inputs by a weight, which a table does not."""
    is_table = isinstance(layer, Embedding | Positions)
    return not is_table and any(p.value.ndim > 1 for p in layer.params.values())


def _matrices(layer: Layer) -> list[np.ndarray]:
    return [to_host(p.value) for p in layer.params.values() if p.value.ndim > 1]


def _own_factor(layer: Layer, least_size: float) -> float:
    """WhitenedAdam scales its steps to the weights itself. AdamW, which tables and vectors get, does not."""
    if isinstance(layer, Embedding):
        return 0.5 * max(_rounded(np.sqrt(np.mean(_matrices(layer)[0] ** 2))) or 1, least_size)
    return 1 if _has_matrix(layer) else 0.1


def _fine_tuning(layer: Layer, net_size: int) -> float:
    """The share of the rate for trained weights. The larger the net, the more it has to lose.

    They move in proportion to their size, even where WhitenedAdam would take that for a usual one.
    """
    share = max((10_000 / net_size) ** 0.2, LEAST_FINE_TUNING)
    if _has_matrix(layer):
        w = _matrices(layer)[0]
        share *= max(float(np.linalg.norm(w)) * sqrt(3 / len(w)) / gain(w), 1)
    return _rounded(min(share, MOST_FINE_TUNING))


def _as_far_as_grown(reach: Reach, layer: Layer) -> Reach:
    """A trained layer's size shows how far it had to grow. Its weights may have been loaded, and suit other units."""
    grown = max(_rounded(gain(_matrices(layer)[0])), 1)
    return Reach(min(reach.inputs, grown), min(reach.targets, grown))


def _is_structured(w: np.ndarray) -> bool:
    """Whether it has a stronger direction than independent numbers would: rms·(√rows + √columns)."""
    w = w.reshape(len(w), -1)
    w = w / (np.linalg.norm(w) / sqrt(prod(w.shape)) or 1)
    direction = np.random.default_rng(0).standard_normal(len(w), np.float32)
    for _ in range(10):
        direction = w @ (direction / (np.linalg.norm(direction) or 1) @ w)
    return sqrt(np.linalg.norm(direction)) > STRUCTURED * sum(map(sqrt, w.shape))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
