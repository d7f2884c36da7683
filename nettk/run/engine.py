"""Takes a run's updates on the device, and keeps the planned step in line with the run's settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import isfinite, nan, prod
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.compiler import Array, Program
from solvers.options import Edits
from solvers.rule import Trainee

from ..data.batch import Batch, BatchShape, Source
from ..data.columns import OUTPUT_GRAD
from ..data.feed import ArrayFeed
from ..layers.row_gradient import RowGradient
from ..runtime.diagnosis import OVERFLOW, diagnose
from ..runtime.step import LONGEST_REPLAY, PlannedStep
from ..storage import Record
from . import rollback
from .cue import Cue
from .log import Rates, next_point
from .methods import method_for
from .processes import SingleProcess
from .reach import EndLayer, Reach, reaches
from .state import Outcome, Run

MOST_SKIPS = 50  # in a row, before the run is given up


class Divergence(NonFiniteError):
    """The run itself, not its data, is at fault; so it must not take the place of the last good file."""


class Engine:
    """It counts nothing itself: `replay` and `update` return an `Outcome`, for `Run.book`.

    Its only state worth saving is the gradients of an update whose batches are still being accumulated.
    """

    step: PlannedStep

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self.run, self.processes = run, processes
        self._cue = Cue(run)
        self._token = object()  # not the engine itself, which the model would then keep alive
        self.pace = 1  # updates that may run on before the host looks in
        self.error: Exception | None = None  # from a user's layer, held until the steps before it are booked
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._edits, self._loads = -1, self.run.model.loads
        self._structure: object = None
        self._unsized: list[EndLayer] = []  # whose rates wait for the next batch
        self._latest: tuple[BatchShape, Batch, Program] | None = None  # of an update from a single batch
        self.run.model.claim_gradients(self._token)

    # Planning

    def refresh(self) -> None:
        """Take up any edit: new numbers are written to the device, and a new structure is planned again."""
        if not self.is_fresh:
            with self.run.operation():
                self._take_up_edits(self.run.model.claim_gradients(self._token))

    @property
    def is_fresh(self) -> bool:
        """Whether `refresh` would have nothing to do."""
        model = self.run.model
        return self._edits == Edits.count and self._loads == model.loads and model.gradients_of is self._token

    def _take_up_edits(self, has_gradients: bool) -> None:
        run, model, self._latest = self.run, self.run.model, None
        if not has_gradients:
            self._drop_pending("compute_gradients, backward or another trainer overwrote their gradients")
        if self._loads != model.loads:
            self._loads, self._edits = model.loads, -1
            run.snapshots.clear()  # neither a rollback nor an earlier best epoch may undo that
            run.best.clear()
            self._drop_pending("weights were loaded, or a layer replaced")
        if self._edits == Edits.count:
            return
        trainees = run.solvers.trainees()
        run.solvers.warn_of_edits()
        self._plan_for(trainees)
        self._unsized = run.solvers.unsized_ends()
        self.rates = [trainee.rates for trainee in trainees.values()]
        if run.options.on_nonfinite == "rollback" and not run.snapshots.match(arrays := run.moving_arrays()):
            run.snapshots.take(arrays, model.backend)
        self._edits = Edits.count

    def _plan_for(self, trainees: Mapping[str, Trainee]) -> None:
        """Keep as much as still fits: the whole step, or else its gradients, or else nothing."""
        run, options, method = self.run, self.run.options, method_for(self.run, self.processes)
        parameters: dict[str, Any] = {name: trainee.parameter for name, trainee in trainees.items()}
        if not parameters:
            raise ValueError("there is nothing to train: every parameter is frozen or has lr_mult 0")
        is_split = options.accumulate > 1 or self.processes.size > 1
        scaling = (options.loss_scale or 1.0, options.update_size if is_split else None, options.accumulate)
        lanes = run.scheduler.lanes(list(parameters))
        structure = (
            lanes,
            run.average.follow(options.average),
            run.model.structure,
            parameters,
            options.seed,
            type(method),
            scaling,
            run.gradient_factor,
        )
        is_same, clips = structure == self._structure, run.clipping.groups(run.model.layers, list(parameters))
        self.method = method
        if is_same and clips == self.step.clips and method.adapt(self.step, trainees):
            return
        method.check(trainees)
        run.log.read()  # the old step's figures, while they can be
        if is_same:
            return self.step.set_update(method.traced(trainees), clips)
        step = PlannedStep(
            run.model,
            parameters,
            options.seed,
            method.traced(trainees),
            clips,
            *scaling,
            run.gradient_factor,
            lanes,
            run.average.trace,
        )
        self._drop_pending("the net or the trainer changed")
        self._summing = self.processes.summing(step)
        self.step, self._structure, self.pace = step, structure, 1

    def _drop_pending(self, why: str) -> None:
        if (progress := self.run.progress).pending and self._structure:
            self.processes.warn(f"{progress.pending} accumulated batches were dropped: {why}")
            progress.pending = 0

    # Updating

    @property
    def can_replay(self) -> bool:
        return self.step.update is not None and not (self.run.progress.pending or self._unsized)

    def horizon(self) -> int:
        """How many updates may be taken before the host must look."""
        steps = self.run.progress.steps
        limits = [self.pace, LONGEST_REPLAY, next_point(steps) - steps, self.run.scheduler.horizon(steps)]
        if self.step.update:
            limits.append(self.step.update.horizon())
        if self.run.options.on_nonfinite == "rollback":
            limits.append(rollback.INTERVAL - steps % rollback.INTERVAL)
        return min(limits)

    def replayer(self, step: PlannedStep, feed: ArrayFeed, start: int, shape: BatchShape) -> Program:
        """A program that takes one update from the feed each time that it runs, going on from `start`."""
        share = self.processes.share(shape.size)
        batch, gradients = step.gradients(shape.resized(len(share)))
        earlier = [[gradients]] * (step.batches - 1)
        return feed.program(
            batch, start + share.start, shape.size, *earlier, [gradients, *self._summing, step.commit]
        )

    def replay(self, program: Program, first_sample: int, count: int) -> Outcome:
        """Take up to `count` updates from a `replayer`, with no Python between them.

        It stops short of one that fails, which `update` can then take again and explain.
        """
        step, progress, cue = self.step, self.run.progress, self._cue
        cue.give(step, count, 0, progress.drawn, first_sample)
        try:
            program(count)
        except Exception as error:
            self.error = error
        if is_log_point := (end := progress.steps + count) == next_point(end - 1):
            self.run.log.reader(step).start()
        done = step.get_counters().done - cue.row
        if is_log_point and done < count:
            self.run.log.reader(step).has_run = False
        loss = step.loss_of(step.get_totals(), is_latest=True) if step.batches > 1 and done == count else nan
        outcome = self._outcome(done, done * step.batches, 0, loss)
        if done == count:
            cue.advance(done, outcome.batches)
        return outcome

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
                self.method.check_output_grad()
                model.note_draw(drawn := model.backward_draw)
            if share:
                source.fill(batch, share.start)
            if number:
                cue.advance(0, 1)
            elif self._unsized and not pending:
                self.run.follow_reaches(reaches(model, self._unsized, batch, self.processes.gathered))
                self.refresh()
            cue.give(step, 1, pending, drawn, share.start)
            if commit and number + 1 == len(sources):
                is_taken = self.method.apply(step, [gradients, *self._summing], cue.factors()[0], drawn)
                totals = step.get_totals()
            else:
                step.program(gradients)(1)
                is_taken, totals = True, self.processes.total(*step.get_totals())
            if not (is_taken and isfinite(sum(totals))):
                # A bad batch changes nothing, not even a rate.
                self.run.follow_reaches({end.path: Reach() for end in self._unsized})
                self._recover(batch, source, drawn, share.start)
                return self._outcome(0, len(sources), 0, nan)._replace(is_skipped=True)
        loss = None if is_given else step.loss_of(totals, is_latest=True)
        outcome = self._outcome(int(commit), len(sources), 0 if commit else pending + 1, loss)
        cue.advance(int(commit), 1)
        self._unsized = [] if commit else self._unsized
        if step.update and step.batches == 1 and not (is_given or self._summing or step.store.capacity):
            self._latest = source.shape, batch, step.program(gradients, step.commit)
        return outcome

    def _repeat(self, source: Source) -> Outcome | None:
        """The short path of `update`, once that has taken a single batch. None if it fails or cannot serve."""
        assert self._latest
        (shape, batch, program), step, cue = self._latest, self.step, self._cue
        if source.shape != shape:
            if source.shape.has(OUTPUT_GRAD):
                return None
            batch, gradients = step.gradients(source.shape)
            self._latest = source.shape, batch, (program := step.program(gradients, step.commit))
        source.fill(batch, 0)
        cue.give(step, 1, 0, self.run.progress.drawn, 0)
        program(1)
        if step.backend.read(step.counters)[0]:  # `update` takes it again, and explains
            return None
        outcome = self._outcome(1, 1, 0, nan)
        cue.advance(1, 1)
        return outcome

    def _outcome(self, updates: int, batches: int, pending: int, loss: float | None) -> Outcome:
        step, row = self.step, self._cue.row
        table = step.losses[row : row + updates]
        totals = step.backend.read(table).copy() if updates else np.zeros(table.shape)
        rates, factor = self.rates_at(self._cue.factors(updates and updates - 1))
        return Outcome(totals, batches, step, rates, factor, pending, False, loss)

    def rates_at(self, factors: Sequence[float]) -> tuple[Rates, float]:
        """From each schedule's factor: the highest of them, after the rates that it is a factor on."""
        if len(factors) == 1:
            return self.rates, factors[0]
        highest, pairs = max(factors), zip(self.rates, self.step.lanes, strict=True)
        return [(lr * (factors[lane] / (highest or 1)), decay) for (lr, decay), lane in pairs], highest

    # Values that are not finite

    def _recover(self, batch: Batch, source: Source, drawn: int, first_sample: int) -> None:
        """Raise, or else do what `on_nonfinite` says of an update that failed at this batch."""
        run, progress, policy = self.run, self.run.progress, self.run.options.on_nonfinite
        progress.pending = 0
        findings = self.processes.gathered(diagnose(self.step, batch, drawn, first_sample))
        where, row = min(findings, key=lambda finding: finding.vagueness)
        what = f"step {progress.steps + 1}: {where}" + ("" if row is None else f" in {source.row(row)}")
        advice = self._advice(where, is_in_data=row is not None)
        if (update := self.step.update) and (fault := update.fault(update.trainees)):
            what = f"step {progress.steps + 1}: {fault}, from finite gradients"
            advice = "Look for 0/0, or the root of a negative number, in its rule; raise any eps that is 0"
        elif row is None and (ruined := self._ruined_parameter(what)):
            what, advice = ruined
        if policy == "raise" or progress.skipped_in_a_row >= MOST_SKIPS:
            kind = Divergence if row is None else NonFiniteError
            raise kind(f"{what}. The step was not taken. {advice}")
        if policy == "rollback" and row is None:
            run.snapshots.roll_back(run.moving_arrays(), run.model.backend)
            run.solvers.forget_curvature()
            Edits.count += 1  # so that periodic work follows the solvers' steps back
            run.options.lr_scale *= rollback.SLOWING
            self.processes.warn(
                f"{what}. Rolled back, with lr_scale now {run.options.lr_scale:g}", RuntimeWarning
            )
        elif not progress.skipped:
            self.processes.warn(f"{what}. It was skipped; trainer.skipped counts such steps", RuntimeWarning)

    def _advice(self, where: str, is_in_data: bool) -> str:
        if self.run.options.on_nonfinite != "raise":
            return f"So were the {MOST_SKIPS} batches before it; mend the data, or go back to a checkpoint"
        if is_in_data:
            advice = 'Mend the data, or use on_nonfinite="skip"'
        elif where.startswith(OVERFLOW):  # the norm itself is too large to clip by
            advice = "Scale the inputs and targets to about 1, lower the rate, or use float64"
        elif not self.run.progress.steps:  # no rate is to blame yet
            advice = "Look at that arithmetic, and at the scale of the data and of the starting weights"
        else:
            clip = "lower" if self.run.clipping.rules else "set"
            advice = f'Lower the rate, {clip} clip_norm, or use on_nonfinite="rollback"'
        if self.run.checkpoint:
            advice += "; to change a checkpoint's settings, open it with nt.Trainer.load"
        return advice

    def _ruined_parameter(self, symptom: str) -> tuple[str, str] | None:
        """If a parameter is itself not finite, how that came about, and what to do."""
        read = self.step.backend.read
        changes = dict(zip(self.step.parameters, read(self.step.figures)[2].tolist(), strict=True))
        for name, (solver, _, parameter, _) in self.run.solvers.members().items():
            if np.isfinite(read(parameter.value)).all():
                continue
            if isfinite(changes.get(name, 0)):
                return (
                    f"{symptom}; nor is {name!r}",
                    "No update did that, so look at where its values came from",
                )
            culprit = f"step {self.run.progress.steps}: {type(solver).__name__}"
            what = f"{culprit} made {name!r} not finite, from finite gradients"
            return what, 'Lower the rate, or use on_nonfinite="rollback"'
        return None

    def refuse_overflow(self) -> None:
        """A step's check comes before its update, so only the next step would notice that one's overflow."""
        changes = self.step.backend.read(self.step.figures)[2].tolist()
        for name, change in zip(self.step.parameters, changes, strict=True):
            if not isfinite(change):
                overflow = f"step {self.run.progress.steps} made {name!r} overflow", "Lower the rate"
                raise Divergence(". ".join(self._ruined_parameter(overflow[0]) or overflow))

    # Files

    def save(self, record: Record) -> None:
        record.arrays.update({name: self.step.backend.read(x) for name, x in self._pending_arrays().items()})

    def restore(self, record: Record) -> None:
        """The run has been restored already."""
        self._forget_plans()
        if self.run.progress.pending:
            self.refresh()
            for name in (name for name in record.arrays if name.startswith("pending/rows/")):
                self.step.store.reserve(prod(record.arrays[name].shape) // self.step.batches)
        for name, target in self._pending_arrays().items():
            if (shape := record.arrays[name].shape) != target.shape:
                raise ValueError(f"{name!r} has shape {shape}, not {target.shape}")
            is_summed = self.processes.rank and not name.startswith(
                "pending/statistics/"
            )  # so rank 0 has it all
            self.step.backend.write(target, np.zeros(shape) if is_summed else record.array(name))

    def _pending_arrays(self) -> dict[str, Array]:
        if not self.run.progress.pending:
            return {}
        arrays = {"pending/totals": self.step.totals}
        for number, share in enumerate(self.step.store.shares):
            for name, target in zip(self.step.parameters, share.values(), strict=True):
                key = f"{name}.{number}" if number else name
                if isinstance(target, RowGradient):
                    arrays[f"pending/rows/{key}"], target = target.index, target.gradient
                arrays[f"pending/gradients/{key}"] = target
        return arrays | {
            f"pending/statistics/{k}": x.staged for k, x in enumerate(self.step.statistics.values())
        }
