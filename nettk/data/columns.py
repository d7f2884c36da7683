"""Data as people hold it: lists, arrays and tensors of any kind, memory maps, h5py datasets and data frames."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from numbers import Real
from typing import Any, NamedTuple, TypeGuard
from zlib import crc32

import numpy as np

from solvers.checks import warn
from solvers.compiler import Array
from solvers.compiler.backend import is_on_gpu, on_card_of, to_host
from solvers.compiler.view import Shape

Names = tuple[str, ...] | None  # of a data frame's columns

PIECE = 2**22  # elements to look at in one go, so that a file is never loaded whole


class Capacity(NamedTuple):
    """How much a sparse batch can hold: `runs` runs, each of up to `length` entries from one row."""

    runs: int
    length: int = 1


X, Y, WEIGHTS, OUTPUT_GRAD, LENGTHS = "x", "y", "sample_weight", "output_grad", "lengths"


class Role(NamedTuple):
    """What one of a batch's arrays is for: its kind, and the name of its input or head, if that has one."""

    kind: str = X
    name: str = ""

    def __str__(self) -> str:
        return self.kind + (self.name and f"[{self.name!r}]")


class Field(NamedTuple):
    """One of a batch's arrays, by the shape and type of a sample. It is sparse if it has a capacity."""

    shape: Shape
    dtype: np.dtype
    role: Role = Role()
    capacity: Capacity | None = None


