"""The names under which classes are saved. A file names its classes, and never imports them.

Release 0.1.0 saved a class under its own name, but a user's as "user.<name>" if nettk had one of that name.
Any other bare name therefore means a user's class for ever, and nettk's later classes are "nettk.<name>".
"""

from typing import Any

from .checks import PACKAGES

FIRST_RELEASE = frozenset(
    """Activation Adadelta Adagrad Adam AdamW AvgPool BatchNorm BinaryCrossEntropy Concat Container Conv
    ConvTranspose Cosine Dense Dropout ELU Embedding Exponential Flatten Function GELU GlobalAvgPool Hinge Huber
    L1 L2 LBFGS Lamb Layer LayerNorm LeakyReLU Linear Loss LowerBound MaxPool MeanSquaredError Normalize OneCycle
    Orthogonal PReLU Penalty Plain Plateau Proximal RMSNorm RMSprop ReLU Regularizer Reshape Residual SGD Schedule
    Sequential SiLU Sigmoid Softmax SoftmaxCrossEntropy Solver Step Table Tanh Transpose Upsample WithMomentum
    _Binary _Classifier _Convolution _Decay _Finite _LastAxisNorm _Norm _Pool _Reshaping""".split()  # noqa: SIM905
)

CLASSES: dict[str, Any] = {}  # by saved name


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in PACKAGES


def saved_name(cls: type) -> str:
    if is_built_in(cls):
        return cls.__name__ if cls.__name__ in FIRST_RELEASE else f"nettk.{cls.__name__}"
    return f"user.{cls.__name__}" if cls.__name__ in FIRST_RELEASE else cls.__name__


def register(cls: type) -> None:
    """Of users' classes with one name, the latest counts, as when a notebook's cell is run again."""
    CLASSES[saved_name(cls)] = cls


def class_named(name: str, version: int | None) -> Any:
    if name not in CLASSES:
        advice = (
            "upgrade nettk" if name.startswith("nettk.") else "if it is your own, define or import it first"
        )
        raise ValueError(f"no class {name!r} is defined; {advice}")
    cls = CLASSES[name]
    if version not in (None, cls.version):
        advice = "upgrade nettk" if is_built_in(cls) else "use the code that saved it"
        raise ValueError(
            f"{name} was saved at version {version!r}, but here it has version {cls.version}; {advice}"
        )
    return cls
