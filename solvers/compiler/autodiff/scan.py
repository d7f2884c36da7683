"""A recurrence as a loop in the plan: its step is traced once, however long the sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..tracer import Tensor, TraceError
from .primitives import constant
from .variable import Variable, ancestors, propagated, total


def scan(step: Callable[[Any, Any], Any], state: Any, x: Any, reverse: bool = False) -> Any:
    """Run `state = step(state, x[:, t])` for each position t, and return the states, stacked along axis 1.

    `state` and `x` may each be a tuple of arrays. With `reverse`, it begins at the last position.
    """
    states, sequences = _listed(state), _listed(x)

    def listed_step(states: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
        after = _listed(step(_like(state, states), _like(x, rows)))
        if (new := list(map(np.shape, after))) != (old := list(map(np.shape, states))):
            raise ValueError(f"scan's step must return a state of the shapes that it takes, {old}, not {new}")
        return after

    if len(lengths := {np.shape(each)[1:2] for each in sequences}) > 1 or () in lengths:
        raise ValueError(f"scan takes (batch, length, ...) of one length, not {[*map(np.shape, sequences)]}")
    turns = range(sequences[0].shape[1])[:: -1 if reverse else 1]
    if plan := next((each.plan for each in states + sequences if isinstance(each, Variable)), None):
        states, sequences = ([constant(plan, each) for each in arrays] for arrays in (states, sequences))
        loop = Scan(listed_step, states, sequences, turns)
        while any(x.dtype != y.dtype for x, y in zip(loop.before, loop.after, strict=True)):
            # Such as a start of whole numbers, to which floats are added. The loop that nobody reads is dropped.
            states = [x.astype(y.dtype) for x, y in zip(states, loop.after, strict=True)]
            loop = Scan(listed_step, states, sequences, turns)
        if str(getattr(step, "__module__", "")).partition(".")[0] not in ("numpy", "nettk"):
            loop.require_repeatable(listed_step)
        return _like(state, [loop.result(number) for number in range(len(states))])
    found = {}
    for turn in turns:
        states = found[turn] = listed_step(list(map(np.copy, states)), [x[:, turn] for x in sequences])
    return _like(state, [np.stack(each, 1) for each in zip(*map(found.get, sorted(found)), strict=True)])


def _listed(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, tuple | list) else [arrays]


def _like(model: Any, arrays: Sequence[Any]) -> Any:
    return tuple(arrays) if isinstance(model, tuple | list) else arrays[0]


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(1, 0, *range(2, x.ndim))


def _by_position(x: Tensor) -> Tensor:
    """A copy with its first two axes swapped, so that each turn's part is in one piece."""
    return _swapped(x).stored_anew()


def _carried(first: Tensor, turns: range) -> tuple[Tensor, Tensor]:
    """Memory for what each turn is given, and for what it hands on. They overlap, and begin with `first`."""
    whole = first.plan.empty((len(turns) + 1, *first.shape), first.dtype)
    given, handed_on = (whole[:-1], whole[1:])[:: turns.step]
    first.plan.assign((given[turns[0]], first))
    return given, handed_on


