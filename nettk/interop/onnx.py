"""A net in inference mode as an ONNX graph."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any

import numpy as np

from solvers.checks import checked

from .. import layers
from ..extras import require
from ..layers import Layer
from ..layers.axes import has_channels
from ..layers.containers import Container, chains_of
from ..layers.layer import arrays_of
from ..layers.windows import Windows, per_axis
from ..model.wiring import Place
from ..net import Net, model_of
from ..storage import AnyPath, replacing

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that the most runtimes read it
LARGEST_MODEL = 2**31 - 2**24  # bytes of weights that leave room for the rest in one protobuf message


def export_onnx(net: Net, path: AnyPath) -> None:
    """Write a float32 graph from "input" to "output" that computes `net(x)`, for any number of samples."""
    onnx = require("onnx", "onnx")
    helper, graph = onnx.helper, _Graph(checked("net", Net, net), onnx)
    graph.nodes.append(helper.make_node("Identity", [graph.chain(net.layers, "input")], ["output"]))
    if (size := sum(array.nbytes for array in graph.constants.values())) > LARGEST_MODEL:
        raise ValueError(f"{size:,} bytes of weights do not fit in an ONNX file; use net.save_weights")
    input_type = onnx.TensorProto.INT64 if model_of(net).wiring.index_count else onnx.TensorProto.FLOAT
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            "net",
            [helper.make_tensor_value_info("input", input_type, ["batch", *net.input_shape])],
            [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", *net.output_shape])],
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


class _Graph:
    """Values are names. `place` is the use of a layer whose nodes are being added."""

    place: Place

    def __init__(self, net: Net, onnx: Any) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._model, self._onnx = model_of(net), onnx
        self._places = iter(self._model.wiring.places)

    def chain(self, chain: Sequence[Layer], x: str) -> str:
        for layer in chain:
            self.place = place = next(self._places)
            if isinstance(layer, Container):
                parts = [self.chain(inner, x) for inner in chains_of(layer)]
                self.place, x = place, parts[0]
                if isinstance(layer, layers.Residual):
                    x = self.op("Add", *map(self.floats, parts))
                elif isinstance(layer, layers.Concat):
                    x = self.op("Concat", *map(self.floats, parts), axis=1)
            elif type(layer) in _CONVERTERS:  # not a subclass, which may compute anything
                x = _CONVERTERS[type(layer)](self, layer, x if layer._takes_indices else self.floats(x))
            else:
                raise ValueError(
                    f"layer {place.path!r} is a {type(layer).__name__}, but only nettk's own layers can be "
                    "exported to ONNX; replace it, or use net.save_weights"
                )
        return x

    def floats(self, x: str) -> str:
        """A net of indices may also give them to other layers, beside its Embedding."""
        is_indices = x == "input" and self._model.wiring.index_count
        return self.op("Cast", x, to=self._onnx.TensorProto.FLOAT) if is_indices else x

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is no name becomes a constant."""
        name = f"{self.place.path}/{kind}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else self._constant(f"{name}/{k}", x) for k, x in enumerate(inputs)]
        self.nodes.append(self._onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def arrays(self, *names: str) -> list[str]:
        """Those of these parameters and buffers that the layer has, under their `state_dict` names."""
        layer, path = self.place.layer, self.place.path
        held = arrays_of(layer)
        read = self._model.backend.read
        return [self._constant(f"{path}.{name}", read(held[name])) for name in names if name in held]

    def _constant(self, name: str, value: Any) -> str:
        array = np.asarray(value)
        self.constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        return name


def _geometry(windows: Windows) -> dict[str, list[int]]:
    return {
        "kernel_shape": list(windows.sizes),
        "strides": [slide.stride for slide in windows],
        "pads": [slide.before for slide in windows] + [slide.after for slide in windows],
    }


def _dense(graph: _Graph, layer: layers.Dense, x: str) -> str:
    weight, *bias = graph.arrays("weight", "bias")
    if len(graph.place.input_shape) == 1:
        return graph.op("Gemm", x, weight, *bias, transB=1)
    y = graph.op("MatMul", x, graph.op("Transpose", weight))
    return graph.op("Add", y, *bias) if bias else y


def _conv(graph: _Graph, layer: layers.Conv, x: str) -> str:
    windows = layer._windows(graph.place.input_shape)
    options = {"dilations": [slide.dilation for slide in windows], "group": layer.groups}
    return graph.op("Conv", x, *graph.arrays("weight", "bias"), **_geometry(windows), **options)


def _conv_transpose(graph: _Graph, layer: layers.ConvTranspose, x: str) -> str:
    shape, arrays = graph.place.input_shape, graph.arrays("weight", "bias")
    extra = per_axis("output_padding", layer.output_padding, shape)
    return graph.op("ConvTranspose", x, *arrays, **_geometry(layer._windows(shape)), output_padding=extra)


def _pool(kind: str, **options: int) -> _Converter:
    return lambda graph, layer, x: graph.op(
        kind, x, **_geometry(layer._windows(graph.place.input_shape)), **options
    )


def _global_avg_pool(graph: _Graph, layer: Layer, x: str) -> str:
    return graph.op("ReduceMean", x, axes=range(2, len(graph.place.input_shape) + 1), keepdims=0)


def _upsample(graph: _Graph, layer: layers.Upsample, x: str) -> str:
    scales = [1.0, 1.0, *per_axis("factor", layer.factor, graph.place.input_shape)]
    return graph.op(
        "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _batch_norm(graph: _Graph, layer: layers.BatchNorm, x: str) -> str:
    arrays = graph.arrays("weight", "bias", "running_mean", "running_var")
    return graph.op("BatchNormalization", x, *arrays, epsilon=layer.eps)


def _layer_norm(graph: _Graph, layer: layers.LayerNorm, x: str) -> str:
    return graph.op("LayerNormalization", x, *graph.arrays("weight", "bias"), epsilon=layer.eps)


def _rms_norm(graph: _Graph, layer: layers.RMSNorm, x: str) -> str:
    square = graph.op("ReduceMean", graph.op("Mul", x, x), axes=[-1])
    unit = graph.op("Div", x, graph.op("Sqrt", graph.op("Add", square, layer.eps)))
    return graph.op("Mul", unit, *graph.arrays("weight"))


def _normalize(graph: _Graph, layer: layers.Normalize, x: str) -> str:
    mean, std = layer._fitted(graph.place.input_shape)
    return graph.op("Div", graph.op("Sub", x, mean), std)


def _gelu(graph: _Graph, layer: Layer, x: str) -> str:
    twice_cdf = graph.op("Add", graph.op("Erf", graph.op("Div", x, sqrt(2))), 1.0)
    return graph.op("Mul", graph.op("Mul", x, twice_cdf), 0.5)


def _softmax(graph: _Graph, layer: Layer, x: str) -> str:
    return graph.op("Softmax", x, axis=1 if has_channels(graph.place.input_shape) else -1)


def _reshape(graph: _Graph, layer: Layer, x: str) -> str:
    return graph.op("Reshape", x, [0, *graph.place.output_shape])  # 0 keeps the batch's size


_Converter = Callable[[_Graph, Any, str], str]
_CONVERTERS: dict[type[Layer], _Converter] = {
    layers.Dense: _dense,
    layers.Conv: _conv,
    layers.ConvTranspose: _conv_transpose,
    layers.Embedding: lambda graph, layer, x: graph.op("Gather", *graph.arrays("weight"), x),
    layers.MaxPool: _pool("MaxPool"),
    layers.AvgPool: _pool("AveragePool", count_include_pad=1),
    layers.GlobalAvgPool: _global_avg_pool,
    layers.Upsample: _upsample,
    layers.BatchNorm: _batch_norm,
    layers.LayerNorm: _layer_norm,
    layers.RMSNorm: _rms_norm,
    layers.Normalize: _normalize,
    layers.ReLU: lambda graph, layer, x: graph.op("Relu", x),
    layers.LeakyReLU: lambda graph, layer, x: graph.op("LeakyRelu", x, alpha=layer.slope),
    layers.PReLU: lambda graph, layer, x: graph.op("PRelu", x, *graph.arrays("weight")),
    layers.ELU: lambda graph, layer, x: graph.op("Elu", x),
    layers.GELU: _gelu,
    layers.SiLU: lambda graph, layer, x: graph.op("Mul", x, graph.op("Sigmoid", x)),
    layers.Sigmoid: lambda graph, layer, x: graph.op("Sigmoid", x),
    layers.Tanh: lambda graph, layer, x: graph.op("Tanh", x),
    layers.Softmax: _softmax,
    layers.Dropout: lambda graph, layer, x: x,
    layers.Flatten: _reshape,
    layers.Reshape: _reshape,
    layers.Transpose: lambda graph, layer, x: graph.op(
        "Transpose", x, perm=[0, *(k + 1 for k in layer.axes)]
    ),
}
