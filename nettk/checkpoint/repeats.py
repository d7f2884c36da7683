"""A script that changes its run between fits makes those changes again when it is run again.

A second `replace` would throw away a trained layer, and a second `set_solver` its state. Where the script
does not name its stages, they must be inferred. So a run records its latest fit. A script that has resumed
passes over the fits before that one, and on reaching it goes back to the checkpoint, which already has the
changes. A change that the run has not seen is never undone in silence: it stands, or if it is mixed up
with repeated ones, it is refused.
"""

import re
from dataclasses import replace

from ..run.outlook import Target
from ..run.provenance import LatestFit
from . import resuming
from .script import NAME_THEM, STATE, TRIALS, Script

ENDED_EARLY = "the fit that ended early"  # the targets of all such fits that another has followed
A_RATE = re.compile(r"lr_scale|.*: (lr|lr_mult|bias_lr_mult)")  # among a script's changes


class Repeats:
    """Tells which of a script's fits its run has done already, where no stage names them."""

    def __init__(self, script: Script) -> None:
        self.script, self.saver, self.run, self.processes = script, script.saver, script.run, script.processes
        self.is_unsure = False  # whether the script's first fit after resuming was really the run's latest
        self._passed = ""  # the targets of the fits that this script has passed over
        self._ended_early: str | None = None  # the target of this script's latest fit, if it stopped short

    def begin_stage(self) -> None:
        self.is_unsure, self._ended_early = False, None

    def note_early_end(self) -> None:
        self._ended_early = repr(fit.target) if (fit := self.run.provenance.latest_fit) else None

    def came_before_stages(self, target: Target) -> bool:
        """Whether a script that has just resumed has come to a fit that the run did before its first stage."""
        if not (unnamed := self.run.provenance.unnamed_fit) or self.script.resumed_at is None:
            return False
        return target == unnamed.target or self._came_before(unnamed, target)

    def enter(self, epochs: int | None, steps: int | None) -> bool:
        """Begin a fit with this target. False if it came before the run's latest one."""
        if not self.saver.path:
            self.script.catch_up()
            return True
        latest, target, changes = self.run.provenance.latest_fit, (epochs, steps), self.script.changes()
        trials = {TRIALS: "made"} if self.script.has_made_trials else {}
        if not (latest and self._is_catching_up(latest, target, changes)):
            fit = self._new_fit(latest, target, changes)
        elif self._came_before(latest, target):
            self.script.pass_over()
            self._passed += repr(target)
            return False
        else:
            fit = self._taken_up(latest, target, changes)
        self.run.provenance.latest_fit = replace(fit, settings={**fit.settings, **trials})
        self._ended_early = None
        return True

    def _is_catching_up(self, latest: LatestFit, target: Target, changes: dict[str, str]) -> bool:
        """Whether the script is going over its run again. After `Trainer.load`, that takes a sign of repeating."""
        if self.script.loaded_at != self.run.progress.steps:
            return self.script.resumed_at == self.run.progress.steps
        is_repeated = target == latest.target and STATE in changes and STATE in latest.settings
        return is_repeated or self.script.is_repeating or self._came_before(latest, target)

    def _new_fit(self, latest: LatestFit | None, target: Target, changes: dict[str, str]) -> LatestFit:
        """Begin a fit that the run has not had before."""
        self.script.begin_training()
        if self.is_unsure and STATE in changes:
            self.script.warn_of_repeat()
            self.is_unsure = False
        progress, settings = self.run.progress, dict(latest.settings) if latest else {}
        if self._ended_early:
            settings[ENDED_EARLY] = settings.get(ENDED_EARLY, "") + self._ended_early
        return LatestFit(progress.epochs_in_stage, progress.steps_in_stage, target, settings | changes)

    def _taken_up(self, latest: LatestFit, target: Target, changes: dict[str, str]) -> LatestFit:
        """Carry on with the run's latest fit, whose target may have been raised."""
        has_passed = self.script.is_repeating
        self.script.begin_training()
        if target == latest.target:
            self._warn_of_twin(latest, has_passed)
        if changes and self._undo_if_repeated(latest, changes, has_passed, target == latest.target):
            changes = {}
        else:
            followed_edits = bool(latest.steps) and STATE in latest.settings
            self.is_unsure = followed_edits and not has_passed and STATE not in changes
        return replace(latest, target=target, settings={**latest.settings, **changes})

    def _came_before(self, latest: LatestFit, target: Target) -> bool:
        has_ended_early = target != latest.target and self._awaits_early_end(latest, target)
        return latest.is_after(*target) or has_ended_early

    def _awaits_early_end(self, latest: LatestFit, target: Target) -> bool:
        """Whether a fit with this target ended early, and this script has yet to pass over it."""
        return latest.settings.get(ENDED_EARLY, "").count(repr(target)) > self._passed.count(repr(target))

    def _warn_of_twin(self, latest: LatestFit, has_passed: bool) -> None:
        """Warn if two fits have had this target, and it is unclear which of them is being resumed.

        A script that changes the state between the two is warned later, when it makes that change again.
        """
        is_twin = self._awaits_early_end(latest, latest.target)
        has_trained = self.run.progress.steps_in_stage > latest.steps
        if is_twin and has_trained and (has_passed or STATE not in latest.settings):
            self.processes.warn(
                f"{self.saver.path} has had two fits with this target, and the first ended early; "
                f"this one is taken for the second. {NAME_THEM}"
            )

    def _undo_if_repeated(
        self, latest: LatestFit, changes: dict[str, str], has_passed: bool, is_same_fit: bool
    ) -> bool:
        """Go back to the checkpoint if these changes repeat those that led to its latest fit."""
        first = self.run.provenance.began | {"lr_scale": "1.0"}
        # A fit's callback may have moved a first value.
        then = {**(first if has_passed else {}), **latest.settings}
        is_tuned_again = self.script.has_made_trials and TRIALS in latest.settings
        edits, unused = list[str](), list[str]()
        for what, x in changes.items():
            if then.get(what) != x:
                kind = unused if is_tuned_again and A_RATE.fullmatch(what) else edits
                kind.append(f"{what} was {then.get(what, 'left alone')} and is now {x}")
        # Changes that came before the first step also come before a fit whose target has been raised.
        is_there = has_passed or is_same_fit or not (latest.steps or edits)
        if not is_there or (edits and not changes.keys() & latest.settings.keys()):
            if STATE in changes and STATE in latest.settings:
                self.script.warn_of_repeat()
            elif is_same_fit and self.script.has_loaded:
                self.processes.warn(
                    f"{self.saver.path} had trained for {self.run.progress.steps} steps when other weights were put "
                    "in the place of its own; to train from those afresh, delete the file or name another"
                )
            return False
        self.saver.resume(is_again=True)
        kept = (
            f"; it keeps the rates that followed its first trials:{resuming.listed(unused)}" if unused else ""
        )
        self.saver.say(
            f"{self.saver.path} was changed before this fit the first time, so that is not done twice{kept}"
        )
        self.script.mark()
        if edits:
            raise ValueError(
                f"{self.saver.path} holds a run that was changed otherwise before this fit:"
                f"{resuming.listed(edits)}\nA script that may be run again must give values outright, "
                f"not as in `lr_scale *= 0.1`, or else name its stages. {NAME_THEM} {resuming.WAYS_ON}"
            )
        return True
