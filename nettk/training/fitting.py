"""One call of `Trainer.fit`: everything is checked first, and then the epochs run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import nan
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers import NonFiniteError
from solvers.kernels.backend import is_on_gpu
from solvers.options import Whole, checked

from ..data import Column
from ..step import mean
from .callbacks import Callback, EarlyStopping, _Monitor
from .display import Display
from .engine import added
from .feed import ArrayFeed, IterableFeed, Source
from .interrupts import Abandoned, uninterrupted
from .plateau import Plateau

if TYPE_CHECKING:
    from .trainer import Trainer

ATTENTION = 0.1  # seconds for which updates may run on without a look at the bar or Ctrl-C

Metric = Callable[[Any, Any], float]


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

    def __post_init__(self) -> None:
        trainer, net = self.trainer, self.trainer.net
        self.progress, self.engine, self.pace = trainer._progress, trainer._engine, 1
        self.epochs, self.steps = (
            checked("epochs", Whole | None, self.epochs),
            checked("steps", Whole | None, self.steps),
        )
        self.feed, classes = self._feed()
        self.held_out: list[Column] | None = None
        if self.validation is not None:
            if not (isinstance(self.validation, tuple | list) and len(self.validation) in (2, 3)):
                raise TypeError("validation must be (x, y) or (x, y, sample_weight)")
            try:
                self.held_out, classes = net._columns(*self.validation, classes=classes)
            except ValueError as error:
                raise ValueError(f"validation: {error}") from None
        self.scorers = self._scorers()
        given = [self.callbacks] if callable(self.callbacks) else self.callbacks
        self.hooks = [hook if isinstance(hook, Callback) else Callback(hook) for hook in given]
        self._check()
        self.engine.refresh()
        self.total = self._total()
        trainer._schedule, net._classes = trainer._schedule and trainer._schedule._fitted(self.total), classes

    def _feed(self) -> tuple[ArrayFeed | IterableFeed, Any]:
        trainer, net = self.trainer, self.trainer.net
        if self.y is not None:
            columns, classes = net._columns(self.x, self.y, self.sample_weight)
            group = trainer.batch_size * trainer.accumulate
            return ArrayFeed(
                net, columns, checked("shuffle", bool, self.shuffle), trainer.seed, group
            ), classes
        if (
            hasattr(self.x, "shape")
            or is_on_gpu(self.x)
            or not isinstance(self.x, Iterable)
            or self.sample_weight is not None
        ):
            raise TypeError("fit takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight)")
        if not (trainer._iterable and trainer._iterable.batches is self.x):  # else carry on where it stands
            trainer._iterable = IterableFeed(net, self.x)
        return trainer._iterable, net._classes

    def _scorers(self) -> dict[str, Metric]:
        metrics = [self.metrics] if callable(self.metrics) else self.metrics or {}
        if not isinstance(metrics, Mapping):
            metrics = {
                getattr(metric, "__name__", f"metric{k}"): metric for k, metric in enumerate(metrics, 1)
            }
        scorers = checked("metrics", Mapping[str, Callable[..., Any]], metrics)
        if scorers and self.validation is None and self.y is None:
            raise ValueError("with an iterable of batches, metrics need validation=(x, y)")
        if taken := set(scorers) & {"loss", "steps", "lr_factor", "skipped"}:
            raise ValueError(f"the history already has {min(taken)!r}; give the metric another name")
        return {("val_" if self.held_out else "") + name: metric for name, metric in scorers.items()}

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
                f"same size of data and the same shuffle (now {self.feed.length} rows); or call trainer.end_epoch()"
            )
        if progress.augmented and self.augment is None and progress.position + self.trainer._is_resumed:
            raise ValueError(
                "this run used a function that cannot be saved: pass augment= again, or augment=False"
            )
        checked("augment", Callable[..., Any] | None, self.augment or None)
        if isinstance(schedule, Plateau) and schedule.monitor == "val_loss" and not self.held_out:
            raise ValueError("this Plateau watches the validation loss; pass validation=(x, y)")
        names = ["loss", *self.scorers, *["val_loss"] * bool(self.held_out)]
        names += ["val_accuracy"] * bool(self.held_out and self.trainer.net._require_loss()._is_classifier)
        for hook in self.hooks:
            if isinstance(hook, _Monitor):
                hook._require(names)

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

    def _is_over(self) -> str | None:
        """Why no further step is to be taken."""
        progress, schedule = self.progress, self.trainer._schedule
        for unit, target, done in (
            ("epochs", self.epochs, progress.epochs),
            ("steps", self.steps, progress.steps),
        ):
            if target is not None and done >= target:
                return f"this trainer has already done {done} {unit}; to train further, pass {unit}=trainer.{unit} + n"
        if isinstance(schedule, Plateau) and schedule._finished:
            return "its Plateau schedule has reached its floor; to train further, set trainer.schedule"
        if not progress.position and any(hook._is_done(self.trainer) for hook in self.hooks):
            return "it has already stopped early; to train further, give EarlyStopping more patience"
        return None

    def run(self, show: bool) -> None:
        trainer, progress = self.trainer, self.progress
        if (reason := self._is_over()) and not self._is_at_end_of_epoch():
            return warnings.warn(f"fit took no step: {reason}", stacklevel=3)
        length = trainer._schedule._length if trainer._schedule else None
        if length and (self.total or 0) > length and not trainer._factors(length, 1)[0]:
            warnings.warn(
                f"the schedule is 0 from step {length} on, so nothing is learnt there; set trainer.schedule",
                stacklevel=3,
            )
        trainer._saver.claim()
        progress.augmented, trainer._is_stopping, trainer._is_resumed = bool(self.augment), False, False
        self.display = Display(progress.steps, self.total, show)
        try:
            while self._is_at_end_of_epoch() or not (trainer._is_stopping or self._is_over()):
                if self._is_at_end_of_epoch() or not self._advance():
                    self._end_epoch()
                trainer._saver.save_if_due()
            trainer._saver.save()
        except (KeyboardInterrupt, NonFiniteError) as error:
            # A run that has diverged must not take the place of the last good file.
            if getattr(
                error, "is_in_data", isinstance(error, KeyboardInterrupt) and not isinstance(error, Abandoned)
            ):
                with suppress(NonFiniteError):
                    trainer._saver.save()
            raise
        finally:
            self.display.close()
            trainer._saver.release()

    def _is_at_end_of_epoch(self) -> bool:
        return self.progress.position == self.feed.length and self.progress.position > 0

    def _advance(self) -> bool:
        """Take some updates. False if the epoch had no more batches."""
        trainer, progress, feed = self.trainer, self.progress, self.feed
        self.engine.refresh()
        group, before = trainer.batch_size * trainer.accumulate, progress.steps
        can_replay = not (self.augment or progress.pending or trainer.solvers._whole_net)
        if isinstance(feed, ArrayFeed) and can_replay:
            count, start = (
                min(feed.seek(progress.epochs, progress.position)[1] // group, self._horizon()),
                monotonic(),
            )
            if count:
                with uninterrupted():
                    sums = self.engine.replay(feed, count)
                    self._account(sums, len(sums) * group, len(sums) * group, before)
                self.pace = max(1, min(4 * self.pace, int(ATTENTION * count / (monotonic() - start))))
                if len(sums):
                    return True
        wanted = max(1, trainer.accumulate - progress.pending)
        sources, distance = feed.sources(progress.epochs, progress.position, trainer.batch_size, wanted)
        if self.augment:
            sources = [self._augmented(source, progress.drawn + k) for k, source in enumerate(sources)]
        if sources:
            with uninterrupted():
                done = self.engine.update(sources)
                self._account(
                    np.zeros((0, 2)) if done is None else done, distance, sum(x.size for x in sources), before
                )
        return bool(sources)

    def _horizon(self) -> int:
        steps, periods = (
            self.progress.steps,
            [self.trainer.checkpoint_every, *(hook.every for hook in self.hooks)],
        )
        limits = [period - steps % period for period in periods if period]
        return min(
            self.pace, self.engine.horizon(), *limits, *([] if self.steps is None else [self.steps - steps])
        )

    def _augmented(self, source: Source, number: int) -> Source:
        batch, _ = self.engine.step.gradients(source.size, source.columns)
        source.fill(batch)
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

    def _account(self, sums: np.ndarray, distance: int, samples: int, before: int) -> None:
        progress, trainer = self.progress, self.trainer
        progress.position, progress.signature = progress.position + distance, self.feed.signature
        progress.epoch_steps += len(sums)
        progress.epoch_loss, progress.epoch_weight = added(sums, progress.epoch_loss, progress.epoch_weight)
        if progress.steps > before:
            if self.display.is_on:
                rate = trainer._log.factor * max(lr for lr, _ in self.engine.rates)
                self.display.advance(progress.steps, progress.epochs + 1, samples, *sums.sum(0), rate)  # type: ignore[call-arg]
            for hook in self.hooks:
                if hook.every and progress.steps % hook.every == 0:
                    hook(trainer)

    def _end_epoch(self) -> None:
        trainer, net = self.trainer, self.trainer.net
        scores = (
            {f"val_{name}": value for name, value in net._scores(self.held_out).items()}
            if self.held_out
            else {}
        )
        if self.scorers:
            x, y = self.validation[:2] if self.held_out else (self.x, self.y)
            predicted = net.predict(x)
            truth = (
                np.reshape(y, predicted.shape) if np.size(y) == predicted.size else y
            )  # never to be broadcast
            scores |= {
                name: float(metric(np.asarray(truth), predicted)) for name, metric in self.scorers.items()
            }
        with uninterrupted():
            if isinstance(trainer._schedule, Plateau) and np.isfinite(scores.get("val_loss", nan)):
                trainer._schedule._observe_epoch(scores["val_loss"], self.progress.epoch_steps)
            end_epoch(trainer, scores)
            self.display.scored(scores)
            for hook in self.hooks:
                if not hook.every:
                    hook(trainer)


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
