"""Catches what users write from the habits of other toolkits, and says what to write here instead."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

from solvers.checks import nearest
from solvers.options import UnknownOptionError

P = ParamSpec("P")
T = TypeVar("T")

ADVICE = {
    ("lr", "learning_rate"): "give the Trainer a solver, like solvers.AdamW(1e-3), or set trainer.lr_scale",
    ("weight_decay", "momentum"): "it is an option of a solver, as in Trainer(net, solvers.SGD(0.1, ...))",
    ("optimizer",): "write Trainer(net, solver), or leave it out to have one chosen",
    ("loss", "criterion", "device"): "give the loss and the device to the Net",
    ("batch_size", "schedule", "checkpoint", "seed", "clip_norm"): "give it to Trainer(...)",
    ("epochs", "steps", "callbacks", "metrics", "validation", "shuffle"): "give it to fit",
    ("verbose",): "use fit's progress=",
    ("validation_data", "validation_split"): "hold some samples out, and give fit validation=(x, y)",
    ("class_weight",): "give class_weights or pos_weight to the loss, or sample_weight to fit",
}


def with_advice(method: Callable[P, T]) -> Callable[P, T]:
    """Have a method answer an unknown keyword with what to write instead."""
    known = list(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def advising(*args: P.args, **keywords: P.kwargs) -> T:
        for name in (name for name in keywords if name not in known):
            advice = next((x for names, x in ADVICE.items() if name in names), nearest(name, known))
            raise UnknownOptionError(
                f"{method.__qualname__.removesuffix('.__init__')} takes no {name!r}; {advice}"
            )
        return method(*args, **keywords)

    return advising


def require_arguments(function: Callable[..., Any], usage: str, *args: object, **keywords: object) -> None:
    """Refuse a function that cannot take such arguments, as its first call may be an epoch away."""
    # A proxy or a mock has the signature of what it stands for, and only its `__call__` tells what it takes.
    is_plain = type(function) in (FunctionType, MethodType, partial) or isinstance(function, type)
    called = function if is_plain else function.__call__  # type: ignore[operator]
    try:
        inspect.signature(called, follow_wrapped=False).bind(*args, **keywords)
    except ValueError:  # it has no signature
        pass
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(f"{usage}, and {name} cannot be called so ({error})") from None
