"""A net as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from solvers.checks import Whole, checked
from solvers.compiler import Array
from solvers.options import decoded, encoded, header_of, values_of
from solvers.registry import class_named, warn_of_namesakes

from ..data.columns import Role, X, Y
from ..layers.axes import Channels, FeaturesLast, SequenceShape
from ..layers.containers import Container
from ..layers.layer import Layer, path_of
from ..layers.parameters import Declaration
from ..model.model import Model, as_given, by_name, listed
from ..model.sizes import checked_inputs
from ..model.wiring import MOST_LAYERS, MOST_TEXT
from ..storage import FileFormatError, Record, StoredArray
from ..storage.errors import quoted
from ..tables import printable

MARKED_INPUTS = {"sequence_inputs": SequenceShape, "feature_inputs": FeaturesLast, "channel_inputs": Channels}
# What building a net from wrong settings may raise
SENSELESS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, NotImplementedError)


def described(model: Model) -> Record:
    """The model's settings and arrays. Those that are on the host are not copied."""
    arrays = {f"layers/{key}": model.backend.read(x) for key, x in model.arrays().items()}
    settings = {
        "layers": _described(model.chain, arrays, set()),
        "input_shape": as_given({name: list(shape) for name, shape in model.inputs.items()}),
        "loss": encoded(model.losses.get(""), arrays),
        "dtype": model.dtype.name,
        "seed": model.seed,
        "frozen": [path for path, layer in model.layers.items() if layer.params and layer.frozen],
        "classes": listed(model.classes),
        "features": _column_names(model, X),
        "draws": model.draws.count,
    }
    if target_names := _column_names(model, Y):
        settings["target_names"] = target_names
    if model.loss_weights:
        settings["losses"] = [[k, encoded(x, arrays), model.loss_weights[k]] for k, x in model.losses.items()]
    for key, mark in MARKED_INPUTS.items():
        if names := [name for name, shape in model.inputs.items() if type(shape) is mark]:
            settings[key] = names
    warn_of_namesakes(model.parts)
    return Record(settings, arrays)


def _column_names(model: Model, kind: str) -> Any:
    """Those of its inputs, or of the targets of the heads that it still has."""
    roles = (Role(kind, name) for name in (model.inputs if kind == X else model.heads))
    return listed({role.name: model.column_names[role] for role in roles if role in model.column_names})


def _described(value: Any, arrays: dict[str, np.ndarray], seen: set[Layer]) -> Any:
    """Like `encoded`, but a layer that has been seen already is only named."""
    if isinstance(value, tuple):
        return [_described(item, arrays, seen) for item in value]
    if not isinstance(value, Layer):
        return encoded(value, arrays)
    if value in seen:
        return {"same_as": path_of(value)}
    seen.add(value)
    options = {name: _described(item, arrays, seen) for name, item in values_of(value).items()}
    return header_of(value, arrays) | options


def outline(layers: Any) -> dict[str, dict[str, Any]]:
    """{path: that layer's settings}, with a container before what it holds. No class need be defined.

    Long prefixes, and `same_as` within `same_as`, could make a few bytes stand for a vast net. So the
    uses of layers, and the text that paths and repeats add, are counted here before anything is built.
    """
    found: dict[str, dict[str, Any]] = {}
    costs: dict[str, tuple[int, int]] = {}
    uses = text = 0

    def visit(value: Any, prefix: str) -> None:
        nonlocal uses, text
        if isinstance(value, list):
            for item in value:
                visit(item, prefix)
        elif isinstance(value, dict) and "same_as" in value:
            more_uses, more_text = costs[value["same_as"]]
            uses, text = uses + more_uses, text + more_text
        elif isinstance(value, dict) and "class" in value and isinstance(value.get("name"), str):
            if (path := prefix + value["name"]) in found:
                raise ValueError(f"two layers have the path {quoted(path)}")
            found[path], before = value, (uses, text)
            uses, text = uses + 1, text + len(path)
            visit([item for item in value.values() if isinstance(item, list | dict)], f"{path}.")
            costs[path] = uses - before[0], text - before[1] + len(str(value))
        if uses > MOST_LAYERS or text > MOST_TEXT:
            raise ValueError(
                f"a net may have {MOST_LAYERS:,} layers, and {MOST_TEXT:,} characters of paths and repeats"
            )

    visit(layers, "")
    return found


