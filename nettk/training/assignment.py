"""Which solver each layer has."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from solvers import LBFGS, Solver
from solvers.options import checked, class_named
from solvers.update import Trainee

from ..layers import Layer
from ..net import Net
from ..wiring import Selector


def plain(selector: Selector) -> Any:
    """A selector as JSON's types."""
    if isinstance(selector, type):
        return {"layer_class": selector._saved_name}
    if isinstance(selector, Layer):
        return selector._path
    return selector if isinstance(selector, str) else sorted(map(plain, selector), key=str)


def selector_from(selector: Any) -> Any:
    """The inverse of `plain`, fit to be a dictionary's key."""
    if isinstance(selector, list):
        return tuple(map(selector_from, selector))
    return selector if isinstance(selector, str) else class_named(selector["layer_class"], None)


def check_plain(selector: Any) -> None:
    """Raise unless `plain` could have given this. It is not matched, which takes time for each layer."""
    if isinstance(selector, list):
        for part in selector:
            check_plain(part)
    elif not isinstance(selector, str) and not issubclass(class_named(selector["layer_class"], None), Layer):
        raise ValueError(f"{selector!r:.200} selects no class of layer")


def matching(net: Net, selector: Any) -> set[str]:
    """The paths that a plain selector matches now: none, if its layers have been replaced."""
    if isinstance(selector, list):
        return set().union(*(matching(net, part) for part in selector))
    if isinstance(selector, str):
        tops = net._wiring.named(selector)
    else:
        kind = class_named(selector["layer_class"], None)
        tops = [layer for layer in net._wiring.layers.values() if isinstance(layer, kind)]
    return {layer._path for top in tops for layer in top._inside()}


class Assignment(Mapping[str, Solver]):
    """{path: that layer's own solver}. A layer new to the net gets a clone from the last rule that matches it.

    LBFGS is the exception: all layers share the one object, whose state is keyed like `net.params`.
    """

    def __init__(self, net: Net) -> None:
        self._net = net
        self._rules: list[tuple[Any, Solver]] = []
        self._owned: dict[Layer, Solver] = {}
        self._originals: list[tuple[Solver, Solver]] = []  # what the user gave, and what it was then

    def _current(self) -> dict[str, Solver]:
        layers = {path: layer for path, layer in self._net._wiring.layers.items() if layer._params}
        if fresh := {path for path, layer in layers.items() if layer not in self._owned}:
            for selector, solver in self._rules:
                for path in fresh & matching(self._net, selector):
                    self._owned[layers[path]] = solver if isinstance(solver, LBFGS) else solver.clone()
            if whole := self._whole_net:
                whole.state = {}
            self._owned = {layer: self._owned[layer] for layer in layers.values()}
        return {path: self._owned[layer] for path, layer in layers.items()}

    @property
    def _whole_net(self) -> LBFGS | None:
        solver = self._rules[0][1]
        return solver if isinstance(solver, LBFGS) else None

    def _assign(self, selector: Selector | None, solver: Solver, keep_state: bool = False) -> list[str]:
        """Give a clone to each selected layer, or with no selector to all."""
        checked("a solver", Solver, solver)
        before = self._current() if self._rules else {}
        paths = list(before if selector is None else self._net._with_params(selector))
        is_all = len(paths) == len(before)
        if not is_all and (isinstance(solver, LBFGS) or self._whole_net):
            raise ValueError(
                "LBFGS searches along one direction through all the parameters at once, so it is the solver "
                "of the whole net or of no layer; freeze the layers that it should leave alone"
            )
        rule = solver.clone()
        new = {path: rule if isinstance(solver, LBFGS) else solver.clone() for path in paths}
        for path in paths if keep_state else ():
            try:
                new[path].state = before[path]
            except ValueError as error:
                raise ValueError(
                    f"layer {path!r}: {error}; leave out keep_state to start them afresh"
                ) from None
        if is_all and (selector is None or isinstance(solver, LBFGS) or self._whole_net):
            self._rules, selector = [], "*"
        assert selector is not None
        self._rules = [old for old in self._rules if old[0] != plain(selector)] + [(plain(selector), rule)]
        self._owned.update({self._net[path]: own for path, own in new.items()})
        self._originals = [*self._originals[-15:], (solver, solver.clone())]
        return paths

    def _warn_of_edits(self) -> None:
        for place, (original, then) in enumerate(self._originals):
            if original != then:
                self._originals[place] = original, original.clone()
                warnings.warn(
                    f"{then!r} was edited after the trainer gave each layer its own copy, so the edit does "
                    "nothing; edit trainer.solvers[path], or set trainer.lr_scale",
                    stacklevel=5,
                )

    def _trainees(self) -> dict[str, Trainee]:
        return {
            f"{path}.{name}": Trainee(solver, name, parameter)
            for path, solver in self._current().items()
            for name, parameter in self._net[path].params.items()
            if parameter._is_trained
        }

    def _follow_net(self, solver: Solver, layer: Layer) -> Solver:
        """Bring the solver's state to the layer's device, and in line with its options."""
        if not isinstance(solver, LBFGS):
            solver._shapes.update({name: parameter.value.shape for name, parameter in layer.params.items()})
            for name in list(solver._state):
                solver._buffers_for(name, layer.params[name])
        return solver

    def __getitem__(self, path: str) -> Solver:
        layer = self._net[path]
        if not layer._params:
            raise KeyError(f"layer {path!r} has no parameters of its own, and so no solver")
        return self._follow_net(self._owned[layer] if layer in self._owned else self._current()[path], layer)

    def __setitem__(self, path: str, solver: Solver) -> None:
        raise TypeError(f"use trainer.set_solver({path!r}, solver)")

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __repr__(self) -> str:
        return repr(self._current())
