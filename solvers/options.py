"""Annotated class attributes as options: one declaration gives the constructor, checks, repr and config."""

from __future__ import annotations

import difflib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import cache
from numbers import Real
from types import SimpleNamespace
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform, get_args, get_origin, get_type_hints

import numpy as np

from .checks import checked, nearest, warn
from .registry import class_named, is_built_in, note_use, register, saved_name

T = TypeVar("T", bound="Configurable")
Thing = TypeVar("Thing")

ATTRIBUTES = "other attributes"  # a key that no option can have
_WORK = ("__init__", "build", "forward", "backward", "function", "derivative", "direction", "at")


class UnknownOptionError(ValueError, TypeError, AttributeError):
    """A mistyped name: a bad option to nettk's contract, and a bad keyword or attribute to Python's."""


class Edits:
    """Counts changes to any option, so that a planned step needs one comparison to know that it is current."""

    count = 0
    looks = 0  # at a solver's state, whose step may then have been edited. Only periodic work need follow


class _Signature:
    """Lets `help` show each class's options, with their plain types."""

    def __get__(self, instance: object, owner: type[Configurable]) -> inspect.Signature:
        options = options_of(owner)
        plain = get_type_hints(SimpleNamespace(__annotations__={k: x.annotation for k, x in options.items()}))
        return inspect.Signature([option.replace(annotation=plain[name]) for name, option in options.items()])


@dataclass_transform(eq_default=False)
class Configurable:
    """An object that is wholly described by its options, which its class declares as a dataclass would.

    Options after `_: KW_ONLY` are keyword-only. A built-in class withdraws an inherited option by
    annotating it as a `ClassVar`. Raise `version` when the options change.
    """

    version: ClassVar[int] = 1
    __signature__ = _Signature()
    _most_positional: ClassVar[int] = 99
    _is_copied: ClassVar[bool] = False  # into kernels or clones, which see a change only to an option
    _assigned = frozenset[str]()  # the attributes that `attributes_of` looks at
    _revision = 0  # how often those have been assigned, if it is copied into kernels
    _edited = frozenset[str]()  # the options that have been assigned since it was made

    def __init_subclass__(cls) -> None:
        register(cls)

    def __init__(self, *args: Any, **options: Any) -> None:
        _refuse_undeclared_arguments(cls := type(self))  # type: ignore[arg-type]
        note_use(cls)
        for name in options:
            self._require_option(name)
        try:
            given = _signature(cls).bind(*args, **options)
        except TypeError as error:
            bare = [option.replace(annotation=option.empty) for option in options_of(cls).values()]
            raise TypeError(f"{cls.__name__}{inspect.Signature(bare)}: {error}") from None
        given.apply_defaults()
        vars(self).update({name: self._checked(name, value) for name, value in given.arguments.items()})
        self._begin(args)
        self._check()

    def _begin(self, args: Sequence[Any]) -> None:
        """Set up any private state. An `__init__` would hide the options from editors."""

    def _require_option(self, name: str) -> None:
        if name not in (options := options_of(cls := type(self))):
            raise UnknownOptionError(f"{cls.__name__} has no option {name!r}; {nearest(name, options)}")

    def _checked(self, name: str, value: Any) -> Any:
        return checked(f"{type(self).__name__}'s {name}", options_of(type(self))[name].annotation, value)

    def _check(self) -> None:
        """Raise if the options do not go together."""

    def _is_editable(self, name: str) -> bool:
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in options_of(type(self)):
            if not name.startswith("_"):
                self._note_attribute(name, value)
            return super().__setattr__(name, value)
        if not self._is_editable(name):
            raise AttributeError(f"{type(self).__name__}'s {name} is fixed; make a new {type(self).__name__}")
        before, vars(self)[name] = getattr(self, name), self._checked(name, value)
        try:
            self._check()
        except ValueError:
            vars(self)[name] = before
            raise
        self._edited |= {name}
        Edits.count += 1

    def _note_attribute(self, name: str, value: Any) -> None:
        """An attribute that is no option is refused if it is a typo, or if kernels would not see the change."""
        cls = type(self)
        is_withdrawn = any(name in options_of(base) for base in cls.__mro__ if issubclass(base, Configurable))
        is_typo = is_built_in(cls) or difflib.get_close_matches(name, options_of(cls), 1, 0.85)
        if is_typo and (is_withdrawn or not hasattr(cls, name)):
            self._require_option(name)
        if self._is_copied and _is_plain(inspect.getattr_static(self, name, None)):
            raise AttributeError(
                f"{cls.__name__}.{name} is no option, so a change would be neither used nor saved; "
                f"annotate it in the class, as in `{name}: float = 1.0`"
            )
        if not (is_built_in(cls) or _is_at_work(self)):
            self._assigned |= {name}
            if self._is_copied:
                self._revision, Edits.count = self._revision + 1, Edits.count + 1
            if not _is_data(value) and not isinstance(getattr(cls, name, None), property | None):
                warn(
                    f"{cls.__name__}.{name} is no number, string or array, so copies and files will not have it"
                )

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in options_of(type(self))}

    def clone(self, **changes: Any) -> Self:
        """The same options, but for those changed, with no state."""
        return with_attributes(type(self)(**(self._values() | changes)), attributes_of(self))

    def config(self) -> dict[str, Any]:
        """The class, its version and its options, ready for JSON."""
        return encoded(self)

    def __repr__(self) -> str:
        parts = []
        for name, value in self._values().items():
            option = options_of(type(self))[name]
            text = repr(value.tolist() if isinstance(value, np.ndarray) and value.size <= 64 else value)
            if option.default is option.empty and option.kind is not option.KEYWORD_ONLY:
                parts.append(text)
            elif text != repr(self._checked(name, option.default)):
                parts.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(parts)})"


