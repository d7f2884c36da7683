"""Data that comes as an iterable of batches, such as a list, a generator or PyTorch's DataLoader."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from solvers.checks import NonFiniteError, warn

from .arrays import as_array, is_named
from .ragged import is_ragged
from .sparse import is_sparse

T = TypeVar("T")


def has_random_sampler(batches: Any) -> bool:
    """Whether it is a DataLoader that shuffles, itself or by the sampler within a `BatchSampler`."""
    own = [getattr(batches, name, None) for name in ("sampler", "batch_sampler")]
    return any("Random" in type(x).__name__ for each in own for x in (each, getattr(each, "sampler", None)))


def is_stream(x: Any, axes: int) -> bool:
    """Whether x is batches, and not the samples of a net whose batches have so many axes."""
    if hasattr(x, "shape") or hasattr(x, "__array__") or isinstance(x, Mapping):
        return False
    if hasattr(x, "__getitem__") and (length := length_of(x)) is not None:
        return length > 0 and _has_batch_first(x[0], axes)
    return isinstance(x, Iterable)


def answers(ask: Callable[[Any], Any], batches: Iterable[Any], axes: int) -> Any:
    """ask(x) of each batch, joined. Any targets in the batches are passed over."""
    if has_random_sampler(batches):
        warn("this loader shuffles, so the results are in no known order; make it with shuffle=False")
    if not isinstance(batches, Iterable):  # its __getitem__ may never raise IndexError
        batches = islice(batches, length_of(batches))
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
        raise TypeError(
            f"{who} takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight), such as a DataLoader; "
            f"not a {type(x).__name__} {'alone' if sample_weight is None else 'and sample_weight'}"
        )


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


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a __len__ that raises
        return None


def gathered(batches: Iterable[Any], look: Callable[..., object], needs_y: bool, may_join: bool) -> list[Any]:
    """Copies of the batches. If it `may_join` them, there is one for all whose samples have the same shape.

    `look` is shown each x and y while a frame has its names.
    """
    groups: dict[object, list[Any]] = {}
    for number, batch in enumerate(batches):
        if not (parts := _parts(batch, needs_y)):
            raise TypeError(
                f"validation takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        look(*parts[:2])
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
    """A batch's x, and any y and weights; or nothing, if it is no batch."""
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
