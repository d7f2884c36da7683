"""The names under which classes are saved. A file names its classes, and never imports them.

Release 0.1.0 saved a class under its own name, but a user's as "user.<name>" if nettk had one of that name.
Any other bare name therefore means a user's class for ever, and nettk's later classes are "nettk.<name>".
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from .checks import PACKAGES, package_of, warn

FIRST_RELEASE = frozenset(
    """Activation Adadelta Adagrad Adam AdamW AvgPool BatchNorm BinaryCrossEntropy Concat Container Conv
    ConvTranspose Cosine Dense Dropout ELU Embedding Exponential Flatten Function GELU GlobalAvgPool Hinge Huber
    L1 L2 LBFGS Lamb Layer LayerNorm LeakyReLU Linear Loss LowerBound MaxPool MeanSquaredError Normalize OneCycle
    Orthogonal PReLU Penalty Plain Plateau Proximal RMSNorm RMSprop ReLU Regularizer Reshape Residual SGD Schedule
    Sequential SiLU Sigmoid Softmax SoftmaxCrossEntropy Solver Step Table Tanh Transpose Upsample WithMomentum
    _Binary _Classifier _Convolution _Decay _Finite _LastAxisNorm _Norm _Pool _Reshaping""".split()  # noqa: SIM905
)

CLASSES: dict[str, Any] = {}  # by saved name
_unpickled: WeakSet[type] = WeakSet()
_preferred: ContextVar[dict[str, Any]] = ContextVar("preferred")


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in PACKAGES


def saved_name(cls: type) -> str:
    if is_built_in(cls):
        return cls.__name__ if cls.__name__ in FIRST_RELEASE else f"nettk.{cls.__name__}"
    return f"user.{cls.__name__}" if cls.__name__ in FIRST_RELEASE else cls.__name__


def overrides(cls: type, method: str) -> bool:
    """Whether the class has this method from a user's code, and not from nettk's."""
    return not all(is_built_in(base) for base in cls.__mro__ if method in vars(base))


def register(cls: type) -> None:
    """Of users' classes with one name, the latest counts, as when a notebook's cell is run again.

    cloudpickle makes an empty class for each that it loads, and drops that if the process has the class
    already. So such a class takes the name from another only once it is used.
    """
    if "cloudpickle" in _caller():
        _unpickled.add(cls)
        CLASSES.setdefault(saved_name(cls), cls)
    else:
        CLASSES[saved_name(cls)] = cls


def note_use(cls: type) -> None:
    if cls in _unpickled:
        CLASSES[saved_name(cls)] = cls


def warn_of_namesakes(things: Iterable[object]) -> None:
    """A file or a copy could not tell their classes apart."""
    seen: dict[str, type] = {}
    for cls in map(type, things):
        if seen.setdefault(saved_name(cls), cls) is not cls:
            warn(
                f"two different classes here are called {cls.__name__}, and a file or a copy will take both for "
                "one of them; give each a name of its own"
            )


def classes_to_pickle(things: Iterable[object]) -> list[type]:
    """For `__reduce__`: the users' classes among those of the things, if they can go along.

    They can in a copy, and with cloudpickle, which takes them to joblib's workers. A plain pickle has only
    their names, as a file does, so that it loads wherever classes of those names are defined.
    """
    can_travel = (caller := _caller()) == "copy" or "cloudpickle" in caller or caller.startswith("dill")
    return [cls for cls in dict.fromkeys(map(type, things)) if can_travel and not is_built_in(cls)]


@contextmanager
def preferring(classes: Iterable[type]) -> Iterator[None]:
    """Meanwhile, these classes are the ones that their names mean."""
    token = _preferred.set(_preferred.get({}) | {saved_name(cls): cls for cls in classes})
    try:
        yield
    finally:
        _preferred.reset(token)


def _caller() -> str:
    """The module whose code has called into nettk's, other than by way of making a class."""
    frame = inspect.currentframe()
    while frame and package_of(frame) in (*PACKAGES, "types", "abc"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


def class_named(name: str, version: int | None) -> Any:
    if (cls := _preferred.get({}).get(name) or CLASSES.get(name)) is None:
        is_ours = name.startswith("nettk.")
        advice = "upgrade nettk" if is_ours else "if it is your own, define or import it first"
        raise ValueError(f"no class {name!r} is defined; {advice}")
    if version not in (None, cls.version):
        advice = "upgrade nettk" if is_built_in(cls) else "use the code that saved it"
        raise ValueError(
            f"{name} was saved at version {version!r}, but here it has version {cls.version}; {advice}"
        )
    return cls
