"""A run's schedules, with the state that they gather."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from solvers.checks import Whole, checked, warn
from solvers.options import Edits, decoded, encoded
from solvers.registry import is_built_in, overrides

from ..model.model import Model
from ..model.selectors import decode_selector, encode_selector, matching, select_with_params
from ..runtime.sums import mean
from ..storage import Record
from .plateau import Plateau
from .schedules import Function, Schedule

OneSchedule = Schedule | Callable[[int], float] | None
AnySchedule = OneSchedule | Mapping[Any, OneSchedule]


class Track:
    """One schedule, which some of the layers follow."""

    def __init__(self, schedule: OneSchedule = None, origin: int = 0) -> None:
        if isinstance(schedule, type) or not (schedule is None or callable(schedule)):
            raise TypeError(
                f"schedule must be like nt.schedules.Cosine(), or a function of the step, not {schedule!r:.80}"
            )
        if schedule is not None:
            schedule = schedule.clone() if isinstance(schedule, Schedule) else Function(schedule)
        if schedule and overrides(type(schedule), "__call__") and not overrides(type(schedule), "at"):
            warn(f"a Trainer never calls {type(schedule).__name__}.__call__; define at(self, steps) instead")
        self.schedule: Schedule | None = schedule
        self.origin = origin  # the step of the stage that the schedule counts as its first
        self.is_fitted = False  # whether its length was left open, and is that of a fit

    @property
    def given(self) -> OneSchedule:
        """The schedule as the user knows it."""
        return self.schedule.function if isinstance(self.schedule, Function) else self.schedule

    @property
    def function_name(self) -> str | None:
        """If the schedule is a plain function, which no file can hold, its name."""
        return getattr(self.given, "__name__", "schedule") if isinstance(self.schedule, Function) else None

    @property
    def plateau(self) -> Plateau | None:
        return self.schedule if isinstance(self.schedule, Plateau) else None

    def fit_to(self, total: int | None) -> None:
        """Give a schedule of open length that of a run which ends at this step."""
        if self.schedule and (fitted := self.schedule._fitted(total)) is not self.schedule:
            self.schedule, self.is_fitted = fitted, True
            Edits.count += 1

    def restart(self) -> None:
        """Forget a fitted length, and what the losses have shown."""
        if self.schedule and (self.is_fitted or self.plateau):
            self.schedule = self.schedule.clone(steps=None) if self.is_fitted else self.schedule.clone()
            self.is_fitted = False
            Edits.count += 1

    def factor_at(self, step: int, total: int = sys.maxsize) -> float:
        """The factor. If the schedule's length is still open, it is taken to be `total`."""
        return self.schedule._fitted(total)(step - self.origin) if self.schedule else 1.0

    @property
    def end(self) -> int | None:
        """The step from which it holds its last factor. It raises if the length is still open."""
        length = self.schedule._length if self.schedule else None
        return length and self.origin + length

    @property
    def end_of_decay(self) -> int | None:
        """Its end, if that is set and it falls toward it, as a mere warm-up does not."""
        is_set = self.schedule and self.schedule._fitted(sys.maxsize) is self.schedule
        end = self.end if is_set else None
        return end if end and self.factor_at(end) < self.factor_at((self.origin + end) // 2) / 2 else None

    def has_run_out(self, step: int) -> bool | None:
        """None if it has no end."""
        if self.plateau:
            return self.plateau._finished
        length = self.schedule and self.schedule._fitted(sys.maxsize)._length
        return step - self.origin >= length if length else None

    def factors(self, first: int, count: int) -> np.ndarray:
        """The schedule's factor for each of `count` steps, from `first`."""
        if self.schedule is None:
            return np.ones(count)
        factors = self.schedule.at(np.arange(first, first + count) - self.origin)
        if np.shape(factors) != (count,) or not np.all((factors >= 0) & (factors < np.inf)):
            raise ValueError(
                f"{self.schedule!r} must give a finite factor, 0 or more, for each step from {first} on"
            )
        return factors

    def peak(self, step: int, count: int) -> float:
        """Its highest factor from this step to its end, or else in `count` steps.

        It is 1 if the schedule has yet to get its length, or has come down to 0.
        """
        if getattr(self.schedule, "steps", 0) is None:
            return 1
        return float(self.factors(step, max(1, self.end - step) if self.end else count).max()) or 1

    def save(self, record: Record, array: str = "plateau") -> None:
        schedule = None if self.function_name else encoded(self.schedule, record.arrays)
        record.settings.update(schedule=schedule, schedule_function=self.function_name, plateau=None)
        record.settings.update(schedule_is_fitted=self.is_fitted, schedule_origin=self.origin)
        if self.plateau:
            self.plateau._save(record, array)

    def restore(self, record: Record, array: str = "plateau") -> None:
        """Where the file names a function, any that the script has given stays."""
        self.is_fitted = bool(record.settings.get("schedule_is_fitted"))
        self.origin = checked("schedule_origin", Whole, record.settings.get("schedule_origin", 0))
        if not (name := record.settings["schedule_function"]):
            self.schedule = checked(
                "schedule", Schedule | None, decoded(record.settings["schedule"], record.array)
            )
        elif not self.function_name:
            self.schedule = Function(_Missing(checked("schedule_function", str, name)))
        if self.plateau:
            self.plateau._restore(record, array)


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
        return ({"*": self.main.given} if self.main.schedule else {}) | own if own else self.main.given

    def set(self, schedule: AnySchedule) -> None:
        """A mapping leaves a chosen schedule to the layers that it does not match.

        One that came from `given` may still begin with that schedule, which then stays the trainer's own.
        """
        if isinstance(schedule, Mapping):
            for selector in schedule:
                select_with_params(self._model.layers, selector)
            if self.is_chosen and id(schedule.get("*")) in self._shown:
                schedule = {selector: x for selector, x in schedule.items() if selector != "*"}
            self.rules = [(encode_selector(selector), Track(x)) for selector, x in schedule.items()]
            self.main = self.main if self.is_chosen else Track()
        else:
            self.main, self.rules, self.is_chosen = Track(schedule), [], False
        self.resets += 1
        Edits.count += 1

    def amend(self, schedule: AnySchedule) -> None:
        """Like `set`, but a selector that keeps its `Plateau` also keeps what the losses have shown it."""
        earlier = {repr((selector, x.plateau)): x for selector, x in self.rules if x.plateau}
        self.set(schedule)
        self.rules = [(selector, earlier.get(repr((selector, x.plateau)), x)) for selector, x in self.rules]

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


class _Missing:
    """Stands in for a schedule's function until a later stage of the script gives it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, step: int) -> float:
        raise ValueError(
            f"the run's schedule is the function {self.__name__!r}, which cannot be saved; set trainer.schedule "
            "to it again, in the stage that is under way if the script has stages"
        )
