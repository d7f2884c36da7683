"""Threads that update shared parameters without locks. Niu, Recht, Ré and Wright, 2011."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..data.batch import BatchShape
from ..data.feed import ArrayFeed
from ..data.per_class import PerClassFeed
from ..data.ragged import RaggedFeed
from ..run.engine import Engine
from ..run.loop import Feed, Loop, Watch
from ..run.outcome import Outcome, rates_at
from ..runtime.step import Counters, PlannedStep


class Hogwild(Loop):
    """Each thread replays a planned step of its own, with its own batch, gradients and counters.

    They work in rounds. Between two, all are at rest, and that is when callbacks run and files are written.
    """

    def __init__(self, engine: Engine, threads: int, feed: Feed, augment: Any) -> None:
        super().__init__(engine)
        self.threads, self._steps, self._left_out = threads, list[PlannedStep](), list[int]()
        self._errors: list[Exception] = []  # from a user's layer, held until the round's updates are booked
        if engine.processes.has_communicator:
            _refuse("comm", "replicas must all take the same steps")
        if augment or type(feed) is not ArrayFeed:
            kinds = {PerClassFeed: "per_class", RaggedFeed: "sequences of unequal lengths"}
            what = kinds.get(type(feed), "augment or an iterable of batches")
            _refuse(what, "Python would make the batches on one thread")
        self._check_run()

    def _check_run(self) -> None:
        model = self.run.model
        if self.run.solvers.whole_net:
            _refuse("LBFGS", "its line search needs the parameters to stand still")
        if model.backend.name.startswith("cuda"):
            _refuse("a GPU", 'its threads are the processor\'s. Use net.to("cpu")')
        for path in (path for path, layer in model.layers.items() if layer.buffers and not layer.frozen):
            why = "threads would overwrite each other's running statistics. Freeze it, or use LayerNorm"
            _refuse(f"the batch norm {path!r}", why)

    def _team(self) -> list[PlannedStep]:
        """A step for each thread. It is checked before each round, since a callback may have changed the net."""
        first = self.engine.step
        if self._steps and self._steps[0] is first and self._steps[-1].update is first.update:
            return self._steps
        self._check_run()
        self._steps = [first, *(replace(first, is_private=True) for _ in range(self.threads - 1))]
        return self._steps

    @contextmanager
    def running(self) -> Iterator[None]:
        """Kernels are not shared out meanwhile, as their pool would compete for the same cores."""
        from solvers.compiler.cpu import pool

        before = pool.chosen_threads()
        pool.set_threads(1)
        try:
            with ThreadPoolExecutor(self.threads - 1, "nettk-hogwild") as self._executor:
                yield
        finally:
            pool.set_threads(before)

    def advance(self, feed: Feed, most: int, watch: Watch) -> bool:
        """A round ends at a log point, since figures can be read only while all threads are at rest."""
        return super().advance(feed, min(most, self.engine.to_log_point), watch)

    def _may_run_on(self) -> bool:
        return False

    def taker(self, feed: ArrayFeed, start: int, shape: BatchShape) -> Callable[[int], Outcome]:
        return partial(self._take_round, feed, start, shape)

    def book(self, feed: ArrayFeed, take: Callable[[], Outcome], watch: Watch) -> None:
        """A thread that meets a failure leaves the rest of its share, which is then taken one by one."""
        position, size = self.run.progress.position, self.run.options.update_size
        with self.run.operation():
            super().book(feed, take, watch)
            for number in self._left_out:
                self._take(feed, self._draw(feed, position + number * size), watch)
            if self._errors:
                raise self._errors[0]

    def _take_round(self, feed: ArrayFeed, start: int, shape: BatchShape, count: int) -> Outcome:
        options, drawn, steps = self.run.options, self.run.progress.drawn, self._team()[:count]
        factors = self.run.factors(count)[:, : steps[0].factors.shape[1]]
        shares = np.array_split(np.arange(count), len(steps))
        programs = []
        for k, (step, share) in enumerate(zip(steps, shares, strict=True)):
            first = int(share[0])
            programs.append(self.engine.replayer(step, feed, start + first * options.update_size, shape))
            step.factors[: len(share)] = factors[k :: len(steps)]
            step.set_counters(Counters(drawn=drawn + first * options.accumulate))
        assert steps[0].update
        counts = [(array, int(array)) for array in steps[0].update.step_counts]

        helpers = [
            self._executor.submit(run, len(x)) for run, x in zip(programs[1:], shares[1:], strict=True)
        ]
        waits: list[Callable[[], None]] = [partial(programs[0], len(shares[0])), *(x.result for x in helpers)]
        self._errors = []
        for wait in waits:
            try:
                wait()
            except Exception as error:
                self._errors.append(error)

        done = [step.get_counters().done for step in steps]
        for array, before in counts:  # threads that count at the same moment lose a step
            array[...] = before + sum(done)
        turns = np.concatenate([np.arange(n) for n in done]).argsort(kind="stable")
        sums = np.concatenate([step.losses[:n] for step, n in zip(steps, done, strict=True)])[turns]
        self._left_out = [
            number for share, n in zip(shares, done, strict=True) for number in share[n:].tolist()
        ]
        witness = steps[int(np.argmax(done))]
        rates = rates_at(self.engine.planner.rates, witness.lanes, factors[sum(done) - 1].tolist())
        return Outcome(sums, count * options.accumulate, witness, witness.model.loss_weights.data, *rates)


def _refuse(what: str, why: str) -> None:
    raise ValueError(f"hogwild does not combine with {what}: {why}; or leave out hogwild")
