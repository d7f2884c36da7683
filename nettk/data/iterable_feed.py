"""Gives a run a loader's batches, and finds its place among them again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from solvers.checks import warn
from solvers.compiler import Backend

from .batch import Source
from .columns import Column
from .feed import fingerprint
from .loaders import length_of

SHORTFALL = 0.5  # of a loader's length, below which that cannot be a mere estimate


class IterableFeed:
    """Batches (x, y) or (x, y, sample_weight). A place in an epoch is found again by passing over batches."""

    is_streamed = True  # its batches come one by one from Python, and only they tell what the data is like
    columns: Sequence[Column] = ()  # all the samples, if they are known beforehand

    def __init__(self, batches: Iterable[Any], read: Callable[[Any, int], list[Column]]) -> None:
        """read(batch, number) checks a batch, and gives its columns."""
        self.shortcut: Callable[..., Source | None] = lambda *parts: None  # for a batch like an earlier one
        self.batches, self.read = batches, read
        self.length = length_of(batches)
        self.signature = [self.length]
        self._iterator: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None
        # It is given the fingerprint of each epoch's first batch.
        self.watch: Callable[[str], object] | None = None

    def stride(self, batch_size: int, accumulate: int) -> int:
        """How far an update moves the epoch on, in batches."""
        return accumulate

    def is_outdated(self, seed: int, batch_size: int, accumulate: int) -> bool:
        """Never, since the batches are the user's own."""
        return False

    def sources(
        self, backend: Backend, epoch: int, position: int, size: int, count: int
    ) -> tuple[list[Source], int]:
        """Up to `count` batches from this place in the epoch, and how far they take it."""
        if self._place != (epoch, position):
            is_spent = self._place is not None and isinstance(self.batches, Iterator)
            self._iterator = iter(self.batches)
            if self.watch and not is_spent and (first := list(islice(self._iterator, 1))):
                self.watch(fingerprint(self.read(first[0], 0)))
                self._iterator = chain(first, self._iterator)
            if not is_spent and sum(1 for _ in islice(self._iterator, position)) < position:
                raise ValueError(
                    f"the run stopped after {position} batches of an epoch, but these are fewer; "
                    "if they are new data, call trainer.end_epoch() first"
                )
        self._place = -1, -1
        sources: list[Source] = []
        is_used_at_once = count == 1 and position + 1 != self.length  # before the loader runs again
        for batch in islice(self._iterator, count):
            is_plain = is_used_at_once and type(batch) in (tuple, list) and 0 < len(batch) <= 3
            sources.append(
                (is_plain and self.shortcut(*batch)) or self._source(batch, position + len(sources))
            )
        if position + len(sources) == self.length and next(self._iterator, None) is not None:
            raise ValueError(
                f"len() of the batches is {self.length}, but there are more; mend or remove __len__"
            )
        self._place = epoch, position + len(sources)
        if not (sources or position):
            raise ValueError(
                "there are no batches; a loader with drop_last needs at least batch_size samples"
                if self.length == 0
                else "the batches ran out; for several epochs give a list, or an object whose __iter__ starts anew"
            )
        if not sources and position < SHORTFALL * (self.length or 0):
            warn(
                f"len() of the batches is {self.length}, but there were only {position}; mend or remove __len__"
            )
        return sources, len(sources)

    def _source(self, batch: Any, number: int) -> Source:
        columns = self.read(batch, number)
        for column in columns:  # a loader may use its buffers again for the next batch
            column.source = column.source[:].copy()
        return Source.of(columns)
