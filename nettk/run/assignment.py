"""Which solver each layer has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from solvers import LBFGS, Solver
from solvers.checks import checked, warn
from solvers.compiler import Array
from solvers.compiler.backend import is_on_gpu
from solvers.options import Edits, decoded, revise, unedited
from solvers.registry import overrides
from solvers.rule import Trainee, follow, take_over

from ..layers.layer import Layer, path_of
from ..model.model import Model
from ..model.selectors import Selector, decode_selector, encode_selector, matching, select_with_params
from ..storage import Record
from .assigned import has_only_assigned_rates, warn_of_adams_rate, warn_of_assigned_decay
from .choice import REVISED, SHAPING, Choice
from .rules.ends import EndLayer


class Assignment:
    """Each layer with parameters has a solver of its own. A new one gets a clone from the last rule that matches it,
    or the run's own choice if that rule has no solver.

    LBFGS is the exception: all layers share the one object, whose state is keyed like `net.params`.
    """

    def __init__(self, model: Model, choice: Choice) -> None:
        self._model, self._choice = model, choice
        self._rules: list[tuple[Any, Solver | None]] = []  # by encoded selector
        self._owned: dict[Layer, Solver] = {}
        self._originals: list[tuple[Solver, Solver]] = []  # what the user gave, and what it was then
        self.resets = 0  # how often solvers have started afresh
        self._trained: list[bool] | None = None  # for each parameter, when the choice was last followed
        self._newcomers: set[Layer] = set()  # which have taken another's place since the latest step
        self._loads = model.loads  # when the choice last looked at those

    @property
    def whole_net(self) -> LBFGS | None:
        solver = self._rules[0][1]
        return solver if isinstance(solver, LBFGS) else None

    @property
    def all(self) -> list[Solver]:
        return [*(solver for _, solver in self._rules if solver), *self._owned.values()]

    @property
    def chooses(self) -> bool:
        return self._rules[0][1] is None

    @property
    def chosen_paths(self) -> list[str]:
        """The layers whose solvers are the run's own choice."""
        if not self.chooses:
            return []
        given = [matching(self._model.layers, selector) for selector, solver in self._rules if solver]
        return [path for path in self.by_path() if not any(path in paths for paths in given)]

    def by_path(self) -> dict[str, Solver]:
        layers = self._model.layers_with_params
        has_loaded, self._loads = self._loads != self._model.loads, self._model.loads
        stale = {path for path, layer in layers.items() if layer in self._newcomers} if has_loaded else set()
        if fresh := {path for path, layer in layers.items() if layer not in self._owned}:
            if self.chooses:
                self._choice.look_at_weights(fresh)
                self._newcomers |= {layers[path] for path in fresh if self._owned}
            for selector, solver in self._rules:
                paths = fresh & matching(self._model.layers, selector)
                new = {path: solver.clone() for path in paths} if solver else self._choice.solvers_for(paths)
                for path, own in new.items():
                    self._owned[layers[path]] = self.whole_net or own
            self.forget_curvature()
            self._owned = {layer: self._owned[layer] for layer in layers.values()}
        if stale and self.chooses:  # a save or a report came between the new layers and their weights
            self._choice.look_at_weights(stale)
            self._revise(stale)
        return {path: self._owned[layer] for path, layer in layers.items()}

    def follow_freezing(self) -> None:
        """The choice depends on which parameters are trained. Only a step takes that up, so no look changes a run."""
        if self.chooses and self._now_trained() != self._trained:
            self.follow_choice()
        self.by_path()
        self._newcomers.clear()

    def _now_trained(self) -> list[bool]:
        return [parameter.is_trained for parameter in self._model.parameters.values()]

    def of(self, path: str) -> Solver:
        """That layer's solver, with its state on the layer's device and in line with its options."""
        layer = self._model.layer(path)
        if not layer.params:
            raise KeyError(f"layer {path!r} has no parameters of its own, and so no solver")
        solver = self._owned[layer] if layer in self._owned else self.by_path()[path]
        if solver is not self.whole_net:
            follow(solver, layer.params)
        return solver

    def members(self) -> dict[str, Trainee]:
        """Every parameter with its solver, keyed like `net.params`, whether or not it is being trained."""
        return {
            f"{path}.{name}": Trainee(
                solver, f"{path}.{name}" if solver is self.whole_net else name, parameter, f"{path}.{name}"
            )
            for path, solver in self.by_path().items()
            for name, parameter in self._model.layers[path].params.items()
        }

    def trainees(self) -> dict[str, Trainee]:
        return {name: member for name, member in self.members().items() if member.parameter.is_trained}

    def buffers(self) -> dict[str, Array]:
        """The arrays that the next update will change in place, keyed like "head/weight.m"."""
        trainees = {} if self.whole_net else self.trainees()
        return {
            f"{_folder(name)}.{key}": x for name, each in trainees.items() for key, x in each.held.items()
        }

    def forget_curvature(self) -> None:
        """What LBFGS has learnt says nothing of other weights, or of other parameters."""
        if self.whole_net:
            self.whole_net.state = {}

    def drop_unused_buffers(self) -> None:
        """After a failed update, buffers that were only started from the weights must not outlast those weights."""
        for trainee in self.trainees().values():
            if callable(trainee.solver.buffers) and not trainee.has_started:
                trainee.forget()

    def renew_chosen(self) -> None:
        """Drop the chosen solvers' state, since moments from a finished task would throw the net off on the next.

        A rate that the user has assigned keeps its meaning, and so its solver keeps its state.
        """
        paths = {path for path, free in self._unedited().items() if "lr" in free}
        for name, member in self.members().items():
            if name.rpartition(".")[0] in paths:
                member.forget()

    def leave_to_choice(self) -> None:
        self._rules = [("*", None)]

    def _unedited(self) -> dict[str, list[str]]:
        """The chosen options that the user has not assigned."""
        solvers = self.by_path()
        return {path: unedited(solvers[path], REVISED) for path in self.chosen_paths}

    def follow_choice(self, is_provisional: bool = False) -> None:
        """Bring the chosen solvers into line with the choice, but for the options that the user has assigned.

        A save or a look would resize a solver's state, so a provisional choice leaves the whitening as it is,
        and a frozen layer waits until it is trained again.
        """
        layers = self._model.layers_with_params.items()
        self._revise({k for k, x in layers if any(p.is_trained for p in x.params.values())}, is_provisional)
        if not is_provisional:
            self._trained = self._now_trained()
        Edits.count += 1

    def _revise(self, paths: set[str], is_provisional: bool = False) -> None:
        free = self._unedited()
        for path, new in self._choice.solvers_for([path for path in free if path in paths]).items():
            own = self._owned[self._model.layers[path]]
            if "lr" not in free[path]:
                new.weight_decay = self._choice.decay_at(own.lr, new)
            for name in free[path]:
                if getattr(own, name) != getattr(new, name) and not (is_provisional and name in SHAPING):
                    revise(own, name, getattr(new, name))

    def unsized_ends(self) -> list[EndLayer]:
        """The first and last layers whose chosen rates wait for their first batch."""
        read, trainees = self._model.backend.read, self.trainees() if self.chooses else {}
        new = {name.rpartition(".")[0] for name, x in trainees.items() if not read(x.held["step"])}
        return self._choice.untrained_ends(new) if new else []

    def assign(self, selector: Selector | None, solver: Solver, keep_state: bool = False) -> list[str]:
        """Give a clone to each selected layer, or with no selector to all. Returns their paths."""
        is_shared = isinstance(checked("a solver", Solver, solver), LBFGS)
        if overrides(type(solver), "step"):
            warn(
                f"a Trainer never calls {type(solver).__name__}.step; put the rule in direction(self, w, g, state)"
            )
        before = self.by_path() if self._rules else {}
        paths = list(before if selector is None else select_with_params(self._model.layers, selector))
        replaces_all = selector is None or is_shared or self.whole_net
        if replaces_all and len(paths) != len(before):
            raise ValueError(
                "LBFGS searches along one direction through all the parameters at once, so it is the solver "
                "of the whole net or of no layer; freeze the layers that it should leave alone"
            )
        rule = solver.clone()
        new = {path: rule if is_shared else solver.clone() for path in paths}
        for path in paths if keep_state else ():
            try:
                new[path].state = before[path]
                _require_same_shapes(new[path], before[path], self._model.layers[path])
            except ValueError as error:
                raise ValueError(
                    f"layer {path!r}: {error}; leave out keep_state to start them afresh"
                ) from None
        encoded = "*" if selector is None or replaces_all else encode_selector(selector)
        self._rules = [old for old in self._rules if not replaces_all and old[0] != encoded] + [
            (encoded, rule)
        ]
        self._owned.update({self._model.layers[path]: own for path, own in new.items()})
        self._originals = [*self._originals[-15:], (solver, solver.clone())]
        self.resets += not keep_state
        Edits.count += 1
        return paths

    def warn_of_edits(self) -> None:
        own = {path: self._owned[self._model.layers[path]] for path in self.chosen_paths}
        warn_of_assigned_decay(own)
        if has_only_assigned_rates(own) and not any(x.has_started for x in self.trainees().values()):
            warn_of_adams_rate(own, self._choice.solvers_for(own))
        for place, (original, then) in enumerate(self._originals):
            if original != then:
                self._originals[place] = original, original.clone()
                warn(
                    f"{then!r} was edited after the trainer gave each layer its own copy, so the edit does "
                    "nothing; edit trainer.solvers[path], or set trainer.lr_scale"
                )

    def save(self, record: Record) -> None:
        solvers = {path: self.of(path) for path in self.by_path()}
        record.settings["rules"] = [
            [selector, solver and solver.config()] for selector, solver in self._rules
        ]
        record.settings["solvers"] = (
            {} if self.whole_net else {path: x.config() for path, x in solvers.items()}
        )
        if self.chooses:
            record.settings["unedited"] = self._unedited()
            if self._trained not in (None, self._now_trained()):
                record.settings["choice_is_stale"] = True
        states = {id(solver): solver.state for solver in solvers.values()}
        for name, member in self.members().items():
            for key, array in states[id(member.solver)].get(member.name, {}).items():
                on_host = self._model.backend.read(array) if is_on_gpu(array) else array
                record.arrays[f"solvers/{_folder(name)}/{key}"] = on_host

    def restore(self, record: Record) -> None:
        """A solver that the script may be holding on to stays in use, if it is of the saved class."""
        held = {
            path_of(layer): solver for layer, solver in self._owned.items() if solver is not self.whole_net
        }
        rules = enumerate(record.settings["rules"])
        self._rules = [
            (x, None if (k, x, config) == (0, "*", None) else _solver(config)) for k, (x, config) in rules
        ]
        is_stale = checked("choice_is_stale", bool, record.settings.get("choice_is_stale", False))
        self._owned, self._trained = {}, [] if is_stale else self._now_trained()
        for selector, _ in self._rules:
            decode_selector(selector)
        states: dict[str, dict[str, dict[str, Array]]] = {}
        for key, array in record.folder("solvers/").items():
            path, name, buffer = key.split("/")
            states.setdefault(path, {}).setdefault(name, {})[buffer] = array
        if self.whole_net:
            return self._restore_shared(self.whole_net, states)
        for path in {*self._model.layers_with_params, *states}:
            solver = _solver(record.settings["solvers"][path])
            if isinstance(solver, LBFGS):
                raise ValueError(f"layer {path!r} has an LBFGS of its own")
            solver.state, layer = states.pop(path, {}), self._model.layer(path)
            follow(solver, layer.params)
            if type(held.get(path)) is type(solver):
                take_over(held[path], solver)
                solver = held[path]
            self._owned[layer] = solver
        free = checked("unedited", Mapping[str, tuple[str, ...]], record.settings.get("unedited", {}))
        for path, solver in self.by_path().items():
            for name in set(unedited(solver, REVISED)) - set(free.get(path, ())):
                setattr(solver, name, getattr(solver, name))  # which makes it the user's again

    def _restore_shared(self, solver: LBFGS, states: Mapping[str, Mapping[str, Any]]) -> None:
        if [selector for selector, _ in self._rules] != ["*"]:
            raise ValueError("its LBFGS is not the one solver of the whole net")
        members = self.members()
        solver.state = {f"{path}.{name}": x for path, state in states.items() for name, x in state.items()}
        for name in solver.state:
            members[name].check_shapes()