def options_of(cls: type[Configurable]) -> Mapping[str, inspect.Parameter]:
    return _signature(cls).parameters


def unedited(thing: Configurable, names: Iterable[str]) -> list[str]:
    """Those of these options that it has, and that have not been assigned since it was made."""
    return [name for name in names if name in options_of(type(thing)) and name not in thing._edited]


def revise(thing: Configurable, name: str, value: Any) -> None:
    """Set an option on the user's behalf, so that it still counts as `unedited`."""
    edited = thing._edited
    setattr(thing, name, value)
    thing._edited = edited


def values_of(thing: Configurable) -> dict[str, Any]:
    """The values of its options, by name, as a file holds them."""
    return thing._values()


def is_alike(first: Configurable, second: Configurable) -> bool:
    """Whether they have the same class and options."""
    return type(first) is type(second) and encoded(first._values()) == encoded(second._values())


def revision_of(thing: Configurable) -> int:
    """A count that moves whenever a user assigns an attribute that is no option."""
    return thing._revision


def attributes_of(thing: Configurable) -> dict[str, Any]:
    """The data that a program has set on one of its own objects beside the options. Copies and files keep it."""
    return {name: value for name, value in vars(thing).items() if name in thing._assigned and _is_data(value)}


def with_attributes(thing: T, attributes: Mapping[str, Any]) -> T:
    for name, value in attributes.items():
        if is_built_in(type(thing)) or name.startswith("_") or name in options_of(type(thing)):
            raise ValueError(f"{type(thing).__name__} can have no attribute {name!r:.80}")
        vars(thing).update({name: value, "_assigned": thing._assigned | {name}})
    return thing


def stand_in(thing: Thing, changes: Mapping[str, Any]) -> Thing:
    """A shallow copy whose attributes are changed with no checks, so that they may be traced."""
    copy = object.__new__(type(thing))
    vars(copy).update(vars(thing), **changes)
    return copy


def _is_at_work(thing: object) -> bool:
    """Whether this is a call from one of the methods by which nettk runs the object, which may keep caches."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(frame.f_code.co_name in _WORK and frame.f_locals.get("self") is thing for frame in frames)


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, int | float | str)


def _is_plain(value: object) -> bool:
    return isinstance(value, Real | str | Sequence | np.ndarray)


@cache
def _refuse_undeclared_arguments(cls: type[Configurable]) -> None:
    """A clone or a file is made from the options alone, so any other argument would go back to its default."""
    _, *arguments = inspect.signature(cls.__init__).parameters.values()
    for argument in arguments:
        is_starred = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if not (is_starred or argument.name in options_of(cls)):
            raise TypeError(
                f"{cls.__name__}.__init__ takes {argument.name!r}, which would be lost in a copy or a file; remove "
                f"__init__, and annotate it in the class instead, as in `{argument.name}: float = 1.0`"
            )


def _declared_signature(cls: type[Configurable]) -> inspect.Signature:
    """The class's own options come first, and then those that its whole family has."""
    hints: dict[str, Any] = {}
    positional: list[str] = []
    family: set[str] = set()
    for base in reversed(cls.__mro__):
        by_keyword = False
        for name, hint in _annotations(base).items():
            by_keyword |= hint is KW_ONLY
            if ClassVar in (hint, get_origin(hint)):
                if is_built_in(base):
                    hints.pop(name, None)
            elif not name.startswith("_"):
                positional += [] if name in hints or by_keyword else [name]
                hints[name] = hint
        family |= set(hints) if Configurable in base.__bases__ else set()
    first = [name for name in positional if name in hints][: cls._most_positional]

    def option(name: str) -> inspect.Parameter:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name in first else inspect.Parameter.KEYWORD_ONLY
        default = getattr(cls, name, inspect.Parameter.empty)
        return inspect.Parameter(name, kind, default=default, annotation=hints[name])

    names = dict.fromkeys([*first, *sorted(hints, key=family.__contains__)])
    return inspect.Signature(list(map(option, names)))


