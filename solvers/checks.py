"""Checks a value against a type annotation, and words errors and warnings for whoever gave it."""

import difflib
import inspect
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from types import FrameType, NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from .compiler.backend import to_host

PACKAGES = ("solvers", "nettk")


class NonFiniteError(ArithmeticError):
    """A loss, a gradient or a solver's result was NaN or infinite, and was not used."""


@dataclass(frozen=True, repr=False)
class MustBe:
    """A condition on an annotated value, as in `Annotated[int, MustBe("even", lambda n: n % 2 == 0)]`."""

    phrase: str
    test: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        if (verdict := self.test(value)) is not True and not np.all(verdict):
            raise ValueError(self.phrase)
        return value

    def __repr__(self) -> str:
        return self.phrase


NonNegative = Annotated[float, MustBe("0 or more", lambda x: x >= 0)]
Positive = Annotated[float, MustBe("above 0", lambda x: x > 0)]
Fraction = Annotated[float, MustBe("from 0 to 1", lambda x: 0 <= x <= 1)]
BelowOne = Annotated[float, MustBe("at least 0 and below 1", lambda x: 0 <= x < 1)]
Count = Annotated[int, MustBe("1 or more", lambda n: n >= 1)]
Whole = Annotated[int, MustBe("0 or more", lambda n: n >= 0)]


def checked(where: str, hint: Any, value: Any) -> Any:
    """The value as the annotation's plain type, or an error that says what it should have been."""
    try:
        return _converted(hint, value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        given = value if isinstance(value, list | tuple) else [value]
        classes = [x for x in given if isinstance(x, type) and hasattr(x, "config")]
        hint = f"; make one with {classes[0].__name__}(...)" if classes else ""
        raise kind(f"{where} must be {error}, not {value!r:.200}{hint}") from None


def is_mixed(hint: Any) -> bool:
    """Whether it is a union of more than numbers and None, so that code may ask which of them a value is."""
    return get_origin(hint) in (typing.Union, UnionType) and bool({*get_args(hint)} - {NoneType, int, float})


def _converted(hint: Any, value: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    shape = getattr(value, "shape", None) if hasattr(value, "item") and not inspect.isclass(value) else None
    if shape == () or (shape == (1,) and hint in (int, float) and hasattr(value, "detach")):
        value = value.item()  # a NumPy scalar, or a tensor of one number
    if origin is Annotated:
        value = _converted(args[0], value)
        for check in args[1:]:
            value = check(value)
    elif origin in (typing.Union, UnionType):
        return _first_that_fits(args, value)
    elif origin is Literal and value not in (alike := [x for x in args if isinstance(value, type(x))]):
        raise (ValueError if alike else TypeError)("one of " + ", ".join(map(repr, args)))
    elif origin in (tuple, Sequence):
        return _tuple(args if origin is tuple else (args[0], ...), value)
    elif origin is Mapping:
        return {_converted(args[0], k): _converted(args[1], v) for k, v in _converted(Mapping, value).items()}
    elif hint in (int, float):
        if isinstance(value, bool) or not isinstance(value, Integral if hint is int else Real):
            raise TypeError("an integer" if hint is int else "a number")
        if not abs(value) < (2**63 if hint is int else 1e308):  # type: ignore[operator]
            raise ValueError("finite")
        return hint(value)
    elif hint is np.ndarray:
        return _frozen_array(value)
    elif origin is Callable and not callable(value):
        raise TypeError("a function")
    elif inspect.isclass(hint) and hint is not Any and not isinstance(value, hint):
        words = {bool: "True or False", str: "a string", NoneType: "None"}
        raise TypeError(words.get(hint, f"a {hint.__name__}"))
    return value


def _first_that_fits(hints: Sequence[Any], value: Any) -> Any:
    # Only the messages are kept, since an error itself would keep every caller's arrays alive.
    wrong_values, wrong_types = list[str](), list[str]()
    for hint in hints:
        try:
            return _converted(hint, value)
        except (TypeError, ValueError) as error:
            (wrong_values if isinstance(error, ValueError) else wrong_types).append(str(error))
    raise ValueError(wrong_values[0]) if wrong_values else TypeError(" or ".join(wrong_types))


def _tuple(hints: Sequence[Any], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | np.ndarray):
        if not hasattr(value, "__array__"):
            raise TypeError("a list")
        value = to_host(value)
    if hints[-1] is ...:
        hints = [hints[0]] * len(value)
    if len(hints) != len(value):
        raise ValueError(f"{len(hints)} values")
    try:
        return tuple(map(_converted, hints, value))
    except (TypeError, ValueError) as error:
        raise type(error)(f"a list with each entry {error}") from None


def _frozen_array(value: Any) -> np.ndarray:
    """A copy that cannot be edited, since kernels would not see the edit."""
    try:
        array = to_host(value)
    except ValueError:  # ragged lists
        array = None
    if array is None or not array.ndim or array.dtype.kind not in "biuf":
        raise TypeError("an array of numbers")
    if not np.isfinite(array).all():
        raise ValueError("finite")
    array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    array.flags.writeable = False
    return array


@contextmanager
def reworded(change: Callable[[str], str]) -> Iterator[None]:
    """A TypeError or ValueError from inside has its message changed so."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if (text := change(str(error))) == str(error):
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(text) from None


def prefixing(words: str) -> AbstractContextManager[None]:
    """Such an error has these words put before its message, to say where it arose."""
    return reworded(lambda text: f"{words}: {text}")


def nearest(name: object, names: Iterable[str]) -> str:
    """The end of an error about an unknown name."""
    names = list(names)
    if close := difflib.get_close_matches(str(name), names, 3):
        return f"did you mean {' or '.join(map(repr, close))}?"
    return f"there are: {', '.join(map(repr, names[:30])) or 'none'}{', ...' * (len(names) > 30)}"


def package_of(frame: FrameType) -> str:
    """The name of the package whose code is running there."""
    return frame.f_globals.get("__name__", "").partition(".")[0]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the line of the user's program that led to it, however deep in nettk it arises."""
    level, frame = 1, inspect.currentframe()
    while frame and package_of(frame) in (*PACKAGES, "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
