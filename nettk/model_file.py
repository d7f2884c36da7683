"""A net as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from solvers.kernels import Array
from solvers.options import Whole, checked, class_named, decoded, encoded

from .layers import Layer
from .layers.containers import Container
from .storage import FileFormatError, StoredArray
from .storage.errors import quoted
from .tables import printable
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


class _Reader:
    """Builds layers and losses from settings, in time and memory that the size of the file bounds."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays, self._used = arrays, set[str]()
        self._built: dict[str, tuple[Layer, int]] = {}  # with the number of layers that each stands for
        self._count = 0  # of all uses: `same_as` within `same_as` could otherwise double it at each step

    def array(self, name: str) -> np.ndarray:
        if name in self._used or not name.startswith("options/"):
            raise ValueError(f"an option names the array {quoted(name)}, which belongs to something else")
        self._used.add(name)
        return fetched(self._arrays[name])

    def layers(self, value: Any, prefix: str = "", depth: int = 0) -> Any:
        if depth > 4 * DEEPEST or self._count > MOST_LAYERS:
            raise ValueError(f"a net may have {MOST_LAYERS} layers, in containers up to {DEEPEST} deep")
        if isinstance(value, list):
            return [self.layers(item, prefix, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if "same_as" in value:
            layer, size = self._built[value["same_as"]]
            self._count += size
            return layer
        cls, path, before = class_named(value["class"], value["version"]), prefix + value["name"], self._count
        self._count += 1
        if issubclass(cls, Container):
            options = {name: item for name, item in value.items() if name not in ("class", "version")}
            layer = cls(**{name: self.layers(item, f"{path}.", depth + 1) for name, item in options.items()})
        else:
            layer = decoded(value, self.array)
        self._built[path] = layer, self._count - before
        return layer


def rebuilt(net: Net, settings: Mapping[str, Any], arrays: Mapping[str, Any], device: str) -> Net:
    """Fill a blank net. Every shape is held against the file's arrays before any memory is taken."""
    reader = _Reader(arrays)
    layers, loss = reader.layers(settings["layers"]), decoded(settings["loss"], reader.array)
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

    net._adopt(net._wiring, fill)
    for path in checked("frozen", Sequence[str], settings["frozen"]):
        net._wiring.layers[path]._frozen = True
    if settings["classes"] == [-1, 1] and loss and loss._class_count(net.output_shape) == 2:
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
