"""The kinds of attribute through which a trainer shows its run."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from solvers.checks import warn

T = TypeVar("T")


class Option(Generic[T]):
    """An attribute of a trainer that is the field of that name in its run's `Options`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else getattr(trainer._run_options, self.name)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        setattr(trainer._run_options, self.name, value)


class ReadOnly(Generic[T]):
    """A read-only property of a trainer, whose name a subclass may still use for an attribute of its own."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self._read(trainer)  # type: ignore[return-value]


class Copies:
    """The dicts that a trainer has given out for its settings. An edit of one is lost unless it is assigned back."""

    def __init__(self) -> None:
        self._given: dict[str, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # each, and what it held then

    def give(self, name: str, value: T) -> T:
        self._warn_if_edited(name)
        if isinstance(value, dict):
            self._given[name] = value, dict(value)
        return value

    def forget(self, name: str) -> None:
        self._given.pop(name, None)

    def warn_of_edits(self) -> None:
        for name in list(self._given):
            self._warn_if_edited(name)

    def _warn_if_edited(self, name: str) -> None:
        now, then = self._given.get(name, (None, None))
        if now != then:
            self.forget(name)
            warn(f"trainer.{name} gave a copy, so editing that does nothing; assign the edited dict to it")