def _annotations(cls: type) -> dict[str, Any]:
    try:
        return inspect.get_annotations(cls, eval_str=True)
    except NameError:  # a type that only the function around the class can see
        if sys.version_info >= (3, 14):  # where even their names must be asked for with care
            import annotationlib

            return dict.fromkeys(annotationlib.get_annotations(cls, format=annotationlib.Format.STRING), Any)
        return dict.fromkeys(inspect.get_annotations(cls), Any)


_signature: Callable[..., inspect.Signature] = cache(_declared_signature)


def header_of(thing: Configurable, arrays: dict[str, np.ndarray] | None) -> dict[str, Any]:
    """What a file says of an object apart from its options."""
    for name, value in thing._values().items():
        if isinstance(value, Mapping) and (key := _stands_for(value)):
            warn(f"a file cannot give back the key {key!r} of {type(thing).__name__}'s {name}; rename it")
        is_lossy = isinstance(value, Mapping) and not all(isinstance(key, str) for key in value)
        if is_lossy and not _numeric_keys(options_of(type(thing))[name].annotation):
            warn(
                f"a file will give back the keys of {type(thing).__name__}'s {name} as strings; "
                f"if they are numbers, annotate it so, as in `{name}: dict[int, float]`"
            )
    header = {"class": saved_name(type(thing)), "version": thing.version}
    attributes = attributes_of(thing)
    return header | {ATTRIBUTES: encoded(attributes, arrays)} if attributes else header


def encoded(value: Any, arrays: dict[str, np.ndarray] | None = None) -> Any:
    """A value as JSON's types. Arrays go into `arrays`, and are named, if it is given."""
    if isinstance(value, Configurable):
        return {**header_of(value, arrays), **encoded(value._values(), arrays)}
    if isinstance(value, Mapping):
        return {name: encoded(item, arrays) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and arrays is not None:
        arrays[name := f"options/{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if value is None or isinstance(value, str | int | float):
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
    if (kind := _stands_for(value)) == "array" and array:
        return array(value["array"])
    if kind == "slice":
        return slice(*value["slice"])
    options = {name: decoded(item, array) for name, item in value.items()}
    if kind != "class":
        return options
    cls = class_named(options.pop("class"), options.pop("version", None))
    attributes = options.pop(ATTRIBUTES, {})
    for name in options.keys() & options_of(cls).keys():
        if isinstance(options[name], dict) and (keys := _numeric_keys(options_of(cls)[name].annotation)):
            options[name] = {_as_number(keys, key): item for key, item in options[name].items()}
    return with_attributes(cls(**options), attributes)


def _stands_for(value: Mapping[Any, Any]) -> str | None:
    """The key that marks an encoded dict as an object, an array or a slice. None if it is just a dict."""
    match value:
        case {"class": str()}:
            return "class"
        case {"array": str()} | {"slice": [_, _, _]} if len(value) == 1:
            return next(iter(value))
    return None


def _numeric_keys(hint: Any) -> type | None:
    """The type of a dict's keys, if this annotation says that they are numbers. JSON makes them strings."""
    hints = (x for x in (hint, *get_args(hint)) if get_origin(x) in (dict, Mapping))
    kinds = [key for x in hints for key in get_args(x)[:1]]
    return kinds[0] if kinds in ([int], [float]) else None


def _as_number(kind: type, key: Any) -> Any:
    """Nothing holds a dict's keys to its annotation, so one may be no number."""
    try:
        return kind(key) if isinstance(key, str) else key
    except ValueError:
        return key