@dataclass
class Column:
    """Samples or their targets, converted only as they are read."""

    source: Any
    shape: Shape  # of one row, once converted
    dtype: np.dtype
    convert: Callable[[Array, int], Array] | None = None  # given rows, and the number of the first
    role: Role = Role()

    def __len__(self) -> int:
        return len(self.source)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        with on_card_of(self.source):
            rows = self.source[start:stop]
            return (self.convert(rows, start) if self.convert else rows).reshape(len(rows), *self.shape)

    def field(self, start: int, stop: int) -> Field:
        """What a batch of these rows must be able to hold."""
        return Field(self.shape, self.dtype, self.role)

    def taken(self, rows: np.ndarray) -> "Column":
        distinct, places = np.unique(rows, return_inverse=True)  # as h5py takes rows only in order
        return replace(self, source=self.source[distinct][places])

    def pieces(self) -> Iterator[np.ndarray]:
        """All the rows, on the host."""
        step = max(1, PIECE // prod(self.shape))
        return (to_host(self.read(start, start + step)) for start in range(0, len(self), step))

    def checked(self) -> "Column":
        """Converts every row once, so that a bad one is found before anything changes."""
        for _ in self.pieces() if self.convert else ():
            pass
        return self


def is_named(values: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether it is a dict of arrays. SciPy's sparse `dok` is a dict too, but is itself one array."""
    return isinstance(values, Mapping) and not hasattr(values, "shape")


def as_array(values: Any, what: str) -> Any:
    """Something with a shape, a dtype and slices. Arrays and files are left where they are."""
    if hasattr(type(values), "tocsr"):
        raise TypeError(f"{what} cannot be sparse, as only x may; pass {what}.toarray()")
    if is_on_gpu(values) or (hasattr(type(values), "read_direct") and values.dtype.kind not in "OS"):
        return values
    if isinstance(values, np.ma.MaskedArray):
        _refuse_missing(np.ma.getmaskarray(values), what, "masked")
    names, is_pandas = column_names(values), hasattr(type(values), "isna")
    if is_pandas:  # whose own NA cannot be compared
        _refuse_missing(np.asarray(values.isna()), what, "missing", names)
    try:
        array = to_host(values.to_numpy() if is_pandas else values)
        # In a list of text, NaN would become "nan".
        is_text_list = array.dtype.kind == "U" and not isinstance(values, np.ndarray)
        boxed = np.array(values, object) if is_text_list or array.dtype.kind in "OT" else None
        array = array if boxed is None else to_host(boxed.tolist())
    except ValueError as error:
        raise ValueError(
            f"{what} is not a regular array; all its rows must have one shape ({error})"
        ) from None
    if not array.ndim:
        raise TypeError(f"{what} must be an array or list with a row for each sample, not {values!r:.80}")
    if not is_pandas:
        _refuse_nulls(values, what, names)
    if boxed is not None and boxed.shape == array.shape:
        _refuse_missing(np.equal(boxed, None) | (boxed != boxed), what, "missing", names)  # type: ignore[call-overload]
    try:
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} holds {error.object!r:.80}, which is not UTF-8; decode it first") from None


def _refuse_nulls(values: Any, what: str, names: Names) -> None:
    """Those of polars and pyarrow, which NumPy would take for NaN or even for a category."""
    parts = [values[name] for name in names] if names else [values]
    if all(hasattr(type(part), "is_null") for part in parts):
        _refuse_missing(np.stack([np.asarray(part.is_null()) for part in parts], 1), what, "missing", names)


def _refuse_missing(missing: np.ndarray, what: str, kind: str, names: Names = None) -> None:
    if missing.any():
        row, *column = np.argwhere(np.atleast_1d(missing))[0]
        where = f", column {names[column[0]]!r}" if names and missing.shape[1:2] == (len(names),) else ""
        raise ValueError(f"{what} has a {kind} value in row {row}{where}; drop or fill it")


def numbers(values: Any, what: str) -> Any:
    array = as_array(values, what)
    if array.dtype.kind not in "biuf":
        found, names = array.dtype, column_names(values)
        if names and len(array):
            cells = zip(names, np.asarray(values[:1]).astype(object)[0], strict=True)
            others = (f"{x!r:.40} as in column {name!r}" for name, x in cells if not isinstance(x, Real))
            found = next(others, found)
        raise TypeError(
            f"{what} must hold real numbers, not {found}; encode any text, dates or categories first"
        )
    return array


def column_names(x: Any) -> Names:
    """None unless x is a data frame. Arrow's `columns` are the data, so its `column_names` come first."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(x), attribute):  # not of x itself, as pandas offers its labels as attributes
            return tuple(map(str, getattr(x, attribute)))
    return None


def check_columns(names: Names, known: Names) -> None:
    """Warn if a frame's columns are not those that the net was trained on, in that order.

    With no name in common they count as renamed, as in a frame made from a bare array. A wrong count is an error
    elsewhere.
    """
    if not (names and known) or names == known or len(names) != len(known) or set(names).isdisjoint(known):
        return
    place = next(k for k, name in enumerate(names) if name != known[k])
    advice = "put them in that order" if set(names) == set(known) else "give it the same columns"
    warn(
        f"columns are taken by position, and x has {names[place]!r} where the net was trained on "
        f"{known[place]!r}; {advice}: {list(known)!r:.200}"
    )


def check_row_order(given: Mapping[Role, Any]) -> None:
    """Warn if pandas objects have the same row labels in different orders, as after one of them was sorted."""
    indexes = [(role, x.index) for role, x in given.items() if hasattr(type(x), "iloc")]
    for (first, index), (second, other) in product(indexes[:1], indexes[1:]):
        is_comparable = (index.dtype, index.nlevels) == (other.dtype, other.nlevels)
        if is_comparable and not index.equals(other) and index.isin(other).all() and other.isin(index).all():
            warn(
                f"rows are paired by position, but {first} and {second} have the same index in different orders; "
                "align them with .loc, or if the positions are right, pass one as .to_numpy()"
            )


def refuse_rows(bad: np.ndarray, rows: np.ndarray, start: int, what: str, advice: str) -> None:
    if bad.any():
        place = tuple(np.argwhere(bad)[0])
        raise ValueError(f"{what} {rows[place].item()!r} in row {start + place[0]} {advice}")


def indices(rows: Array, start: int, count: int, what: str, allowed: int | None = None) -> np.ndarray:
    """Whole numbers below `count` or equal to `allowed`, as int64."""
    rows = to_host(rows)
    if rows.dtype.kind in "iu" and rows.size:  # the usual case, in a tenth of the time
        unsigned = (whole := rows.astype(np.int64)).view(np.uint64)
        if unsigned.item(unsigned.argmax()) < count:
            return whole
    with np.errstate(invalid="ignore"):
        whole = rows.astype(np.int64)
    bad = (whole != rows) | (whole < 0) | (whole >= count)
    if allowed is not None:
        bad &= rows != allowed
    refuse_rows(bad, rows, start, what, f"is not a whole number from 0 to {count - 1}")
    return whole


def fits(given: Shape, shape: tuple[int | None, ...]) -> bool:
    return len(given) == len(shape) and all(
        size in (None, own) for own, size in zip(given, shape, strict=True)
    )


def samples(array: Any, shape: tuple[Any, ...], dtype: np.dtype, limits: np.ndarray) -> Column:
    """A net's inputs. None in the shape is any size. Where `limits` is finite they are indices, and below it."""
    given = tuple(array.shape[1:])
    if None in shape and fits(given, shape):
        if 0 in given:
            raise ValueError(f"x has shape {array.shape}, so its sequences are empty; drop them")
        shape = given
    elif given != shape and {given, shape} != {(), (1,)}:
        if fits(array.shape, shape):
            advice = "for one sample, pass x[None]"
        elif len(given) > 1 and fits((given[-1], *given[:-1]), shape):
            advice = "channels come first, so transpose it with np.moveaxis(x, -1, 1)"
        elif None not in shape and prod(given) == prod(shape):
            advice = f"use x.reshape{(-1, *shape)}"
        else:
            advice = "check input_shape"
        raise ValueError(f"x has shape {array.shape}, but the net takes samples of shape {shape}; {advice}")
    if limits.min() == np.inf:
        return Column(array, shape, dtype)
    largest = limits.max(initial=0, where=np.isfinite(limits))
    exact = np.int64 if limits.max() < np.inf else np.float64 if largest > 2**24 else dtype
    if limits.ndim:
        return Column(array, shape, np.dtype(exact), partial(_with_indices, limits)).checked()
    return Column(
        array, shape, np.dtype(exact), partial(indices, count=int(limits), what="the index")
    ).checked()


def _with_indices(limits: np.ndarray, rows: Array, start: int) -> np.ndarray:
    rows = to_host(rows)
    if (bad := np.isfinite(limits) & ~((rows >= 0) & (rows < limits) & (np.floor(rows) == rows))).any():
        place = tuple(np.argwhere(bad)[0])
        largest = np.broadcast_to(limits, bad.shape)[place] - 1
        refuse_rows(
            bad,
            rows,
            start,
            "the index",
            f"and column {place[1]} is not a whole number from 0 to {largest:.0f}",
        )
    return rows


def sample_weights(weights: Any, shape: Shape, dtype: np.dtype) -> Column:
    def convert(rows: Array, start: int) -> np.ndarray:
        rows = to_host(rows)
        refuse_rows(~(np.isfinite(rows) & (rows >= 0)), rows, start, "the sample weight", "must be 0 or more")
        return rows

    return Column(weights, shape, dtype, convert).checked()


def checksum(*arrays: np.ndarray) -> str:
    value = 0
    for array in arrays:
        value = crc32(array.ravel("K").data, value)
    return f"{value:08x}"


def same_lengths(columns: Sequence[Column], may_be_empty: bool = False) -> None:
    if len(lengths := set(map(len, columns))) > 1:
        raise ValueError(
            " but ".join(f"{x.role} has {len(x)} rows" for x in columns if x.role.kind != LENGTHS)
        )
    if lengths == {0} and not may_be_empty:
        raise ValueError("there are no samples: x has 0 rows")


def inputs_and_targets(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.role.kind in (X, Y)]
