"""The kinds of attribute through which a trainer shows its run."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Option(Generic[T]):
    """An attribute of a trainer that is the field of that name in its run's `Options`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else getattr(trainer._run_options, self.name)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        setattr(trainer._run_options, self.name, value)


class Reading(Generic[T]):
    """A read-only property of a trainer, whose name a subclass may still use for an attribute of its own."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self._read(trainer)  # type: ignore[return-value]


class _Entries(dict[Any, Any]):
    """A setting's entries. Writing one assigns them all, since an edit of a mere copy would be lost in silence."""

    def __init__(self, entries: dict[Any, Any], assign: Callable[[Any], object]) -> None:
        super().__init__(entries)
        self._assign = assign

    def update(self, *args: Any, **entries: Any) -> None:
        self._assign(self | (given := dict(*args, **entries)))
        super().update(given)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: Any) -> None:
        self._assign({k: x for k, x in self.items() if k != key})
        super().__delitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def editable(setting: Any, assign: Callable[[Any], object]) -> Any:
    """The setting; but if it is a dict, one whose edits are passed on."""
    return _Entries(setting, assign) if isinstance(setting, dict) else setting
