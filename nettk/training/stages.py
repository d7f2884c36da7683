"""A script that changes its run between fits makes those changes again when it is run again.

A second `replace` would throw away a trained layer, and a second `set_solver` its state. So a run records
its latest stage. A script that has resumed passes over the fits before it, and on reaching it goes back
to the checkpoint, which already has the changes. A change that the run has not seen is never undone in
silence: it stands, or if it is mixed up with repeated ones, it is refused.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from solvers.kernels.backend import to_host

from . import resuming
from .feed import ArrayFeed, IterableFeed
from .progress import Stage
from .replicas import checksum

if TYPE_CHECKING:
    from .trainer import Trainer

STATE = "the state"  # weights, solvers' buffers and the like, which a stage either edits or does not


class Stages:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.resets = 0  # of solvers or the schedule, which need not show otherwise
        self._marked: dict[str, str] = {}
        self._resumed_at: int | None = None  # the step, until the script has caught up with the run
        self._has_passed = False  # over a fit, on its way there
        self._expects_same_data = False

    def mark(self, has_resumed: bool = False) -> None:
        """Whatever differs from now on is a change between fits."""
        self._marked = self._outline() if self.trainer.checkpoint else {}
        self._resumed_at = self.trainer.steps if has_resumed else None
        self._expects_same_data |= has_resumed

    def _outline(self) -> dict[str, str]:
        trainer, net = self.trainer, self.trainer.net
        buffers = (
            x for solver in trainer.solvers.values() for held in solver._state.values() for x in held.values()
        )
        arrays = resuming.weights_checksum(net), checksum(*map(to_host, buffers))
        state = *arrays, self.resets + net._loads, trainer.epochs, trainer._progress.position
        return resuming.settings_of(trainer) | {"lr_scale": repr(trainer.lr_scale), STATE: repr(state)}

    def _changes(self) -> dict[str, str]:
        changes = {what: x for what, x in self._outline().items() if self._marked.get(what) != x}
        return changes | {STATE: "edited"} if STATE in changes else changes

    @property
    def is_repeating(self) -> bool:
        """Whether the script is going over stages that the run has done."""
        return self._has_passed and self._resumed_at == self.trainer.steps

    def enter(self, epochs: int | None, steps: int | None) -> bool:
        """Begin a fit with this target. False if it came before the latest stage."""
        trainer, stage, target = self.trainer, self.trainer._stage, (epochs, steps)
        if not trainer.checkpoint:
            return True
        is_catching_up = self._resumed_at == trainer.steps
        if stage and is_catching_up and stage.is_after(epochs, steps):
            self._has_passed = True
            return False
        has_passed, self._resumed_at, changes = self.is_repeating, None, self._changes()
        if not (stage and is_catching_up):
            stage = Stage(trainer.epochs, trainer.steps, target, stage.settings if stage else {})
        elif changes and self._is_undone(stage, changes, has_passed, target == stage.target):
            changes = {}
        trainer._stage = replace(stage, target=target, settings={**stage.settings, **changes})
        return True

    def _is_undone(self, stage: Stage, changes: dict[str, str], has_passed: bool, is_same_fit: bool) -> bool:
        """Go back to the checkpoint if these changes repeat those that led to its latest stage."""
        trainer = self.trainer
        first = trainer._began | {"lr_scale": "1.0"}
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
        trainer._saver.resume(is_again=True)
        self.mark()
        if edits:
            raise ValueError(
                f"{trainer.checkpoint} holds a run that was changed otherwise before this fit:"
                f"{resuming.listed(edits)}\nA script that may be run again must give values outright, "
                f"not as in `lr_scale *= 0.1`. {resuming.WAYS_ON}"
            )
        return True

    def check_data(self, feed: ArrayFeed | IterableFeed) -> None:
        """One checkpoint for all the folds of a cross-validation would give each the first one's net."""
        trainer, progress = self.trainer, self.trainer._progress
        data = feed.fingerprint() if trainer.checkpoint and isinstance(feed, ArrayFeed) else None
        if self._expects_same_data and data and progress.data not in (None, data):
            trainer._engine.warn(
                f"{trainer.checkpoint} was trained on other data ({progress.data}, and now {data}); "
                "if this is meant to be a new run, delete the file or name another",
                UserWarning,
                4,
            )
        self._expects_same_data, progress.data = False, data

    def enter_step(self) -> None:
        """Calls of `step` have no target by which to tell a script's stages apart."""
        if self._resumed_at is not None:
            self._resumed_at = None
            if self._has_passed or STATE in self._changes():
                self._warn_of_repeat()

    def _warn_of_repeat(self) -> None:
        self.trainer._engine.warn(
            f"the run had just carried on from its checkpoint, at step {self.trainer.steps}, and its weights or "
            "solvers are changed as they may have been before it stopped; if so, that is now done twice",
            UserWarning,
            4,
        )
