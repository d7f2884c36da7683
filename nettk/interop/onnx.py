"""A net in inference mode as an ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from solvers.checks import checked

from .. import layers
from ..extras import require
from ..layers import Layer
from ..layers.axes import members
from ..layers.containers import Container
from ..layers.layer import arrays_of
from ..layers.windows import Windows, per_axis
from ..model.model import Model
from ..net import Net, model_of
from ..storage import AnyPath, replacing
from .onnx_functions import export_function
from .onnx_graph import Graph
from .onnx_sizes import trial_wirings

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that the most runtimes read it
LARGEST_MODEL = 2**31 - 2**24  # bytes of weights that leave room for the rest in one protobuf message


def export_onnx(net: Net, path: AnyPath) -> None:
    """Write a float32 graph that computes `net(x)`, for any number of samples and any size that is None.

    It runs from "input" to "output". Several inputs are named by their keys, and several heads by their paths.
    """
    onnx, model = require("onnx", "onnx"), model_of(checked("net", Net, net))
    helper, graph = onnx.helper, _NetGraph(model, onnx)
    inputs = [graph.add_input(number) for number in range(len(model.inputs))]
    for number in sorted(model.wiring.ancestors(model.ends.values())):
        if model.wiring.nodes[number].layer:
            graph.add_layer(number)
    outputs = [graph.add_output(name or "output", number) for name, number in model.ends.items()]
    if shared := {x.name for x in inputs} & {x.name for x in outputs}:
        raise ValueError(f"ONNX cannot have both an input and an output called {min(shared)!r}; rename one")
    if (size := sum(array.nbytes for array in graph.constants.values())) > LARGEST_MODEL:
        raise ValueError(f"{size:,} bytes of weights do not fit in an ONNX file; use net.save_weights")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    exported = helper.make_model(
        helper.make_graph(graph.nodes, "net", inputs, outputs, constants),
        producer_name="nettk",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    if net.classes:
        helper.set_model_props(exported, {"classes": json.dumps(net.classes)})
    with replacing(path) as file:
        file.write(exported.SerializeToString())


class _NetGraph(Graph):
    """`sources` are the nodes of the net's wiring that the present layer takes."""

    def __init__(self, model: Model, onnx: Any) -> None:
        super().__init__(onnx)
        self.model, self.trials = model, trial_wirings(model)
        self._values: dict[int, str] = {}  # by node
        self._indices: set[str] = set()  # the values that are whole numbers

    def free_shape(self, number: int) -> list[Any]:
        """A node's shape, with None for each size that varies."""
        shapes = [wiring.nodes[number].shape for wiring in self.trials]
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    def add_input(self, number: int) -> Any:
        key, shape = list(self.model.inputs.items())[number]
        name = self._values[number] = key or "input"
        if np.isfinite(self.model.wiring.index_limits[number]).all():
            self._indices.add(name)
        sizes = [size or f"{name}_{axis}" for axis, size in enumerate(shape, 1)]
        return self.declared(name, int if name in self._indices else float, ["batch", *sizes])

    def add_output(self, name: str, number: int) -> Any:
        self.nodes.append(self.onnx.helper.make_node("Identity", [self._floats(number)], [name]))
        return self.declared(name, float, ["batch", *self.free_shape(number)])

    def add_layer(self, number: int) -> None:
        layer, self.path, self.sources, _ = self.model.wiring.nodes[number]
        assert layer
        self.layer, self.number = layer, number
        self.input_shape: Any = self.model.wiring.shape_of(self.sources)
        layer._meet(self.input_shape)
        if type(layer) in (layers.Take, layers.Embedding):
            inputs = [self._values[self.sources]]
        else:
            inputs = list(map(self._floats, members(self.sources)))
        # A subclass may compute anything, so it has no converter, unless it is a container's.
        kinds = type(layer).__mro__ if isinstance(layer, Container) else [type(layer)]
        convert = next((_CONVERTERS[kind] for kind in kinds if kind in _CONVERTERS), _function)
        self._values[number] = convert(self, layer, *inputs)
        if type(layer) is layers.Take and inputs[0] in self._indices:
            self._indices.add(self._values[number])

    def _floats(self, number: int) -> str:
        """A net may give its indices to other layers too, beside an Embedding."""
        x = self._values[number]
        return self.cast(x, np.float32) if x in self._indices else x

    def arrays(self, *names: str) -> list[str]:
        """Those of these parameters and buffers that the layer has, under their `state_dict` names."""
        held, read = arrays_of(self.layer), self.model.backend.read
        return [self.constant(read(held[name]), f"{self.path}.{name}") for name in names if name in held]


