"""Data as people hold it: lists, arrays of any kind, memory maps, h5py datasets and pandas objects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from solvers.checks import warn
from solvers.compiler import Array
from solvers.compiler.backend import is_on_gpu, to_host
from solvers.compiler.view import Shape

PIECE = 2**22  # elements to look at in one go, so that a file is never loaded whole


class Capacity(NamedTuple):
    """How much a sparse batch can hold: `runs` runs, each of up to `length` entries from one row."""

    runs: int
    length: int = 1


@dataclass
class Column:
    """Samples or their targets, converted only as they are read."""

    source: Any
    shape: Shape  # of one row, once converted
    dtype: np.dtype
    convert: Callable[[Array, int], Array] | None = None  # given rows, and the number of the first

    def __len__(self) -> int:
        return len(self.source)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> Array:
        rows = self.source[start:stop]
        return (self.convert(rows, start) if self.convert else rows).reshape(len(rows), *self.shape)

    def capacity(self, start: int, stop: int) -> Capacity | None:
        """What a batch of these rows must be able to hold, if they are sparse."""
        return None

    def pieces(self) -> Iterator[Array]:
        step = max(1, PIECE // prod(self.shape))
        return (self.read(start, start + step) for start in range(0, len(self), step))

    def checked(self) -> "Column":
        """Converts every row once, so that a bad one is found before anything changes."""
        for _ in self.pieces() if self.convert else ():
            pass
        return self


def as_array(values: Any, what: str) -> Any:
    """Something with a shape, a dtype and slices. Arrays and files are left where they are."""
    if hasattr(values, "isna"):  # pandas, by position
        missing = np.asarray(values.isna())
        if missing.any():
            row, *column = np.argwhere(missing)[0]
            where = f", column {values.columns[column[0]]!r}" if column else ""
            raise ValueError(f"{what} has a missing value in row {row}{where}; drop or fill it")
        values = values.to_numpy()
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{what} has a masked value in row {np.argwhere(values.mask)[0][0]}; drop or fill it"
        )
    elif hasattr(values, "asstr") and values.dtype.kind in "OS":  # h5py's strings
        values = values.asstr()[...]
    elif hasattr(values, "tocsr"):
        raise TypeError(f"{what} cannot be sparse, as only x may; pass {what}.toarray()")
    if is_on_gpu(values) or hasattr(values, "read_direct"):
        return values
    try:
        array = np.asarray(values)
        # In a list of text, NaN would become "nan".
        is_text_list = array.dtype.kind == "U" and not isinstance(values, np.ndarray)
        boxed = np.array(values, object) if is_text_list or array.dtype.kind in "OT" else None
        array = array if boxed is None else np.array(boxed.tolist())
    except ValueError as error:
        raise ValueError(
            f"{what} is not a regular array; all its rows must have one shape ({error})"
        ) from None
    if boxed is not None and boxed.ndim and (missing := np.equal(boxed, None) | (boxed != boxed)).any():  # type: ignore[call-overload]
        raise ValueError(f"{what} has a missing value in row {np.argwhere(missing)[0][0]}; drop or fill it")
    if not array.ndim:
        raise TypeError(f"{what} must be an array or list with a row for each sample, not {values!r:.80}")
    return np.char.decode(array) if array.dtype.kind == "S" else array


def numbers(values: Any, what: str) -> Any:
    array = as_array(values, what)
    if array.dtype.kind not in "biuf":
        kinds = values.dtypes.items() if hasattr(values, "isna") and values.ndim == 2 else ()
        found = next((f"{x} as in column {name!r}" for name, x in kinds if x.kind not in "biuf"), array.dtype)
        raise TypeError(
            f"{what} must hold real numbers, not {found}; encode any text, dates or categories first"
        )
    return array


def column_names(x: Any) -> tuple[str, ...] | None:
    return tuple(map(str, x.columns)) if hasattr(x, "columns") else None


def warn_if_reordered(names: tuple[str, ...] | None, known: tuple[str, ...] | None) -> None:
    if names and known and names != known and sorted(names) == sorted(known):
        place = next(k for k, name in enumerate(names) if name != known[k])
        warn(
            f"columns are taken by position, and x has {names[place]!r} where the net was trained on "
            f"{known[place]!r}; put them in that order, as in x[{list(known)!r:.200}]",
        )


def refuse_rows(bad: np.ndarray, rows: np.ndarray, start: int, what: str, advice: str) -> None:
    if bad.any():
        place = tuple(np.argwhere(bad)[0])
        raise ValueError(f"{what} {rows[place].item()!r} in row {start + place[0]} {advice}")


def indices(rows: Array, start: int, count: int, what: str, allowed: int | None = None) -> np.ndarray:
    """Whole numbers below `count` or equal to `allowed`, as int64."""
    rows = to_host(rows)
    with np.errstate(invalid="ignore"):
        whole = rows.astype(np.int64)
    bad = (whole != rows) | (whole < 0) | (whole >= count)
    if allowed is not None:
        bad &= rows != allowed
    refuse_rows(bad, rows, start, what, f"is not a whole number from 0 to {count - 1}")
    return whole


def samples(x: Any, shape: Shape, dtype: np.dtype, index_count: int | None) -> Column:
    """A net's inputs. With an `index_count` they are an embedding's indices."""
    array = numbers(x, "x")
    given = tuple(array.shape[1:])
    if given != shape and {given, shape} != {(), (1,)}:
        if array.shape == shape:
            advice = "for one sample, pass x[None]"
        elif len(given) > 1 and (given[-1], *given[:-1]) == shape:
            advice = "channels come first, so transpose it with np.moveaxis(x, -1, 1)"
        else:
            advice = f"use x.reshape{(-1, *shape)}" if prod(given) == prod(shape) else "check input_shape"
        raise ValueError(f"x has shape {array.shape}, but the net takes samples of shape {shape}; {advice}")
    if index_count is None:
        return Column(array, shape, dtype)
    return Column(
        array, shape, np.dtype(np.int64), lambda rows, start: indices(rows, start, index_count, "the index")
    ).checked()


def sample_weights(weights: Any, dtype: np.dtype) -> Column:
    def convert(rows: Array, start: int) -> np.ndarray:
        rows = to_host(rows)
        refuse_rows(~(np.isfinite(rows) & (rows >= 0)), rows, start, "the sample weight", "must be 0 or more")
        return rows

    array = numbers(weights, "sample_weight")
    if prod(array.shape[1:]) != 1:
        raise ValueError(f"sample_weight has shape {array.shape}; give one number for each sample")
    return Column(array, (), dtype, convert).checked()


def checksum(*arrays: np.ndarray) -> str:
    value = 0
    for array in arrays:
        value = crc32(array.ravel("K").data, value)
    return f"{value:08x}"


def same_lengths(**columns: Column) -> None:
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise ValueError(" but ".join(f"{name} has {len(column)} rows" for name, column in columns.items()))
    if lengths == {0}:
        raise ValueError("there are no samples: x has 0 rows")
