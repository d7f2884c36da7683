"""Threads that update shared parameters without locks. Niu, Recht, Ré and Wright, 2011."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..batch import Recent
from ..data import Capacity
from ..step import Counters, Step
from .feed import ArrayFeed
from .replicas import Replicas

if TYPE_CHECKING:
    from .trainer import Trainer


class Hogwild:
    """Each thread replays a Step of its own, with its own batch, gradients and counters.

    They work in rounds. Between two, all are at rest, and that is when callbacks run and files are written.
    """

    def __init__(self, trainer: Trainer, threads: int, feed: Any, augment: Any) -> None:
        self.trainer, self.engine, self.threads, self._steps = trainer, trainer._engine, threads, list[Step]()
        if isinstance(trainer._replicas, Replicas):
            _refuse("comm", "replicas must all take the same steps")
        if augment or not isinstance(feed, ArrayFeed):
            _refuse("augment or an iterable of batches", "Python would make the batches on one thread")
        self._team()

    def _team(self) -> list[Step]:
        """Checked before each round, since a callback may have changed the net."""
        first = self.engine.step
        if self._steps and self._steps[0] is first and self._steps[-1].update is first.update:
            return self._steps
        if first.update is None:
            _refuse("LBFGS", "its line search needs the parameters to stand still")
        if first.backend.name.startswith("cuda"):
            _refuse("a GPU", 'its threads are the processor\'s. Use net.to("cpu")')
        for path, layer in first.net._wiring.layers.items():
            if layer._buffers and not layer.frozen:
                _refuse(
                    f"the batch norm {path!r}",
                    "threads would overwrite each other's running statistics. Freeze it, or use LayerNorm",
                )
        others = [replace(first, plans=Recent(), owns_gradients=True) for _ in range(self.threads - 1)]
        self._steps = [first, *others]
        return self._steps

    @contextmanager
    def running(self) -> Iterator[None]:
        """Kernels are not shared out meanwhile, as their pool would compete for the same cores."""
        from solvers.kernels.cpu import pool

        before = pool._wanted
        pool.set_threads(1)
        try:
            with ThreadPoolExecutor(self.threads - 1, "nettk-hogwild") as self._executor:
                yield
        finally:
            pool.set_threads(before)

    def replay(
        self, feed: ArrayFeed, start: int, capacity: Capacity | None, count: int
    ) -> tuple[np.ndarray, list[int]]:
        """As `Engine.replay`. Also returns the numbers of the updates left out by threads that met a failure."""
        trainer, progress, steps = self.trainer, self.trainer._progress, self._team()[:count]
        group, factors = trainer.batch_size * trainer.accumulate, trainer._factors(progress.steps, count)
        shares = np.array_split(np.arange(count), len(steps))
        programs = []
        for k, (step, share) in enumerate(zip(steps, shares, strict=True)):
            first = int(share[0])
            programs.append(self.engine.replayer(step, feed, start + first * group, capacity))
            step.factors[: len(share)] = factors[k :: len(steps)]
            step.set_counters(Counters(drawn=progress.drawn + first * trainer.accumulate))
        assert steps[0].update
        counts = [(array, int(array)) for array in steps[0].update.step_counts]

        helpers = [
            self._executor.submit(run, len(x)) for run, x in zip(programs[1:], shares[1:], strict=True)
        ]
        programs[0](len(shares[0]))
        for helper in helpers:
            helper.result()

        done = [step.get_counters().done for step in steps]
        for array, before in counts:  # threads that count at the same moment lose a step
            array[...] = before + sum(done)
        progress.drawn += count * trainer.accumulate
        turns = np.concatenate([np.arange(n) for n in done]).argsort(kind="stable")
        sums = np.concatenate([step.losses[:n] for step, n in zip(steps, done, strict=True)])[turns]
        left_out = [number for share, n in zip(shares, done, strict=True) for number in share[n:].tolist()]
        witness = steps[int(np.argmax(done))]
        return self.engine.account(factors[: sum(done)], witness, sums), left_out


def _refuse(what: str, why: str) -> None:
    raise ValueError(f"hogwild does not combine with {what}: {why}; or leave out hogwild")
