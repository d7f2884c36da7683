"""Runs the epochs of one call of `Trainer.fit`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from math import isfinite, nan
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from solvers import NonFiniteError

from ..batch import Batch
from ..step import mean
from .callbacks import Callback, KeepBest
from .display import Display
from .engine import Divergence, added
from .feed import ArrayFeed, Source
from .interrupts import Abandoned, terminating_late, uninterrupted
from .plateau import Plateau
from .progress import Progress
from .request import Request

if TYPE_CHECKING:
    from .trainer import Trainer

ATTENTION = 0.1  # seconds for which updates may run on without a look at the bar or Ctrl-C
SPENT = 1e-5  # a schedule's factor below which nothing is learnt


class Fit(Request):
    def _is_over(self) -> str | None:
        """Why no further step is to be taken."""
        progress, schedule = self.progress, self.trainer._schedule
        if reason := reached(progress, self.epochs, self.steps):
            return reason
        if isinstance(schedule, Plateau) and schedule._finished:
            return "its Plateau schedule has reached its floor; to train further, set trainer.schedule"
        if not progress.position and any(hook._is_done(self.trainer) for hook in self.hooks):
            return "it has already stopped early; to train further, give EarlyStopping start_epoch=trainer.epochs"
        return None

    def run(self, show: bool) -> None:
        trainer, progress = self.trainer, self.progress
        trainer._stages.check_data(self.feed)
        if (reason := self._is_over()) and not self._is_at_end_of_epoch():
            return self.engine.warn(f"fit took no step: {reason}", UserWarning, 3)
        self._warn_of_spent_schedule()
        trainer._saver.claim()
        progress.augmented, trainer._is_stopping, trainer._is_resumed = bool(self.augment), False, False
        self.display = Display(progress.steps, self.total, show and not self.replicas.rank)
        if self.replicas.rank:
            self.hooks = [hook for hook in self.hooks if not isinstance(hook, KeepBest)]
        with terminating_late(trainer.stop) if trainer.checkpoint else nullcontext():
            self._train()
        if self.display.is_on and not reached(progress, self.epochs, self.steps):
            print(
                f"nettk: ended early, at step {progress.steps}, after {progress.epochs} epochs",
                file=sys.stderr,
            )

    def _warn_of_spent_schedule(self) -> None:
        schedule = self.trainer._schedule
        length = schedule._length if schedule else None
        if schedule and length and (self.total or 0) > length and (factor := schedule(length)) < SPENT:
            self.engine.warn(
                f"the schedule is {factor:.1g} from step {length} on, so nothing is learnt there; "
                "set trainer.schedule, whose steps count from the run's start",
                UserWarning,
                4,
            )

    def _train(self) -> None:
        """However it ends, the run is saved if it is sound."""
        trainer = self.trainer
        try:
            with self.replicas.holding_interrupts(), self.team.running() if self.team else nullcontext():
                while self._goes_on():
                    if self._is_at_end_of_epoch() or not self._advance():
                        self._end_epoch()
                    trainer._saver.save_if_due()
                self._refuse_overflow()
                trainer._saver.save()
        except (Divergence, Abandoned):
            raise
        except (Exception, KeyboardInterrupt) as error:
            # Replicas save together, which they can only if all of them have stopped.
            if self.replicas.size == 1 or isinstance(error, KeyboardInterrupt | NonFiniteError):
                with suppress(NonFiniteError, OSError, RuntimeError):
                    trainer._saver.save()
                    if trainer.checkpoint:
                        error.add_note(f"The run is saved in {trainer.checkpoint}, at step {trainer.steps}.")
            raise
        finally:
            trainer._spare_feed = (
                self.feed if isinstance(self.feed, ArrayFeed) and self.feed.is_worth_keeping else None
            )
            self.display.close()
            trainer._saver.release()
            trainer._stages.mark()

    def _refuse_overflow(self) -> None:
        """A step's check comes before its update, so only the next step would notice that one's overflow."""
        step = self.engine.step
        for name, change in zip(step.parameters, step.backend.read(step.figures)[2].tolist(), strict=True):
            if not isfinite(change) and self.progress.steps > self.display.first:
                raise Divergence(f"step {self.progress.steps} made {name!r} overflow; lower the rate")

    def _goes_on(self) -> bool:
        if self._is_at_end_of_epoch():
            return True
        is_stopping, self.engine.pace = self.replicas.vote(self.trainer._is_stopping, self.engine.pace)
        return not (is_stopping or self._is_over())

    def _is_at_end_of_epoch(self) -> bool:
        return self.progress.position == self.feed.length and self.progress.position > 0

    def _advance(self) -> bool:
        """Take some updates. False if the epoch had no more batches."""
        self._follow_edits()
        can_replay = not (self.augment or self.progress.pending or self.trainer.solvers._whole_net)
        if isinstance(self.feed, ArrayFeed) and can_replay and self._replay(self.feed):
            return True
        return self._update(self.progress.position)

    def _follow_edits(self) -> None:
        """Those of callbacks. A new seed or batch size has no say in the order of an epoch under way."""
        trainer, feed = self.trainer, self.feed
        is_reordered = (
            isinstance(feed, ArrayFeed) and not self.progress.position and feed.is_outdated(*self._order)
        )
        if is_reordered or self.checked_for != (trainer.net._wiring, trainer.net.loss):
            self._read_data()
            trainer.net._classes = self.scorer.classes
        trainer._schedule = trainer._schedule and trainer._schedule._fitted(self.total)
        self.engine.refresh()

    def _replay(self, feed: ArrayFeed) -> bool:
        """Many updates with no Python between them. False if none could be taken so."""
        trainer, progress, began = self.trainer, self.progress, monotonic()
        group, position = trainer.batch_size * trainer.accumulate, progress.position
        start, ready = feed.seek(progress.epochs, position)
        capacity, count = feed.alike(
            start, trainer.batch_size, trainer.accumulate, min(ready // group, self._horizon())
        )
        if not count:
            return False
        with uninterrupted():
            if self.team:
                sums, left_out = self.team.replay(feed, start, capacity, count)
            else:
                sums, left_out = self.engine.replay(feed, start, capacity, count), []
            self._account(sums, len(sums) * group, len(sums) * group)
            for number in left_out:
                self._update(position + number * group)
            if error := self.engine.error:
                self.engine.error = None
                raise error
        self.engine.pace = max(1, min(4 * self.engine.pace, int(ATTENTION * count / (monotonic() - began))))
        return progress.position > position

    def _update(self, position: int) -> bool:
        trainer, progress = self.trainer, self.progress
        wanted = max(1, trainer.accumulate - progress.pending)
        sources, distance = self.feed.sources(progress.epochs, position, trainer.batch_size, wanted)
        if not isinstance(self.feed, ArrayFeed):
            self.replicas.require_same(lambda: {"the size of the batches": [x.size for x in sources]})
        if self.augment:
            sources = [self._augmented(source, progress.drawn + k) for k, source in enumerate(sources)]
        if sources:
            with uninterrupted():
                done = self.engine.update(sources)
                self._account(
                    np.zeros((0, 2)) if done is None else done, distance, sum(x.size for x in sources)
                )
        return bool(sources)

    def _horizon(self) -> int:
        steps = self.progress.steps
        periods = [self.trainer.checkpoint_every, *(hook.every for hook in self.hooks)]
        limits = [period - steps % period for period in periods if period]
        return min(
            self.engine.pace,
            self.engine.horizon(),
            *limits,
            *([] if self.steps is None else [self.steps - steps]),
        )

    def _augmented(self, source: Source, number: int) -> Source:
        if source.capacity:
            raise ValueError("augment takes dense batches; change sparse ones in the iterable itself")
        step = self.engine.step
        batch = step.plans.get_or_make(
            ("augment", source.size, len(source.columns)),
            lambda: Batch(step.backend, source.size, source.columns),
        )
        source.fill(batch, 0)
        x, y, *weights = (np.array(batch.backend.read(array)) for array in batch.arrays)
        result = self.augment(x, y, np.random.default_rng([self.trainer.seed, number]))
        if result is None:
            raise TypeError("augment(x, y, rng) must return x, or (x, y)")
        try:
            columns, _ = self.trainer.net._columns(
                *(result if isinstance(result, tuple) else (result, y)), *weights
            )
        except ValueError as error:
            raise ValueError(f"the result of augment: {error}") from None
        return Source.of(columns)

    def _account(self, sums: np.ndarray, distance: int, samples: int) -> None:
        progress, trainer = self.progress, self.trainer
        progress.position, progress.signature = progress.position + distance, self.feed.signature
        progress.epoch_steps += len(sums)
        progress.epoch_loss, progress.epoch_weight = added(sums, progress.epoch_loss, progress.epoch_weight)
        if len(sums):
            if self.display.is_on:
                rate = trainer._log.factor * max(lr for lr, _ in self.engine.rates)
                self.display.advance(progress.steps, progress.epochs + 1, samples, *sums.sum(0), rate)  # type: ignore[call-arg]
            self._call([hook for hook in self.hooks if hook.every and progress.steps % hook.every == 0])

    def _call(self, hooks: Sequence[Callback]) -> None:
        """One that fails does not keep the later ones from their turn, which a resumed run would not repeat."""
        errors: list[BaseException] = []
        for hook in hooks:
            try:
                hook(self.trainer)
            except Abandoned:  # the step is booked, so the run can still be saved
                raise KeyboardInterrupt from None
            except (Exception, KeyboardInterrupt) as error:
                errors.append(error)
                if self.replicas.size > 1:  # the job ends unsaved, and a later one might wait for the others
                    break
        if errors:
            raise errors[0]

    def _end_epoch(self) -> None:
        trainer = self.trainer
        scores = self.replicas.gathered(self.scorer.scores())[0]  # a metric need not repeat on each rank
        with uninterrupted():
            if isinstance(trainer._schedule, Plateau) and np.isfinite(scores.get("val_loss", nan)):
                trainer._schedule._observe_epoch(scores["val_loss"], self.progress.epoch_steps)
            end_epoch(trainer, scores)
            self.display.scored(scores)
            self._call([hook for hook in self.hooks if not hook.every])


def reached(progress: Progress, epochs: int | None, steps: int | None) -> str | None:
    """How the run has already reached this target, if it has."""
    for unit, target, done in (("epochs", epochs, progress.epochs), ("steps", steps, progress.steps)):
        if target is not None and done >= target:
            return f"this trainer has already done {done} {unit}; to train further, pass {unit}=trainer.{unit} + n"
    return None


def end_epoch(trainer: Trainer, scores: Mapping[str, float]) -> None:
    """All the history's lists have an entry for each epoch: NaN where it was not measured."""
    progress = trainer._progress
    row = {
        "loss": mean(progress.epoch_loss, progress.epoch_weight) if progress.epoch_steps else nan,
        **scores,
    }
    row |= {"steps": progress.steps, "lr_factor": trainer._log.factor, "skipped": progress.skipped}
    for name in trainer.history | row:
        if name not in trainer.history:
            trainer.history[name] = [nan] * progress.epochs
        trainer.history[name].append(row.get(name, nan))
    progress.next_epoch()
