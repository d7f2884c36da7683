"""How far a script that is run again has caught up with its run, and what it has changed since it last trained."""

from collections.abc import Container

import numpy as np

from solvers.compiler.backend import to_host

from ..data.columns import checksum
from . import outline
from .saver import Saver

STATE = "the state"  # weights, solvers' buffers and the like, which a script either edits or does not
TRIALS = "the trials"  # of find_lr or the tuner, which give other rates once the run has moved on
BEFORE_LOOP = "before a loop, {} became {}."  # a label among the settings that the run began with
LOADED = "the weights loaded before the first step"  # another such label, with their arrays' checksums
NAME_THEM = "Put each fit, with the changes before it, under `if trainer.stage(name):`."


class Script:
    """What the user's script has done to its run in this process. None of it is saved."""

    def __init__(self, saver: Saver) -> None:
        self.saver, self.run, self.processes = saver, saver.engine.run, saver.processes
        self.resumed_at: int | None = None  # the step, until the script has caught up with the run
        self.loaded_at: int | None = None  # the step, until a trainer from `Trainer.load` first trains
        self._read_at: int | None = None  # the step at which it resumed, even once the script has caught up
        self.has_made_trials = False  # since the mark
        self._marked: dict[str, str] = {}
        self._loads = 0  # the model's, at the mark
        self._loads_seen = 0  # the model's, at the latest `note_starting_weights`
        self._resumed_weights: set[str] = set()  # the checksums of the checkpoint's arrays
        self._is_training = False  # whether a fit or a step has begun since the mark

    # Its changes

    def mark(self) -> None:
        """Remember the run as it stands. `changes` lists whatever comes to differ from that."""
        self._marked = self._outline() if self.saver.path or self.run.provenance.stages else {}
        self._is_training = self.has_made_trials = False
        self._loads = self.run.model.loads

    def _outline(self) -> dict[str, str]:
        run = self.run
        buffers = (x for member in run.solvers.members().values() for x in member.held.values())
        arrays = outline.weights_checksum(run.model), checksum(*map(to_host, buffers))
        resets = run.solvers.resets + run.scheduler.resets + run.model.loads  # which need not show otherwise
        state = *arrays, resets, run.progress.epochs, run.progress.position
        return outline.settings_of(run) | {"lr_scale": repr(run.options.lr_scale), STATE: repr(state)}

    def changes(self) -> dict[str, str]:
        changes = {what: x for what, x in self._outline().items() if self._marked.get(what) != x}
        return changes | {STATE: "edited"} if STATE in changes else changes

    @property
    def has_loaded(self) -> bool:
        """Whether it has loaded weights, or replaced a layer, since the mark."""
        return self._loads != self.run.model.loads

    def note_starting_weights(self) -> None:
        """Remember weights that are loaded before the run's first step. A script that resumes should load the same.

        It may load only some arrays, over the checkpoint's, so each is known by its own checksum.
        """
        model, began, is_new = self.run.model, self.run.provenance.began, not self.run.progress.drawn
        is_at_start = is_new or (self.resumed_at is not None and LOADED in began and not self.is_repeating)
        if not (is_at_start and self.saver.path and self.has_loaded) or self._loads_seen == model.loads:
            return
        self._loads_seen, first = model.loads, set(began.get(LOADED, "").split())
        if is_new:
            began[LOADED] = " ".join(sorted(first | self._checksums(model.loaded)))
        elif self._checksums(model.loaded) - self._resumed_weights - first:
            self.processes.warn(
                f"{self.saver.path} holds a run that began with other weights than this script loads; "
                "to start from these, delete the file or name another"
            )

    def _checksums(self, names: Container[str]) -> set[str]:
        arrays = (x.value for name, x in self.run.model.parameters.items() if name in names)
        return {checksum(np.ascontiguousarray(to_host(x))) for x in arrays}

    def warn_of_repeat(self) -> None:
        self.processes.warn(
            f"the run had just carried on from its checkpoint, at step {self.run.progress.steps}, and its weights, "
            "solvers or settings are changed as they may have been before it stopped; if so, that is now done twice. "
            + NAME_THEM,
        )

    # Its place in the run

    def note_resumed(self) -> None:
        self.resumed_at = self._read_at = self.run.progress.steps
        if LOADED in self.run.provenance.began:
            self._resumed_weights = self._checksums(self.run.model.parameters)
        self.mark()

    def note_loaded(self) -> None:
        """The trainer came from `Trainer.load`, so its edits stand unless its script is plainly being run again."""
        self.loaded_at = self.run.progress.steps
        self.mark()

    @property
    def is_repeating(self) -> bool:
        """Whether the script is going over fits that the run has done."""
        return self.run.model.save_guard.is_ahead_of_script

    def pass_over(self) -> None:
        """The script has come to work that the run has done already."""
        self.run.model.save_guard.is_ahead_of_script = True

    def catch_up(self) -> None:
        """The script has come to where its run stands, so all that it does from here is new."""
        self.resumed_at = self.loaded_at = None
        self.run.model.save_guard.is_ahead_of_script = False

    def begin_training(self) -> None:
        self._is_training = True
        self.catch_up()

    # Its loops

    def enter_step(self) -> None:
        """Warn if a loop of `step` follows repeated edits. It has no target, so they cannot safely be undone."""
        if self._marked and not self._is_training:
            changes, began = self.changes(), self.run.provenance.began
            changes = {} if changes == self.run.provenance.stage_edits else changes
            causes = changes | {TRIALS: "made"} if self.has_made_trials else changes
            labels = dict.fromkeys((BEFORE_LOOP.format(*cause) for cause in causes.items()), "")
            has_just_resumed = self._read_at == self.run.progress.steps
            is_repeated = changes and has_just_resumed and labels.keys() & began.keys()
            if is_repeated or (self.resumed_at is not None and (self.is_repeating or STATE in changes)):
                self.warn_of_repeat()
            elif self.resumed_at is not None and (fit := self.run.provenance.latest_fit) and fit.steps:
                self.processes.warn(
                    f"{self.saver.path} has gone on from its first steps to a fit, so if this is one of those, "
                    "it is now taken twice; put it and the fit each under `if trainer.stage(name):`"
                )
            began |= labels
            self._is_training = True
        self.catch_up()

    def note_look(self) -> None:
        """Keep repeated edits from being saved, if a loop that has finished already only reads the step count."""
        if self._read_at != self.run.progress.steps or self._is_training or self.is_repeating:
            return
        is_new_stage = self.run.provenance.stages and self.run.provenance.stage_edits is None
        was_edited = BEFORE_LOOP.format(STATE, "edited") in self.run.provenance.began
        if was_edited and not is_new_stage and STATE in self.changes():
            self.pass_over()
            self.warn_of_repeat()
