"""Stages that a script names, with `trainer.stage`. A run records which it has entered, so nothing is guessed.

A script that is run again skips the finished ones. In the one under way it makes its edits a second time,
so the run is copied as the script enters, and goes back to that copy when training begins.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..run import records
from ..run.engine import Engine
from ..storage import AnyPath, Record
from . import outline, resuming
from .repeats import Repeats
from .same_data import SameData
from .saver import Saver
from .script import NAME_THEM, STATE, Script


class Stages:
    """Decides which of a script's stages and fits are to be trained, and which passed over.

    Within one stage, and in a script that names none, `Repeats` tells the fits apart.
    """

    def __init__(
        self, engine: Engine, path: AnyPath | None = None, loaded_from: AnyPath | None = None
    ) -> None:
        self.saver = saver = Saver(engine, path, loaded_from)
        self.run, self.processes = engine.run, engine.processes
        self.script, self.same_data = Script(saver), SameData(saver)
        self.repeats = Repeats(self.script)
        self._before_edits: Record | None = None  # the run as the script entered the stage under way again
        self._has_undone = False  # whether the script's edits since then have been taken back
        self._has_passed = False  # whether the script has passed over a stage that is done
        self._has_entered = False  # whether the script has come to the run's latest stage
        if loaded_from is not None:
            self.script.note_loaded()

    def start(self) -> None:
        """Record the settings that a new trainer begins with, and carry on from its checkpoint if there is one."""
        self.run.provenance.began = outline.settings_of(self.run, is_start=True)
        if self.saver.path:
            self.run.provenance.began[outline.START] = outline.weights_checksum(self.run.model)
        self.processes.require_same(lambda: outline.state_of(self.run))
        self.script.mark()
        if self.saver.resume():
            self._note_resumed()

    def save_as(self, path: AnyPath) -> None:
        """Save the run, unless a script that is run again would replace an earlier result with a later one."""
        if self.script.is_repeating and self.saver.is_ours(path):  # the checkpoint has nothing new to hold
            return
        if not self.run.model.save_guard.is_repeated(path):
            self._undo_repeated_edits()
            self.saver.save_as(path)

    def _note_resumed(self) -> None:
        self.script.note_resumed()
        self.same_data.is_expected = True

    def enter_stage(self, name: str) -> bool:
        """See `Trainer.stage`."""
        self.processes.require_same(lambda: {"the stage": name})
        with self.run.operation():
            if not self._has_undone:  # else a loop has ended without a step, and later edits are new
                self._undo_repeated_edits()
            self._before_edits, self._has_undone, done = None, False, self.run.provenance.stages
            if name in done[:-1]:
                self.saver.say(f"the stage {name!r} is done, so it is passed over")
                self.script.pass_over()
                self._has_passed = True
                return False
            if name in done:
                self._reenter()
            else:
                self._begin(name)
        return True

    def _begin(self, name: str) -> None:
        done = self.run.provenance.stages
        is_catching_up = self.script.is_repeating or self.script.resumed_at is not None
        if done and is_catching_up and not self._has_entered:
            raise ValueError(
                f"the run is in the stage {done[-1]!r}, which this script has not come to, so {name!r} cannot begin; "
                f"its stages so far are {', '.join(map(repr, done))}. {resuming.WAYS_ON}"
            )
        self.script.catch_up()
        self.run.begin_stage(name)
        self.saver.save()
        self._has_entered = True
        self.repeats.begin_stage()
        self.script.mark()

    def _reenter(self) -> None:
        has_just_resumed = self.script.resumed_at == self.run.progress.steps
        if has_just_resumed and not self._has_entered and self.script.changes():
            self.saver.resume(is_again=True)  # it has the changes that the script makes outside its stages
        self.script.catch_up()
        self._has_entered = True
        self._note_resumed()
        if self.run.provenance.stage_edits is not None:
            self._before_edits = records.described(self.saver.engine).copied()

    def passes_over(self, epochs: int | None, steps: int | None) -> bool:
        """Whether a fit with this target came before the run's latest stage, which it must then not train."""
        if self._has_entered or not (self._has_passed or self.repeats.came_before_stages((epochs, steps))):
            return False
        self.script.pass_over()
        self.processes.warn(
            f"fit took no step: the run is in the stage {self.run.provenance.stages[-1]!r}, which this script "
            f"has not come to. {NAME_THEM}"
        )
        return True

    def _undo_repeated_edits(self) -> None:
        """If the script is making the edits that its stage began with, go back to the run that has them already."""
        if not (self._has_entered and self.run.progress.stage_steps):
            self.script.note_starting_weights()
        self._has_undone = bool(self._before_edits)
        if self._before_edits and (changes := self.script.changes()):
            name, first = self.run.provenance.stages[-1], self.run.provenance.stage_edits or {}
            unused = [f"{what}: {x}" for what, x in changes.items() if what != STATE and first.get(what) != x]
            resuming.go_back(self.saver.engine, self._before_edits)
            self.script.mark()
            self.saver.say(
                f"the stage {name!r} is under way, so the edits before its training are not made again"
                + (f"; these values are not used: {'; '.join(unused[:12])}" if unused else "")
            )

    def note_look(self) -> None:
        """The script reads the run's counters, as a loop's condition does."""
        self._undo_repeated_edits()
        self.script.note_look()

    def end_edits(self) -> None:
        """The edits that a stage begins with are over, so any later ones are kept."""
        self._undo_repeated_edits()
        self._before_edits = None

    def training(self) -> AbstractContextManager[None]:
        """The context of a `fit` or `step`, which is where a stage's edits end."""
        self.end_edits()
        is_first = self.run.provenance.stages and self.run.provenance.stage_edits is None
        return self._first_training() if is_first else nullcontext()

    @contextmanager
    def _first_training(self) -> Iterator[None]:
        provenance, drawn = self.run.provenance, self.run.progress.drawn
        provenance.stage_edits = self.script.changes()
        try:
            yield
        except BaseException:
            if self.run.progress.drawn == drawn:  # nothing came of them, so they may be mended
                provenance.stage_edits = provenance.latest_fit = None
            raise
