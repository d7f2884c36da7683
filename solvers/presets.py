"""Other programs' solvers, with their defaults. Keywords change any of our options."""

from typing import Any, Literal

from .adadelta import Adadelta
from .adagrad import Adagrad
from .adam import Adam
from .checks import checked
from .rmsprop import RMSprop
from .sgd import SGD
from .solver import Solver

__all__ = ["dlib_adam", "dlib_sgd", "popart", "tensorflow_rmsprop", "vectorflow_adagrad", "vectorflow_adam"]

PopartMode = Literal["adagrad", "rmsprop", "centered_rmsprop", "adadelta"]
PopartDecay = Literal["decay", "l2"]


def dlib_sgd(lr: float = 0.01, **changes: Any) -> SGD:
    return SGD(lr, momentum=0.9, weight_decay=5e-4, lr_in_momentum=True).clone(**changes)


def dlib_adam(lr: float = 0.01, **changes: Any) -> Adam:
    """The rate is that of dlib's trainer, whatever the solver; its examples give Adam 0.001."""
    return Adam(lr, weight_decay=5e-4, eps_mode="uncorrected").clone(**changes)


def vectorflow_adagrad(lr: float, **changes: Any) -> Adagrad:
    """vectorflow has no default rate, and sums a batch's gradients where a Trainer averages them."""
    return Adagrad(lr, eps=1e-8, eps_mode="inside").clone(**changes)


def vectorflow_adam(lr: float, **changes: Any) -> Adam:
    return Adam(lr).clone(**changes)


def popart(
    mode: PopartMode = "rmsprop", lr: float = 0.01, *, decay: PopartDecay = "decay", **changes: Any
) -> Solver:
    """PopART's Adaptive optimizer. Its weight decay is decoupled ("decay") or joins the gradient ("l2")."""
    modes = {
        "adagrad": Adagrad(),
        "rmsprop": RMSprop(),
        "centered_rmsprop": RMSprop(centered=True),
        "adadelta": Adadelta(rho=0.99),
    }
    defaults = {"lr": lr, "eps": 1e-6, "decoupled": checked("decay", PopartDecay, decay) == "decay"}
    return modes[checked("mode", PopartMode, mode)].clone(**defaults | changes)


def tensorflow_rmsprop(lr: float = 0.01, *, decay: PopartDecay = "decay", **changes: Any) -> Solver:
    """TensorFlow's rule, as PopART's TF variant has it: with momentum, decoupled decay leaves out the rate."""
    rule = {"eps_mode": "inside", "initial_accumulator": 1.0, "lr_in_momentum": True}
    rule["decay_times_lr"] = not changes.get("momentum")
    return popart("rmsprop", lr, decay=decay, **rule | changes)
