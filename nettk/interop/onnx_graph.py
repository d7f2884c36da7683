"""The nodes and constants of an ONNX graph, as they are added. A value is known by its name."""

from __future__ import annotations

from itertools import count
from typing import Any

import numpy as np

FAR = 2**62  # past either end of any axis


def exported_type(dtype: Any) -> np.dtype:
    return np.dtype({"f": np.float32, "b": np.bool_}.get(np.dtype(dtype).kind, np.int64))


class Graph:
    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.path = ""  # of the layer whose nodes are being added
        self._numbers = count()

    def name(self, kind: str) -> str:
        return f"{self.path}/{kind}_{next(self._numbers)}"

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is no name becomes a constant."""
        names, name = [x if isinstance(x, str) else self.constant(x) for x in inputs], self.name(kind)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, value: Any, name: str = "", dtype: Any = None) -> str:
        array, name = np.asarray(value), name or self.name("constant")
        self.constants[name] = array.astype(dtype or exported_type(array.dtype), copy=False)
        return name

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, x: str, axis: int) -> str:
        """That of one axis, at run time."""
        return self.op("Gather", self.op("Shape", x), axis)

    def vector(self, numbers: list[Any]) -> str:
        """Of whole numbers, some of which may be names."""
        if not any(isinstance(number, str) for number in numbers):
            return self.constant(numbers, dtype=np.int64)
        return self.op("Concat", *(self.op("Unsqueeze", number, [0]) for number in numbers), axis=0)

    def sliced(self, x: str, key: list[slice]) -> str:
        """x[key], where a start or a stop may be a name."""
        steps = [part.step or 1 for part in key]
        fars = [FAR if step > 0 else -FAR for step in steps]
        starts = [-far if part.start is None else part.start for part, far in zip(key, fars, strict=True)]
        stops = [far if part.stop is None else part.stop for part, far in zip(key, fars, strict=True)]
        return self.op("Slice", x, *map(self.vector, (starts, stops, list(range(len(key))), steps)))

    def declared(self, name: str, dtype: Any, shape: Any) -> Any:
        """An input or output. A size that is a name or None is free."""
        kind = self.onnx.helper.np_dtype_to_tensor_dtype(exported_type(dtype))
        return self.onnx.helper.make_tensor_value_info(name, kind, shape)
