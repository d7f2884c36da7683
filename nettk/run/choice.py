"""What a trainer with no solver has found out about its net and its run, from which the rules choose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from math import log
from typing import Literal

from solvers import Solver
from solvers.checks import Count, NonNegative, Positive, Whole, checked
from solvers.whitened_adam import gain

from ..layers import Layer
from ..model.model import Model
from ..storage import Record
from .census import Census
from .outlook import Outlook
from .rules.current import Rules, rounded
from .rules.ends import EndLayer, end_layers
from .rules.old_editions import OLD_EDITIONS
from .rules.reach import Reach
from .rules.situation import clipped
from .rules.traits import gain_of, is_as_drawn, matrices
from .schedules import Schedule

EDITIONS = dict(enumerate([*OLD_EDITIONS, Rules], 1))
SETTLING = 0.4  # the share of a run in which the decay follows the loss; after it the rate's fall misleads
LEEWAY = 0.03  # the share of its remaining steps by which a fit's end may move before it is followed
GUESSED_FLOOR = 0.02  # the factor at which a schedule of estimated length ends
SHAPING = "rank", "tracked", "full_size"  # the options that the shapes of a solver's state depend on
REVISED = "lr", "weight_decay", "betas", *SHAPING, "vector_scale"  # by the outlook and the loss

SavedOutlook = tuple[
    tuple[Whole | None, Whole | None],
    Count | None,
    Positive | None,
    Count | None,
    Count | None,
    bool,
    Positive,
    bool,
    NonNegative,
]


class Choice:
    """Holds the evidence by which a trainer with no solver chooses, and asks its edition of the rules.

    Each layer's solver follows from the net, from what its weights were like, from the outlook and the loss.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.outlook, self._edition = model, Outlook(), max(EDITIONS)
        self._factors: dict[str, float] = {}  # on each layer's rate, from the net and its weights
        self.reaches: dict[str, Reach] = {}  # further factors, from the data's units
        self._is_fine_tuning = False
        self._pretrained: set[str] = set()  # the paths of the layers that came with trained weights
        self._gains: dict[str, float] = {}  # of each layer's largest matrix, as its solver found it
        self.novelty: float | None = None  # if no layer is new; see rules/novelty.py
        self.misfit = Rules.misfits[0]  # the training loss, as a share of the first
        self.copies = 1.0  # of each sample in an epoch. Only the estimators set it, and they save no trainer
        self.made_at: int | None = None  # the run's step, once it has been made for a fit or a loop
        self.renewed_at = 0  # the run's step at which the chosen solvers last started afresh
        self.census: Census | None = None  # if the batches are the user's own

    @property
    def _rules(self) -> Rules:
        outlook = self.census.completed(self.outlook) if self.census else self.outlook
        return EDITIONS[self._edition](
            self._model,
            outlook.likely,
            is_first=(self.made_at or 0) == self.renewed_at,
            is_fine_tuning=self._is_fine_tuning,
            novelty=self.novelty,
            misfit=self.misfit,
            is_counted=outlook.epoch_steps != self.outlook.epoch_steps,
            gains=self._gains,
            reaches=self.reaches,
            pretrained=self._pretrained,
        )

    @property
    def class_count(self) -> int:
        """The most classes that any head tells apart, as its rules see it."""
        return self._rules.class_count

    def begin(self, outlook: Outlook, step: int, first_batch: int | None) -> None:
        """Start on a new fit or loop. If its batches are the user's own, `first_batch` is the number of the first."""
        self.outlook, self.made_at, self.census = outlook, step, None
        if self._rules.completes_outlook and first_batch is not None:
            self.census = Census(None if outlook.epoch_steps else first_batch)

    def renew(self, step: int) -> bool:
        """At a stage's start, whether the chosen solvers are to fine-tune afresh, as a new trainer's would.

        They then read their weights' sizes themselves, and so need no reaches.
        """
        if renews := self._is_fine_tuning and EDITIONS[self._edition].renews_at_stages:
            self.renewed_at, self.reaches = step, {}
        return renews

    @property
    def assumes_chosen_schedule(self) -> bool:
        """Whether its rates are those for a run of unknown length under its own schedule."""
        return self._rules.completes_outlook and not (self.outlook.steps or self.outlook.has_own_schedule)

    @property
    def measures_data(self) -> bool:
        """Whether its rules let the data's real length bound a batch, and correct a census."""
        return EDITIONS[self._edition].measures_data

    @property
    def tries_own_layers(self) -> bool:
        """Whether its rules find out how a user's layers pass on the size of their inputs."""
        return EDITIONS[self._edition].tries_own_layers

    @property
    def heeds_early_stopping(self) -> bool:
        """Whether its rules shorten a fit that may stop early, and cut the rate before it does."""
        return EDITIONS[self._edition].heeds_early_stopping

    def has_misjudged(self, steps: int, steps_left: int) -> bool:
        """Whether it must choose again for a fit of so many steps, of which so many are left."""
        return abs(steps - (self.outlook.steps or 0)) > LEEWAY * steps_left and self._rules.follows_epochs

    def schedule_for_guess(self, steps: int) -> Schedule:
        """The schedule for an estimated length. It stays above 0, in case the last epoch is longer than the rest."""
        return self._rules.schedule(steps).clone(floor=GUESSED_FLOOR)

    def follow_own_schedule(self, steps: int | None) -> None:
        """The run is taken to last as long as the user's schedule decays, which is for these steps if it does."""
        epochs = steps / self.outlook.epoch_steps if steps and self.outlook.epoch_steps else None
        self.outlook = self.outlook._replace(steps=steps, epochs=epochs, has_own_schedule=True)

    def schedule(self) -> Schedule:
        return self._rules.schedule(self.outlook.steps)

    def solvers_for(self, paths: Collection[str]) -> dict[str, Solver]:
        rules = self._rules
        return {path: rules.solver(path, self._factors[path]) for path in paths}

    def decay_at(self, rate: float, chosen: Solver) -> float:
        """The chosen solver's decay, lowered if at this assigned rate it would wipe the layer out."""
        leeway = EDITIONS[self._edition].assigned_leeway * chosen.lr
        return rounded(chosen.weight_decay * leeway / rate) if rate > leeway else chosen.weight_decay

    def trained_reaches(self, measure: Callable[[list[EndLayer]], Mapping[str, Reach]]) -> dict[str, Reach]:
        """The factors for the ends of a trained net, if its novelty or its gain says that it needs any."""
        rules = self._rules
        is_needed = rules.resizes_ends or rules.lone_regressors_gain > 1
        found = measure(list(end_layers(self._model, self.tries_own_layers))) if is_needed else {}
        return {path: rules.reach_beyond_gain(path, reach) for path, reach in found.items()}

    def misfit_at(self, step: int, losses: Callable[[int], Sequence[float]], first_loss: float) -> float:
        """The training loss as a share of the first, by which the decay goes.

        It is eased in, since early on the loss is high for want of training.
        `losses` gives those of the epochs after a step.
        """
        rules, start = self._rules, self.made_at or 0
        steps, epoch_steps = rules.outlook.steps, rules.outlook.epoch_steps or 0
        done = (step - start) / (SETTLING * steps if steps else max(1000, 12 * epoch_steps))
        if done > 1 or not (rules.outlook.repetition and first_loss > 0):
            return self.misfit
        if not (so_far := losses(start)) or (loss := rules.telling_loss(so_far)) < 0:
            return self.misfit
        share, (usual, most) = min(rules.unexplained(loss, first_loss), 1), rules.misfits
        eased = clipped(share * min(done / 0.75, 1) ** 2, rules.least_misfit(share), most)
        notches = round(log(eased / usual, 1.25))  # so that few epochs end with an edit
        return usual * 1.25**notches

    def look_at_weights(self, paths: Collection[str] | None = None, is_later_stage: bool = False) -> None:
        """Judge from the weights as they are now which layers have been trained, and how large their steps may be."""
        layers = self._model.layers_with_params
        loaded = {path for path in layers if not is_as_drawn(self._model, path)}
        is_trained = self._rules.look_trained(loaded)
        for path in (path for path in layers if paths is None or path in paths):
            if paths is not None:  # a new layer, in the place of one that may have met other data
                self.reaches.pop(path, None)
            elif path in loaded and path in self.reaches:
                self.reaches[path] = _as_far_as_grown(self.reaches[path], layers[path])
            is_pretrained = is_trained and path in loaded
            self._pretrained = self._pretrained | {path} if is_pretrained else self._pretrained - {path}
            if is_pretrained or not is_later_stage:  # or else its solver may be one that has started
                self._gains[path] = rounded(gain_of(layers[path]))
            self._factors[path] = self._rules.share(layers[path], is_pretrained)
        if paths is None or len(paths) == len(layers):
            had_new = is_later_stage and self._is_fine_tuning and self.novelty is None
            has_new = self._rules.has_new_layer(loaded) or (had_new and self._rules.recalls_new_layers)
            self._is_fine_tuning, self.misfit = is_trained, self._rules.misfits[0]
            self.novelty = self._rules.first_novelty if is_trained and not has_new else None

    def untrained_ends(self, paths: Collection[str]) -> list[EndLayer]:
        """The ends among these layers that have been neither trained, nor made large by hand, to suit the data."""
        model = self._model
        is_all_new = not (self._is_fine_tuning or self._rules.trusts_loaded_sizes)
        ends = (end for end in end_layers(model, self.tries_own_layers) if end.path in paths)
        fresh = (end for end in ends if is_all_new or is_as_drawn(model, end.path))
        return [end for end in fresh if gain(matrices(model.layers[end.path])[0]) <= 1]

    def save(self, record: Record) -> None:
        if self._factors:
            judged = self._factors, self._is_fine_tuning, self.misfit
            record.settings["choice"] = [list(self.outlook), *judged, self.made_at]
            record.settings["choice_edition"] = self._edition
        if self.renewed_at:
            record.settings["choice_renewed_at"] = self.renewed_at
        if self.reaches:
            record.settings["reaches"] = {path: list(reach) for path, reach in self.reaches.items()}
        if self.census:
            self.census.save(record)
        if self._pretrained:
            record.settings["pretrained"] = [sorted(self._pretrained), self.novelty]
        if gains := {path: x for path, x in self._gains.items() if x != 1}:
            record.settings["gains"] = gains

    def restore(self, record: Record) -> None:
        outlook, factors, self._is_fine_tuning, self.misfit, self.made_at = checked(
            "choice",
            tuple[SavedOutlook, Mapping[str, Positive], bool, Positive, Whole | None],
            record.settings.get("choice", (Outlook(), {}, False, Rules.misfits[0], None)),
        )
        self.outlook, self._factors = Outlook(*outlook), dict(factors)
        self.renewed_at = checked("choice_renewed_at", Whole, record.settings.get("choice_renewed_at", 0))
        self.census = Census.restored(record)
        reaches = checked(
            "reaches",
            Mapping[str, tuple[Positive, Positive, Positive, bool, Positive, Positive]],
            record.settings.get("reaches", {}),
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
        self._gains = dict(checked("gains", Mapping[str, Positive], record.settings.get("gains", {})))


def _as_far_as_grown(reach: Reach, layer: Layer) -> Reach:
    """A trained layer's size shows how far it had to grow. Its weights may have been loaded, and suit other units."""
    grown = max(rounded(gain(matrices(layer)[0])), 1)
    return reach._replace(inputs=min(reach.inputs, grown), targets=min(reach.targets, grown))
