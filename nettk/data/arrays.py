"""Data as people hold it: lists, arrays and tensors of any kind, memory maps, h5py datasets and data frames."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import filterfalse, product
from numbers import Real
from typing import Any, TypeGuard

import numpy as np

from solvers.checks import warn
from solvers.compiler.backend import is_on_gpu, to_host

from .columns import Role

Names = tuple[str, ...] | None  # of a data frame's columns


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
    if names:
        _refuse_dates(values, what, names)
    if is_pandas:  # whose own NA cannot be compared
        _refuse_missing(np.asarray(values.isna()), what, "missing", names)
    try:
        array = to_host(_from_pandas(values) if is_pandas else values)
        # In a list of text, NaN would become "nan".
        is_text_list = array.dtype.kind == "U" and not isinstance(values, np.ndarray)
        boxed = np.array(values, object) if is_text_list or array.dtype.kind in "OT" else None
        if boxed is not None:
            array = to_host(boxed.tolist() if boxed.size else np.empty(boxed.shape))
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
    if array.dtype == object and all(map(_fits_float, array.flat)):
        return array.astype(float)
    try:
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except UnicodeDecodeError as error:
        raise ValueError(f"{what} holds {error.object!r:.80}, which is not UTF-8; decode it first") from None


def _fits_float(x: Any) -> bool:
    """A database gives decimals. Vast ones may be identities, which floats would merge."""
    return isinstance(x, float) or (isinstance(x, Real | Decimal) and abs(x) < 2**53)  # type: ignore[operator]


def _from_pandas(values: Any) -> np.ndarray:
    """Left to itself, pandas makes an object of every cell if a frame has booleans or nullable numbers."""
    types = [getattr(x, "numpy_dtype", x) for x in values.dtypes] if column_names(values) else []
    is_numeric = types and all(isinstance(x, np.dtype) and x.kind in "biuf" for x in types)
    return values.to_numpy(np.result_type(*set(types))) if is_numeric else values.to_numpy()


def _refuse_dates(frame: Any, what: str, names: tuple[str, ...]) -> None:
    """Polars alone hands them over as numbers, which a program may rely on, so its frames get only a warning."""
    kinds = getattr(frame, "dtypes", getattr(getattr(frame, "schema", None), "types", ()))
    for kind, name in dict(zip(kinds, names, strict=False)).items():  # a wide frame has few kinds
        if str(kind).lower().startswith(("date", "time", "duration")):
            advice = "drop it, or make numbers of it, such as the days since the first date"
            if not type(frame).__module__.startswith("polars"):
                raise TypeError(f"{what} must hold real numbers, not {kind} as in column {name!r}; {advice}")
            warn(f"column {name!r} of {what} is {kind}, which polars gives as a count of ticks; {advice}")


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
        if array.dtype == object:
            found = f"{next(filterfalse(_fits_float, array.flat))!r:.60}"
        if names and len(array):
            cells = zip(names, np.asarray(values[:1]).astype(object)[0], strict=True)
            bad = ((name, x) for name, x in cells if not (isinstance(x, Real) or _fits_float(x)))
            others = (f"{x!r:.40} as in column {name!r}" for name, x in bad)
            found = next(others, found)
        advice = "encode any text, dates or categories first"
        advice += ", as pd.cut does with labels=False" if str(found).startswith("Interval") else ""
        raise TypeError(f"{what} must hold real numbers, not {found}; {advice}")
    return array


def column_names(x: Any) -> Names:
    """None unless x is a data frame. Arrow's `columns` are the data, so its `column_names` come first."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(x), attribute):  # not of x itself, as pandas offers its labels as attributes
            return tuple(map(str, getattr(x, attribute)))
    return None


def check_columns(names: Names, known: Names, what: str) -> None:
    """Warn if a frame's columns are not those that the net was trained on, in that order.

    With no name in common they count as renamed, as in a frame made from a bare array. A wrong count is an error
    elsewhere.
    """
    if not (names and known) or names == known or len(names) != len(known) or set(names).isdisjoint(known):
        return
    place = next(k for k, name in enumerate(names) if name != known[k])
    advice = "put them in that order" if set(names) == set(known) else "give it the same columns"
    warn(
        f"columns are taken by position, and {what} has {names[place]!r} where the net was trained on "
        f"{known[place]!r}; {advice}: {list(known)!r:.200}"
    )


def labels_of(values: Any) -> list[Any]:
    """The index of a pandas Series. Anything else has none."""
    return values.index.tolist() if hasattr(type(values), "iloc") and values.ndim == 1 else []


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
