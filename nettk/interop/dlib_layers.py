"""For each kind of dlib layer, the function that adds nettk's layers in its place, with their arrays."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from solvers.checks import Count, Positive, checked

from .. import layers
from ..layers.layer import Shape
from ..storage.errors import quoted
from .dlib_graph import Graph
from .dlib_xml import ASK_FOR_WIRING, Record

Reader = Callable[[Graph, Record], None]

READERS: dict[str, Reader] = {}  # by dlib's name for the kind
MOST_BRANCHES = 256  # of one concat

MULTIPLIERS = {
    "lr_mult": "learning_rate_mult",
    "wd_mult": "weight_decay_mult",
    "bias_lr_mult": "bias_learning_rate_mult",
    "bias_wd_mult": "bias_weight_decay_mult",
}
_PLAIN: dict[str, tuple[Any, ...]] = {  # the class, and the attributes that are its arguments
    "relu": (layers.ReLU,),
    "leaky_relu": (layers.LeakyReLU, "alpha"),
    "clipped_relu": (layers.ClippedReLU, "ceiling"),
    "smelu": (layers.SmeLU, "beta"),
    "sig": (layers.Sigmoid,),
    "htan": (layers.Tanh,),
    "gelu": (layers.GELU,),
    "silu": (layers.SiLU,),
    "mish": (layers.Mish,),
    "l2normalize": (layers.L2Normalize, "eps"),
}


def _reads(*kinds: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(kinds, reader))
        return reader

    return register


# Inputs


@_reads("input_tensor")
def _input_tensor(graph: Graph, record: Record) -> None:
    if len(graph.top.shape) == 2:
        graph.add(layers.Reshape((1, *graph.fixed(graph.top.shape))))


@_reads("input", "input_grayscale_image_pyramid")
def _input(graph: Graph, record: Record) -> None:
    _input_tensor(graph, record)
    if graph.has_bytes or "pyramid" in record.kind:
        graph.add_helper(layers.Normalize(0, 256))
    record.attributes = {name: x for name, x in record.attributes.items() if "pyramid" not in name}


@_reads("input_rgb_image", "input_rgb_image_pair", "input_rgb_image_pyramid")
def _input_rgb_image(graph: Graph, record: Record) -> None:
    if len(graph.top.shape) != 3 or graph.top.shape[0] != 3:
        raise ValueError(f"it needs an input_shape of (3, rows, columns), not {graph.top.shape}")
    graph.add(layers.Normalize(np.array([record.number(colour) for colour in "rgb"]), 256))
    record.attributes.clear()  # how a pyramid is laid out, which is left to the user


@_reads("input_rgb_image_sized")
def _input_rgb_image_sized(graph: Graph, record: Record) -> None:
    if graph.top.shape != (shape := (3, record.number("nr", int), record.number("nc", int))):
        raise ValueError(f"it needs an input_shape of {shape}, not {graph.top.shape}")
    _input_rgb_image(graph, record)


# Layers with parameters


@_reads("fc", "fc_no_bias")
def _fc(graph: Graph, record: Record) -> None:
    outputs, has_bias = record.number("num_outputs", int), record.kind == "fc"
    layer = layers.Dense(outputs, has_bias and record.flag("use_bias", True), **_multipliers(record))
    weight = record.take(graph.as_vector(), outputs).T
    graph.add(layer, weight=weight, **_bias(record, outputs, layer.bias))


@_reads("linear")
def _linear(graph: Graph, record: Record) -> None:
    outputs, rate = record.number("num_outputs", int), record.number("learning_rate_mult")
    layer = layers.Dense(outputs, record.flag("bias", True), lr_mult=rate, bias_wd_mult=1)
    weight = record.take(graph.as_image()[-1], outputs).T
    graph.add_along_rows(layer, weight=weight, **_bias(record, outputs, layer.bias))


@_reads("con", "cont")
def _con(graph: Graph, record: Record) -> None:
    channels, filters = graph.as_image()[0], record.number("num_filters", int)
    size, stride, padding = _window(graph, record)
    cls = layers.Conv if record.kind == "con" else layers.ConvTranspose
    layer = cls(filters, size, stride, padding, bias=record.flag("use_bias", True), **_multipliers(record))
    weight = record.take(*((filters, channels) if cls is layers.Conv else (channels, filters)), *size)
    graph.add(layer, (), weight=weight, **_bias(record, filters, layer.bias))
    if record.flag("use_relu", False):
        graph.add_helper(layers.ReLU())


def _window(graph: Graph, record: Record) -> tuple[Shape, Shape, Shape]:
    """A window's size, in which 0 means the whole input, its stride and its padding."""
    shape = graph.as_image()
    size = tuple(record.number(name, int) or graph.fixed(shape)[k] for k, name in ((1, "nr"), (2, "nc")))
    return size, record.pair("stride_{}"), record.pair("padding_{}")


