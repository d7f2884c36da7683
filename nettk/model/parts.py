"""A model made of copies of some of another's layers."""

from solvers.checks import checked, nearest, prefixing

from ..data.columns import Role, X
from ..layers import From, Sequential
from ..layers.axes import members
from ..layers.layer import arrays_of, inside, path_of
from .model import Model, as_given


def part(model: Model, first: str, last: str) -> Model:
    paths = list(map(path_of, model.chain))
    for what, path in (("first", first), ("last", last)):
        if checked(what, str, path) not in paths:
            raise ValueError(f"{path!r} is not a top-level layer; {nearest(path, paths)}")
    start = paths.index(first)
    if last not in paths[start:]:
        raise ValueError(f"layer {last!r} comes before {first!r}; give the earlier one first")
    layers = model.chain[start : paths.index(last, start) + 1]
    copies = Sequential(layers).clone().layers
    with prefixing(f"the part from {first!r} to {last!r} cuts away what it needs"):
        shape = _input_shape(model, start, len(layers))
        found = Model(copies, shape, None, model.seed, model.backend.name, model.dtype)
    originals = dict(zip(inside(*copies), inside(*layers), strict=True))
    values = {path: arrays_of(originals[copy]) for path, copy in found.layers.items()}
    found.allocate(lambda path, name, _, array: found.backend.write(array, values[path][name]))
    found.freeze([path for path, copy in found.layers.items() if copy.params and originals[copy].frozen])
    if not start:
        roles = {Role(X, name) for name in found.inputs}
        found.column_names = {role: x for role, x in model.column_names.items() if role in roles}
    return found


def _input_shape(model: Model, start: int, count: int) -> object:
    """A part takes those of the net's inputs that its layers name, or else the output of the layer before it."""
    wiring, names = model.wiring, list(model.inputs)
    tops = [slot for slot, place in enumerate(wiring.places) if not place.container] + [len(wiring.places)]
    places = wiring.places[tops[start] : tops[start + count]]
    before, routes = places[0].takes, [place for place in places if isinstance(place.layer, From)]
    named = {number for place in routes for number in members(place.gives) if number < len(names)}
    needed = wiring.ancestors(number for place in places for number in members(place.gives))
    if before is None or not (start or named):
        named = named or set(range(len(names)))
    elif not named:
        return wiring.free_shape(before)
    elif needed & set(members(before)) - named:
        route = next(place for place in routes if named.intersection(members(place.gives)))
        raise ValueError(
            f"layer {route.path!r} takes the net's input, while {places[0].path!r} takes a layer's output"
        )
    return as_given({names[number]: model.inputs[names[number]] for number in sorted(named)})