class Solvers(Mapping[str, Solver]):
    """{path: that layer's own solver}, which may be edited at any time."""

    _assignment: Assignment

    def __init__(self, assignment: Assignment) -> None:
        vars(self).update(_assignment=assignment)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"each layer has a solver of its own; set trainer.solvers[path].{name}")

    def __getitem__(self, path: str) -> Solver:
        return self._assignment.of(path)

    def __setitem__(self, path: str, solver: Solver) -> None:
        raise TypeError(f"use trainer.set_solver({path!r}, solver)")

    def __iter__(self) -> Iterator[str]:
        return iter(self._assignment.by_path())

    def __len__(self) -> int:
        return len(self._assignment.by_path())

    def __repr__(self) -> str:
        return repr(self._assignment.by_path())

    def __reduce__(self) -> tuple[Any, ...]:
        """Any copy is a plain dict, which leaves the run behind."""
        return dict, (dict(self),)


def _require_same_shapes(new: Solver, old: Solver, layer: Layer) -> None:
    for name, parameter in layer.params.items():
        needed, held = (Trainee(solver, name, parameter).buffer_shapes for solver in (new, old))
        if name in old.state and needed != held:
            raise ValueError(f"the buffers of {old!r} have other shapes than those of {new!r}")


def _folder(name: str) -> str:
    """A parameter's name as a file has it: "body.conv1/weight"."""
    return "/".join(name.rsplit(".", 1))


def _solver(config: Any) -> Solver:
    return checked("a solver", Solver, decoded(config))
