"""Data that comes as an iterable of batches, such as a list, a generator or PyTorch's DataLoader."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from solvers.checks import NonFiniteError, warn
from solvers.compiler import Backend

from .batch import Source
from .columns import Column, as_array, is_named
from .feed import fingerprint
from .ragged import is_ragged
from .sparse import is_sparse

T = TypeVar("T")

SHORTFALL = 0.5  # of a loader's length, below which that cannot be a mere estimate


class IterableFeed:
    """Batches (x, y) or (x, y, sample_weight). A place in an epoch is found again by passing over batches."""

    columns: Sequence[Column] = ()  # all the samples, if they are known beforehand

    def __init__(self, batches: Iterable[Any], read: Callable[[Any, int], list[Column]]) -> None:
        """read(batch, number) checks a batch, and gives its columns."""
        self.shortcut: Callable[..., Source | None] = lambda *parts: None  # for a batch like an earlier one
        self.batches, self.read = batches, read
        self.length = _length(batches)
        self.signature = [self.length]
        self._iterator: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None
        self.watch: Callable[[str], object] | None = (
            None  # is given the fingerprint of each epoch's first batch
        )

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
                "the batches ran out; for several epochs give a list, or an object whose __iter__ starts anew"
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


def has_random_sampler(batches: Any) -> bool:
    """Whether it is a DataLoader that shuffles."""
    return "Random" in type(getattr(batches, "sampler", None)).__name__


def is_stream(x: Any, axes: int) -> bool:
    """Whether x is batches, and not the samples of a net whose batches have so many axes."""
    if hasattr(x, "shape") or hasattr(x, "__array__") or isinstance(x, Mapping):
        return False
    if hasattr(x, "__getitem__") and (length := _length(x)) is not None:
        return length > 0 and _has_batch_first(x[0], axes)
    return isinstance(x, Iterable)


def answers(ask: Callable[[Any], Any], batches: Iterable[Any], axes: int) -> Any:
    """ask(x) of each batch, joined. Any targets in the batches are passed over."""
    if has_random_sampler(batches):
        warn("this loader shuffles, so the results are in no known order; make it with shuffle=False")
    split = (x[:1] if isinstance(x, tuple) or _has_batch_first(x, axes) else (x,) for x in batches)
    if not (found := [read(ask, False, parts, number) for number, parts in enumerate(split)]):
        raise ValueError("there are no batches; an iterator can be gone through only once")
    return concatenated(found)


def _has_batch_first(parts: Any, axes: int) -> bool:
    """Whether it is like (x, y), and not a list of samples."""
    if not (isinstance(parts, tuple | list) and parts):
        return False
    return is_named(parts[0]) or len(getattr(parts[0], "shape", ())) == axes


def require_batches(who: str, x: Any, sample_weight: Any) -> None:
    """Raise unless x, given without y, can be an iterable of batches."""
    if (
        hasattr(x, "shape")
        or isinstance(x, Mapping)
        or not isinstance(x, Iterable)
        or sample_weight is not None
    ):
        raise TypeError(f"{who} takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight)")


def read(function: Callable[..., T], needs_y: bool, batch: Any, number: int) -> T:
    """function(x, y, sample_weight) of one batch, with the batch's number in any error."""
    if not (parts := _parts(batch, needs_y)):
        raise TypeError(
            f"without y, x must have batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
        )
    try:
        return function(*parts)
    except ValueError as error:
        raise ValueError(f"batch {number}: {error}") from None
    except NonFiniteError as error:
        raise NonFiniteError(f"batch {number}: {error}") from None


def first_batches(batches: Iterable[Any], count: int) -> list[Any]:
    """Copies of up to `count` batches, which can be gone over again in the same order."""
    return [deepcopy(batch) for batch in islice(batches, count)]


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a __len__ that raises
        return None


def gathered(
    batches: Iterable[Any], look: Callable[[Any], object], needs_y: bool, may_join: bool
) -> list[Any]:
    """Copies of the batches. If it `may_join` them, there is one for all whose samples have the same shape.

    `look` is shown each x while a frame has its names.
    """
    groups: dict[object, list[Any]] = {}
    for number, batch in enumerate(batches):
        if not (parts := _parts(batch, needs_y)):
            raise TypeError(
                f"validation takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        look(parts[0])
        copies = [_each(_copied, part) for part in parts]
        shapes = [_each(lambda x: getattr(x, "shape", [0, None])[1:], part) for part in copies]
        groups.setdefault(repr(shapes) if may_join else number, []).append(copies)
    return [tuple(map(concatenated, zip(*group, strict=True))) for group in groups.values()]


def _each(change: Callable[[Any], Any], part: Any) -> Any:
    return {name: change(x) for name, x in part.items()} if is_named(part) else change(part)


def _copied(values: Any) -> Any:
    """A loader may use its buffers again for the next batch."""
    if values is None or is_sparse(values) or is_ragged(values):
        return deepcopy(values)
    return as_array(values, "validation")[:].copy()


def concatenated(parts: Sequence[Any]) -> Any:
    """Several batches' x, y or results as one: a list of the samples, if they differ in shape."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    if is_named(parts[0]):
        return {name: concatenated([part[name] for part in parts]) for name in parts[0]}
    if is_sparse(parts[0]):
        return sys.modules["scipy.sparse"].vstack(parts)
    if all(hasattr(part, "shape") and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [sample for part in parts for sample in part]


def _parts(batch: Any, needs_y: bool) -> Sequence[Any]:
    """Its x and any y and weights; or nothing, if it is no batch."""
    if isinstance(batch, tuple | list):
        return batch if 1 + needs_y <= len(batch) <= 3 else ()
    return () if needs_y else (batch,)


def is_loader(validation: Any, needs_y: bool) -> bool:
    """Whether it is an iterable of batches, and not the one pair (x, y)."""
    if not isinstance(validation, list):
        return isinstance(validation, Iterable) and not (
            isinstance(validation, Sequence | Mapping) or hasattr(validation, "shape")
        )
    batches = [_parts(batch, needs_y) for batch in validation]
    if not all(
        x and (isinstance(x[0], Mapping) or getattr(x[0], "shape", ()) or is_ragged(x[0])) for x in batches
    ):
        return False
    # PyTorch's batches are lists. So might x and y be, but then their rows would have one shape.
    return not (needs_y and _parts(validation, needs_y)) or all(
        isinstance(x, tuple) or getattr(x[0], "shape", 0) != getattr(x[1], "shape", None) for x in batches
    )