def _function(graph: _NetGraph, layer: Layer, *inputs: str) -> str:
    params = dict(zip(layer.params, graph.arrays(*layer.params), strict=True))
    try:
        if not (layer._is_derived or isinstance(layer, layers.Activation)):
            raise ValueError("it has no function to trace; write it as one, or use net.save_weights")
        shapes = [wiring.shape_of(graph.sources) for wiring in graph.trials]
        return export_function(graph, layer, inputs, shapes, params)
    except ValueError as error:
        raise ValueError(
            f"layer {graph.path!r} is a {type(layer).__name__}, which cannot be exported to ONNX: {error}"
        ) from error


def _take(graph: _NetGraph, layer: layers.Take, x: str) -> str:
    if isinstance(key := layer.key, slice):
        return graph.sliced(x, [slice(None), key])
    return graph.op("Gather", x, key, axis=1)


def _multiply(graph: _NetGraph, layer: layers.Multiply, *parts: str) -> str:
    def spread(x: str, shape: Any) -> str:
        first = 1 + len(shape) if layer._feature_axis == 1 else 1
        new = list(range(first, first + max(map(len, graph.input_shape)) - len(shape)))
        return graph.op("Unsqueeze", x, new) if new else x

    return reduce(partial(graph.op, "Mul"), map(spread, parts, graph.input_shape))


def _residual(graph: _NetGraph, layer: layers.Residual, *parts: str) -> str:
    if layer.pad is True:
        shapes = [graph.op("Shape", part) for part in parts]
        befores, largest = [0] * (1 + len(graph.input_shape[0])), graph.op("Max", *shapes)
        margins = [graph.op("Concat", befores, graph.op("Sub", largest, shape), axis=0) for shape in shapes]
        parts = tuple(graph.op("Pad", *pair) for pair in zip(parts, margins, strict=True))
    return graph.op("Add", *parts)


def _concat(graph: _NetGraph, layer: layers.Concat, first: str, *rest: str) -> str:
    axes = range(1 + len(graph.input_shape[0]))

    def resized(x: str) -> str:
        sizes = [graph.size(x if axis == axes[layer._feature_axis] else first, axis) for axis in axes]
        return _interpolated(graph, x, "", graph.vector(sizes), align_corners=True)

    others = map(resized, rest) if layer.resize is True else rest
    return graph.op("Concat", first, *others, axis=layer._feature_axis)


def _geometry(windows: Windows) -> dict[str, list[int]]:
    return {
        "kernel_shape": list(windows.sizes),
        "strides": [slide.stride for slide in windows],
        "pads": [slide.before for slide in windows] + [slide.after for slide in windows],
    }


def _dense(graph: _NetGraph, layer: layers.Dense, x: str) -> str:
    weight, *bias = graph.arrays("weight", "bias")
    if len(graph.input_shape) == 1:
        return graph.op("Gemm", x, weight, *bias, transB=1)
    y = graph.op("MatMul", x, graph.op("Transpose", weight))
    return graph.op("Add", y, *bias) if bias else y


def _conv(graph: _NetGraph, layer: layers.Conv, x: str) -> str:
    windows = layer._windows(graph.input_shape)
    options: dict[str, Any] = {"dilations": [slide.dilation for slide in windows], "group": layer.groups}
    options |= _geometry(windows)
    if layer.padding == "same" and max(options["strides"]) > 1 and None in graph.free_shape(graph.sources):
        # The number of zeros then depends on the size.
        spans, strides = [0, 0, *(s.dilation * (s.size - 1) for s in windows)], [1, 1, *options["strides"]]
        spare = graph.op("Mod", graph.op("Sub", graph.op("Shape", x), 1), strides)
        total = graph.op("Max", graph.op("Sub", spans, spare), 0)
        before = graph.op("Div", total, 2)
        x = graph.op("Pad", x, graph.op("Concat", before, graph.op("Sub", total, before), axis=0))
        del options["pads"]
    return graph.op("Conv", x, *graph.arrays("weight", "bias"), **options)


