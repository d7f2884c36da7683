from dataclasses import KW_ONLY
from typing import Any

from .checks import Fraction, NonNegative
from .parts import WithMomentum
from .rule import State


class SGD(WithMomentum):
    """d = g, with optional momentum: b ← momentum·b + (1 − dampening)·g and w ← w − lr·b."""

    lr: NonNegative = 0.01
    _: KW_ONLY
    dampening: Fraction = 0.0
    nesterov: bool = False
    lr_in_momentum: bool = False

    def direction(self, w: Any, g: Any, state: State) -> Any:
        return g

    def _check(self) -> None:
        super()._check()
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("SGD's nesterov needs a momentum above 0, such as 0.9, and no dampening")
