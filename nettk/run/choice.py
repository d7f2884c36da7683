"""What a trainer with no solver has found out about its net and its run, from which rules.py chooses."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import isnan, log
from typing import Literal

from solvers import Solver
from solvers.checks import Count, NonNegative, Positive, Whole, checked
from solvers.whitened_adam import gain

from ..layers import Layer
from ..model.model import Model
from ..storage import Record
from .old_rules import FirstEdition, SecondEdition, ThirdEdition
from .plateau import Plateau
from .reach import EndLayer, Reach, end_layers
from .rules import Outlook, Rules, clipped, rounded
from .schedules import Linear, Schedule
from .traits import is_as_drawn, is_structured, matrices

EDITIONS = {1: FirstEdition, 2: SecondEdition, 3: ThirdEdition, 4: Rules}
SETTLING = 0.4  # the share of a run in which the decay follows the loss; after it the rate's fall misleads
USUAL_NOVELTY = 0.75  # until the first step has shown it, or if that cannot
SHAPING = "rank", "tracked", "full_size"  # the options that the shapes of a solver's state depend on
REVISED = "lr", "weight_decay", "betas", *SHAPING, "vector_scale"  # by the outlook and the loss

SavedOutlook = (  # the first is that of format 2
    tuple[tuple[Whole | None, Whole | None], Count | None, Positive | None, Count | None]
    | tuple[tuple[Whole | None, Whole | None], Count | None, Positive | None, Count | None, Count | None]
)


class Choice:
    """Each layer's solver follows from the net, from what its weights were like, from the outlook and the loss."""

    def __init__(self, model: Model) -> None:
        self._model, self.outlook, self._edition = model, Outlook(), max(EDITIONS)
        self._factors: dict[str, float] = {}  # on each layer's rate, from the net and its weights
        self.reaches: dict[str, Reach] = {}  # further factors, from the data's units
        self._is_fine_tuning = False
        self._pretrained: set[str] = set()  # the paths of the layers that came with trained weights
        self.novelty: float | None = None  # if no layer is new; see novelty.py
        self.misfit = Rules.misfits[0]  # the training loss, as a share of the first
        self.copies = 1.0  # of each sample in an epoch. Only the estimators set it, and they save no trainer
        self.made_at: int | None = None  # the run's step, once it has been made for a fit or a loop

    @property
    def _rules(self) -> Rules:
        known = not self.made_at, self._is_fine_tuning, self.novelty, self.misfit
        return EDITIONS[self._edition](self._model, self.outlook, *known)

    def schedule(self) -> Schedule:
        if steps := self.outlook.steps:
            return Linear(steps, warmup=max(steps // 50, min(steps // 20, 10)))
        return Plateau(min(1000, 100 * (self.outlook.epoch_steps or 10)), 0.3, 0.02, warmup=50)

    def solvers_for(self, paths: Collection[str]) -> dict[str, Solver]:
        return self._rules.solvers(
            {path: self._factors[path] for path in paths}, self.reaches, self._pretrained
        )

    def misfit_at(self, step: int, history: Mapping[str, Sequence[float]], first_loss: float) -> float:
        """After an epoch. It is eased in, since early on the loss is high for want of training."""
        steps, epoch_steps, start = self.outlook.steps, self.outlook.epoch_steps or 0, self.made_at or 0
        done = (step - start) / (SETTLING * steps if steps else max(1000, 12 * epoch_steps))
        if done > 1 or not (self.outlook.repetition and first_loss > 0):
            return self.misfit
        rules, epochs = self._rules, zip(history["loss"], history["steps"], strict=True)
        losses = [loss for loss, end in epochs if end > start and not isnan(loss)]
        if not losses or (loss := rules.telling_loss(losses)) < 0:
            return self.misfit
        eased = min(loss / first_loss, 1) * min(done / 0.75, 1) ** 2
        notches = round(log(clipped(eased, *rules.misfits) / rules.misfits[0], 1.25))
        return rules.misfits[0] * 1.25**notches  # so that few epochs end with an edit

    def look_at_weights(self, paths: Collection[str] | None = None, is_later_stage: bool = False) -> None:
        """Judge from the weights as they are now which layers have been trained, and how large their steps may be."""
        layers = {path: layer for path, layer in self._model.layers.items() if layer.params}
        loaded = {path for path in layers if not is_as_drawn(self._model, path)}
        is_trained = any(is_structured(w) for path in loaded for w in matrices(layers[path]))
        for path in (path for path in layers if paths is None or path in paths):
            if paths is not None:  # a new layer, in the place of one that may have met other data
                self.reaches.pop(path, None)
            elif path in loaded and path in self.reaches:
                self.reaches[path] = _as_far_as_grown(self.reaches[path], layers[path])
            is_pretrained = is_trained and path in loaded
            self._pretrained = self._pretrained | {path} if is_pretrained else self._pretrained - {path}
            self._factors[path] = self._rules.share(layers[path], is_pretrained)
        if paths is None or len(paths) == len(layers):
            had_new = is_later_stage and self._is_fine_tuning and self.novelty is None
            has_new = len(loaded) < len(layers) or (had_new and self._rules.recalls_new_layers)
            self._is_fine_tuning, self.misfit = is_trained, self._rules.misfits[0]
            self.novelty = USUAL_NOVELTY if is_trained and not has_new else None

    def untrained_ends(self, paths: Collection[str]) -> list[EndLayer]:
        """Those of these layers that have been neither trained, nor made large by hand, to suit the data."""
        model = self._model
        fresh = (end for end in end_layers(model) if end.path in paths and is_as_drawn(model, end.path))
        return [end for end in fresh if gain(matrices(model.layers[end.path])[0]) <= 1]

    def save(self, record: Record) -> None:
        if self._factors:
            judged = self._factors, self._is_fine_tuning, self.misfit
            record.settings["choice"] = [list(self.outlook), *judged, self.made_at]
            record.settings["choice_edition"] = self._edition
        if self.reaches:
            record.settings["reaches"] = {path: list(reach) for path, reach in self.reaches.items()}
        if self._pretrained:
            record.settings["pretrained"] = [sorted(self._pretrained), self.novelty]

    def restore(self, record: Record) -> None:
        outlook, factors, self._is_fine_tuning, self.misfit, self.made_at = checked(
            "choice",
            tuple[SavedOutlook, Mapping[str, Positive], bool, Positive, Whole | None],
            record.settings.get("choice", (Outlook(), {}, False, Rules.misfits[0], None)),
        )
        self.outlook, self._factors = Outlook(*outlook), dict(factors)
        reaches = checked(
            "reaches", Mapping[str, tuple[Positive, Positive]], record.settings.get("reaches", {})
        )
        self.reaches = {path: Reach(*factors) for path, factors in reaches.items()}
        pretrained, self.novelty = checked(
            "pretrained",
            tuple[tuple[str, ...], NonNegative | None],
            record.settings.get("pretrained", ((), None)),
        )
        edition = record.settings.get("choice_edition", max(EDITIONS))
        self._edition = checked("choice_edition", Literal[tuple(EDITIONS)], edition)
        self._pretrained = set(pretrained)


def _as_far_as_grown(reach: Reach, layer: Layer) -> Reach:
    """A trained layer's size shows how far it had to grow. Its weights may have been loaded, and suit other units."""
    grown = max(rounded(gain(matrices(layer)[0])), 1)
    return Reach(min(reach.inputs, grown), min(reach.targets, grown))
