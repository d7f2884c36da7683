"""Takes a run's updates on the device: many in one replay, one at a time, or on a tab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, nan
from time import monotonic
from typing import NamedTuple

import numpy as np

from solvers.compiler import Program

from ..data.batch import Batch, BatchShape, Source
from ..data.columns import OUTPUT_GRAD
from ..data.feed import ArrayFeed
from ..interrupts import has_handlers
from ..runtime.diagnosis import diagnose
from ..runtime.step import LONGEST_REPLAY, PlannedStep
from ..storage import Record
from . import rollback
from .census import marks_of
from .cue import Cue
from .log import Reading, next_point
from .outcome import Outcome, Show, Stride, Tab, rates_at
from .planner import Planner
from .processes import SingleProcess
from .recovery import recover
from .rules.ends import EndLayer
from .rules.novelty import novelty
from .rules.reach import Reach, reaches
from .state import Run

ATTENTION = 0.1  # seconds for which updates may run on without a look at the bar, the checkpoint or Ctrl-C


class _Single(NamedTuple):
    """How an update is taken from a single batch of this shape."""

    shape: BatchShape
    batch: Batch
    program: Program
    is_one_call: bool


class Engine:
    """Takes updates on the device. It counts nothing: `replay` and `update` return an `Outcome`, for `Run.book`."""

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self.run, self.processes, self.planner = run, processes, Planner(run, processes)
        self._cue = Cue(run)
        self._latest: _Single | None = None
        self.pace = 1  # updates that may run on before the host looks in
        self.error: Exception | None = None  # from a user's layer, held until the steps before it are booked

    @property
    def step(self) -> PlannedStep:
        return self.planner.step

    def refresh(self) -> None:
        """Take up any edit: new numbers are written to the device, and a new structure is planned again."""
        if not self.planner.is_fresh:
            with self.run.operation():
                self._latest = None
                if self.planner.take_up_edits():
                    self.pace = 1

    def restore(self, record: Record) -> None:
        """Drop all plans, and take up any accumulated gradients. The run has been restored already."""
        with self.run.operation():
            self._latest, self.pace = None, 1
            self.planner.restore(record)

    # Updating

    @property
    def can_replay(self) -> bool:
        waits = self.run.progress.pending or self.planner.unsized or self.run.steering.awaits_novelty
        return self.step.update is not None and not waits

    def horizon(self) -> int:
        """How many updates may be taken before they must be booked. Only `replay` may also pass a log point."""
        steps = self.run.progress.steps
        limits = [LONGEST_REPLAY, self.run.scheduler.horizon(steps)]
        if self.step.update:
            limits.append(self.step.update.horizon())
        if self.run.options.on_nonfinite == "rollback":
            limits.append(rollback.INTERVAL - steps % rollback.INTERVAL)
        return min(limits)

    @property
    def to_log_point(self) -> int:
        return next_point(self.run.progress.steps) - self.run.progress.steps

    def replayer(self, step: PlannedStep, feed: ArrayFeed, start: int, shape: BatchShape) -> Program:
        """A program that takes one update from the feed each time that it runs, going on from `start`."""
        share = self.processes.share(shape.size)
        batch, gradients = step.gradients(shape.resized(len(share)))
        earlier = [[gradients]] * (step.batches - 1)
        program = feed.program(
            batch, start + share.start, shape.size, *earlier, [gradients, *self.planner.summing, step.commit]
        )
        if not step.write_out:
            return program
        write_out = step.program(*step.write_out)

        def replay(times: int) -> None:
            try:
                program(times)
            finally:  # the updates before an error in a user's layer still count
                write_out(1)

        return replay

    def replay(self, program: Program, first_sample: int, count: int) -> Outcome:
        """Take up to `count` updates from a `replayer`, with Python between them only to read a log point.

        It stops short of one that fails, which `update` can then take again and explain.
        """
        step, progress, cue = self.step, self.run.progress, self._cue
        cue.give(step, count, 0, progress.drawn, first_sample)
        readings = list[Reading]()
        try:
            self._run_on(program, count, readings)
        except Exception as error:
            self.error = error
        done = step.get_counters().done - cue.row
        loss = step.loss_of(step.get_totals(), is_latest=True) if step.batches > 1 and done == count else nan
        outcome = self._outcome(done, done * step.batches, 0, loss)
        if done == count:
            cue.advance(done, outcome.batches)
        return outcome._replace(readings=readings)

    def _run_on(self, program: Program, count: int, readings: list[Reading]) -> None:
        """Run it so many times, and add a reading at each log point on the way. It gives up there after a failure."""
        first = reached = self.run.progress.steps
        while (point := next_point(reached)) <= first + count:
            program(point - reached)
            rates, factor = rates_at(
                self.planner.rates, self.step.lanes, self._cue.factors(point - first - 1)
            )
            reading = self.run.log.reading(self.step, point, rates, factor)
            if self.step.get_counters().failed:  # asked last, so that the host waits for a GPU only once
                return
            readings.append(reading)
            reached = point
        if reached < first + count:
            program(first + count - reached)

    def update(self, sources: Sequence[Source], commit: bool = True) -> Outcome:
        """Add these batches to the update under way, and take it if told to."""
        step, model, progress, cue = self.step, self.run.model, self.run.progress, self._cue
        if self._latest and commit and len(sources) == 1 and (outcome := self._repeat(sources[0])):
            return outcome
        for number, source in enumerate(sources):
            pending, drawn = progress.pending + number, progress.drawn + number
            share = self.processes.share(source.shape.size)
            batch, gradients = step.gradients(source.shape.resized(len(share)), pending > 0)
            if is_given := source.shape.has(OUTPUT_GRAD):
                self.planner.method.check_output_grad()
                model.draws.note(drawn := model.draws.for_backward if source.draw is None else source.draw)
            if share:
                source.fill(batch, share.start)
            if number:
                cue.advance(0, 1)
            elif self.planner.unsized and not pending:
                self.run.steering.follow_reaches(self._reaches(batch, self.planner.unsized))
                self.refresh()
            cue.give(step, 1, pending, drawn, share.start)
            if commit and number + 1 == len(sources):
                is_taken = self.planner.method.apply(
                    step, [gradients, *self.planner.summing], cue.factors()[0], drawn
                )
                totals = step.get_totals()
            else:
                step.program(gradients)(1)
                is_taken, totals = True, self.processes.total(*step.get_totals())
            if not (is_taken and isfinite(sum(totals))):
                # A bad batch changes nothing, not even a rate.
                self.run.steering.follow_reaches({end.path: Reach() for end in self.planner.unsized})
                try:
                    recover(self.run, step, self.processes, diagnose(step, batch, drawn, share.start), source)
                finally:
                    self.run.solvers.drop_unused_buffers()
                return self._outcome(0, len(sources), 0, nan)._replace(is_skipped=True)
        loss = None if is_given else step.loss_of(totals, is_latest=True)
        outcome = self._outcome(int(commit), len(sources), 0 if commit else pending + 1, loss)
        cue.advance(int(commit), 1)
        if commit:
            self.planner.note_first_update()
        if (
            step.update
            and step.batches == 1
            and not (is_given or self.planner.summing or step.store.capacity)
        ):
            self._single_for(source.shape)
        if commit and self.run.steering.awaits_novelty:
            found = novelty(model, batch, loss, self.run.choice.class_count, self.processes.gathered)
            self.run.steering.follow_novelty(found, partial(self._reaches, batch))
        return outcome

    def _reaches(self, batch: Batch, ends: list[EndLayer]) -> dict[str, Reach]:
        return reaches(self.run.model, ends, batch, self.processes.gathered, self.run.choice.tries_own_layers)

    def with_census(self, take: Callable[[], Outcome], sources: Sequence[Source]) -> Outcome:
        """An update from the user's own batches, with the marks of any that the census must see."""
        wait, outcome = self.run.steering.census_wait, take()
        if wait >= len(sources) or outcome.is_skipped:
            return outcome
        marks = self.processes.gathered(marks_of(sources[wait]))[0]  # the first rank's, so that all agree
        return outcome._replace(marks=marks)

    def _repeat(self, source: Source) -> Outcome | None:
        """The short path of `update`, once that has taken a single batch. None if it fails or cannot serve."""
        if not (single := self._single_for(source.shape)):
            return None
        self._cue.give(self.step, 1, 0, self.run.progress.drawn, 0)
        source.fill(single.batch, 0)
        if not self.step.succeeds(single.program, 1):  # `update` takes it again, and explains
            return None
        outcome = self._outcome(1, 1, 0, nan)
        self._cue.advance(1, 1)
        return outcome

    def _single_for(self, shape: BatchShape, may_plan: bool = True) -> _Single | None:
        if not (self._latest and self._latest.shape == shape):
            if shape.has(OUTPUT_GRAD) or not (may_plan or self.step.is_planned(shape)):
                return None
            step, (batch, gradients) = self.step, self.step.gradients(shape)
            program, is_one_call, _ = step.plans.joined(
                step.backend, (gradients, step.commit, *step.write_out)
            )
            self._latest = _Single(shape, batch, program, is_one_call)
        return self._latest

    def _outcome(self, updates: int, batches: int, pending: int, loss: float | None) -> Outcome:
        step, row = self.step, self._cue.row
        table = step.losses[row : row + updates]
        totals = step.backend.read(table).copy() if updates else np.zeros(table.shape)
        rates, factor = rates_at(self.planner.rates, step.lanes, self._cue.factors(updates and updates - 1))
        return Outcome(
            totals, batches, step, step.model.loss_weights.data, rates, factor, pending, False, loss
        )

    # Updating on a tab

    def open_tab(self, due: int, stride: Stride | None = None, show: Show | None = None) -> None:
        """Let updates go on a `Tab`, short of the one `due` from here, and of any at which the host must look."""
        run, step, cue = self.run, self.step, self._cue
        if due < 2 or step.batches > 1 or self.processes.size > 1:
            return
        with run.turn.lock:
            if not (run.tab or run.turn.is_calling_back) and (
                spare := cue.updates_ready(step, 0, run.progress.drawn, 0)
            ):
                to_an_end = run.scheduler.steps_to_an_end(run.progress.steps_in_stage)
                horizon = min(due, self.horizon(), self.to_log_point, run.steering.census_wait + 1, to_an_end)
                limits = cue.row, cue.row + min(spare, horizon - 1), monotonic() + ATTENTION
                settings = run.model.loss_weights.data, self.planner.rates, run.options.lr_scale
                run.tab = Tab(step, *settings, stride, show, *limits)

    @property
    def can_update_on_tab(self) -> bool:
        """`update_on_tab` holds no signal back, so it needs a step of one native call, and no user's handlers."""
        return bool(self._latest and self._latest.is_one_call) and not has_handlers()

    def _tab_with_room(self, count: int, stride: Stride | None) -> Tab | None:
        run = self.run
        if not ((tab := run.tab) and tab.stride is stride and self.planner.is_fresh):
            return None
        if tab.lr_scale != run.options.lr_scale or tab.loss_weights is not run.model.loss_weights.data:
            return None
        if tab.done + count > tab.end or monotonic() > tab.deadline:
            return None
        tab.draws = run.model.draws.count
        return tab

    def update_on_tab(self, source: Source, stride: Stride | None = None) -> float | None:
        """Take an update from one batch, while no signal waits. None if `update` must.

        It returns the loss, or NaN for a stride of a fit, which has no use for it until the tab is booked.
        """
        with self.run.turn.lock, self.run.model.updating:
            if not (tab := self._tab_with_room(1, stride)):
                return None
            # Planning runs the callbacks of weak references, in which Python would drop a Ctrl-C.
            if not ((single := self._single_for(source.shape, may_plan=False)) and single.is_one_call):
                return None
            source.fill(single.batch, 0)
            if not tab.step.succeeds(single.program, 1):
                return None
            tab.samples += source.shape.size
            return nan if stride else tab.step.loss_of(tab.step.get_totals())

    def replay_on_tab(self, program: Program, count: int, stride: Stride, then: Callable[[], object]) -> bool:
        """Take so many updates from a `replayer`, and call back. False if there was no room, or one failed."""
        run = self.run
        with run.turn.lock:
            with run.model.updating:
                if not ((tab := self._tab_with_room(count, stride)) and tab.step.succeeds(program, count)):
                    return False
                tab.samples += count * run.options.update_size
            run.turn.call_back(then)
        return True
