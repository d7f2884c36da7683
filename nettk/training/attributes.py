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
