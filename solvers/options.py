"""Annotated class attributes as options: one declaration gives the constructor, checks, repr and config."""

from __future__ import annotations

import difflib
import inspect
import math
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, dataclass_transform, get_args, get_origin

import numpy as np

from .kernels.backend import is_on_gpu, to_host


class UnknownOptionError(ValueError, TypeError, AttributeError):
    """A mistyped name: a bad option to nettk's contract, and a bad keyword or attribute to Python's."""


class Edits:
    """Counts changes to any option, so that a planned step needs one comparison to know that it is current."""

    count = 0


def must_be(phrase: str, test: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not np.all(test(value)):
            raise ValueError(phrase)
        return value

    return check


NonNegative = Annotated[float, must_be("0 or more", lambda x: x >= 0)]
Positive = Annotated[float, must_be("above 0", lambda x: x > 0)]
Fraction = Annotated[float, must_be("from 0 to 1", lambda x: 0 <= x <= 1)]
BelowOne = Annotated[float, must_be("at least 0 and below 1", lambda x: 0 <= x < 1)]
Count = Annotated[int, must_be("1 or more", lambda n: n >= 1)]
Whole = Annotated[int, must_be("0 or more", lambda n: n >= 0)]


def checked(where: str, hint: Any, value: Any) -> Any:
    """The value as the annotation's plain type, or an error that says what it should have been."""
    try:
        return _converted(hint, value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        given = value if isinstance(value, list | tuple) else [value]
        classes = [x for x in given if isinstance(x, type) and issubclass(x, Configurable)]
        hint = f"; make one with {classes[0].__name__}(...)" if classes else ""
        raise kind(f"{where} must be {error}, not {value!r:.200}{hint}") from None


def _converted(hint: Any, value: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
    if origin is Annotated:
        value = _converted(args[0], value)
        for check in args[1:]:
            value = check(value)
    elif origin in (typing.Union, UnionType):
        return _first_that_fits(args, value)
    elif origin is Literal and not (isinstance(value, str) and value in args):
        raise (ValueError if isinstance(value, str) else TypeError)("one of " + ", ".join(map(repr, args)))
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
        raise TypeError(
            {bool: "True or False", str: "a string", NoneType: "None"}.get(hint, f"a {hint.__name__}")
        )
    return value


def _first_that_fits(hints: Sequence[Any], value: Any) -> Any:
    errors = []
    for hint in hints:
        try:
            return _converted(hint, value)
        except (TypeError, ValueError) as error:
            errors.append(error)
    wrong_values = [error for error in errors if isinstance(error, ValueError)]
    raise wrong_values[0] if wrong_values else TypeError(" or ".join(map(str, errors)))


def _tuple(hints: Sequence[Any], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | np.ndarray):
        raise TypeError("a list")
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
        array = to_host(value) if is_on_gpu(value) or np.ndim(value) else None
    except ValueError:  # ragged lists
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise TypeError("an array of numbers")
    if not np.isfinite(array).all():
        raise ValueError("finite")
    array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    array.flags.writeable = False
    return array


def nearest(name: object, names: Iterable[str]) -> str:
    """The end of an error about an unknown name."""
    names = list(names)
    if close := difflib.get_close_matches(str(name), names, 3):
        return f"did you mean {' or '.join(map(repr, close))}?"
    return f"there are: {', '.join(map(repr, names[:30])) or 'none'}{', ...' * (len(names) > 30)}"


_classes: dict[str, type[Configurable]] = {}


@dataclass_transform(eq_default=False)
class Configurable:
    """Options after `_: KW_ONLY`, and inherited ones, are keyword-only. Raise `version` when they change."""

    version: ClassVar[int] = 1
    _saved_name: ClassVar[str]
    _without: ClassVar[tuple[str, ...]] = ()  # inherited options that do not apply
    _most_positional: ClassVar[int] = 99
    _is_copied: ClassVar[bool] = False  # into kernels or clones, which see a change only to an option

    def __init_subclass__(cls) -> None:
        # A user's class never takes the place of ours in a file, though it may have the same name.
        is_taken = cls.__name__ in _classes and _classes[cls.__name__]._is_built_in()
        cls._saved_name = f"user.{cls.__name__}" if is_taken else cls.__name__
        _classes[cls._saved_name] = cls

    @classmethod
    def _is_built_in(cls) -> bool:
        return cls.__module__.partition(".")[0] in ("solvers", "nettk")

    @classmethod
    def _options(cls) -> Mapping[str, inspect.Parameter]:
        return _signature(cls).parameters

    def __init__(self, *args: Any, **options: Any) -> None:
        _refuse_undeclared_arguments(type(self))  # type: ignore[arg-type]
        for name in options:
            self._require_option(name)
        try:
            given = _signature(type(self)).bind(*args, **options)
        except TypeError as error:
            bare = [option.replace(annotation=option.empty) for option in self._options().values()]
            raise TypeError(f"{type(self).__name__}{inspect.Signature(bare)}: {error}") from None
        given.apply_defaults()
        vars(self).update({name: self._checked(name, value) for name, value in given.arguments.items()})
        self._check()

    def _require_option(self, name: str) -> None:
        if name not in self._options():
            raise UnknownOptionError(
                f"{type(self).__name__} has no option {name!r}; {nearest(name, self._options())}"
            )

    def _checked(self, name: str, value: Any) -> Any:
        return checked(f"{type(self).__name__}'s {name}", self._options()[name].annotation, value)

    def _check(self) -> None:
        """Raise if the options do not go together."""

    def _is_editable(self, name: str) -> bool:
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._options():
            is_typo = self._is_built_in() or difflib.get_close_matches(name, self._options(), 1, 0.85)
            is_new = name in self._without or not (name.startswith("_") or hasattr(type(self), name))
            if is_new and is_typo:
                self._require_option(name)
            if (
                self._is_copied
                and not name.startswith("_")
                and _is_plain(inspect.getattr_static(self, name, None))
            ):
                raise AttributeError(
                    f"{type(self).__name__}.{name} is no option, so a change would be neither used nor saved; "
                    f"annotate it in the class, as in `{name}: float = 1.0`"
                )
            return super().__setattr__(name, value)
        if not self._is_editable(name):
            raise AttributeError(f"{type(self).__name__}'s {name} is fixed; make a new {type(self).__name__}")
        before, vars(self)[name] = getattr(self, name), self._checked(name, value)
        try:
            self._check()
        except ValueError:
            vars(self)[name] = before
            raise
        Edits.count += 1

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._options()}

    def clone(self, **changes: Any) -> Self:
        """The same options, but for those changed, with no state."""
        return type(self)(**(self._values() | changes))

    def config(self) -> dict[str, Any]:
        """The class, its version and its options, ready for JSON."""
        return encoded(self)

    def __repr__(self) -> str:
        parts = []
        for name, value in self._values().items():
            option = self._options()[name]
            text = repr(value.tolist() if isinstance(value, np.ndarray) and value.size <= 64 else value)
            if option.default is option.empty and option.kind is not option.KEYWORD_ONLY:
                parts.append(text)
            elif text != repr(self._checked(name, option.default)):
                parts.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(parts)})"


