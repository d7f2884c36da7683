"""A net as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from solvers.kernels import Array
from solvers.options import Whole, checked, class_named, decoded, encoded

from .assembly import give_arrays
from .layers import Layer
from .layers.containers import Container
from .storage import FileFormatError, StoredArray
from .storage.errors import quoted
from .tables import printable
from .wiring import MOST_LAYERS, MOST_TEXT

if TYPE_CHECKING:
    from .net import Net


def described(net: Net, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The net's settings. Its arrays are added to `arrays`, without a copy where they are on the host."""
    seen = set()

    def describe(layer: Layer) -> dict[str, Any]:
        if layer in seen:
            return {"same_as": layer._path}
        seen.add(layer)
        options = layer._mapped(describe) if isinstance(layer, Container) else layer._values()
        return {"class": layer._saved_name, "version": layer.version, **encoded(options, arrays)}

    for (path, name), array in net._arrays().items():
        arrays[f"layers/{path}/{name}"] = net._backend.read(array)
    return {
        "layers": [describe(layer) for layer in net.layers],
        "input_shape": list(net.input_shape),
        "loss": encoded(net.loss, arrays),
        "dtype": net.dtype.name,
        "seed": net.seed,
        "frozen": [path for path, layer in net._wiring.layers.items() if layer._frozen],
        "classes": net.classes,
        "features": net._features and list(net._features),
        "draws": net._draws,
    }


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


def rebuilt(net: Net, settings: Mapping[str, Any], arrays: Mapping[str, Any], device: str) -> Net:
    """Fill a blank net. Every shape is held against the file's arrays before any memory is taken."""
    built: dict[str, Layer] = {}
    unused = {key for key in arrays if key.startswith("options/")}

    def option_array(name: str) -> np.ndarray:
        if name not in unused:
            raise ValueError(f"the array {quoted(name)} is missing, or belongs to something else")
        unused.remove(name)
        return fetched(arrays[name])

    def build(value: Any, prefix: str) -> Any:
        if isinstance(value, list):
            return [build(item, prefix) for item in value]
        if not isinstance(value, dict):
            return value
        if "same_as" in value:
            return built[value["same_as"]]
        cls, path = class_named(value["class"], value["version"]), prefix + value["name"]
        if issubclass(cls, Container):
            options = {name: item for name, item in value.items() if name not in ("class", "version")}
            built[path] = cls(**{name: build(item, f"{path}.") for name, item in options.items()})
        else:
            built[path] = decoded(value, option_array)
        return built[path]

    outline(settings["layers"])
    layers, loss = build(settings["layers"], ""), decoded(settings["loss"], option_array)
    dtype = checked("dtype", Literal["float32", "float64"], settings["dtype"])
    net._configure(layers, settings["input_shape"], loss, settings["seed"], device, dtype)
    shapes = {
        f"layers/{path}/{name}": x.shape
        for path, each in net._wiring.declared.items()
        for name, x in each.items()
    }
    for key in {*shapes, *(key for key in arrays if key.startswith("layers/"))}:
        found, wanted = arrays[key].shape if key in arrays else None, shapes.get(key)
        if found != wanted:
            has = "is missing" if found is None else f"has shape {found}"
            needs = "no layer has such an array" if wanted is None else f"its layer needs {wanted}"
            raise ValueError(f"{quoted(key)} {has}, but {needs}")

    def fill(path: str, name: str, declared: Any, array: Array) -> None:
        stored = arrays[f"layers/{path}/{name}"]
        if stored.dtype.kind != array.dtype.kind:
            raise ValueError(f"{path}.{name} is {stored.dtype}, but its layer needs {array.dtype}")
        if isinstance(stored, StoredArray) and isinstance(array, np.ndarray):
            stored.read_into(array)
        else:
            net._backend.write(array, fetched(stored))

    give_arrays(net, fill)
    for path in checked("frozen", Sequence[str], settings["frozen"]):
        net._wiring.layers[path]._frozen = True
    if settings["classes"] == [-1, 1] and loss and loss._class_count(net.output_shape) == 2:
        net._classes = (-1, 1)
    else:
        net.classes = settings["classes"]
    net._features = checked("features", Sequence[str] | None, settings["features"])
    net._draws = checked("draws", Whole, settings["draws"])
    return net


def fetched(array: StoredArray | np.ndarray) -> np.ndarray:
    return array.read() if isinstance(array, StoredArray) else array


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Whatever is wrong with the settings in a well-formed file is the file's fault, and is reported so."""
    try:
        yield
    except FileFormatError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        NotImplementedError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise FileFormatError(f"{path} cannot be loaded: {printable(reason[:1000])}") from error
