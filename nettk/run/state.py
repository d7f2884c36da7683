"""All that a run is, as one object whose parts each save and restore themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import isnan, nan
from pathlib import Path
from typing import Protocol

import numpy as np

from solvers.checks import Positive, checked
from solvers.compiler import Array
from solvers.options import Edits

from ..interrupts import Exclusive, Turn, Uninterrupted
from ..model.model import Model
from ..runtime.sums import mean, scores_from
from ..storage import Record
from . import rollback
from .assignment import Assignment
from .average import Average
from .best import BestWeights
from .choice import Choice
from .log import Log, sum_in_order
from .options import Clipping, Options
from .outcome import Outcome, Stride, Tab
from .progress import History, Progress
from .provenance import Provenance
from .scheduler import Scheduler
from .steering import Steering


class Part(Protocol):
    """A piece of a run's state that goes into its checkpoint."""

    def save(self, record: Record) -> None:
        """Add its settings and arrays to the record. The arrays need not be copies."""

    def restore(self, record: Record) -> None:
        """Become what the record says, or raise if that makes no sense."""


class Run:
    """All the state behind a `Trainer`. Every update is counted here, by `book` or from the tab."""

    def __init__(self, model: Model, options: Options | None = None) -> None:
        self.model, self.options = model, options or Options()
        self.clipping = Clipping()
        self.scheduler = Scheduler(model)
        self.choice = Choice(model)
        self.solvers = Assignment(model, self.choice)
        self.average = Average(model)
        self.progress = Progress()
        self.history = History()
        self.log = Log()
        self.snapshots = rollback.Snapshots()
        self.best = BestWeights(model)
        self.provenance = Provenance()
        self.loss = nan  # of the latest batch that is booked
        self.gradient_factor = 1.0  # on the loss's gradient, in a run taken over from dlib
        self.checkpoint: Path | None = None  # the file that it is kept in
        self.is_resumed = False  # from a file, and not fitted since
        self.is_stopping = False  # at a user's request
        self.tab: Tab | None = None  # until the next `book`. Any `operation` closes it
        self.turn = Turn()
        self._loads = model.loads

    @property
    def parts(self) -> list[Part]:
        """In the order in which they are saved and restored."""
        settings: list[Part] = [self.options, self.clipping, self.scheduler, self.choice, self.solvers]
        copies: list[Part] = [self.snapshots, self.best, self.average]
        return [*settings, self.progress, self.history, self.log, *copies, self.provenance]

    @property
    def configured(self) -> list[object]:
        """All the objects that a file would name by their classes."""
        return [*self.model.parts, *self.solvers.all, *(x.schedule for x in self.scheduler.all if x.schedule)]

    def forget_weights_before_load(self) -> None:
        """Neither a rollback nor an earlier best epoch may undo a load of weights, or a new layer."""
        if self._loads != self.model.loads:
            self._loads = self.model.loads
            self.snapshots.clear()
            self.best.clear()

    def save(self, record: Record) -> None:
        self.forget_weights_before_load()
        self.solvers.by_path()  # a new layer gets its solver, which changes what the choice has to save
        for part in self.parts:
            part.save(record)
        record.settings.update(has_checkpoint=self.checkpoint is not None, latest_loss=self.loss)
        if self.gradient_factor != 1:
            record.settings["gradient_factor"] = self.gradient_factor

    def restore(self, record: Record) -> None:
        for part in self.parts:
            part.restore(record)
        self._loads = self.model.loads
        self.gradient_factor = checked(
            "gradient_factor", Positive, record.settings.get("gradient_factor", 1.0)
        )
        self.loss, self.is_resumed = float(record.settings.get("latest_loss", nan)), True

    @property
    def steering(self) -> Steering:
        """The run's `Steering`. It is made at each use, as a kept one would hold a dropped run in a cycle."""
        records = self.progress, self.history, self.log
        return Steering(self.choice, self.solvers, self.scheduler, self.options, *records, self.operation)

    @property
    def chooses(self) -> bool:
        return self.scheduler.is_chosen or self.solvers.chooses

    def stop(self) -> None:
        self.is_stopping = True

    def factors(self, count: int) -> np.ndarray:
        """The factors on the rates: a row for each of the next `count` updates, and a column for each schedule."""
        return self.scheduler.factors(self.progress.steps_in_stage, count) * self.options.lr_scale

    def moving_arrays(self) -> dict[str, Array]:
        """Every array that an update changes in place."""
        averages = {f"average./{key}": x for key, x in self.average.arrays.items()}
        return self.model.arrays(frozen=False) | self.solvers.buffers() | averages

    def rewind(self, arrays: Mapping[str, Array]) -> None:
        """Go back to the first step, at which the model had these arrays. It must keep no average."""
        self.model.write(arrays)
        for trainee in self.solvers.trainees().values():
            trainee.restart()
        self.progress, self.history, self.is_stopping = Progress(), History(), False
        self.choice.made_at = None
        self.log.clear()
        Edits.count += 1  # so that periodic work follows the solvers' steps back

    def operation(self) -> Uninterrupted:
        """The context of any change to the run, or look at all of it. Signal handlers and other threads wait."""
        return Exclusive(self.turn, self._close_tab)

    @property
    def steps(self) -> int:
        """The updates taken, booked or not."""
        if not self.tab:
            return self.progress.steps
        with self.model.updating:
            return self.progress.steps + (self.tab.owed if self.tab else 0)

    @property
    def latest_loss(self) -> float:
        if not self.tab:
            return self.loss
        with self.model.updating:
            return self.tab.latest_loss if self.tab and self.tab.owed else self.loss

    def settle(self) -> None:
        """Book whatever is owed on the tab. Unlike an `operation`, this does not wait for a callback."""
        if not self.tab:
            return
        with self.model.updating:  # another thread may be halfway through booking it
            is_owing = self.tab and self.tab.owed
        if is_owing:
            with Uninterrupted():
                self._close_tab()

    def _close_tab(self) -> None:
        if not self.tab:
            return
        with self.model.updating:
            if (tab := self.tab) and (outcome := tab.close()):
                stride = tab.stride and Stride(
                    outcome.batches * (tab.stride.distance or 0), tab.stride.signature
                )
                self._count(outcome, stride, tab.draws)
                if tab.show:
                    tab.show(outcome, tab.samples)

    def book(
        self,
        take: Callable[[], Outcome],
        stride: Stride | None = None,
        then: Callable[[Outcome], object] | None = None,
    ) -> None:
        """Take some updates and count them, as one operation: nobody sees the weights ahead of the counters.

        `then` belongs to the same operation. It is for callbacks, which a resumed run would not repeat.
        """
        with self.operation():
            with self.model.updating:
                self.tab = None
                self._count(outcome := take(), stride, self.model.draws.count)
            if then:
                self.turn.call_back(then, outcome)

    def _count(self, outcome: Outcome, stride: Stride | None, draws: int) -> None:
        progress, loss, (losses, weights) = self.progress, outcome.loss, outcome.sums
        progress.drawn += outcome.batches
        progress.pending, count = outcome.pending, len(losses)
        self.loss = nan if loss is None else outcome.last_loss if count and isnan(loss) else loss
        if outcome.is_skipped:
            progress.skipped, progress.skipped_in_a_row = progress.skipped + 1, progress.skipped_in_a_row + 1
        if stride:
            progress.position += stride.distance or count * self.options.update_size
            progress.signature, progress.epoch_steps = stride.signature, progress.epoch_steps + count
            progress.epoch_loss = sum_in_order(progress.epoch_loss, losses)
            progress.epoch_weight = sum_in_order(progress.epoch_weight, weights)
            if outcome.loss_weights or progress.epoch_heads:
                progress.epoch_heads = self._head_sums(outcome)
        if count:
            progress.steps, progress.skipped_in_a_row = progress.steps + count, 0
            self.log.note(outcome, progress.steps, draws)
            if loss is not None:
                self.scheduler.observe_steps(losses, weights, progress.steps)
            if update := outcome.step.update:
                update.advance(count, update.trainees, outcome.step.gradient_of)
            if self.options.on_nonfinite == "rollback" and progress.steps % rollback.INTERVAL == 0:
                self.snapshots.take(self.moving_arrays(), self.model.backend)
        if outcome.marks is not None:
            self.steering.take_census(outcome.marks)

    def _head_sums(self, outcome: Outcome) -> dict[str, list[float]]:
        """Each named head's loss, weight, hits and labels counted, over the epoch so far."""
        heads = outcome.step.by_head(outcome.totals)[..., [0, 1, -2, -1]].transpose(1, 2, 0)
        return {
            path: list(map(sum_in_order, self.progress.epoch_heads.get(path, (0,) * 4), terms))
            for path, terms in zip(outcome.loss_weights, heads, strict=False)
        }

    def end_epoch(self, scores: Mapping[str, float], then: Callable[[], object] | None = None) -> None:
        """Close the epoch under way with these scores, as one operation like `book`."""
        progress = self.progress
        with self.operation():
            with self.model.updating:
                self.forget_weights_before_load()
                self.scheduler.observe_epoch(scores.get("val_loss", nan), progress.epoch_steps)
                loss = mean(progress.epoch_loss, progress.epoch_weight) if progress.epoch_steps else nan
                sums = {path: x for path, x in progress.epoch_heads.items() if path in self.model.heads}
                heads = scores_from(self.model, sums) if sums and progress.epoch_steps else {}
                counts = {"steps": progress.steps, "lr_factor": self.log.factor, "skipped": progress.skipped}
                self.history.add(progress.epochs, {"loss": loss, **heads, **scores, **counts})
                progress.next_epoch()
                self.steering.follow_loss()
            if then:
                self.turn.call_back(then)

    def begin_stage(self, name: str) -> None:
        """Targets, schedules and best scores count from here."""
        progress = self.progress
        if progress.position:
            self.end_epoch({})
        progress.stage_steps, progress.stage_epochs = progress.steps, progress.epochs
        progress.data, progress.augmented = None, False
        self.provenance.begin_stage(name)
        self.scheduler.restart()
        if self.chooses:
            self.steering.begin_stage()
        self.best.clear()

    def restore_best(self, contest: str) -> bool:
        """Give the net its best epoch's weights. False if there was nothing to do."""
        with self.operation(), self.model.updating:
            self.forget_weights_before_load()
            if is_restored := self.best.put_back(contest, self.progress.steps):
                self.snapshots.clear()
                self.solvers.forget_curvature()
                Edits.count += 1  # so that the engine takes fresh snapshots
        return is_restored

    @property
    def has_reached_floor(self) -> bool:
        """Whether a `Plateau` ends the fit. A chosen one leaves that to any target that the fit has."""
        scheduler, has_target = self.scheduler, self.choice.outlook.target != (None, None)
        plateaus = [
            x
            for x in scheduler.plateaus
            if not (scheduler.is_chosen and has_target and x is scheduler.main.plateau)
        ]
        return bool(plateaus) and self.has_finished

    @property
    def has_finished(self) -> bool:
        return self.scheduler.has_run_out(self.progress.steps_in_stage)

    @property
    def is_on_course(self) -> bool:
        """False if the loss has risen far above its best in this stage, as it does on the way to diverging."""
        losses = [
            x.loss for x in self.log.points_so_far(self.progress.steps) if x.step > self.progress.stage_steps
        ]
        if not (losses := [loss for loss in losses if not isnan(loss)]):
            return True
        best = min(losses)
        return losses[-1] <= best + max(abs(best), (losses[0] - best) / 4)
