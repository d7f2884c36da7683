"""One call of `Trainer.fit`: all its checks, and then its epochs."""

import sys
from contextlib import nullcontext
from math import ceil

from solvers import NonFiniteError

from ..checkpoint.outline import state_of, weights_checksum
from ..checkpoint.stages import Stages
from ..data.columns import Column
from ..data.feed import fingerprint
from ..interrupts import Abandoned, terminating_late
from ..net import Net
from ..parallel.hogwild import Hogwild
from ..run.engine import Engine
from ..run.foresight import outlook_for
from ..run.log import sum_in_order
from ..run.loop import Loop, Watch
from ..run.outcome import Outcome
from ..run.recovery import Divergence, refuse_overflow
from ..runtime.sums import score_names
from .callbacks import Callbacks
from .display import Display
from .request import Feeds, Request
from .scoring import Scorer

SPENT = 1e-5  # a schedule's factor below which nothing is learnt
LONGER = 1.05  # times its foreseen length, from which a fit's end is worked out again


class Fit:
    """Runs the epochs of one `fit`, with their scores, callbacks and saves."""

    def __init__(
        self, request: Request, callbacks: Callbacks, net: Net, engine: Engine, stages: Stages, feeds: Feeds
    ) -> None:
        """Everything is checked here, before anything is trained."""
        self.request, self.callbacks, self.net, self.engine = request, callbacks, net, engine
        self.stages, self.saver, self.feeds = stages, stages.saver, feeds
        self.run, self.progress, self.processes = engine.run, engine.run.progress, engine.processes
        self._read_data()
        self.processes.require_same(self._description)
        self._check()
        threads, augment = request.hogwild or 1, request.augment or None
        if threads > 1:
            self.loop: Loop = Hogwild(engine, threads, self.feed, augment)
        else:
            self.loop = Loop(engine, augment, self.feed.is_streamed)
        self._look_ahead()
        engine.refresh()
        self.run.scheduler.fit_to(self.total)
        self.scorer.seen.give_names_to(self.run.model)

    # Before the first step

    def _read_data(self) -> None:
        request, model = self.request, self.run.model
        self.feed, samples = self.feeds.open(request)
        self.scorer = Scorer(self.net, request.data, request.validation, request.metrics, samples)
        request.validation = self.scorer.validation  # a loader's batches, which may come only once
        self._read_for = model.wiring, model.losses

    def _description(self) -> dict[str, object]:
        """All that replicas must have in common."""
        return state_of(self.run) | {
            **{name: getattr(self.request, name) for name in ("epochs", "steps", "shuffle", "per_class")},
            "the size of the data": self.feed.length,
            "the size of the validation data": sum(len(x[0]) for x in self.scorer.held_out) or None,
            "the callbacks' periods": self.callbacks.periods,
            "the data": fingerprint(self.feed.columns) if self.feed.columns else None,
        }

    def _check(self) -> None:
        request, progress, scheduler = self.request, self.progress, self.run.scheduler
        can_end = scheduler.plateaus or scheduler.is_chosen or self.callbacks.can_stop
        if request.epochs is None and request.steps is None and not can_end:
            raise ValueError(
                "say how long to train: give epochs= or steps=, a Plateau schedule, or EarlyStopping"
            )
        if progress.position and progress.signature != self.feed.signature:
            raise ValueError(
                f"the run stopped inside an epoch over {progress.signature[0] or 'some'} rows, and must finish it with "
                f"the same size of data (now {self.feed.signature[0] or 'unknown'}), shuffle and per_class; "
                "or call trainer.end_epoch()"
            )
        if progress.augmented and request.augment is None and (progress.position or self.run.is_resumed):
            raise ValueError(
                "this run used a function that cannot be saved: pass augment= again, or augment=False"
            )
        if request.augment and any(type(column) is not Column for column in self.feed.columns):
            raise ValueError(
                "augment takes dense batches; for sparse or ragged ones, give fit an iterable of batches"
            )
        if any(x.monitor == "val_loss" for x in scheduler.plateaus) and not self.scorer.held_out:
            raise ValueError("this Plateau watches the validation loss; pass validation=(x, y)")
        on_training_data = score_names(self.run.model) if self.run.model.loss_weights else ["loss"]
        self.callbacks.require([*on_training_data, *self.scorer.names])

    def _look_ahead(self) -> None:
        """Work out the fit's length, and have any solvers and schedule that the trainer chooses suit it."""
        self.total = self._total()  # counted, like the target, from the stage's start
        self._update_size = self.run.options.update_size
        is_over = self.progress.reached(*self.request.target) or self._has_stopped_early
        can_train = any(parameter.is_trained for parameter in self.run.model.parameters.values())
        if self.run.chooses and can_train and not is_over:
            outlook = outlook_for(self.run, self.feed, self.request.target, self.total)
            may_stop = self.callbacks.can_stop and self.run.steering.heeds_early_stopping
            self.run.steering.choose_for(outlook._replace(may_stop_early=may_stop), self.feed.is_streamed)

    @property
    def _last_step(self) -> int | None:
        """`total`, counted from the run's start."""
        return self.total and self.total + self.progress.stage_steps

    @property
    def _stride(self) -> int:
        return self.feed.stride(self.run.options.batch_size, self.run.options.accumulate)

    def _total(self) -> int | None:
        """The step at which this fit will end, if that can be known."""
        (epochs, steps), progress, length = self.request.target, self.progress, self.feed.length
        ends = [] if steps is None else [steps]
        if epochs is not None and length is not None:
            this, whole = (-(-(length - done) // self._stride) for done in (progress.position, 0))
            ends.append(progress.steps_in_stage + this + (epochs - progress.epochs_in_stage - 1) * whole)
        return max(0, min(ends)) if ends else None

    def _warn_of_spent_schedule(self) -> None:
        """Warn if the rate runs out before the fit ends, unless only some layers' do, at lengths the user gave."""
        tracks = self.run.scheduler.tracks
        spent = [x for x in tracks if x.end and x.end < (self.total or 0) and x.factor_at(x.end) < SPENT]
        is_all = len(spent) == len(tracks)
        if ends := {x.end: x.factor_at(x.end) for x in spent if x.end and (is_all or x.is_fitted)}:
            self.processes.warn(
                f"the schedule{'' if is_all else ' of some layers'} is {ends[max(ends)]:.1g} from step {max(ends)} on, "
                "so nothing is learnt there; "
                "set trainer.schedule, whose steps count from the start of the run or its stage"
            )

    # The epochs

    def train(self) -> None:
        run, request, progress = self.run, self.request, self.progress
        self.stages.same_data.check(self.feed, self.stages.repeats.is_unsure)
        if (reason := self._why_over()) and not self.loop.is_at_end_of_epoch(self.feed):
            self.processes.warn(f"fit took no step: {reason}")
            self._conclude()
            if self.saver.is_behind:  # an earlier save failed
                self.saver.save()
            return self.stages.script.mark()
        self._warn_of_spent_schedule()
        self.saver.claim()
        self.callbacks.begin()
        run.steering.follow_impatience(self.callbacks.impatience)
        progress.augmented, run.is_stopping, run.is_resumed = bool(request.augment), False, False
        self.display = Display(progress.steps, self._last_step, request.progress and not self.processes.rank)
        with terminating_late(run.stop) if run.checkpoint else nullcontext():
            self._train_and_save()
        if self.display.is_on and not progress.reached(*request.target):
            self.saver.say(f"ended early, at step {progress.steps}, after {progress.epochs} epochs")
        awaits_epoch = self.scorer.names or any(not each.every for each in self.callbacks.all)
        if awaits_epoch and not progress.epochs_in_stage and progress.reached(*request.target):
            self.processes.warn(
                f"no epoch ended in these {progress.steps_in_stage} steps, and validation, metrics and callbacks such "
                "as KeepBest wait for one; give epochs=, with batches that come to an end, or use Callback(every=n)"
            )

    def _train_and_save(self) -> None:
        """However it ends, the run is saved if it is sound, and else the user is told."""
        try:
            with self.processes.holding_interrupts(), self.loop.running():
                while self._goes_on():
                    if self.loop.is_at_end_of_epoch(self.feed) or not self._advance():
                        self._end_epoch()
                    self.saver.save_if_due()
                if self.progress.steps > self.display.first:
                    refuse_overflow(self.run, self.engine.step)
                    self._warn_if_ranks_have_parted()
                if self._why_over():
                    self._conclude()
                else:  # `stop` was called
                    self.stages.repeats.note_early_end()
                self.saver.save()
        except BaseException as error:
            self._save_after(error)
            raise
        finally:
            # After any save, since a run that was cut short must resume from its last weights
            self.callbacks.restore_best()
            self.run.steering.follow_impatience(0)
            self.feeds.close(self.feed)
            self.display.close()
            self.saver.release()
            self.stages.script.mark()

    def _warn_if_ranks_have_parted(self) -> None:
        processes = self.processes
        if processes.size > 1 and len(set(processes.gathered(weights_checksum(self.run.model)))) > 1:
            processes.warn(
                "the ranks have ended with different weights, and rank 0's are the ones that are saved; "
                "make each callback's edits on all the ranks, and give them processors of the same kind"
            )

    def _conclude(self) -> None:
        """The fit has come to its own end."""
        self.callbacks.restore_best()
        if not self.progress.reached(*self.request.target):
            self.stages.repeats.note_early_end()
            self.callbacks.explain_stop()

    def _save_after(self, error: BaseException) -> None:
        if not self.saver.path:
            return
        # Replicas save together, which they can only if all of them have stopped.
        can_save = self.processes.size == 1 or isinstance(error, KeyboardInterrupt | NonFiniteError)
        # Until a stage has trained, its file is best left without the edits, which the script will make again.
        is_needed = self.saver.is_behind or not self.run.provenance.stages
        failure = ""
        if can_save and is_needed and not isinstance(error, Divergence | Abandoned):
            try:
                self.saver.save()
            except (ValueError, NonFiniteError, OSError, RuntimeError) as reason:
                failure = f" Saving failed: {reason}"
        error.add_note(self.saver.whereabouts + failure)
        if isinstance(error, SystemExit) and self.saver.is_behind:  # whose notes are never shown
            self.saver.say(self.saver.whereabouts + failure)

    def _why_over(self) -> str | None:
        """Why no further step is to be taken, if none is."""
        if reason := self.progress.reached(*self.request.target):
            return reason
        if self.run.has_reached_floor:
            return "its Plateau schedule has reached its floor; to train further, set trainer.schedule"
        if self._has_stopped_early:
            return "it has already stopped early; to train further, give EarlyStopping start_epoch=trainer.epochs"
        return None

    @property
    def _has_stopped_early(self) -> bool:
        return not self.progress.position and self.callbacks.have_stopped

    def _goes_on(self) -> bool:
        if self.loop.is_at_end_of_epoch(self.feed):
            return True
        is_stopping, self.engine.pace = self.processes.vote(self.run.is_stopping, self.engine.pace)
        return not (is_stopping or self._why_over())

    def _advance(self) -> bool:
        """Take some updates. False if the epoch had no more batches."""
        self._follow_edits()
        steps, target = self.progress.steps, self.request.steps
        most = sys.maxsize if target is None else target - self.progress.steps_in_stage
        first, *others = self.callbacks.periods or [sys.maxsize]
        most = min([most, self.saver.horizon, *(n - steps % n for n in others)])
        show, call_back = self._show if self.display.is_on else None, self.callbacks.after_step
        watch = Watch(show, call_back if self.callbacks.all else None, first)
        return self.loop.advance(self.feed, most, watch)

    def _follow_edits(self) -> None:
        """Take up what callbacks have changed. A new seed or batch size has no say in an epoch under way."""
        model, options = self.run.model, self.run.options
        is_reordered = self.feed.is_outdated(options.seed, options.batch_size, options.accumulate)
        if (is_reordered and not self.progress.position) or self._read_for != (model.wiring, model.losses):
            self._read_data()
            self.scorer.seen.give_names_to(model)
        self._follow_length()
        if self.run.chooses:
            self.run.steering.follow_own_schedule()
        self.run.scheduler.fit_to(self.total)

    def _follow_length(self) -> None:
        """A fit's end moves with the size of its updates, and with any steps that a callback takes."""
        if self._update_size != self.run.options.update_size:
            self._look_ahead()
        elif self.total and (total := self._total() or 0) > LONGER * self.total:
            self.total = total
        else:
            return
        self.display.total = self._last_step
        has_later_epochs = self.progress.epochs_in_stage + 1 < (self.request.epochs or 0)
        if not (has_later_epochs and self.run.scheduler.is_chosen):  # which `_foresee_end` will lengthen
            self._warn_of_spent_schedule()

    def _show(self, outcome: Outcome, samples: int) -> None:
        rate = outcome.factor * max(outcome.rates)[0]
        loss, weight = (sum_in_order(0.0, terms) for terms in outcome.sums)
        self.display.advance(self.progress.steps, self.progress.epochs + 1, samples, loss, weight, rate)

    def _foresee_end(self) -> None:
        """Tell a chosen schedule how many steps are left, if the epochs to come are like the one that is ending."""
        request, progress = self.request, self.progress
        if request.epochs is None:
            return
        updates = ceil(progress.position / self._stride)
        updates = min(updates, progress.epoch_steps) if progress.skipped else updates
        left = (request.epochs - progress.epochs_in_stage - 1) * updates
        if (left := min(left, (request.steps or sys.maxsize) - progress.steps_in_stage)) > 0:
            self.run.steering.follow_end(left)

    def _end_epoch(self) -> None:
        self._foresee_end()
        scores = self.processes.gathered(self.scorer.scores())[0]  # a metric need not repeat on each rank
        self.display.scored(scores)
        self.run.end_epoch(scores, self.callbacks.after_epoch)
        self.run.steering.follow_impatience(self.callbacks.impatience)