@_reads("bn_con")
def _bn_con(graph: Graph, record: Record) -> None:
    if not record.is_binary:
        raise ValueError(
            "the XML lacks its running statistics. Import the net's .dat file instead; or in dlib, assign "
            "the net to the same one declared with `affine`, and give that to net_to_xml"
        )
    window, count = record.number("running_stats_window_size", int), graph.top.shape[0]
    layer = layers.BatchNorm(record.number("eps"), window=window, **_multipliers(record))
    weight, bias = record.take(2, count)
    if any(len(x) != count for x in record.statistics.values()) or record.statistics["running_var"].min() < 0:
        raise ValueError("its running statistics are damaged")
    seen = np.array(min(record.number("updates", int), window))
    graph.add(layer, (), weight=weight, bias=bias, num_batches_tracked=seen, **record.statistics)


@_reads("bn_fc")
def _bn_fc(graph: Graph, record: Record) -> None:
    graph.add_flat(partial(_bn_con, graph, record))


@_reads("affine_con")
def _affine_con(graph: Graph, record: Record) -> None:
    """A frozen batch norm whose statistics change nothing. From XML it stays as release 0.1.0 made it."""
    layer, count = layers.BatchNorm(fixed_statistics=record.is_binary), graph.top.shape[0]
    layer._freeze(True)
    weight, bias = record.take(2, count)
    graph.add(layer, weight=weight, bias=bias, running_var=np.full(count, 1 - layer.eps))


@_reads("affine_fc")
def _affine_fc(graph: Graph, record: Record) -> None:
    graph.add_flat(partial(_affine_con, graph, record))


@_reads("layer_norm")
def _layer_norm(graph: Graph, record: Record) -> None:
    """Its statistics span the sample. dlib 20 has a gain for each channel, and 19.24 for each number."""
    options = _multipliers(record, bias_lr_mult=1, bias_wd_mult=1)  # dlib's solvers ignore those two
    options["eps"], is_by_channel = record.number("eps"), len(record.numbers) == 2 * graph.top.shape[0]
    weight, bias = record.take(2, graph.top.shape[0] if is_by_channel else prod(graph.fixed(graph.top.shape)))
    if is_by_channel:
        graph.add(layers.GroupNorm(1, **options), weight=weight, bias=bias)
    else:
        graph.add_flat(partial(graph.add, layers.LayerNorm(**options), weight=weight, bias=bias))


@_reads("rms_norm")
def _rms_norm(graph: Graph, record: Record) -> None:
    """x/√(mean(x²) + eps) over the whole sample, and then a gain for each channel."""
    count, channels = prod(graph.fixed(graph.top.shape)), graph.top.shape[0]
    graph.add_helper(layers.L2Normalize(count * record.number("eps")))
    layer = layers.BatchNorm(1e-30, fixed_statistics=True, **_multipliers(record, bias_lr_mult=0))
    weight, bias = record.take(channels), np.zeros(channels)
    graph.add(layer, weight=weight, bias=bias, running_var=np.full(channels, 1 / count))


@_reads("embeddings")
def _embeddings(graph: Graph, record: Record) -> None:
    if graph.top.layer or len(graph.top.shape) != 1 or graph.is_open:
        raise ValueError("it must take the net's input, and input_shape must be the number of tokens")
    shape = record.number("num_embeddings", int), record.number("embedding_dim", int)
    weight = record.take(*shape)
    graph.add(layers.Embedding(*shape, lr_mult=record.number("learning_rate_mult")), weight=weight)
    graph.add_helper(layers.Reshape((1, *graph.top.shape)))


@_reads("prelu")
def _prelu(graph: Graph, record: Record) -> None:
    record.number("initial_param_value")
    graph.add(layers.PReLU(), weight=record.take(1))


