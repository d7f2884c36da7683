"""A net as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers.kernels import Array
from solvers.options import Whole, checked, class_named, decoded, encoded

from .layers import Layer
from .layers.containers import Container
from .storage import FileFormatError, StoredArray
from .wiring import DEEPEST, MOST_LAYERS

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
        "frozen": [path for path, layer in net._wiring.layers.items() if layer.frozen],
        "classes": net.classes,
        "draws": net._draws,
    }


def rebuilt(net: Net, settings: Mapping[str, Any], arrays: Mapping[str, Any], device: str) -> Net:
    """Fill a blank net. Every shape is held against the file's arrays before any memory is taken."""
    built: dict[str, Layer] = {}
    uses = dict.fromkeys(arrays, 0)

    def option_array(name: str) -> np.ndarray:
        uses[name] += 1
        if uses[name] > 1:
            raise ValueError(f"two options name the array {name!r}")
        return fetched(arrays[name])

    def build(value: Any, prefix: str, depth: int) -> Any:
        if depth > 4 * DEEPEST or len(built) > MOST_LAYERS:
            raise ValueError("it has too many layers, or they are nested too deeply")
        if isinstance(value, list):
            return [build(item, prefix, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if "same_as" in value:
            return built[value["same_as"]]
        cls, path = class_named(value["class"], value["version"]), prefix + value["name"]
        if issubclass(cls, Container):
            options = {name: item for name, item in value.items() if name not in ("class", "version")}
            built[path] = cls(**{name: build(item, f"{path}.", depth + 1) for name, item in options.items()})
        else:
            built[path] = decoded(value, option_array)
        return built[path]

    layers, loss = build(settings["layers"], "", 0), decoded(settings["loss"], option_array)
    net._configure(
        layers,
        settings["input_shape"],
        loss,
        settings["seed"],
        device,
        checked("dtype", str, settings["dtype"]),
    )
    shapes = {
        f"layers/{path}/{name}": x.shape
        for path, each in net._wiring.declared.items()
        for name, x in each.items()
    }
    for key in {*shapes, *(key for key in arrays if key.startswith("layers/"))}:
        found, wanted = arrays[key].shape if key in arrays else None, shapes.get(key)
        if found != wanted:
            raise ValueError(f"{key!r} has shape {found}, but its layer needs {wanted}")

    def fill(path: str, name: str, declared: Any, array: Array) -> None:
        stored = arrays[f"layers/{path}/{name}"]
        if isinstance(stored, StoredArray) and isinstance(array, np.ndarray) and stored.dtype == array.dtype:
            stored.read_into(array)
        else:
            net._backend.write(array, fetched(stored))

    net._adopt(net._wiring, fill)
    for path in settings["frozen"]:
        net[path]._frozen = True
    if settings["classes"] == [-1, 1]:
        net._classes = (-1, 1)
    else:
        net.classes = settings["classes"]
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
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FileFormatError(f"{path} cannot be loaded: {reason}") from error
