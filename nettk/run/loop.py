"""Moves a run through an epoch's batches, by replaying many updates at a time wherever it can."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter  # Windows' other clocks may not tick during a step
from typing import Any, NamedTuple

from ..data.batch import BatchShape, Source
from ..data.feed import ArrayFeed
from ..data.iterable_feed import IterableFeed
from ..interrupts import Uninterrupted
from .augment import augmented
from .engine import ATTENTION, Engine
from .outcome import Outcome, Show, Stride

Feed = ArrayFeed | IterableFeed
Drawn = tuple[list[Source], int]  # the batches of one update, and how far they move the epoch on


class Watch(NamedTuple):
    """Who follows the updates."""

    show: Show | None = None
    call_back: Callable[[], object] | None = None  # after some updates, and always at a multiple of `period`
    period: int = sys.maxsize

    def after(self, samples: int, outcome: Outcome) -> None:
        if len(outcome.totals):
            if self.show:
                self.show(outcome, samples)
            if self.call_back:
                self.call_back()


class Loop:
    """Takes a fit's batches from its feed, has the engine train on them, and has the run book the updates."""

    def __init__(
        self, engine: Engine, augment: Callable[..., Any] | None = None, is_streamed: bool = False
    ) -> None:
        """If it `is_streamed`, the trainer's choice follows what the batches show."""
        self.engine, self.run, self.augment, self.is_streamed = engine, engine.run, augment, is_streamed

    def running(self) -> AbstractContextManager[None]:
        """The context of all calls of `advance`."""
        return nullcontext()

    def is_at_end_of_epoch(self, feed: Feed) -> bool:
        return self.run.progress.position == feed.length and self.run.progress.position > 0

    def advance(self, feed: Feed, most: int, watch: Watch) -> bool:
        """Take and book up to `most` updates. False if the epoch had no more batches."""
        engine, progress, period, began = self.engine, self.run.progress, watch.period, perf_counter()
        engine.refresh()
        first, most = progress.steps, min(most, engine.pace)
        if not self._may_run_on():
            most = min(most, period - first % period)
        can_replay = isinstance(feed, ArrayFeed) and engine.can_replay and not self.augment
        if not (can_replay and self._replay(feed, most, watch)):  # type: ignore[arg-type]
            end = first + (most if self._may_run_on() and not can_replay else 1)
            drawn = self._draw(feed, progress.position)
            while True:
                steps = progress.steps + 1
                if not self._take(feed, drawn, watch):
                    return False
                if steps >= end or not self._is_undisturbed(steps) or progress.position == feed.length:
                    break
                drawn = self._run_up_tab(feed, min(end - steps, period - steps % period), watch)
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
            and self.engine.planner.is_fresh
        )

    def _replay(self, feed: ArrayFeed, most: int, watch: Watch) -> bool:
        """False if no update could be taken so."""
        engine, run, progress = self.engine, self.run, self.run.progress
        start, ready = feed.seek(run.model.backend, progress.epochs, progress.position)
        most = min(most, ready // run.options.update_size, engine.horizon())
        shape, count = feed.alike(start, run.options.batch_size, run.options.accumulate, most)
        if not count:
            return False
        first, end, take = progress.steps, progress.steps + count, self.taker(feed, start, shape)
        size, period = run.options.update_size, watch.period
        with Uninterrupted() as signals:  # once for all the callbacks, since it costs as much as a small step
            while True:
                goal = min(end, progress.steps + period - progress.steps % period)
                self.book(feed, partial(take, goal - progress.steps), watch)
                if error := engine.error:
                    engine.error = None
                    raise error
                if goal + period < end and self._is_undisturbed(goal):
                    cursor = start + (goal - first) * size
                    goal += self._replay_on_tab(feed, cursor, shape, end - goal, watch, signals)
                    if self._is_undisturbed(goal):  # a bad batch there has moved the feed's cursor on
                        take = self.taker(feed, start + (goal - first) * size, shape)
                if goal == end or not (self._is_undisturbed(goal) and signals.can_wait):
                    return progress.steps != first

    def _replay_on_tab(
        self, feed: ArrayFeed, start: int, shape: BatchShape, due: int, watch: Watch, signals: Uninterrupted
    ) -> int:
        """Take and book whole periods of updates, fewer than `due`, with a callback after each. Returns how many."""
        engine, run, taken = self.engine, self.run, 0
        engine.open_tab(due, stride := Stride(run.options.update_size, feed.signature), watch.show)
        if run.tab and watch.call_back:
            program = engine.replayer(engine.step, feed, start, shape)
            try:
                while signals.can_wait and not run.is_stopping:
                    if not engine.replay_on_tab(program, watch.period, stride, watch.call_back):
                        break
                    taken += watch.period
            finally:
                run.settle()
        return taken

    def taker(self, feed: ArrayFeed, start: int, shape: BatchShape) -> Callable[[int], Outcome]:
        """A function that takes so many updates from the feed, going on from `start`."""
        engine = self.engine
        program = engine.replayer(engine.step, feed, start, shape)
        return partial(engine.replay, program, engine.processes.share(shape.size).start)

    def book(self, feed: ArrayFeed, take: Callable[[], Outcome], watch: Watch) -> None:
        size = self.run.options.update_size
        self.run.book(take, Stride(None, feed.signature), lambda x: watch.after(len(x.totals) * size, x))

    def _draw(self, feed: Feed, position: int) -> Drawn:
        options, progress = self.run.options, self.run.progress
        wanted = max(1, options.accumulate - progress.pending)
        return feed.sources(self.run.model.backend, progress.epochs, position, options.batch_size, wanted)

    def _run_up_tab(self, feed: Feed, due: int, watch: Watch) -> Drawn:
        """Take and book fewer than `due` updates from an iterable, on a tab. Returns the batch after them."""
        engine, run = self.engine, self.run
        position, stride = run.progress.position, Stride(1, feed.signature)
        if isinstance(feed, IterableFeed) and engine.can_update_on_tab and not self.augment:
            engine.open_tab(min(due, (feed.length or sys.maxsize) - position), stride, watch.show)
        try:
            while (drawn := self._draw(feed, position))[0] and not run.is_stopping:
                if engine.update_on_tab(drawn[0][0], stride) is None:
                    break
                position += 1
        finally:
            run.settle()
        return drawn

    def _take(self, feed: Feed, drawn: Drawn, watch: Watch) -> bool:
        """Take and book one update. False if there were no batches."""
        (sources, distance), progress = drawn, self.run.progress
        if self.engine.processes.size > 1 and feed.is_streamed:
            self.engine.processes.require_same(
                lambda: {"the size of the batches": [x.shape.size for x in sources]}
            )
        if streamed := sources if self.is_streamed else []:
            self.run.steering.follow_loader(streamed[0].shape.size)
            self.engine.refresh()
        if self.augment:
            sources = [
                augmented(self.engine, self.augment, source, progress.drawn + k)
                for k, source in enumerate(sources)
            ]
        if sources:
            samples = sources[0].shape.size if len(sources) == 1 else sum(x.shape.size for x in sources)
            take = partial(self.engine.with_census, partial(self.engine.update, sources), streamed)
            self.run.book(take, Stride(distance, feed.signature), partial(watch.after, samples))
        return bool(sources)