# Layers without


@_reads(*_PLAIN)
def _plain(graph: Graph, record: Record) -> None:
    cls, *names = _PLAIN[record.kind]
    graph.add(cls(*map(record.number, names)))


@_reads("max_pool")
def _max_pool(graph: Graph, record: Record) -> None:
    graph.add(layers.MaxPool(*_window(graph, record)))


@_reads("avg_pool")
def _avg_pool(graph: Graph, record: Record) -> None:
    """dlib leaves padding out of the mean, so ours is divided by the share of each window that is real."""
    if graph.is_open and record.attributes.get("nr") == record.attributes.get("nc") == "0":
        record.attributes.clear()
        return graph.add(layers.GlobalAvgPool()) if len(graph.top.shape) > 1 else None
    window, before = _window(graph, record), graph.top.shape
    graph.add(layers.AvgPool(*window))
    if any(window[2]):
        graph.make_up(prod(graph.top.shape[1:]))
        axes, shares = zip(*window, graph.fixed(before)[1:], graph.top.shape[1:], strict=True), []
        for size, stride, padding, length, count in axes:
            starts = np.arange(count) * stride - padding
            shares.append((np.minimum(starts + size, length) - np.maximum(starts, 0)) / size)
        graph.add_helper(layers.Normalize(0, np.outer(*shares)))


@_reads("positional_encodings")
def _positional_encodings(graph: Graph, record: Record) -> None:
    _, rows, columns = graph.fixed(graph.as_image())
    graph.make_up(rows * columns)
    angles = np.arange(rows)[:, None] / 10000 ** (np.arange(columns) / columns)
    graph.add(layers.Normalize(-np.where(np.arange(columns) % 2, np.cos(angles), np.sin(angles)), 1))


@_reads("elu")
def _elu(graph: Graph, record: Record) -> None:
    if (alpha := record.number("alpha")) != 1:
        raise ValueError(f"its alpha is {alpha}, but that of nettk's ELU is 1")
    graph.add(layers.ELU())


@_reads("softmax")
def _softmax(graph: Graph, record: Record) -> None:
    """Over the channels, or in dlib's plane-wise mode along each row."""
    if "mode" not in record.attributes and record.is_binary and graph.top.shape[2:] > (1,):
        raise ValueError(f"the file does not say along which axis it works; {ASK_FOR_WIRING}")
    if (mode := record.text("mode", "channel_wise")) not in ("channel_wise", "plane_wise"):
        raise ValueError(f"nettk does not know its mode {quoted(mode)}")
    (graph.add if mode == "channel_wise" else graph.add_along_rows)(layers.Softmax())


@_reads("softmax_all")
def _softmax_all(graph: Graph, record: Record) -> None:
    graph.add_flat(partial(graph.add, layers.Softmax()))


@_reads("multiply")
def _multiply(graph: Graph, record: Record) -> None:
    graph.add(layers.Normalize(0, 1 / checked("its val", Positive, record.number("val"))))


@_reads("dropout")
def _dropout(graph: Graph, record: Record) -> None:
    """dlib does not scale up what it keeps, so our scaling is undone."""
    graph.add(dropout := layers.Dropout(record.number("drop_rate")))
    graph.add_helper(layers.Normalize(0, 1 / (1 - dropout.rate)))


# Layers that move numbers about


@_reads("upsample")
def _upsample(graph: Graph, record: Record) -> None:
    graph.as_image()
    graph.add(layers.Upsample(record.pair("scale_{}"), "bilinear", align_corners=True))


@_reads("resize_to")
def _resize_to(graph: Graph, record: Record) -> None:
    graph.as_image()
    graph.add(layers.Resize((record.number("nr", int), record.number("nc", int))))


@_reads("resize_prev_to_tagged")
def _resize_prev_to_tagged(graph: Graph, record: Record) -> None:
    graph.as_image()
    graph.add(layers.Resize(graph.fixed(graph.tagged(record.number("tag", int)).shape)[1:] or 1))


@_reads("reshape_to")
def _reshape_to(graph: Graph, record: Record) -> None:
    record.text("mode", "")
    is_resized = prod(shape := _shape(record)) != prod(graph.fixed(graph.as_image()))
    graph.add(layers.Resize(shape[1:]) if is_resized else layers.Reshape(shape))