def rebuilt(record: Record, device: str) -> Model:
    """The inverse of `described`. Every shape is held against the record's arrays before memory is taken."""
    settings, arrays = record
    unused = {key for key in arrays if key.startswith("options/")}

    def option_array(name: str) -> np.ndarray:
        if name not in unused:
            raise ValueError(f"the array {quoted(name)} is missing, or belongs to something else")
        unused.remove(name)
        return record.array(name)

    outline(settings["layers"])
    layers, loss = _built(settings["layers"], "", {}, option_array), decoded(settings["loss"], option_array)
    dtype = checked("dtype", Literal["float32", "float64"], settings["dtype"])
    heads, inputs = settings.get("losses", ()), checked_inputs(settings["input_shape"])
    inputs |= {
        name: mark(inputs[name]) for key, mark in MARKED_INPUTS.items() for name in settings.get(key, ())
    }
    loss = {path: decoded(x, option_array) for path, x, _ in heads} or loss
    model = Model(layers, as_given(inputs), loss, settings["seed"], device, dtype)
    model.loss_weights.assign({path: weight for path, _, weight in heads})
    declared = model.wiring.declared
    shapes = {f"layers/{path}/{name}": x.shape for path in declared for name, x in declared[path].items()}
    for key in {*shapes, *(key for key in arrays if key.startswith("layers/"))}:
        found, wanted = arrays[key].shape if key in arrays else None, shapes.get(key)
        if found != wanted:
            has = "is missing" if found is None else f"has shape {found}"
            needs = "no layer has such an array" if wanted is None else f"its layer needs {wanted}"
            raise ValueError(f"{quoted(key)} {has}, but {needs}")

    def fill(path: str, name: str, _: Declaration, array: Array) -> None:
        stored = arrays[f"layers/{path}/{name}"]
        if stored.dtype.kind != array.dtype.kind:
            raise ValueError(f"{path}.{name} is {stored.dtype}, but its layer needs {array.dtype}")
        if isinstance(stored, StoredArray) and isinstance(array, np.ndarray):
            stored.read_into(array)
        else:
            model.backend.write(array, stored.read() if isinstance(stored, StoredArray) else stored)

    model.allocate(fill)
    model.freeze(checked("frozen", Sequence[str], settings["frozen"]))
    classes = _named("classes", settings["classes"], model.heads)
    signs = {k: (-1, 1) for k, x in classes.items() if x == [-1, 1] and model.heads[k].class_count == 2}
    model.name_classes(as_given({k: x for k, x in classes.items() if k not in signs}) or None)
    model.classes |= signs
    for key, kind, known in (("features", X, model.inputs), ("target_names", Y, model.heads)):
        for name, names in _named(key, settings.get(key), known).items():
            model.column_names[Role(kind, name)] = checked(key, Sequence[str], names)
    model.draws.count = checked("draws", Whole, settings["draws"])
    return model


def _named(what: str, saved: Any, names: Collection[str]) -> dict[str, Any]:
    return {} if saved is None else by_name(what, saved, names, is_partial=True)


def _built(value: Any, prefix: str, built: dict[str, Layer], array: Callable[[str], np.ndarray]) -> Any:
    """The inverse of `_described`. `built` has the layers so far, by path."""
    if isinstance(value, list):
        return [_built(item, prefix, built, array) for item in value]
    if not isinstance(value, dict):
        return value
    if "same_as" in value:
        return built[value["same_as"]]
    path, inner = prefix + value["name"], {}
    if issubclass(class_named(value["class"], value["version"]), Container):
        inner = {
            name: _built(x, f"{path}.", built, array) for name, x in value.items() if isinstance(x, list)
        }
    built[path] = decoded(value | inner, array)
    return built[path]


@contextmanager
def as_file_errors(path: object) -> Iterator[None]:
    """Whatever is wrong with the settings in a well-formed file is the file's fault, and is reported so."""
    try:
        yield
    except FileFormatError:
        raise
    except SENSELESS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise FileFormatError(f"{path} cannot be loaded: {printable(reason[:1000])}") from error
