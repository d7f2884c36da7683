"""Data that comes as an iterable of batches, such as a list, a generator or PyTorch's DataLoader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from solvers.compiler import Backend

from .batch import Source
from .columns import Column, as_array
from .feed import fingerprint

T = TypeVar("T")


class IterableFeed:
    """Batches (x, y) or (x, y, sample_weight). A place in an epoch is found again by passing over batches."""

    columns: Sequence[Column] = ()  # all the samples, if they are known beforehand

    def __init__(self, batches: Iterable[Any], read: Callable[..., list[Column]]) -> None:
        """read(x, y, sample_weight) checks a batch, and gives its columns."""
        self.batches, self.read = batches, read
        self.length = _length(batches)
        self.signature = [self.length]
        self._iterator: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None
        self.watch: Callable[[str], object] | None = (
            None  # is given the fingerprint of each epoch's first batch
        )

    @property
    def has_random_sampler(self) -> bool:
        return "Random" in type(getattr(self.batches, "sampler", None)).__name__

    def sources(
        self, backend: Backend, epoch: int, position: int, size: int, count: int
    ) -> tuple[list[Source], int]:
        """Up to `count` batches from this place in the epoch, and how far they take it."""
        if self._place != (epoch, position):
            is_spent = self._place is not None and isinstance(self.batches, Iterator)
            self._iterator = iter(self.batches)
            if self.watch and not is_spent and (first := list(islice(self._iterator, 1))):
                self.watch(fingerprint(read(self.read, first[0], 0)))
                self._iterator = chain(first, self._iterator)
            if not is_spent and sum(1 for _ in islice(self._iterator, position)) < position:
                raise ValueError(
                    f"the run stopped after {position} batches of an epoch, but these are fewer; "
                    "if they are new data, call trainer.end_epoch() first"
                )
        self._place = -1, -1
        sources = [self._source(batch, position + k) for k, batch in enumerate(islice(self._iterator, count))]
        if position + len(sources) == self.length and next(self._iterator, None) is not None:
            raise ValueError(
                f"len() of the batches is {self.length}, but there are more; mend or remove __len__"
            )
        self._place = epoch, position + len(sources)
        if not (sources or position):
            raise ValueError(
                "the batches ran out; for several epochs give a list, or an object whose __iter__ starts anew"
            )
        return sources, len(sources)

    def _source(self, batch: Any, number: int) -> Source:
        columns = read(self.read, batch, number)
        for column in columns:  # a loader may use its buffers again for the next batch
            column.source = column.source[:].copy()
        return Source.of(columns)


def require_batches(who: str, x: Any, sample_weight: Any) -> None:
    """Raise unless x, given without y, can be an iterable of batches."""
    if hasattr(x, "shape") or not isinstance(x, Iterable) or sample_weight is not None:
        raise TypeError(f"{who} takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight)")


def read(function: Callable[..., T], batch: Any, number: int) -> T:
    """function(x, y, sample_weight) of one batch, with the batch's number in any error."""
    if not _is_batch(batch):
        raise TypeError(
            f"without y, x must have batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
        )
    try:
        return function(*batch)
    except ValueError as error:
        raise ValueError(f"batch {number}: {error}") from None


def first_batches(batches: Iterable[Any], count: int) -> list[Any]:
    """Copies of up to `count` batches, which can be gone over again in the same order."""
    return [deepcopy(batch) for batch in islice(batches, count)]


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a __len__ that raises
        return None


def joined(batches: Iterable[Sequence[Any]], look: Callable[[Any], object]) -> list[Any]:
    """The batches as whole arrays. `look` is shown each x as it came, while a frame still has its names."""
    parts = []
    for number, batch in enumerate(batches):
        if not _is_batch(batch):
            raise TypeError(
                f"validation takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        look(batch[0])
        # A loader may use its buffers again for the next batch.
        parts.append([as_array(part, "validation")[:].copy() for part in batch])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _is_batch(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) in (2, 3)


def is_loader(validation: Any) -> bool:
    """Whether it is an iterable of batches, and not the one pair (x, y)."""
    if not isinstance(validation, list):
        return isinstance(validation, Iterable) and not (
            isinstance(validation, Sequence | Mapping) or hasattr(validation, "shape")
        )
    if not all(_is_batch(batch) and getattr(batch[0], "shape", ()) for batch in validation):
        return False
    # PyTorch's batches are lists. So might x and y be, but then their rows would have one shape.
    return not _is_batch(validation) or all(
        isinstance(batch, tuple) or batch[0].shape != getattr(batch[1], "shape", None) for batch in validation
    )
