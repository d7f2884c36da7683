"""Priors on a parameter. They ignore the decay multipliers, and any number may be used together.

A strength, centre or bound is a number, or an array that broadcasts to the parameter.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from .checks import MustBe, NonNegative
from .compiler.view import broadcasts_to
from .options import Configurable, values_of

Strength = NonNegative | Annotated[np.ndarray, MustBe("0 or more", lambda x: x >= 0)]


class Regularizer(Configurable):
    """The base of the priors. Two are equal if they are of one class and have the same options."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return False
        return all(map(np.array_equal, values_of(self).values(), values_of(other).values()))

    def __hash__(self) -> int:
        return hash(type(self))

    def _check_fits(self, shape: tuple[int, ...]) -> None:
        for name, value in self._values().items():
            if not broadcasts_to(np.shape(value), shape):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has shape {np.shape(value)}, "
                    f"which does not broadcast to the parameter's {shape}"
                )


class Penalty(Regularizer):
    """A term of the loss, whose gradient joins the parameter's before the solver sees it."""

    def _value(self, w: Any) -> Any:
        raise NotImplementedError

    def _gradient(self, w: Any) -> Any:
        raise NotImplementedError


class Proximal(Regularizer):
    """A move that follows the solver's step, given that step's rate for each element."""

    def _moved(self, w: Any, rate: Any) -> Any:
        raise NotImplementedError


class L2(Penalty):
    """g ← g + strength·(w − center)"""

    strength: Strength
    center: float | np.ndarray = 0.0

    def _value(self, w: Any) -> Any:
        return (self.strength * (w - self.center) ** 2).sum() / 2

    def _gradient(self, w: Any) -> Any:
        return self.strength * (w - self.center)


class Orthogonal(Penalty):
    """g ← g + strength·(WWᵀ − I)W, which draws W's rows (one per output) towards an orthonormal set."""

    strength: Strength

    def _check_fits(self, shape: tuple[int, ...]) -> None:
        super()._check_fits(shape)
        if len(shape) < 2:
            raise ValueError(f"Orthogonal needs a weight with rows, not one of shape {shape}")

    def _value(self, w: Any) -> Any:
        if np.ndim(self.strength):
            raise ValueError(
                "Orthogonal with an array of strengths is the gradient of no loss; give one number"
            )
        rows = w.reshape(len(w), -1)
        return self.strength * ((rows @ rows.T - np.eye(len(w))) ** 2).sum() / 4

    def _gradient(self, w: Any) -> Any:
        rows = w.reshape(len(w), -1)
        cubed = rows @ rows.T @ rows if len(rows) <= rows.shape[1] else rows @ (rows.T @ rows)
        return self.strength * (cubed.reshape(w.shape) - w)


class L1(Proximal):
    """Moves w towards `center` by strength·rate, and stops there exactly."""

    strength: Strength
    center: float | np.ndarray = 0.0

    def _moved(self, w: Any, rate: Any) -> Any:
        reach, offset = self.strength * rate, w - self.center
        return np.where(abs(offset) <= reach, self.center, w - np.sign(offset) * reach)


class LowerBound(Proximal):
    """w ← max(w, bound). It acts after any L1, so the bound always holds."""

    bound: float | np.ndarray = 0.0

    def _moved(self, w: Any, rate: Any) -> Any:
        return np.maximum(w, self.bound)


def check_fit(priors: Sequence[Regularizer], shape: tuple[int, ...]) -> None:
    """Raise unless each can act on a parameter of this shape."""
    for prior in priors:
        prior._check_fits(shape)


def penalty(priors: Sequence[Regularizer], w: Any) -> Any:
    """What they add to the loss."""
    return sum(prior._value(w) for prior in priors if isinstance(prior, Penalty))


def penalized(priors: Sequence[Regularizer], w: Any, g: Any) -> Any:
    """The gradient g, plus that of `penalty`."""
    return sum((prior._gradient(w) for prior in priors if isinstance(prior, Penalty)), g)


def moved(priors: Sequence[Regularizer], w: Any, rate: Any) -> Any:
    """w after each proximal move. Bounds come last, so that they always hold."""
    for prior in sorted(priors, key=lambda prior: isinstance(prior, LowerBound)):
        w = prior._moved(w, rate) if isinstance(prior, Proximal) else w
    return w


class _Listed:
    """Takes one regularizer for a list of one."""

    def __call__(self, value: Any) -> Any:
        return (value,) if isinstance(value, Regularizer) else value

    def __repr__(self) -> str:
        return "one or several"


if TYPE_CHECKING:
    Regularizers = Sequence[Regularizer]
else:
    Regularizers = Annotated[Sequence[Regularizer] | Regularizer, _Listed()]
