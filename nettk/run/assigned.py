"""Warns of options that a user has assigned to the chosen solvers, where they cannot be what was meant."""

from collections.abc import Mapping

from solvers import Solver, WhitenedAdam
from solvers.checks import warn
from solvers.options import unedited

TOO_SLOW = 1 / 20  # of the chosen rates, below which assigned ones get a warning
MOST_SHRINKING = 0.1  # of its weights, that an assigned decay may take in a step without a warning


def warn_of_assigned_decay(own: Mapping[str, Solver]) -> None:
    for path, solver in own.items():
        is_mismatched = unedited(solver, ("lr", "weight_decay")) == ["lr"]
        if is_mismatched and solver.lr > 1 and solver.lr * solver.weight_decay > MOST_SHRINKING:
            warn(
                f"layer {path!r} was given a rate of {solver.lr:g} so that its weights can grow, and at that "
                f"rate your weight_decay of {solver.weight_decay:g} will not let them; set the layer's wd_mult "
                "instead, which scales the chosen decay"
            )


def has_only_assigned_rates(own: Mapping[str, Solver]) -> bool:
    return bool(own) and not any(unedited(solver, ["lr"]) for solver in own.values())


def warn_of_adams_rate(own: Mapping[str, Solver], chosen: Mapping[str, Solver]) -> None:
    """A rate such as 0.001 for every layer is a habit from Adam. `chosen` has the solvers as they would have been."""
    paths = [path for path, solver in own.items() if isinstance(solver, WhitenedAdam)]
    if paths and all(0 < own[path].lr < TOO_SLOW * chosen[path].lr for path in paths):
        path = paths[0]
        warn(
            f"layer {path!r} was given a rate of {own[path].lr:g} where {chosen[path].lr:g} was chosen, and the "
            "others likewise. WhitenedAdam's rate is relative to a weight's size, and so far above Adam's; to "
            "train more gently, set trainer.lr_scale instead"
        )