def _conv_transpose(graph: _NetGraph, layer: layers.ConvTranspose, x: str) -> str:
    shape, arrays = graph.input_shape, graph.arrays("weight", "bias")
    extra = per_axis("output_padding", layer.output_padding, shape)
    return graph.op("ConvTranspose", x, *arrays, **_geometry(layer._windows(shape)), output_padding=extra)


def _pool(kind: str, graph: _NetGraph, layer: Any, x: str, **options: int) -> str:
    return graph.op(kind, x, **_geometry(layer._windows(graph.input_shape)), **options)


def _embedding(graph: _NetGraph, layer: layers.Embedding, x: str) -> str:
    return graph.op("Gather", *graph.arrays("weight"), graph.cast(x, np.int64))


def _interpolated(graph: _NetGraph, x: str, *scales_or_sizes: Any, align_corners: bool) -> str:
    mode = "align_corners" if align_corners else "half_pixel"
    return graph.op("Resize", x, "", *scales_or_sizes, mode="linear", coordinate_transformation_mode=mode)


def _upsample(graph: _NetGraph, layer: layers.Upsample, x: str) -> str:
    scales = [1.0, 1.0, *per_axis("factor", layer.factor, graph.input_shape)]
    if layer.mode == "bilinear":
        return _interpolated(graph, x, scales, align_corners=layer.align_corners)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.op("Resize", x, "", scales, **options)


def _resize(graph: _NetGraph, layer: Layer, x: str) -> str:
    sizes = graph.vector([graph.size(x, 0), graph.size(x, 1), *graph.free_shape(graph.number)[1:]])
    return _interpolated(graph, x, "", sizes, align_corners=True)


def _batch_norm(graph: _NetGraph, layer: layers.BatchNorm, x: str) -> str:
    arrays = graph.arrays("weight", "bias", "running_mean", "running_var")
    if layer._feature_axis == 1:
        return graph.op("BatchNormalization", x, *arrays, epsilon=layer.eps)
    weight, bias, mean, variance = arrays
    scale = graph.op("Div", weight, graph.op("Sqrt", graph.op("Add", variance, layer.eps)))
    return graph.op("Add", graph.op("Mul", graph.op("Sub", x, mean), scale), bias)


def _layer_norm(graph: _NetGraph, layer: layers.LayerNorm, x: str) -> str:
    return graph.op("LayerNormalization", x, *graph.arrays("weight", "bias"), epsilon=layer.eps)


def _reshape(graph: _NetGraph, layer: Layer, x: str) -> str:
    sizes = [size or -1 for size in graph.free_shape(graph.number)]
    return graph.op("Reshape", x, [0, *sizes])  # 0 keeps the batch's size


_CONVERTERS: dict[type[Layer], Callable[..., str]] = {
    layers.Residual: _residual,
    layers.Concat: _concat,
    layers.Multiply: _multiply,
    layers.Take: _take,
    layers.Dense: _dense,
    layers.Conv: _conv,
    layers.ConvTranspose: _conv_transpose,
    layers.Embedding: _embedding,
    layers.MaxPool: partial(_pool, "MaxPool"),
    layers.AvgPool: partial(_pool, "AveragePool", count_include_pad=1),
    layers.Upsample: _upsample,
    layers.Resize: _resize,
    layers.BatchNorm: _batch_norm,
    layers.LayerNorm: _layer_norm,
    layers.ReLU: lambda graph, layer, x: graph.op("Relu", x),
    layers.LeakyReLU: lambda graph, layer, x: graph.op("LeakyRelu", x, alpha=layer.slope),
    layers.PReLU: lambda graph, layer, x: graph.op("PRelu", x, *graph.arrays("weight")),
    layers.ELU: lambda graph, layer, x: graph.op("Elu", x),
    layers.Dropout: lambda graph, layer, x: x,
    layers.Flatten: _reshape,
    layers.Reshape: _reshape,
}
