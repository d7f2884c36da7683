"""One call of `Trainer.fit`: everything is checked first, and then the epochs run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import isfinite, nan
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers import NonFiniteError
from solvers.kernels.backend import is_on_gpu, to_host
from solvers.options import Count, Whole, checked

from ..batch import Batch
from ..sparse import SparseColumn, is_sparse
from ..step import mean
from . import resuming
from .callbacks import Callback, EarlyStopping, KeepBest, _Monitor
from .display import Display
from .engine import Divergence, added
from .feed import ArrayFeed, IterableFeed, Source
from .hogwild import Hogwild
from .interrupts import Abandoned, uninterrupted
from .plateau import Plateau
from .replicas import checksum
from .scoring import Metric, Scorer

if TYPE_CHECKING:
    from .trainer import Trainer

ATTENTION = 0.1  # seconds for which updates may run on without a look at the bar or Ctrl-C


@dataclass
class Fit:
    trainer: Trainer
    x: Any
    y: Any
    epochs: int | None
    steps: int | None
    validation: Any
    sample_weight: Any
    metrics: Mapping[str, Metric] | Sequence[Metric] | None
    shuffle: bool
    callbacks: Any
    augment: Any
    hogwild: int | None

    def __post_init__(self) -> None:
        trainer, net = self.trainer, self.trainer.net
        self.progress, self.engine = trainer._progress, trainer._engine
        self.replicas = trainer._replicas
        self.epochs = checked("epochs", Whole | None, self.epochs)
        self.steps = checked("steps", Whole | None, self.steps)
        self._read_data()
        given = [self.callbacks] if callable(self.callbacks) else self.callbacks or ()
        self.hooks = [hook if isinstance(hook, Callback) else Callback(hook) for hook in given]
        self.replicas.require_same(self._description)
        self._check()
        self.engine.refresh()
        threads = checked("hogwild", Count | None, self.hogwild) or 1
        self.team = Hogwild(trainer, threads, self.feed, self.augment) if threads > 1 else None
        self.total = self._total()
        trainer._schedule = trainer._schedule and trainer._schedule._fitted(self.total)
        net._classes = self.scorer.classes

    def _read_data(self) -> None:
        net = self.trainer.net
        self.feed, classes = self._feed()
        self.scorer = Scorer(net, (self.x, self.y), self.validation, self.metrics, classes)
        self.checked_for = net._wiring, net.loss

    def _description(self) -> dict[str, object]:
        """All that replicas must have in common."""
        found = resuming.state_of(self.trainer) | {"the size of the data": self.feed.length}
        found |= {name: getattr(self, name) for name in ("epochs", "steps", "shuffle")}
        found["the size of the validation data"] = (
            len(self.scorer.held_out[0]) if self.scorer.held_out else None
        )
        found["the callbacks' periods"] = sorted({hook.every for hook in self.hooks if hook.every})
        if isinstance(self.feed, ArrayFeed):
            heads = [column.read(0, 1) for column in self.feed.columns]
            found["the first sample's checksum"] = checksum(
                *(
                    to_host(x.data if isinstance(column, SparseColumn) else x)
                    for column, x in zip(self.feed.columns, heads, strict=True)
                )
            )
        return found

    def _feed(self) -> tuple[ArrayFeed | IterableFeed, Any]:
        trainer, net = self.trainer, self.trainer.net
        if self.y is not None:
            columns, classes = net._columns(self.x, self.y, self.sample_weight)
            group = trainer.batch_size * trainer.accumulate
            shuffle = checked("shuffle", bool, self.shuffle)
            return ArrayFeed(net, columns, shuffle, trainer.seed, group, trainer._spare_feed), classes
        if (
            hasattr(self.x, "shape")
            or is_on_gpu(self.x)
            or not isinstance(self.x, Iterable)
            or self.sample_weight is not None
        ):
            raise TypeError("fit takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight)")
        if not (trainer._iterable and trainer._iterable.batches is self.x):  # else carry on where it stands
            trainer._iterable = IterableFeed(net, self.x)
            if self.progress.position and isinstance(self.x, Iterator) and not trainer._is_resumed:
                self.engine.warn(
                    f"the epoch under way has had {self.progress.position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first",
                    UserWarning,
                    6,
                )
        return trainer._iterable, net._classes

    def _check(self) -> None:
        progress, schedule = self.progress, self.trainer._schedule
        can_end = isinstance(schedule, Plateau) or any(isinstance(hook, EarlyStopping) for hook in self.hooks)
        if self.epochs is None and self.steps is None and not can_end:
            raise ValueError(
                "say how long to train: give epochs= or steps=, a Plateau schedule, or EarlyStopping"
            )
        if progress.position and progress.signature != self.feed.signature:
            raise ValueError(
                f"the run stopped inside an epoch over {progress.signature[0]} rows, and must finish it with the "
                f"same size of data (now {self.feed.length}), shuffle and seed; or call trainer.end_epoch()"
            )
        if progress.augmented and self.augment is None and (progress.position or self.trainer._is_resumed):
            raise ValueError(
                "this run used a function that cannot be saved: pass augment= again, or augment=False"
            )
        checked("augment", Callable[..., Any] | None, self.augment or None)
        if self.augment and is_sparse(self.x):
            raise ValueError("augment takes dense batches; for sparse ones, give fit an iterable of batches")
        if isinstance(schedule, Plateau) and schedule.monitor == "val_loss" and not self.scorer.held_out:
            raise ValueError("this Plateau watches the validation loss; pass validation=(x, y)")
        for hook in self.hooks:
            if isinstance(hook, _Monitor):
                hook._require(self.trainer, ["loss", *self.scorer.names])

    def _total(self) -> int | None:
        """The step at which this fit will end, if that can be known."""
        ends = [] if self.steps is None else [self.steps]
        if self.epochs is not None and self.feed.length is not None:
            group = self.trainer.accumulate * (
                self.trainer.batch_size if isinstance(self.feed, ArrayFeed) else 1
            )
            this, whole = (-(-(self.feed.length - done) // group) for done in (self.progress.position, 0))
            ends.append(self.progress.steps + this + (self.epochs - self.progress.epochs - 1) * whole)
        return max(0, min(ends)) if ends else None

    def _has_reached_target(self) -> str | None:
        for unit in ("epochs", "steps"):
            if (target := getattr(self, unit)) is not None and getattr(self.progress, unit) >= target:
                return unit
        return None

    def _is_over(self) -> str | None:
        """Why no further step is to be taken."""
        progress, schedule = self.progress, self.trainer._schedule
        if unit := self._has_reached_target():
            done = f"this trainer has already done {getattr(progress, unit)} {unit}"
            return f"{done}; to train further, pass {unit}=trainer.{unit} + n"
        if isinstance(schedule, Plateau) and schedule._finished:
            return "its Plateau schedule has reached its floor; to train further, set trainer.schedule"
        if not progress.position and any(hook._is_done(self.trainer) for hook in self.hooks):
            return "it has already stopped early; to train further, give EarlyStopping more patience"
        return None

    def run(self, show: bool) -> None:
        trainer, progress = self.trainer, self.progress
        if (reason := self._is_over()) and not self._is_at_end_of_epoch():
            return self.engine.warn(f"fit took no step: {reason}", UserWarning, 3)
        length = trainer._schedule._length if trainer._schedule else None
        if length and (self.total or 0) > length and not trainer._factors(length, 1)[0]:
            self.engine.warn(
                f"the schedule is 0 from step {length} on, so nothing is learnt there; "
                "set trainer.schedule, whose steps count from the run's start",
                UserWarning,
                3,
            )
        trainer._saver.claim()
        progress.augmented, trainer._is_stopping, trainer._is_resumed = bool(self.augment), False, False
        self.display = Display(progress.steps, self.total, show and not self.replicas.rank)
        if self.replicas.rank:
            self.hooks = [hook for hook in self.hooks if not isinstance(hook, KeepBest)]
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
        if self.display.is_on and not self._has_reached_target():
            print(
                f"nettk: ended early, at step {progress.steps}, after {progress.epochs} epochs",
                file=sys.stderr,
            )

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
        if self.checked_for != (self.trainer.net._wiring, self.trainer.net.loss):  # by a callback
            self._read_data()
            self.trainer.net._classes = self.scorer.classes
        self.engine.refresh()
        can_replay = not (self.augment or self.progress.pending or self.trainer.solvers._whole_net)
        if isinstance(self.feed, ArrayFeed) and can_replay and self._replay(self.feed):
            return True
        return self._update(self.progress.position)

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
        try:
            for hook in hooks:
                hook(self.trainer)
        except Abandoned:  # the step is booked, so the run can still be saved
            raise KeyboardInterrupt from None

    def _end_epoch(self) -> None:
        trainer = self.trainer
        scores = self.replicas.gathered(self.scorer.scores())[0]  # a metric need not repeat on each rank
        with uninterrupted():
            if isinstance(trainer._schedule, Plateau) and np.isfinite(scores.get("val_loss", nan)):
                trainer._schedule._observe_epoch(scores["val_loss"], self.progress.epoch_steps)
            end_epoch(trainer, scores)
            self.display.scored(scores)
            self._call([hook for hook in self.hooks if not hook.every])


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
