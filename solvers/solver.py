"""A solver is a rule that can also step on its own, outside a trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .checks import NonFiniteError, warn
from .compiler.backend import to_host
from .options import Edits, decoded
from .parameter import Parameter
from .rule import Rule
from .stepper import Stepper, trained


class Solver(Rule):
    """w ← w − lr·d. A subclass declares its options and `buffers`, and computes d in `direction`.

    weight_decay·w joins the gradient, or with `decoupled`, w first shrinks by lr·weight_decay·w
    (without the lr if `decay_times_lr` is off). `state_dtype="bfloat16"` halves the buffers' memory;
    a mapping chooses it by buffer name.

    `buffers` names arrays of the parameter's shape, which start at zero. Or it is a method, which is given the
    starting weights and returns {name: a shape to fill with zeros, or a starting value}.
    """

    def step(self, params: Mapping[str, Parameter], lr_scale: float = 1.0, grad_scale: float = 1.0) -> None:
        """One update of each parameter from its `.grad` times `grad_scale`, not checked for being finite."""
        stepper: Stepper | None = self._stepper
        if not (stepper and params == stepper.params and stepper.edits == Edits.count):
            earlier, stepper = stepper, Stepper.fitting(self, params, stepper)
            if earlier and earlier is not stepper:
                self._warn_of_shared_state(earlier.params, params)
            self._stepper = stepper
        if (lr_scale, grad_scale) != stepper.scales:
            stepper.set_scales(lr_scale, grad_scale)
        stepper.step(self)

    def _warn_of_shared_state(self, earlier: Mapping[str, Parameter], now: Mapping[str, Parameter]) -> None:
        for name in earlier.keys() & now.keys() if self._buffers or callable(self.buffers) else ():
            old, new = earlier[name], now[name]
            if old is not new and not np.may_share_memory(old.value, new.value):
                warn(
                    f"{name!r} was another array at the last step, and takes over that one's state; "
                    "give each layer its own solver, as with solver.clone()",
                )

    def minimize(
        self, params: Mapping[str, Parameter], closure: Callable[[], Any], lr_scale: float = 1.0
    ) -> float:
        """Zero the gradients, let closure() fill them and return the loss, and update. Returns that loss."""
        loss = self._evaluate(params, closure)
        self.step(params, lr_scale)
        return loss

    def _evaluate(self, params: Mapping[str, Parameter], closure: Callable[[], Any]) -> float:
        active = trained(params)
        for parameter in params.values():
            parameter.grad = 0
        if (loss := closure()) is None:
            raise TypeError("the closure must return the loss")
        if not np.isfinite(loss := float(loss)):
            raise NonFiniteError(
                f"the loss is {loss}, so nothing was changed; check the data, or lower the rate"
            )
        for name, parameter in active.items():
            if not np.isfinite(to_host(parameter.grad)).all():
                raise NonFiniteError(f"the gradient of {name!r} is not finite, so nothing was changed")
        return loss


def from_config(config: Mapping[str, Any]) -> Solver:
    """The solver that `solver.config()` describes."""
    if not isinstance(solver := decoded(config), Solver):
        raise ValueError(f'a solver\'s config is like {{"class": "Adam", "lr": 0.001}}, not {config!r:.200}')
    return solver