@_reads("transpose")
def _transpose(graph: Graph, record: Record) -> None:
    graph.as_image()
    graph.add(layers.Transpose((0, 2, 1)))


@_reads("extract")
def _extract(graph: Graph, record: Record) -> None:
    shape, length = _shape(record), graph.as_vector()
    graph.add(layers.Take(_span(record.number("offset", int), prod(shape), length)))
    graph.add_helper(layers.Reshape(shape))


@_reads("slice")
def _slice(graph: Graph, record: Record) -> None:
    """Each axis comes first in turn."""
    sizes = zip(("k", "nr", "nc"), _shape(record), graph.fixed(graph.as_image()), strict=True)
    for name, size, length in sizes:
        graph.add_helper(layers.Take(_span(record.number(f"offset_{name}", int), size, length)))
        (graph.add if name == "nc" else graph.add_helper)(layers.Transpose((1, 2, 0)))


@_reads("reorg")
def _reorg(graph: Graph, record: Record) -> None:
    """Each block of pixels becomes channels."""
    (channels, rows, columns), names = graph.fixed(graph.as_image()), ("row_stride", "col_stride")
    down, across = (checked(f"its {name}", Count, record.number(name, int)) for name in names)
    graph.add_helper(layers.Reshape((channels, rows // down, down, columns // across, across)))
    graph.add(layers.Transpose((2, 4, 0, 1, 3)))
    graph.add_helper(layers.Reshape((-1, rows // down, columns // across)))


# Branches


@_reads("tag")
def _tag(graph: Graph, record: Record) -> None:
    graph.tag(record.number("id", int))


@_reads("skip")
def _skip(graph: Graph, record: Record) -> None:
    graph.top = graph.tagged(record.number("id", int))


@_reads("add_prev")
def _add_prev(graph: Graph, record: Record) -> None:
    ends = graph.alike([graph.top, graph.tagged(record.number("tag", int))])
    shape = tuple(map(max, *(end.shape for end in ends)))
    is_as_released = not (record.is_binary or graph.is_open)
    main, shortcut = graph.branches([graph.padded(end, shape) if is_as_released else end for end in ends])
    pad = not is_as_released and (graph.is_open or ends[0].shape != ends[1].shape)
    graph.add(layers.Residual(main, shortcut or None, pad=pad), shape)


@_reads("concat")
def _concat(graph: Graph, record: Record) -> None:
    if len(tags := record.text("tags").split(",")) > MOST_BRANCHES:
        raise ValueError(f"it joins more than the limit of {MOST_BRANCHES} branches")
    ends = graph.alike([graph.tagged(int(tag)) for tag in tags])
    layer = layers.Concat(graph.branches(ends))
    graph.add(layer, layer._joined_shape([end.shape for end in ends]))


@_reads("mult_prev", "scale", "scale_prev")
def _mult_prev(graph: Graph, record: Record) -> None:
    """And `scale` and `scale_prev`, in which one side is a number for each channel of the other."""
    ends = graph.alike([graph.top, graph.tagged(record.number("tag", int))])
    whole, factor = (end.shape for end in (ends[::-1] if record.kind == "scale" else ends))
    if factor != (whole if record.kind == "mult_prev" else (whole[0], 1, 1)[: len(whole)]):
        raise ValueError(f"nettk cannot multiply the shapes {whole} and {factor} as dlib does")
    graph.add(layers.Multiply(graph.branches(ends)), whole)


def _multipliers(record: Record, **changes: float) -> dict[str, Any]:
    names = list(MULTIPLIERS)[: 2 if record.kind == "fc_no_bias" else 4]
    return {name: record.number(MULTIPLIERS[name]) for name in names} | changes


def _bias(record: Record, count: int, is_used: bool) -> dict[str, Any]:
    """A layer whose bias was switched off after it had run still holds one."""
    bias = record.take(count) if is_used or len(record.numbers) == count else None
    return {"bias": bias} if is_used else {}


def _span(offset: int, size: int, length: int) -> slice:
    if not 0 <= offset <= length - size:
        raise ValueError(
            f"it takes {size:,} numbers from {offset:,} on, of only {length:,}; check input_shape"
        )
    return slice(offset, offset + size)


def _shape(record: Record) -> Shape:
    return tuple(checked(f"its {name}", Count, record.number(name, int)) for name in ("k", "nr", "nc"))
