"""Moves a run through an epoch's batches, by replaying many updates at a time wherever it can."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter  # Windows' other clocks may not tick during a step
from typing import Any

import numpy as np

from ..data.batch import Batch, BatchShape, Source
from ..data.columns import LENGTHS, WEIGHTS, X, Y
from ..data.feed import ArrayFeed
from ..data.loaders import IterableFeed
from ..model.model import as_given
from ..model.samples import labelled
from .engine import Engine
from .state import Outcome, Stride

ATTENTION = 0.1  # seconds for which updates may run on without a look at the bar or Ctrl-C

Feed = ArrayFeed | IterableFeed
Then = Callable[[Outcome, int], object] | None  # given what was booked, and its number of samples


class Loop:
    def __init__(self, engine: Engine, augment: Callable[..., Any] | None = None) -> None:
        self.engine, self.run, self.augment = engine, engine.run, augment

    def running(self) -> AbstractContextManager[None]:
        """The context of all calls of `advance`."""
        return nullcontext()

    def is_at_end_of_epoch(self, feed: Feed) -> bool:
        return self.run.progress.position == feed.length and self.run.progress.position > 0

    def advance(self, feed: Feed, most: int, then: Then, period: int = sys.maxsize) -> bool:
        """Take and book up to `most` updates. False if the epoch had no more batches.

        They are booked, and `then` is called, at least at each step that is a multiple of `period`.
        """
        engine, progress, began = self.engine, self.run.progress, perf_counter()
        engine.refresh()
        first, most = progress.steps, min(most, engine.pace)
        if not self._may_run_on():
            most = min(most, period - first % period)
        can_replay = isinstance(feed, ArrayFeed) and engine.can_replay and not self.augment
        if not (can_replay and self._replay(feed, most, then, period)):  # type: ignore[arg-type]
            for _ in range(most if self._may_run_on() and not can_replay else 1):
                steps = progress.steps
                if not self._update(feed, progress.position, then):
                    return False
                if not self._is_undisturbed(steps + 1) or progress.position == feed.length:
                    break
        rate = (progress.steps - first) / (perf_counter() - began)
        engine.pace = max(1, min(4 * engine.pace, int(ATTENTION * rate)))
        return True

    def _may_run_on(self) -> bool:
        """Whether it may go on after a callback without returning. Replicas must first agree not to stop."""
        return self.engine.processes.size == 1

    def _is_undisturbed(self, steps: int) -> bool:
        """Whether the updates up to this step were taken, and no callback has changed or ended anything."""
        run = self.run
        return (
            run.progress.steps == steps
            and run.progress.position > 0
            and not (run.is_stopping or run.progress.pending)
            and self.engine.is_fresh
        )

    def _replay(self, feed: ArrayFeed, most: int, then: Then, period: int) -> bool:
        """False if no update could be taken so."""
        engine, run, progress = self.engine, self.run, self.run.progress
        start, ready = feed.seek(run.model.backend, progress.epochs, progress.position)
        most = min(most, ready // run.options.update_size, engine.horizon())
        shape, count = feed.alike(start, run.options.batch_size, run.options.accumulate, most)
        if not count:
            return False
        end, take = progress.steps + count, self.taker(feed, start, shape)
        while True:
            goal = min(end, progress.steps + period - progress.steps % period)
            self.book(feed, partial(take, goal - progress.steps), then)
            if error := engine.error:
                engine.error = None
                raise error
            if goal == end or not self._is_undisturbed(goal):
                return progress.steps != end - count

    def taker(self, feed: ArrayFeed, start: int, shape: BatchShape) -> Callable[[int], Outcome]:
        """A function that takes so many updates from the feed, going on from `start`."""
        engine = self.engine
        program = engine.replayer(engine.step, feed, start, shape)
        return partial(engine.replay, program, engine.processes.share(shape.size).start)

    def book(self, feed: ArrayFeed, take: Callable[[], Outcome], then: Then) -> None:
        size = self.run.options.update_size
        report = (lambda done: then(done, len(done.totals) * size)) if then else None
        self.run.book(take, Stride(None, feed.signature), report)

    def _update(self, feed: Feed, position: int, then: Then) -> bool:
        options, progress = self.run.options, self.run.progress
        wanted = max(1, options.accumulate - progress.pending)
        sources, distance = feed.sources(
            self.run.model.backend, progress.epochs, position, options.batch_size, wanted
        )
        if self.engine.processes.size > 1 and not isinstance(feed, ArrayFeed):
            self.engine.processes.require_same(
                lambda: {"the size of the batches": [x.shape.size for x in sources]}
            )
        if self.augment:
            sources = [
                self._augmented(self.augment, source, progress.drawn + k) for k, source in enumerate(sources)
            ]
        if sources:
            samples = sources[0].shape.size if len(sources) == 1 else sum(x.shape.size for x in sources)
            take = partial(self.engine.update, sources)
            report = (lambda done: then(done, samples)) if then else None
            self.run.book(take, Stride(distance, feed.signature), report)
        return bool(sources)

    def _augmented(self, augment: Callable[..., Any], source: Source, number: int) -> Source:
        if any(field.capacity for field in source.shape.fields) or source.shape.has(LENGTHS):
            raise ValueError(
                "augment takes dense batches; change sparse or ragged ones in the iterable itself"
            )
        step = self.engine.step
        batch = step.plans.get_or_make(
            ("augment", source.shape), lambda: Batch(step.backend, source.shape), source.shape.bytes
        )
        source.fill(batch, 0)
        arrays = {
            x.role: step.backend.read(array)
            for x, array in zip(batch.shape.fields, batch.arrays, strict=True)
        }
        x, y, weights = (
            as_given({role.name: np.array(x) for role, x in arrays.items() if role.kind == kind})
            if source.shape.has(kind)
            else None
            for kind in (X, Y, WEIGHTS)
        )
        result = augment(x, y, np.random.default_rng([self.run.options.seed, number]))
        if result is None:
            raise TypeError("augment(x, y, rng) must return x, or (x, y)")
        x, y, weights = [*(result if isinstance(result, tuple) else (result, y)), weights][:3]
        try:
            return Source.of(labelled(self.run.model, x, y, weights).columns)
        except ValueError as error:
            raise ValueError(f"the result of augment: {error}") from None
