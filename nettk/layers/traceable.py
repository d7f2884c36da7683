"""What layers and losses that are written as one NumPy `function` share: how that code is traced."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from types import FrameType
from typing import Any, Self, TypeVar

import numpy as np

from solvers.checks import PACKAGES, is_mixed, package_of, warn
from solvers.compiler import Array, Backend, Plan, TraceError
from solvers.compiler.autodiff import Variable, constant
from solvers.options import Edits, attributes_of, options_of, stand_in
from solvers.registry import is_built_in, overrides

from ..data.arrays import labels_of

TUNABLE = ("lr_mult", "wd_mult", "bias_lr_mult", "bias_wd_mult", "regularizers")

T = TypeVar("T", bound="Traceable")


class _Floats(dict[tuple[str, Backend, np.dtype], Array]):
    """An object's float options on each device, where its kernels read them. A copy starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Floats, ()


class _Option(Variable):
    """A float option that is read at run time."""

    def __hash__(self) -> int:
        if _is_users(sys._getframe(1)):  # as in `self.p in {1, 2}`, which would be False
            raise TraceError("a set or a dict needs the option's value")
        return id(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if _is_users(sys._getframe(1)):  # as in `isinstance(self.p, float)`
            raise TraceError("its type needs the option's value")
        return _Option


class Traceable:
    """A mixin for a `Configurable`. Its `function` is not declared here, since a user's option may be so named."""

    _floats_are_built_in = False  # since its code needs their values, as for an `if`
    _option_labels: Mapping[str, list[Any]] = {}  # the index of each that was given as a pandas Series

    def _checked(self, name: str, value: Any) -> Any:
        if (labels := labels_of(value)) or name in self._option_labels:
            self._option_labels = {**self._option_labels, name: labels}
        return super()._checked(name, value)  # type: ignore[misc]

    @property
    def _has_function(self) -> bool:
        return callable(getattr(type(self), "function", None)) and not overrides(type(self), "forward")

    def _float_options(self) -> dict[str, float]:
        """Those of a user's `function`, which may be set at any time."""
        if is_built_in(type(self)) or not self._has_function:
            return {}
        values = {name: getattr(self, name) for name in options_of(type(self)) if name not in TUNABLE}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if isinstance(value, float)}

    def _traced_options(self: Any) -> list[Any]:
        """The options and attributes that plans have built in, in a form that can be compared."""
        values = self._values() | (attributes_of(self) if self._has_function else {})
        spared = {*TUNABLE, *(() if self._floats_are_built_in else self._float_options())}
        return [x.tobytes() if isinstance(x, np.ndarray) else x for k, x in values.items() if k not in spared]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in getattr(self, "_assigned", ()) and self._has_function:
            Edits.count += 1
        self._upload_floats()

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy that shared these tables would write the original's statistics and floats."""
        tables = ("_buffers", "_declared", "_floats_on_devices")
        return {name: copy(x) if name in tables else x for name, x in vars(self).items()}

    def _upload_floats(self) -> None:
        for (name, backend, _), array in vars(self).get("_floats_on_devices", {}).items():
            backend.write(array, np.array(self._float_options().get(name, 0)))

    def _traced(self, plan: Plan, use: Callable[[Self], Any]) -> Variable:
        """What `use` returns for a stand-in, whose float options are read at run time if its code allows that."""
        floats = self._float_options()
        with _located():
            if floats and not (self._floats_are_built_in or self._may_ask_types(floats)):
                variables = {name: self._read_at_run_time(plan, name, x) for name, x in floats.items()}
                self._upload_floats()
                with suppress(Exception):  # any true fault comes up again below
                    return self._result(plan, use(self._stand_in(variables)))
            result = self._result(plan, use(self._stand_in({})))
        self._floats_are_built_in = bool(floats)
        return result

    def _read_at_run_time(self, plan: Plan, name: str, value: float) -> Variable:
        arrays = vars(self).setdefault("_floats_on_devices", _Floats())
        if (key := (name, plan.backend, plan.dtype)) not in arrays:
            arrays[key] = plan.backend.zeros((), plan.dtype)
        return _Option(plan.array(arrays[key]), "full", details=(value,))

    def _may_ask_types(self, names: Iterable[str]) -> bool:
        """Whether any of these options may be other than a number, so that its code would use `isinstance`."""
        return any(is_mixed(options_of(type(self))[name].annotation) for name in names)  # type: ignore[arg-type]

    def _stand_in(self, changes: dict[str, Any]) -> Self:
        return stand_in(self, {"_floats_on_devices": {}, **changes})

    def _result(self, plan: Plan, returned: Any) -> Variable:
        if not isinstance(returned, Variable | np.ndarray | int | float):
            raise TypeError(f"{type(self).__name__}.function must return one array, not {returned!r:.80}")
        (result := constant(plan, returned)).require_current(plan)
        return result.astype(float, copy=False)


def warn_of_other_order(traceable: Traceable, names: Sequence[object], what: str) -> None:
    """Warn if one of its options was labelled with these names, or their texts, but in another order."""
    for option, labels in traceable._option_labels.items():
        given = labels if set(labels) == set(names) else list(map(str, labels))
        if set(given) == set(names) and given != list(names):
            warn(
                f"{type(traceable).__name__}'s {option} is taken by position, but its index is {labels!r:.200} "
                f"while {what} are {list(names)!r:.200}; put it in their order, as with .loc"
            )


def is_function(traceable: Traceable) -> bool:
    """Whether it is written as a `function`."""
    return traceable._has_function


def with_floats_nudged(traceable: T) -> T | None:
    """A stand-in with ½ for each float option of 0 or 1 that plans read at run time, as those may hide a term."""
    hiding = {name: 0.5 for name, value in traceable._float_options().items() if value in (0, 1)}
    return traceable._stand_in(hiding) if hiding and not traceable._floats_are_built_in else None


def build_in_floats(traceable: Traceable) -> None:
    """From now on, a change to one of its float options makes plans stale."""
    traceable._floats_are_built_in = True


def arguments_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


@contextmanager
def noting_lost_state(traced: Traceable) -> Iterator[None]:
    """Warns if an attribute that held numbers is given a traced array, as for a running mean."""
    names = [name for name, x in vars(traced).items() if isinstance(x, np.ndarray | int | float)]
    yield
    for name in (name for name in names if isinstance(vars(traced).get(name), Variable)):
        warn(
            f"{type(traced).__name__}.function sets self.{name}, but it is only traced, so that is lost; "
            "a function can keep nothing between batches but its parameters"
        )


def _is_users(frame: FrameType) -> bool:
    return package_of(frame) not in (*PACKAGES, "numpy", "contextlib", "abc")


@contextmanager
def _located() -> Iterator[None]:
    """Begins the message of an error in traced code with the user's own file and line, rather than a library's."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        frames = [(x.f_code, line) for x, line in traceback.walk_tb(error.__traceback__) if _is_users(x)]
        if not frames:
            raise
        code, line = ([x for x in frames if "-packages" not in x[0].co_filename] or frames)[-1]
        kind = next(x for x in (TraceError, TypeError, ValueError, IndexError) if isinstance(error, x))
        raise kind(f"{code.co_filename}, line {line}, in {code.co_qualname}: {error}") from error
