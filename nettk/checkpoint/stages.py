"""A script that changes its run between fits makes those changes again when it is run again.

A second `replace` would throw away a trained layer, and a second `set_solver` its state. So a run records
its latest stage. A script that has resumed passes over the fits before it, and on reaching it goes back
to the checkpoint, which already has the changes. A change that the run has not seen is never undone in
silence: it stands, or if it is mixed up with repeated ones, it is refused.
"""

from __future__ import annotations

from dataclasses import replace

from solvers.compiler.backend import to_host

from ..data.columns import checksum
from ..data.feed import ArrayFeed
from ..run.loop import Feed
from ..run.progress import LatestFit
from . import outline, resuming
from .saver import Saver

STATE = "the state"  # weights, solvers' buffers and the like, which a stage either edits or does not


class Stages:
    def __init__(self, saver: Saver) -> None:
        self.saver, self.run, self.processes = saver, saver.engine.run, saver.processes
        self._marked: dict[str, str] = {}
        self._resumed_at: int | None = None  # the step, until the script has caught up with the run
        self._has_passed = False  # over a fit, on its way there
        self._expects_same_data = False

    def mark(self, has_resumed: bool = False) -> None:
        """Whatever differs from now on is a change between fits."""
        self._marked = self._outline() if self.saver.path else {}
        self._resumed_at = self.run.progress.steps if has_resumed else None
        self._expects_same_data |= has_resumed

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
        """Whether the script is going over stages that the run has done."""
        return self._has_passed and self._resumed_at == self.run.progress.steps

    def enter(self, epochs: int | None, steps: int | None) -> bool:
        """Begin a fit with this target. False if it came before the latest stage."""
        run, stage, target = self.run, self.run.provenance.latest_fit, (epochs, steps)
        if not self.saver.path:
            return True
        is_catching_up = self._resumed_at == run.progress.steps
        if stage and is_catching_up and stage.is_after(epochs, steps):
            self._has_passed = True
            return False
        has_passed, self._resumed_at, changes = self.is_repeating, None, self._changes()
        if not (stage and is_catching_up):
            stage = LatestFit(
                run.progress.epochs, run.progress.steps, target, stage.settings if stage else {}
            )
        elif changes and self._is_undone(stage, changes, has_passed, target == stage.target):
            changes = {}
        run.provenance.latest_fit = replace(stage, target=target, settings={**stage.settings, **changes})
        return True

    def _is_undone(
        self, stage: LatestFit, changes: dict[str, str], has_passed: bool, is_same_fit: bool
    ) -> bool:
        """Go back to the checkpoint if these changes repeat those that led to its latest stage."""
        first = self.run.provenance.began | {"lr_scale": "1.0"}
        # A fit's callback may have moved a first value.
        then = {**(first if has_passed else {}), **stage.settings}
        edits = [
            f"{what} was {then.get(what, 'left alone')} and is now {x}"
            for what, x in changes.items()
            if then.get(what) != x
        ]
        # Changes that came before the first step also come before a fit whose target has been raised.
        is_there = has_passed or is_same_fit or not (stage.steps or edits)
        if not is_there or (edits and not changes.keys() & stage.settings.keys()):
            if STATE in changes and STATE in stage.settings:
                self._warn_of_repeat()
            return False
        self.saver.resume(is_again=True)
        self.mark()
        if edits:
            raise ValueError(
                f"{self.saver.path} holds a run that was changed otherwise before this fit:"
                f"{resuming.listed(edits)}\nA script that may be run again must give values outright, "
                f"not as in `lr_scale *= 0.1`. {resuming.WAYS_ON}"
            )
        return True

    def check_data(self, feed: Feed) -> None:
        """One checkpoint for all the folds of a cross-validation would give each the first one's net."""
        progress = self.run.progress
        data = feed.fingerprint() if self.saver.path and isinstance(feed, ArrayFeed) else None
        if self._expects_same_data and data and progress.data not in (None, data):
            self.processes.warn(
                f"{self.saver.path} was trained on other data ({progress.data}, and now {data}); "
                "if this is meant to be a new run, delete the file or name another",
            )
        self._expects_same_data, progress.data = False, data

    def enter_step(self) -> None:
        """Calls of `step` have no target by which to tell a script's stages apart."""
        if self._resumed_at is not None:
            self._resumed_at = None
            if self._has_passed or STATE in self._changes():
                self._warn_of_repeat()

    def _warn_of_repeat(self) -> None:
        self.processes.warn(
            f"the run had just carried on from its checkpoint, at step {self.run.progress.steps}, and its weights or "
            "solvers are changed as they may have been before it stopped; if so, that is now done twice",
        )
