"""Moves a run through an epoch's batches, by replaying many updates at a time wherever it can."""

from collections.abc import Callable, Sequence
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
Then = Callable[[Outcome, int], object]  # given what was booked, and its number of samples


class Loop:
    def __init__(self, engine: Engine, augment: Callable[..., Any] | None = None) -> None:
        self.engine, self.run, self.augment = engine, engine.run, augment

    def running(self) -> AbstractContextManager[None]:
        """The context of all calls of `advance`."""
        return nullcontext()

    def is_at_end_of_epoch(self, feed: Feed) -> bool:
        return self.run.progress.position == feed.length and self.run.progress.position > 0

    def advance(self, feed: Feed, most: int, then: Then) -> bool:
        """Take and book up to `most` updates. False if the epoch had no more batches."""
        self.engine.refresh()
        can_replay = isinstance(feed, ArrayFeed) and self.engine.can_replay and not self.augment
        if can_replay and self._replay(feed, most, then):  # type: ignore[arg-type]
            return True
        return self._update(feed, self.run.progress.position, then)

    def _replay(self, feed: ArrayFeed, most: int, then: Then) -> bool:
        """False if no update could be taken so."""
        engine, options, progress, began = self.engine, self.run.options, self.run.progress, perf_counter()
        position, size = progress.position, options.update_size
        start, ready = feed.seek(self.run.model.backend, progress.epochs, position)
        most = min(most, ready // size, engine.horizon())
        shape, count = feed.alike(start, options.batch_size, options.accumulate, most)
        if not count:
            return False
        with self.run.operation():
            take = partial(self.take_many, feed, start, shape, count)
            self.run.book(
                take, Stride(None, feed.signature), lambda done: then(done, len(done.totals) * size)
            )
            for number in self.left_out():
                self._update(feed, position + number * size, then)
            if error := engine.error:
                engine.error = None
                raise error
        engine.pace = max(1, min(4 * engine.pace, int(ATTENTION * count / (perf_counter() - began))))
        return progress.position > position

    def take_many(self, feed: ArrayFeed, start: int, shape: BatchShape, count: int) -> Outcome:
        return self.engine.replay(feed, start, shape, count)

    def left_out(self) -> Sequence[int]:
        """The numbers of any updates that `take_many` went past without taking."""
        return ()

    def _update(self, feed: Feed, position: int, then: Then) -> bool:
        options, progress = self.run.options, self.run.progress
        wanted = max(1, options.accumulate - progress.pending)
        sources, distance = feed.sources(
            self.run.model.backend, progress.epochs, position, options.batch_size, wanted
        )
        if not isinstance(feed, ArrayFeed):
            self.engine.processes.require_same(
                lambda: {"the size of the batches": [x.shape.size for x in sources]}
            )
        if self.augment:
            sources = [
                self._augmented(self.augment, source, progress.drawn + k) for k, source in enumerate(sources)
            ]
        if sources:
            samples = sum(source.shape.size for source in sources)
            take = partial(self.engine.update, sources)
            self.run.book(take, Stride(distance, feed.signature), lambda done: then(done, samples))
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