class Scan(Variable):
    """The whole loop. Its step makes the states `after` from those `before`, the `rows` and the `captured`."""

    def __init__(self, step: Any, states: list[Variable], sequences: list[Variable], turns: range) -> None:
        plan = states[0].plan
        if plan.is_looping or not all(x.ndim for x in states):
            raise TraceError(
                "scan takes states that start with the batch's axis, and no scan, cumsum or prod in its step"
            )
        self.turns, self.states, self.sequences = turns, states, sequences
        self.memories = [_carried(x.tensor, turns) for x in states]
        inputs = [old for old, _ in self.memories] + [_by_position(x.tensor) for x in sequences]
        with plan.loop(turns):
            inner = [Variable.input(plan.at_turn(x), needs_gradient=True) for x in inputs]
            for x, source in zip(inner, states + sequences, strict=True):
                x.is_in_loop, x.may_be_infinite = True, source.may_be_infinite
            self.before, self.rows = inner[: len(states)], inner[len(states) :]
            after = zip((constant(plan, x) for x in step(self.before, self.rows)), states, strict=True)
            self.after = [x.astype(np.result_type(x.dtype, start.dtype)) for x, start in after]
            for x, (_, new) in zip(self.after, self.memories, strict=True):
                x.is_in_loop = True
                plan.assign((plan.at_turn(new), x.tensor))
        seen = ancestors(self.after, lambda x: x.operands if x.is_in_loop else ())
        self.body = [x for x in seen if x.is_in_loop and x.operands]
        self.captured = [x for x in seen if not x.is_in_loop or x.serial < inner[0].serial]  # or leaked
        operands = [*states, *sequences, *self.captured]
        super().__init__(plan.full((), 0), "scan", operands, [lambda g: g] * len(operands), (turns.step,))

    def require_repeatable(self, step: Any) -> None:
        """Trace the step again, and raise if it differs. One that draws from `rng` has had its warning."""
        start = self.before[0].serial
        if len(self.turns) == 1 or any(x.op == "random" and x.serial > start for x in ancestors(self.after)):
            return
        if self._outline(start) != Scan(step, self.states, self.sequences, self.turns)._outline(start):
            raise TraceError(
                "scan's step differs from call to call, but is traced once and replayed at every position; "
                "keep a count, or whatever else changes, in the state, or pass it with x"
            )

    def _outline(self, start: int) -> list[int]:
        """A hash of how each next state is computed. Whatever was made before `start` stands for itself."""
        keys = {x.serial: hash(("given", place)) for place, x in enumerate(self.before + self.rows)}
        for x in ancestors(self.after):
            details = x.details.tobytes() if x.op == "constant" else repr(x.details)
            key = hash((x.op, x.shape, details, *(keys[each.serial] for each in x.operands)))
            # A step may put a weight in the form that it needs, which changes nothing the second time.
            source = x.operands[0] if x.op in ("cast", "reshape") else None
            if source is not None and (x.shape, x.dtype) == (source.shape, source.dtype):
                key = keys[source.serial]
            keys.setdefault(x.serial, x.serial if x.serial < start else key)
        return [keys[x.serial] for x in self.after]

    def result(self, number: int) -> Variable:
        states = _swapped(self.memories[number][1])
        return Variable(states, "state", [self], [lambda g: (number, g)], (number,))

    def passed_back(self, parts: Sequence[Any]) -> Iterable[tuple[Variable, Any]]:
        """The loop again in the other order, where each turn finds what it stored on the way forward."""
        plan, turns = self.plan, self.turns
        outer = {number: _by_position(gradient) for number, gradient in parts}
        carried = [_carried(plan.full(x.shape, 0), turns[::-1]) for x in self.before]
        of_rows = [plan.empty((len(turns), *x.shape)) for x in self.rows]
        with plan.loop(turns[::-1]):
            seeds = [plan.at_turn(given) for given, _ in carried]
            seeds = [g + plan.at_turn(outer[k]) if k in outer else g for k, g in enumerate(seeds)]
            found = propagated(list(zip(self.after, seeds, strict=True)), is_in_loop=True)
            for x, memory in zip(self.rows + self.before, of_rows + [new for _, new in carried], strict=True):
                plan.assign((plan.at_turn(memory), total(x.tensor, found[x.serial])))
            shares = [(x, _over_turns(part)) for x in self.captured for part in found[x.serial]]
        yield from ((x, new[turns[0]]) for x, (_, new) in zip(self.states, carried, strict=True))
        yield from ((x, _swapped(g)) for x, g in zip(self.sequences, of_rows, strict=True))
        yield from ((x, share(len(turns))) for x, share in shares)


def _over_turns(part: Any) -> Callable[[int], Tensor]:
    """A function that, once the loop is over, sums a part of a gradient over so many turns."""
    if callable(part):
        return part
    stored = part.stored()
    return lambda turns: stored.plan.history(stored, turns).sum(0)
