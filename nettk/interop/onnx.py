"""A net in inference mode as an ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from solvers.checks import checked

from .. import layers
from ..extras import require
from ..layers import Layer
from ..layers.containers import Container, chains_of
from ..layers.layer import arrays_of
from ..layers.windows import Windows, per_axis
from ..model.wiring import Place
from ..net import Net, model_of
from ..storage import AnyPath, replacing
from .onnx_functions import export_function
from .onnx_graph import Graph

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that the most runtimes read it
LARGEST_MODEL = 2**31 - 2**24  # bytes of weights that leave room for the rest in one protobuf message


def export_onnx(net: Net, path: AnyPath) -> None:
    """Write a float32 graph from "input" to "output" that computes `net(x)`, for any number of samples."""
    onnx = require("onnx", "onnx")
    helper, graph = onnx.helper, _NetGraph(checked("net", Net, net), onnx)
    graph.nodes.append(helper.make_node("Identity", [graph.chain(net.layers, "input")], ["output"]))
    if (size := sum(array.nbytes for array in graph.constants.values())) > LARGEST_MODEL:
        raise ValueError(f"{size:,} bytes of weights do not fit in an ONNX file; use net.save_weights")
    input_type = int if model_of(net).wiring.index_count else float
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            "net",
            [graph.declared("input", input_type, ["batch", *net.input_shape])],
            [graph.declared("output", float, ["batch", *net.output_shape])],
            [onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()],
        ),
        producer_name="nettk",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    if net.classes:
        helper.set_model_props(model, {"classes": json.dumps(net.classes)})
    with replacing(path) as file:
        file.write(model.SerializeToString())


class _NetGraph(Graph):
    """`place` is the use of a layer whose nodes are being added."""

    place: Place

    def __init__(self, net: Net, onnx: Any) -> None:
        super().__init__(onnx)
        self._model = model_of(net)
        self._places = iter(self._model.wiring.places)

    def chain(self, chain: Sequence[Layer], x: str) -> str:
        for layer in chain:
            place = next(self._places)
            parts = [self.chain(inner, x) for inner in chains_of(layer)]
            self.place, self.path = place, place.path
            if isinstance(layer, layers.Residual):
                x = _residual(self, layer, *map(self.floats, parts))
            elif isinstance(layer, layers.Concat):
                x = _concat(self, layer, *map(self.floats, parts))
            elif isinstance(layer, Container):
                x = parts[0]
            else:  # a subclass may compute anything, so it has no converter
                convert = _CONVERTERS.get(type(layer), _function)
                x = convert(self, layer, x if layer._takes_indices else self.floats(x))
        return x

    def floats(self, x: str) -> str:
        """A net of indices may also give them to other layers, beside its Embedding."""
        return self.cast(x, np.float32) if x == "input" and self._model.wiring.index_count else x

    def arrays(self, *names: str) -> list[str]:
        """Those of these parameters and buffers that the layer has, under their `state_dict` names."""
        held, read = arrays_of(self.place.layer), self._model.backend.read
        return [self.constant(read(held[name]), f"{self.path}.{name}") for name in names if name in held]


def _function(graph: _NetGraph, layer: Layer, x: str) -> str:
    params = dict(zip(layer.params, graph.arrays(*layer.params), strict=True))
    try:
        if not (layer._is_derived or isinstance(layer, layers.Activation)):
            raise ValueError("it has no function to trace; write it as one, or use net.save_weights")
        return export_function(graph, layer, x, graph.place.input_shape, params)
    except ValueError as error:
        raise ValueError(
            f"layer {graph.path!r} is a {type(layer).__name__}, which cannot be exported to ONNX: {error}"
        ) from error


def _residual(graph: _NetGraph, layer: layers.Residual, *parts: str) -> str:
    if layer.pad is True:
        shapes = [graph.op("Shape", part) for part in parts]
        befores, largest = [0] * (1 + len(graph.place.output_shape)), graph.op("Max", *shapes)
        margins = [graph.op("Concat", befores, graph.op("Sub", largest, shape), axis=0) for shape in shapes]
        parts = tuple(graph.op("Pad", *pair) for pair in zip(parts, margins, strict=True))
    return graph.op("Add", *parts)


def _concat(graph: _NetGraph, layer: layers.Concat, first: str, *rest: str) -> str:
    axes = range(1 + len(graph.place.output_shape))

    def resized(x: str) -> str:
        sizes = [graph.size(x if axis == axes[layer._feature_axis] else first, axis) for axis in axes]
        return _interpolated(graph, x, "", graph.vector(sizes), align_corners=True)

    return graph.op(
        "Concat", first, *(map(resized, rest) if layer.resize is True else rest), axis=layer._feature_axis
    )


def _geometry(windows: Windows) -> dict[str, list[int]]:
    return {
        "kernel_shape": list(windows.sizes),
        "strides": [slide.stride for slide in windows],
        "pads": [slide.before for slide in windows] + [slide.after for slide in windows],
    }


def _dense(graph: _NetGraph, layer: layers.Dense, x: str) -> str:
    weight, *bias = graph.arrays("weight", "bias")
    if len(graph.place.input_shape) == 1:
        return graph.op("Gemm", x, weight, *bias, transB=1)
    y = graph.op("MatMul", x, graph.op("Transpose", weight))
    return graph.op("Add", y, *bias) if bias else y


def _conv(graph: _NetGraph, layer: layers.Conv, x: str) -> str:
    windows = layer._windows(graph.place.input_shape)
    options = {"dilations": [slide.dilation for slide in windows], "group": layer.groups}
    return graph.op("Conv", x, *graph.arrays("weight", "bias"), **_geometry(windows), **options)


def _conv_transpose(graph: _NetGraph, layer: layers.ConvTranspose, x: str) -> str:
    shape, arrays = graph.place.input_shape, graph.arrays("weight", "bias")
    extra = per_axis("output_padding", layer.output_padding, shape)
    return graph.op("ConvTranspose", x, *arrays, **_geometry(layer._windows(shape)), output_padding=extra)


def _pool(kind: str, **options: int) -> _Converter:
    return lambda graph, layer, x: graph.op(
        kind, x, **_geometry(layer._windows(graph.place.input_shape)), **options
    )


def _interpolated(graph: _NetGraph, x: str, *scales_or_sizes: Any, align_corners: bool) -> str:
    mode = "align_corners" if align_corners else "half_pixel"
    return graph.op("Resize", x, "", *scales_or_sizes, mode="linear", coordinate_transformation_mode=mode)


def _upsample(graph: _NetGraph, layer: layers.Upsample, x: str) -> str:
    scales = [1.0, 1.0, *per_axis("factor", layer.factor, graph.place.input_shape)]
    if layer.mode == "bilinear":
        return _interpolated(graph, x, scales, align_corners=layer.align_corners)
    return graph.op(
        "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _resize(graph: _NetGraph, layer: Layer, x: str) -> str:
    sizes = graph.vector([graph.size(x, 0), graph.size(x, 1), *graph.place.output_shape[1:]])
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
    return graph.op("Reshape", x, [0, *graph.place.output_shape])  # 0 keeps the batch's size


_Converter = Callable[[_NetGraph, Any, str], str]
_CONVERTERS: dict[type[Layer], _Converter] = {
    layers.Dense: _dense,
    layers.Conv: _conv,
    layers.ConvTranspose: _conv_transpose,
    layers.Embedding: lambda graph, layer, x: graph.op("Gather", *graph.arrays("weight"), x),
    layers.MaxPool: _pool("MaxPool"),
    layers.AvgPool: _pool("AveragePool", count_include_pad=1),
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
