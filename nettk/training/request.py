"""The arguments of one call of `Trainer.fit`, and the feed that they make."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from solvers.checks import checked

from ..data.feed import ArrayFeed
from ..data.loaders import IterableFeed, require_batches
from ..model.samples import Samples, labelled
from ..run.loop import Feed
from ..run.processes import SingleProcess
from ..run.state import Run


@dataclass
class Request:
    """`Trainer.fit` says what these mean."""

    x: Any
    y: Any
    epochs: int | None
    steps: int | None
    validation: Any
    sample_weight: Any
    metrics: Any
    shuffle: bool
    progress: bool
    augment: Any
    hogwild: int | None


class Feeds:
    """Makes each fit's feed, and keeps what can serve the next: an array's plans, and a place in an iterable."""

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self._run, self._processes = run, processes
        self._iterable: IterableFeed | None = None
        self._spare: ArrayFeed | None = None

    def open(self, request: Request) -> tuple[Feed, Samples]:
        """The feed, and what can be checked of its samples beforehand."""
        model, options, progress, x = self._run.model, self._run.options, self._run.progress, request.x
        if request.y is not None:
            samples = labelled(model, x, request.y, request.sample_weight)
            order = checked("shuffle", bool, request.shuffle), options.seed, options.update_size
            return ArrayFeed(model.backend, samples.columns, *order, progress.signature, self._spare), samples
        require_batches("fit", x, request.sample_weight)
        if not (self._iterable and self._iterable.batches is x):  # else carry on where it stands
            self._iterable = IterableFeed(x, lambda *batch: labelled(model, *batch).teach(model))
            if progress.position and isinstance(x, Iterator) and not self._run.is_resumed:
                self._processes.warn(
                    f"the epoch under way has had {progress.position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first"
                )
        return self._iterable, Samples([], model.classes, model.features)

    def close(self, feed: Feed) -> None:
        self._spare = feed if isinstance(feed, ArrayFeed) and feed.is_worth_keeping else None
