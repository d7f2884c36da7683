"""A run's schedules, with the state that they gather."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from solvers.options import Edits
from solvers.registry import is_built_in

from ..model.model import Model
from ..model.selectors import decode_selector, encode_selector, matching, select_with_params
from ..runtime.sums import mean
from ..storage import Record
from .plateau import Plateau
from .schedules import Function, Schedule
from .track import OneSchedule, Track

AnySchedule = OneSchedule | Mapping[Any, OneSchedule]


class Scheduler:
    """A layer follows the track of the last rule that matches it, or else the main one."""

    def __init__(self, model: Model) -> None:
        self._model, self.main = model, Track()
        self.rules: list[tuple[Any, Track]] = []  # by encoded selector
        self.is_chosen = False  # whether the main track is the trainer's own, and made anew for each fit
        self.resets = 0  # how often it has been given a schedule
        self._shown = WeakValueDictionary[int, Schedule]()  # by id, the chosen ones that `given` has shown
        self._cut = 1.0  # on a chosen schedule. It follows from a fit's history, and so is not saved
        self._edits, self._by_path = -1, dict[str, Track]()

    @property
    def given(self) -> AnySchedule:
        """The schedules as the user knows them."""
        own = {decode_selector(selector): track.given for selector, track in self.rules}
        if self.is_chosen and self.main.schedule:
            self._shown[id(self.main.schedule)] = self.main.schedule
        others = {"*": self.main.given} if self.main.schedule and "*" not in own else {}
        return others | own if own else self.main.given

    def set(self, schedule: AnySchedule) -> None:
        """A mapping leaves a chosen schedule to the layers that it does not match.

        One that came from `given` may still begin with that schedule, which then stays the trainer's own.
        Its other entries that were left alone keep their state too.
        """
        if isinstance(schedule, Mapping):
            for selector in schedule:
                select_with_params(self._model.layers, selector)
            if self.is_chosen and id(schedule.get("*")) in self._shown:
                schedule = {selector: x for selector, x in schedule.items() if selector != "*"}
            self.rules = [self._rule(encode_selector(selector), x) for selector, x in schedule.items()]
            self.main = self.main if self.is_chosen else Track()
        else:
            self.main, self.rules, self.is_chosen = Track(schedule), [], False
        self.resets += 1
        Edits.count += 1

    def _rule(self, selector: Any, schedule: OneSchedule) -> tuple[Any, Track]:
        kept = (track for own, track in self.rules if own == selector and track.given is schedule)
        return selector, next(kept, None) or Track(schedule)

    def amend(self, schedule: AnySchedule) -> None:
        """Like `set`, but a selector that keeps its schedule also keeps what fits and losses have shown it."""
        earlier = {repr((selector, x.schedule)): x for selector, x in self.rules if x.plateau or x.is_fitted}
        self.set(schedule)
        self.rules = [(selector, earlier.get(repr((selector, x.schedule)), x)) for selector, x in self.rules]

    def set_each(self, schedules: Sequence[Schedule]) -> None:
        """Put these in the places of `all`, for the same layers."""
        self.main, *tracks = map(Track, schedules)
        self.rules = [(selector, track) for (selector, _), track in zip(self.rules, tracks, strict=True)]
        self.is_chosen = False
        Edits.count += 1

    def choose(self, schedule: Schedule, origin: int) -> None:
        """Make this the main schedule from that step on, as the trainer's own choice."""
        self.main, self.is_chosen = Track(schedule, origin), True
        Edits.count += 1

    def set_cut(self, cut: float) -> None:
        """Multiply the chosen schedule by this factor from now on."""
        if cut != self._cut:
            self._cut = cut
            Edits.count += 1

    def _cut_of(self, track: Track) -> float:
        return self._cut if self.is_chosen and track is self.main else 1.0

    @property
    def all(self) -> list[Track]:
        return [self.main, *(track for _, track in self.rules)]

    @property
    def by_path(self) -> dict[str, Track]:
        """The track of each layer that has parameters."""
        if self._edits != Edits.count:
            layers = self._model.layers
            own = {path: track for selector, track in self.rules for path in matching(layers, selector)}
            self._by_path = {path: own.get(path, self.main) for path in self._model.layers_with_params}
            self._edits = Edits.count
        return self._by_path

    @property
    def tracks(self) -> list[Track]:
        """Those that any layer follows."""
        return list(dict.fromkeys(self.by_path.values())) if self.rules else [self.main]

    @property
    def _in_effect(self) -> list[Track]:
        """Those of the layers that are being trained, if any are."""
        if not self.rules:
            return [self.main]
        layers, tracks = self._model.layers, self.by_path.items()
        found = [x for path, x in tracks if any(p.is_trained for p in layers[path].params.values())]
        return list(dict.fromkeys(found)) or self.tracks

    @property
    def is_all_given(self) -> bool:
        """Whether no layer follows a schedule that the trainer chose."""
        return not (self.is_chosen and self.main in self.tracks)

    def last_given_factor(self, total: int) -> float:
        """The highest factor at the last of so many steps; or 0 if any layer's is chosen, or goes by the losses."""
        if not self.is_all_given or self.plateaus:
            return 0
        return max(track.factor_at(total - 1, total) for track in self._in_effect)

    def steps_of_decay(self, step: int) -> int | None:
        """How many steps from here every schedule will have decayed, if they all do."""
        ends = [track.end_of_decay or 0 for track in self.tracks]
        return max(ends) - step if all(ends) and max(ends) > step else None

    def lanes(self, names: Sequence[str]) -> tuple[int, ...]:
        """For each of these parameters, the place of its track among `tracks`."""
        tracks = self.tracks
        return tuple(tracks.index(self.by_path[name.rpartition(".")[0]]) for name in names)

    @property
    def function_name(self) -> str | None:
        return next(filter(None, (track.function_name for track in self.all)), None)

    @property
    def as_argument(self) -> str:
        """The user's schedules as a script would give them."""
        entries = [f"{decode_selector(selector)!r}: {track.as_argument}" for selector, track in self.rules]
        return f"{{{', '.join(entries)}}}" if entries else self.main.as_argument

    @property
    def plateaus(self) -> list[Plateau]:
        return [track.schedule for track in self.tracks if isinstance(track.schedule, Plateau)]

    def fit_to(self, total: int | None) -> None:
        for track in self.all:
            track.fit_to(total)

    def restart(self) -> None:
        for track in self.all:
            track.restart()

    def factor_at(self, step: int) -> float:
        """The highest factor of any layer that is being trained."""
        return max(track.factor_at(step) * self._cut_of(track) for track in self._in_effect)

    @property
    def is_foreseeable(self) -> bool:
        """Whether only an edit can change the factors to come. A user's own schedule may read anything."""
        schedules = [track.schedule for track in self.tracks if track.schedule]
        return all(is_built_in(type(x)) and not isinstance(x, Function) for x in schedules)

    def factors(self, first: int, count: int) -> np.ndarray:
        """A row for each of `count` steps from `first`, with the factor of each of `tracks`."""
        return np.array([x.factors(first, count) * self._cut_of(x) for x in self.tracks], float).T

    def has_run_out(self, step: int) -> bool:
        """Whether some schedule has an end, and all of those have come to it.

        Those of frozen layers count only if no other has an end.
        """
        verdicts = {track.has_run_out(step) for track in self._in_effect} - {None}
        return (verdicts or {track.has_run_out(step) for track in self.tracks} - {None}) == {True}

    def steps_to_an_end(self, step: int) -> int:
        """How many steps from here the next schedule of a set length runs out."""
        return min((x.end - step for x in self.tracks if x.end and x.end > step), default=sys.maxsize)

    # Following the losses

    def horizon(self, step: int) -> int:
        """How many steps may be taken from here before it must see their losses."""
        return min((plateau._horizon(step) for plateau in self.plateaus), default=sys.maxsize)

    def observe_steps(self, losses: np.ndarray, weights: np.ndarray, step: int) -> None:
        """These are the summed losses and weights of the updates that led up to this step."""
        for plateau in self.plateaus:
            plateau._observe_steps(map(mean, losses.tolist(), weights.tolist()), step)

    def observe_epoch(self, validation_loss: float, steps: int) -> None:
        for plateau in self.plateaus if np.isfinite(validation_loss) else ():
            plateau._observe_epoch(validation_loss, steps)

    # Files

    def save(self, record: Record) -> None:
        self.main.save(record)
        record.settings.update(schedule_is_chosen=self.is_chosen, layer_schedules=[])
        for k, (selector, track) in enumerate(self.rules):
            track.save(own := Record({}, record.arrays), f"plateaus/{k}")
            record.settings["layer_schedules"].append([selector, own.settings])

    def restore(self, record: Record) -> None:
        self.main.restore(record)
        held, self.rules = {repr(selector): track for selector, track in self.rules}, []
        for k, (selector, settings) in enumerate(record.settings.get("layer_schedules", ())):
            decode_selector(selector)
            self.rules.append((selector, track := held.get(repr(selector), Track())))
            track.restore(Record(settings, record.arrays), f"plateaus/{k}")
        self.is_chosen = bool(record.settings.get("schedule_is_chosen"))
        Edits.count += 1