def _is_plain(value: object) -> bool:
    return isinstance(value, Real | str | Sequence | np.ndarray)


@cache
def _refuse_undeclared_arguments(cls: type[Configurable]) -> None:
    """A clone or a file is made from the options alone, so any other argument would go back to its default."""
    _, *arguments = inspect.signature(cls.__init__).parameters.values()
    for argument in arguments:
        if argument.name not in cls._options() and argument.kind not in (
            argument.VAR_POSITIONAL,
            argument.VAR_KEYWORD,
        ):
            raise TypeError(
                f"{cls.__name__}.__init__ takes {argument.name!r}, which would be lost in a copy or a file; remove "
                f"__init__, and annotate it in the class instead, as in `{argument.name}: float = 1.0`"
            )


class _Signature:
    """Lets help() and editors show each class's options."""

    def __get__(self, instance: object, owner: type[Configurable]) -> inspect.Signature:
        return _signature(owner)


Configurable.__signature__ = _Signature()  # type: ignore[attr-defined]


def _declared_signature(cls: type[Configurable]) -> inspect.Signature:
    hints: dict[str, Any] = {}
    positional: dict[str, None] = {}
    for base in reversed(cls.__mro__):
        try:
            annotations = inspect.get_annotations(base, eval_str=True)
        except NameError:  # a type that only the function around the class can see
            annotations = dict.fromkeys(inspect.get_annotations(base), Any)
        by_keyword = False
        for name, hint in annotations.items():
            by_keyword |= hint is KW_ONLY
            if not (name.startswith("_") or name in cls._without or ClassVar in (hint, get_origin(hint))):
                if name not in hints and not by_keyword:
                    positional[name] = None
                hints[name] = hint
    first, option = list(positional)[: cls._most_positional], inspect.Parameter
    return inspect.Signature(
        [
            option(
                name,
                option.POSITIONAL_OR_KEYWORD if name in first else option.KEYWORD_ONLY,
                default=getattr(cls, name, option.empty),
                annotation=hints[name],
            )
            for name in dict.fromkeys([*first, *positional, *hints])
        ]
    )


_signature: Callable[..., inspect.Signature] = cache(_declared_signature)


def encoded(value: Any, arrays: dict[str, np.ndarray] | None = None) -> Any:
    """A value as JSON's types. Arrays go into `arrays`, and are named, if it is given."""
    if isinstance(value, Configurable):
        return {"class": value._saved_name, "version": value.version, **encoded(value._values(), arrays)}
    if isinstance(value, Mapping):
        return {name: encoded(item, arrays) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and arrays is not None:
        arrays[name := f"options/{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError(
        f"{value!r:.200} cannot be saved: an option must be a number, a string, or a list of them"
    )


def decoded(value: Any, array: Callable[[str], np.ndarray] | None = None) -> Any:
    """The inverse of `encoded`. It builds only classes that are already defined, and imports nothing."""
    if isinstance(value, list):
        return [decoded(item, array) for item in value]
    if not isinstance(value, Mapping):
        return value
    if array and set(value) == {"array"}:
        return array(value["array"])
    options = {name: decoded(item, array) for name, item in value.items()}
    if "class" not in options:
        return options
    name = options.pop("class")
    cls = class_named(name, options.pop("version", None))
    return cls(**options)


def class_named(name: str, version: int | None) -> type[Configurable]:
    if name not in _classes:
        raise ValueError(f"no class {name!r} is defined; if it is your own, define or import it first")
    cls = _classes[name]
    if version not in (None, cls.version):
        advice = "upgrade nettk" if cls._is_built_in() else "use the code that saved it"
        raise ValueError(
            f"{name} was saved at version {version!r}, but here it has version {cls.version}; {advice}"
        )
    return cls
