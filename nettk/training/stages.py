"""A script that changes its run between fits makes those changes again when it is run again.

A second `replace` would throw away a trained layer, and a second `set_solver` its state. So a run records
its latest stage. A script that has resumed passes over the fits before it, and on reaching it goes back
to the checkpoint, which already has the changes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from . import resuming
from .feed import ArrayFeed, IterableFeed
from .progress import Stage

if TYPE_CHECKING:
    from .trainer import Trainer


class _Outline(NamedTuple):
    settings: dict[str, str]
    weights: str  # their checksum
    resets: int


class Stages:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.resets = 0  # of solvers or the schedule, which need not show in the settings
        self._marked: _Outline | None = None
        self._resumed_at: int | None = None  # the step, until the script has caught up with the run
        self._expects_same_data = False
        self._has_passed = False  # over a fit, on its way there

    def mark(self, has_resumed: bool = False) -> None:
        """Whatever differs from now on is a change between fits."""
        self._marked = self._outline() if self.trainer.checkpoint else None
        self._resumed_at = self.trainer.steps if has_resumed else None
        self._expects_same_data |= has_resumed

    def _outline(self) -> _Outline:
        trainer = self.trainer
        settings = resuming.settings_of(trainer) | {"lr_scale": repr(trainer.lr_scale)}
        return _Outline(settings, resuming.weights_checksum(trainer.net), self.resets + trainer.net._loads)

    @property
    def is_repeating(self) -> bool:
        """Whether the script is going over stages that the run has done."""
        return self._has_passed and self._resumed_at == self.trainer.steps

    def enter(self, epochs: int | None, steps: int | None) -> bool:
        """Begin a fit with this target. False if it came before the latest stage."""
        trainer, marked = self.trainer, self._marked
        stage = trainer._stage if self._resumed_at == trainer.steps else None
        if stage and stage.is_after(epochs, steps):
            self._has_passed = True
            return False
        is_repeating, self._resumed_at = self.is_repeating, None
        if marked is None or (now := self._outline()) == marked:
            return True
        if stage:
            edits = resuming.differences(now.settings, {**trainer._began, **stage.settings}, marked.settings)
            # Changes that came before the first step also come before a fit whose target has been raised.
            if is_repeating or stage.target == (epochs, steps) or not (stage.steps or edits):
                self._go_back(edits)
                return True
            self._warn_of_resets(marked)
        earlier = trainer._stage.settings if trainer._stage else {}
        changed = {what: x for what, x in now.settings.items() if marked.settings.get(what) != x}
        trainer._stage = Stage(trainer.epochs, trainer.steps, (epochs, steps), {**earlier, **changed})
        return True

    def _go_back(self, edits: list[str]) -> None:
        self.trainer._saver.resume(is_again=True)
        self.mark()
        if edits:
            raise ValueError(
                f"{self.trainer.checkpoint} holds a run that was changed otherwise before this fit:"
                f"{resuming.listed(edits)}\nA script that may be run again must give values outright, not as "
                f"in `lr_scale *= 0.1`. {resuming.WAYS_ON}"
            )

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
        if self._resumed_at is not None and self._marked:
            self._resumed_at = None
            self._warn_of_resets(self._marked)

    def _warn_of_resets(self, marked: _Outline) -> None:
        if self.resets + self.trainer.net._loads != marked.resets:
            self.trainer._engine.warn(
                "a solver, schedule, layer or weights were replaced in a run that had just carried on from its "
                f"checkpoint, at step {self.trainer.steps}; if the script did so before it stopped, that is twice",
                UserWarning,
                4,
            )
