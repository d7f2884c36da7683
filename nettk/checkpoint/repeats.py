"""A script that changes its run between fits makes those changes again when it is run again.

A second `replace` would throw away a trained layer, and a second `set_solver` its state. Where the script
does not name its stages, they must be inferred. So a run records its latest fit. A script that has resumed
passes over the fits before that one, and on reaching it goes back to the checkpoint, which already has the
changes. A change that the run has not seen is never undone in silence: it stands, or if it is mixed up
with repeated ones, it is refused.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from solvers.compiler.backend import to_host

from ..data.columns import checksum
from ..data.feed import ArrayFeed, fingerprint
from ..run.loop import Feed
from ..run.progress import LatestFit
from . import outline, resuming
from .saver import Saver

STATE = "the state"  # weights, solvers' buffers and the like, which a script either edits or does not
ENDED_EARLY = "the fit that ended early"  # the targets of all such fits that another has followed
BEFORE_LOOP = "before a loop, {} became {}."  # a label among the settings that the run began with
SHUFFLED = ", in changing order"
NAME_THEM = "Put each fit, with the changes before it, under `if trainer.stage(name):`."


class Repeats:
    def __init__(self, saver: Saver) -> None:
        self.saver, self.run, self.processes = saver, saver.engine.run, saver.processes
        self._marked: dict[str, str] = {}
        self._resumed_at: int | None = None  # the step, until the script has caught up with the run
        self._loaded_at: int | None = None  # the step, until a trainer from `Trainer.load` first trains
        self._expects_same_data = False
        self._is_unsure = False  # whether the script's first fit after resuming was really the run's latest
        self._read_at: int | None = None  # the step at which it resumed, even once the script has caught up
        self._is_training = False  # whether a fit or a step has begun since the mark
        self._passed = ""  # the targets of the fits that this script has passed over
        self._ended_early: str | None = None  # the target of this script's latest fit, if it stopped short

    def mark(self) -> None:
        """Whatever differs from now on is a change between fits."""
        self._marked = self._outline() if self.saver.path or self.run.provenance.stages else {}
        self._is_training = False

    def note_resumed(self) -> None:
        self._resumed_at = self._read_at = self.run.progress.steps
        self._expects_same_data = True
        self.mark()

    def note_loaded(self) -> None:
        """Such a trainer is there to be edited, so its changes stand unless its script is plainly run again."""
        self._loaded_at = self.run.progress.steps
        self.mark()

    def note_early_end(self) -> None:
        self._ended_early = repr(fit.target) if (fit := self.run.provenance.latest_fit) else None

    def _outline(self) -> dict[str, str]:
        run = self.run
        buffers = (x for member in run.solvers.members().values() for x in member.held.values())
        arrays = outline.weights_checksum(run.model), checksum(*map(to_host, buffers))
        resets = run.solvers.resets + run.scheduler.resets + run.model.loads  # which need not show otherwise
        state = *arrays, resets, run.progress.epochs, run.progress.position
        return outline.settings_of(run) | {"lr_scale": repr(run.options.lr_scale), STATE: repr(state)}

    def _changes(self) -> dict[str, str]:
        changes = {what: x for what, x in self._outline().items() if self._marked.get(what) != x}
        return changes | {STATE: "edited"} if STATE in changes else changes

    @property
    def is_repeating(self) -> bool:
        """Whether the script is going over fits that the run has done."""
        return self.run.model.is_ahead_of_script

    def enter(self, epochs: int | None, steps: int | None) -> bool:
        """Begin a fit with this target. False if it came before the run's latest one."""
        run, latest, target = self.run, self.run.provenance.latest_fit, (epochs, steps)
        if not self.saver.path:
            return True
        changes, is_catching_up = self._changes(), self._resumed_at == run.progress.steps
        if latest and self._loaded_at == run.progress.steps:
            is_repeated = target == latest.target and STATE in changes and STATE in latest.settings
            is_catching_up = is_repeated or self.is_repeating or self._came_before(latest, target)
        if latest and is_catching_up and self._came_before(latest, target):
            run.model.is_ahead_of_script, self._passed = True, self._passed + repr(target)
            return False
        has_passed, self._is_training = self.is_repeating, True
        self._catch_up()
        if latest and is_catching_up and target == latest.target:
            self._warn_of_twin(latest, has_passed)
        if not (latest and is_catching_up):
            if self._is_unsure and STATE in changes:
                self._warn_of_repeat()
            settings = dict(latest.settings) if latest else {}
            if self._ended_early:
                settings[ENDED_EARLY] = settings.get(ENDED_EARLY, "") + self._ended_early
            latest = LatestFit(run.progress.epochs_in_stage, run.progress.steps_in_stage, target, settings)
            self._is_unsure &= STATE not in changes
        elif changes and self._is_undone(latest, changes, has_passed, target == latest.target):
            changes = {}
        else:
            self._is_unsure = bool(
                latest.steps and STATE in latest.settings and not has_passed and STATE not in changes
            )
        run.provenance.latest_fit = replace(latest, target=target, settings={**latest.settings, **changes})
        self._ended_early = None
        return True

    def _came_before(self, latest: LatestFit, target: tuple[int | None, int | None]) -> bool:
        return latest.is_after(*target) or (
            target != latest.target and self._awaits_early_end(latest, target)
        )

    def _awaits_early_end(self, latest: LatestFit, target: tuple[int | None, int | None]) -> bool:
        """Whether a fit with this target ended early, and this script has yet to pass over it."""
        return latest.settings.get(ENDED_EARLY, "").count(repr(target)) > self._passed.count(repr(target))

    def _warn_of_twin(self, latest: LatestFit, has_passed: bool) -> None:
        """If nothing was passed over, a change to the state between the two is warned of when it is made again."""
        is_twin = self._awaits_early_end(latest, latest.target)
        has_trained = self.run.progress.steps_in_stage > latest.steps
        if is_twin and has_trained and (has_passed or STATE not in latest.settings):
            self.processes.warn(
                f"{self.saver.path} has had two fits with this target, and the first ended early; "
                f"this one is taken for the second. {NAME_THEM}"
            )

    def _catch_up(self) -> None:
        self._resumed_at = self._loaded_at = None
        self.run.model.is_ahead_of_script = False

    def _is_undone(
        self, latest: LatestFit, changes: dict[str, str], has_passed: bool, is_same_fit: bool
    ) -> bool:
        """Go back to the checkpoint if these changes repeat those that led to its latest fit."""
        first = self.run.provenance.began | {"lr_scale": "1.0"}
        # A fit's callback may have moved a first value.
        then = {**(first if has_passed else {}), **latest.settings}
        edits = [
            f"{what} was {then.get(what, 'left alone')} and is now {x}"
            for what, x in changes.items()
            if then.get(what) != x
        ]
        # Changes that came before the first step also come before a fit whose target has been raised.
        is_there = has_passed or is_same_fit or not (latest.steps or edits)
        if not is_there or (edits and not changes.keys() & latest.settings.keys()):
            if STATE in changes and STATE in latest.settings:
                self._warn_of_repeat()
            return False
        self.saver.resume(is_again=True)
        self.saver.say(
            f"{self.saver.path} was changed before this fit the first time, so that is not done twice"
        )
        self.mark()
        if edits:
            raise ValueError(
                f"{self.saver.path} holds a run that was changed otherwise before this fit:"
                f"{resuming.listed(edits)}\nA script that may be run again must give values outright, "
                f"not as in `lr_scale *= 0.1`, or else name its stages. {NAME_THEM} {resuming.WAYS_ON}"
            )
        return True

    def check_data(self, feed: Feed) -> None:
        """One checkpoint for all the folds of a cross-validation would give each the first one's net."""
        progress = self.run.progress
        if not (isinstance(feed, ArrayFeed) or feed.columns):
            feed.watch = partial(self._check_order, feed.has_random_sampler) if self.saver.path else None
            return
        data = fingerprint(feed.columns) if self.saver.path else None
        if self._expects_same_data and data and progress.data not in (None, data):
            if self._is_unsure:
                raise ValueError(
                    f"{self.saver.path} was last trained on other data, after a change to its weights or solvers, "
                    f"so this fit may be one that it has already done. {NAME_THEM} {resuming.WAYS_ON}"
                )
            self.processes.warn(
                f"{self.saver.path} was trained on other data ({progress.data}, and now {data}); "
                "if this is meant to be a new run, delete the file or name another",
            )
        self._expects_same_data, progress.data = False, data

    def _check_order(self, is_shuffled: bool, first_batch: str) -> None:
        """A loader's order is its own, so a run that resumes with one that shuffles is not the unbroken run."""
        progress, data = self.run.progress, f"batches that begin with {first_batch}"
        before = progress.data if progress.data and progress.data.startswith("batches") else data
        is_shuffled |= before != data
        is_same_epoch = progress.position and before.removesuffix(SHUFFLED) == data
        if self._expects_same_data and progress.steps_in_stage and is_shuffled and not is_same_epoch:
            self.processes.warn(
                "these batches change their order, which no checkpoint holds, so the run goes on in another order "
                "than it would have, unless their seed is trainer.epochs; give fit x and y, and it shuffles repeatably"
            )
        self._expects_same_data, progress.data = False, data + SHUFFLED if is_shuffled else data

    def enter_step(self) -> None:
        """Calls of `step` have no target by which to tell a script's parts apart, so a repeat can only be told."""
        if self._marked and not self._is_training:
            changes, began = self._changes(), self.run.provenance.began
            changes = {} if changes == self.run.provenance.stage_edits else changes
            labels = dict.fromkeys((BEFORE_LOOP.format(*change) for change in changes.items()), "")
            is_repeated = self._read_at == self.run.progress.steps and labels.keys() & began.keys()
            if is_repeated or (self._resumed_at is not None and (self.is_repeating or STATE in changes)):
                self._warn_of_repeat()
            began |= labels
            self._is_training = True
        self._catch_up()

    def note_look(self) -> None:
        """A loop that is over only looks at the count of steps. No save may then keep the edits made before it."""
        if self._read_at != self.run.progress.steps or self._is_training or self.is_repeating:
            return
        is_new_stage = self.run.provenance.stages and self.run.provenance.stage_edits is None
        was_edited = BEFORE_LOOP.format(STATE, "edited") in self.run.provenance.began
        if was_edited and not is_new_stage and STATE in self._changes():
            self.run.model.is_ahead_of_script = True
            self._warn_of_repeat()

    def _warn_of_repeat(self) -> None:
        self.processes.warn(
            f"the run had just carried on from its checkpoint, at step {self.run.progress.steps}, and its weights, "
            "solvers or settings are changed as they may have been before it stopped; if so, that is now done twice. "
            + NAME_THEM,
        )
