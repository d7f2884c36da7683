"""A net from dlib as one of ours, and dlib's way of starting one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from solvers.checks import Count, checked, warn
from solvers.compiler import backend_for

from ..layers import Conv, ConvTranspose, Dense
from ..layers.initializers import initial_values
from ..net import Net, model_of
from ..storage import AnyPath
from ..storage.errors import quoted
from .dlib_builder import built
from .dlib_files import as_import_errors, read, wire
from .dlib_xml import Record

InputShape = int | Sequence[int | None] | None
Pixels = Literal["uint8", "float"] | None


def import_dlib(
    path: AnyPath,
    input_shape: InputShape = None,
    *,
    pixels: Pixels = None,
    wiring: AnyPath | None = None,
    device: str = "auto",
) -> Net:
    """The net in a file from dlib's `serialize` or `net_to_xml`, or in a trainer's synchronization file.

    `input_shape` is needed where the net does not imply it. `pixels` is the type of the matrices that dlib's
    plain `input` layer took, as it divides 8-bit pixels by 256. `wiring` is the same net's XML, for a binary
    file whose branches are ambiguous. Layers are named as in dlib: `layer<5>(net)` might be `net["con5"]`.
    """
    return imported(path, read(path).records, input_shape, pixels, wiring, device)


def imported(
    path: AnyPath,
    records: list[Record],
    shape: InputShape,
    pixels: Pixels,
    wiring: AnyPath | None,
    device: str,
) -> Net:
    shape = checked("input_shape", Count | tuple[Count | None, ...] | None, shape)
    shape = (shape,) if isinstance(shape, int) else shape
    if shape is not None and not (1 <= len(shape) <= 3 and shape[0]):
        raise ValueError(
            f"input_shape must be (channels, rows, columns) or a number of features, not {shape}"
        )
    checked("pixels", Pixels, pixels)
    backend_for(device)
    with as_import_errors(path):
        wire(records, wiring)
        shape = shape or _implied_shape(records)
        parts = built(records, shape, has_bytes=pixels == "uint8")
        net = Net(parts.layers, shape, parts.loss, device=device)
    for key, array in model_of(net).arrays().items():
        where, _, name = key.rpartition("/")
        if name in (given := parts.arrays[net[where]]):
            model_of(net).backend.write(array, given[name])
    if records[0].kind == "input" and pixels is None and all(x.kind != "embeddings" for x in records):
        warn(
            f"{path} does not say what type its input had. If that was unsigned char or rgb_pixel, dlib divided "
            'it by 256, so pass pixels="uint8"; otherwise pass pixels="float", which is assumed'
        )
    if records[-1].kind.startswith("loss_") and not net.loss:
        warn(f"nettk has no {quoted(records[-1].kind)}, so the net gives raw outputs; to train, set net.loss")
    return net


def _implied_shape(records: list[Record]) -> tuple[int | None, ...]:
    """What the input layer says of a sample, or else the first layer with weights."""
    start, first = records[0], next((x for x in records[1:] if x.kind not in ("tag", "skip")), records[0])
    if "image" in start.kind:
        sizes = (int(start.attributes[name]) if name in start.attributes else None for name in ("nr", "nc"))
        return 3 if "rgb" in start.kind else 1, *sizes
    outputs, *window = (int(first.attributes.get(name, 0)) for name in ("num_filters", "nr", "nc"))
    outputs = outputs or int(first.attributes.get("num_outputs", 0))
    has_bias = first.kind != "fc_no_bias" and first.attributes.get("use_bias") != "false"
    inputs = len(first.numbers) // outputs - has_bias if outputs > 0 else 0
    if first.kind.startswith("fc") and inputs > 0:
        return (inputs,)
    if first.kind == "con" and min(window) > 0 and inputs >= window[0] * window[1]:
        return inputs // (window[0] * window[1]), None, None
    raise ValueError("it does not say what shape a sample has; pass input_shape")


def initialize_like_dlib(net: Net) -> None:
    """Start every dense and convolutional layer afresh as dlib does, from the net's seed.

    Weights are uniform within ±√(6/(inputs to a unit + units)), and biases are 0.
    """
    arrays = {}
    for path, layer in model_of(checked("net", Net, net)).layers.items():
        params = layer.params if isinstance(layer, Dense | Conv | ConvTranspose) else {}
        for name, parameter in params.items():
            key, values = f"{path}.{name}", np.zeros(parameter.value.shape)
            if name == "weight":
                by_unit = values.swapaxes(0, 1) if isinstance(layer, ConvTranspose) else values
                by_unit[...] = initial_values("dlib", by_unit.shape, net.seed, key)
            arrays[key] = values
    net.load_state_dict(net.state_dict() | arrays)
