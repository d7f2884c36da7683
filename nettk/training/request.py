"""The arguments of one call of `Trainer.fit`, and the feed that they make."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from solvers.checks import checked

from ..data.columns import Column
from ..data.feed import ArrayFeed
from ..data.loaders import IterableFeed, require_batches
from ..data.per_class import PerClassFeed
from ..model.samples import Samples, labelled, unaugmented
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
    per_class: int | None


class Feeds:
    """Makes each fit's feed, and keeps what can serve the next: an array's plans, and a place in an iterable."""

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self._run, self._processes = run, processes
        self._iterable: IterableFeed | None = None
        self._spare: ArrayFeed | None = None

    def open(self, request: Request) -> tuple[Feed, Samples]:
        """The feed, and what can be checked of its samples beforehand."""
        model, options, progress, x = self._run.model, self._run.options, self._run.progress, request.x
        read = unaugmented if request.augment else labelled
        if request.per_class is not None and (request.y is None or not request.shuffle):
            raise ValueError(
                "per_class draws its batches at random from x and y; give both, and leave shuffle on"
            )
        if request.y is not None:
            samples = read(model, x, request.y, request.sample_weight)
            if request.per_class is not None:
                return PerClassFeed(
                    samples.columns, request.per_class, options.batch_size, options.seed
                ), samples
            order = checked("shuffle", bool, request.shuffle), options.seed, options.update_size
            return ArrayFeed(model.backend, samples.columns, *order, progress.signature, self._spare), samples
        require_batches("fit", x, request.sample_weight)

        def read_batch(*batch: Any) -> list[Column]:
            return read(model, *batch).teach(model)

        if self._iterable and self._iterable.batches is x:  # it carries on where it stands
            self._iterable.read = read_batch
        else:
            self._iterable = IterableFeed(x, read_batch)
            if progress.position and isinstance(x, Iterator) and not self._run.is_resumed:
                self._processes.warn(
                    f"the epoch under way has had {progress.position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first"
                )
        return self._iterable, Samples([], model.classes, model.features)

    def close(self, feed: Feed) -> None:
        self._spare = feed if isinstance(feed, ArrayFeed) and feed.is_worth_keeping else None
