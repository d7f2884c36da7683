"""Turns the records of a dlib net into nettk's layers, and their arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from solvers.checks import Count, Positive, checked

from .. import layers, losses
from ..layers import Layer
from ..layers.layer import Shape
from ..storage.errors import quoted
from .dlib_xml import ASK_FOR_WIRING, Record

ANY_SIZE = 2**16  # stands for a size of None while shapes are worked out
MOST_MADE_UP = 2**24  # numbers in those arrays of a net that are not in its file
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
_LOSSES: dict[str, Callable[..., losses.Loss]] = {
    "loss_multiclass_log": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_weighted": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_per_pixel": partial(losses.SoftmaxCrossEntropy, ignore_label=65535),
    "loss_multiclass_log_per_pixel_weighted": losses.SoftmaxCrossEntropy,
    "loss_binary_log": losses.BinaryCrossEntropy,
    "loss_binary_log_per_pixel": losses.BinaryCrossEntropy,
    "loss_multibinary_log": lambda gamma=0: losses.FocalLoss(gamma) if gamma else losses.BinaryCrossEntropy(),
    "loss_binary_hinge": losses.Hinge,
    "loss_mean_squared": losses.MeanSquaredError,
    "loss_mean_squared_multioutput": losses.MeanSquaredError,
    "loss_mean_squared_per_pixel": losses.MeanSquaredError,
    "loss_mean_squared_per_channel_and_pixel": losses.MeanSquaredError,
    "loss_epsilon_insensitive": losses.EpsilonInsensitive,
    "loss_metric": losses.MetricLoss,
    "loss_barlow_twins": losses.BarlowTwins,
}
_LOSS_OPTIONS = {"distance_threshold": "threshold", "lambda": "off_diagonal"}  # where our names differ


@dataclass(eq=False, repr=False)
class _Node:
    """An output: that of `layer`, given the output of `source`."""

    shape: Shape
    layer: Layer | None = None
    source: _Node | None = None
    depth: int = 0
    is_used: bool = False


class _NotNested(Exception):
    """Some layer's output is needed in a way that containers alone cannot express."""


def _between(start: _Node, end: _Node) -> list[Layer]:
    chain = []
    while end is not start and end.source and end.layer:
        if end.is_used:
            raise _NotNested
        end.is_used = True
        chain.append(end.layer)
        end = end.source
    return chain[::-1]


def _from(node: _Node) -> Layer:
    return layers.From(str(node.layer.name) if node.layer else "input")


def _fork(first: _Node, second: _Node) -> _Node:
    """The last output that both come from."""
    while first is not second:
        deeper, second = (first, second) if first.depth >= second.depth else (second, first)
        first = deeper.source or deeper
    return first


def built(records: Sequence[Record], shape: Sequence[int | None], has_bytes: bool = False) -> Builder:
    """With `has_bytes`, an input that does not say what its pixels are takes them from 0 to 255."""
    try:
        return Builder(records, shape, has_bytes, nests=True)
    except _NotNested:
        return Builder(records, shape, has_bytes, nests=False)


class Builder:
    """dlib's net is a list with tags and skips. If it `nests`, branches go inside the layer that joins them.
    Otherwise the list stays as it is, with a `From` for each skip.

    Every sample is an image to dlib. Here a vector of n features stands for one of shape (n, 1, 1).
    """

    record: Record

    def __init__(
        self, records: Sequence[Record], shape: Sequence[int | None], has_bytes: bool, nests: bool
    ) -> None:
        start = self.top = _Node(tuple(size or ANY_SIZE for size in shape))
        self.arrays: dict[Layer, dict[str, np.ndarray]] = {}
        self.loss: losses.Loss | None = None
        self._is_open, self._has_bytes, self._nests = None in shape, has_bytes, nests
        self._nodes, self._tags = [start], dict[int, _Node]()
        self._helpers = self._made_up = 0
        for record in records:
            self._read(replace(record, attributes=dict(record.attributes)))  # a copy, as it is used up
        self.layers = _between(start, self.top) if nests else self._listed()
        if nests and records[0].is_binary and not all(node.is_used for node in self._nodes[1:]):
            raise _NotNested  # it has other heads, as a YOLO net does

    def _listed(self) -> list[Layer]:
        chain = []
        for before, node in pairwise([*self._nodes, _Node((), source=self.top)]):
            chain += [_from(node.source)] if node.source and node.source is not before else []
            chain += [node.layer] if node.layer else []
        return chain

    def _read(self, record: Record) -> None:
        self.record, self._helpers, kind = record, 0, record.kind
        try:
            if kind.startswith("loss_") and record.index == 0:
                return self._end(record)
            if kind not in _PLAIN and not hasattr(self, f"_read_{kind}"):
                raise ValueError("nettk has no such layer")
            if record.flag("disabled", False):  # dlib's fuse_layers has moved its work into a convolution
                pass
            elif kind in _PLAIN:
                self._add(_PLAIN[kind][0](*map(record.number, _PLAIN[kind][1:])))
            else:
                getattr(self, f"_read_{kind}")(record)
            record.check_used_up()
        except (TypeError, ValueError) as error:
            raise ValueError(f"layer {record.index}, {quoted(kind)}: {error}") from None

    def _end(self, record: Record) -> None:
        if record.kind in _LOSSES:
            options = {_LOSS_OPTIONS.get(name, name): record.number(name) for name in list(record.attributes)}
            self.loss = _LOSSES[record.kind](**options)
        if "pixel" not in record.kind and self.top.shape[1:] == (1, 1):
            self._as_vector()

    # Adding layers

    def _add(self, layer: Layer, shape: Shape = (), **arrays: np.ndarray) -> None:
        layer.name = layer.name or f"{self.record.kind}{self.record.index}"
        self.arrays[layer] = arrays
        self.top = _Node(shape or tuple(layer.build(self.top.shape)), layer, self.top, self.top.depth + 1)
        self._nodes.append(self.top)

    def _add_helper(self, layer: Layer, **arrays: np.ndarray) -> None:
        """A layer that dlib has no need of, named like "fc1_flatten1"."""
        self._helpers += 1
        layer.name = f"{self.record.kind}{self.record.index}_{type(layer).__name__.lower()}{self._helpers}"
        self._add(layer, (), **arrays)

    def _as_vector(self) -> int:
        if len(self._fixed(self.top.shape)) > 1:
            self._add_helper(layers.Flatten())
        return self.top.shape[0]

    def _as_image(self) -> Shape:
        if len(self.top.shape) == 1:
            self._add_helper(layers.Reshape((-1, 1, 1)))
        return self.top.shape

    def _fixed(self, shape: Shape) -> Shape:
        if self._is_open and shape[1:] not in ((), (1, 1)):
            raise ValueError("it needs images of one size, which the file does not give; pass input_shape")
        return shape

    def _make_up(self, count: int) -> None:
        self._made_up += count
        if self._made_up > MOST_MADE_UP:
            raise ValueError(
                f"its fixed arrays would pass the limit of {MOST_MADE_UP:,} numbers; check input_shape"
            )

    def _add_along_rows(self, layer: Layer, **arrays: np.ndarray) -> None:
        """A layer that acts on the last axis, but would not take an image as it is."""
        *rest, columns = self._fixed(self._as_image())
        self._add_helper(layers.Reshape((-1, columns)))
        self._add(layer, (), **arrays)
        self._add_helper(layers.Reshape((*rest, -1)))

    def _add_flat(self, add: Callable[[], None]) -> None:
        """Add a layer that takes each sample as one vector, and then restore the shape."""
        shape = self.top.shape
        self._as_vector()
        add()
        if len(shape) > 1:
            self._add_helper(layers.Reshape(shape))

    # Inputs

    def _read_input_tensor(self, record: Record) -> None:
        if len(self.top.shape) == 2:
            self._add(layers.Reshape((1, *self._fixed(self.top.shape))))

    def _read_input(self, record: Record) -> None:
        self._read_input_tensor(record)
        if self._has_bytes or "pyramid" in record.kind:
            self._add_helper(layers.Normalize(0, 256))
        record.attributes = {name: x for name, x in record.attributes.items() if "pyramid" not in name}

    _read_input_grayscale_image_pyramid = _read_input

    def _read_input_rgb_image(self, record: Record) -> None:
        if len(self.top.shape) != 3 or self.top.shape[0] != 3:
            raise ValueError(f"it needs an input_shape of (3, rows, columns), not {self.top.shape}")
        self._add(layers.Normalize(np.array([record.number(colour) for colour in "rgb"]), 256))
        record.attributes.clear()  # how a pyramid is laid out, which is left to the user

    _read_input_rgb_image_pair = _read_input_rgb_image_pyramid = _read_input_rgb_image

    def _read_input_rgb_image_sized(self, record: Record) -> None:
        if self.top.shape != (shape := (3, record.number("nr", int), record.number("nc", int))):
            raise ValueError(f"it needs an input_shape of {shape}, not {self.top.shape}")
        self._read_input_rgb_image(record)

    # Layers with parameters

    def _read_fc(self, record: Record) -> None:
        outputs, has_bias = record.number("num_outputs", int), record.kind == "fc"
        layer = layers.Dense(outputs, has_bias and record.flag("use_bias", True), **_multipliers(record))
        weight = record.take(self._as_vector(), outputs).T
        self._add(layer, weight=weight, **_bias(record, outputs, layer.bias))

    _read_fc_no_bias = _read_fc

    def _read_linear(self, record: Record) -> None:
        outputs, rate = record.number("num_outputs", int), record.number("learning_rate_mult")
        layer = layers.Dense(outputs, record.flag("bias", True), lr_mult=rate, bias_wd_mult=1)
        weight = record.take(self._as_image()[-1], outputs).T
        self._add_along_rows(layer, weight=weight, **_bias(record, outputs, layer.bias))

    def _read_con(self, record: Record) -> None:
        channels, filters = self._as_image()[0], record.number("num_filters", int)
        size, stride, padding = self._window(record)
        cls = layers.Conv if record.kind == "con" else layers.ConvTranspose
        layer = cls(
            filters, size, stride, padding, bias=record.flag("use_bias", True), **_multipliers(record)
        )
        weight = record.take(*((filters, channels) if cls is layers.Conv else (channels, filters)), *size)
        self._add(layer, (), weight=weight, **_bias(record, filters, layer.bias))
        if record.flag("use_relu", False):
            self._add_helper(layers.ReLU())

    _read_cont = _read_con

    def _window(self, record: Record) -> tuple[Shape, Shape, Shape]:
        """Its size, in which 0 means the whole input, its stride and its padding."""
        shape = self._as_image()
        size = tuple(record.number(name, int) or self._fixed(shape)[k] for k, name in ((1, "nr"), (2, "nc")))
        return size, record.pair("stride_{}"), record.pair("padding_{}")

    def _read_bn_con(self, record: Record) -> None:
        if not record.is_binary:
            raise ValueError(
                "the XML lacks its running statistics. Import the net's .dat file instead; or in dlib, assign "
                "the net to the same one declared with `affine`, and give that to net_to_xml"
            )
        window, count = record.number("running_stats_window_size", int), self.top.shape[0]
        layer = layers.BatchNorm(record.number("eps"), window=window, **_multipliers(record))
        weight, bias = record.take(2, count)
        if (
            any(len(x) != count for x in record.statistics.values())
            or record.statistics["running_var"].min() < 0
        ):
            raise ValueError("its running statistics are damaged")
        seen = np.array(min(record.number("updates", int), window))
        self._add(layer, (), weight=weight, bias=bias, num_batches_tracked=seen, **record.statistics)

    def _read_bn_fc(self, record: Record) -> None:
        self._add_flat(partial(self._read_bn_con, record))

    def _read_affine_con(self, record: Record) -> None:
        """A frozen batch norm whose statistics change nothing. From XML it stays as release 0.1.0 made it."""
        layer, count = layers.BatchNorm(fixed_statistics=record.is_binary), self.top.shape[0]
        layer._freeze(True)
        weight, bias = record.take(2, count)
        self._add(layer, weight=weight, bias=bias, running_var=np.full(count, 1 - layer.eps))

    def _read_affine_fc(self, record: Record) -> None:
        self._add_flat(partial(self._read_affine_con, record))

    def _read_layer_norm(self, record: Record) -> None:
        """Its statistics span the sample. dlib 20 has a gain for each channel, and 19.24 for each number."""
        options = _multipliers(record, bias_lr_mult=1, bias_wd_mult=1)  # dlib's solvers ignore those two
        options["eps"], is_by_channel = record.number("eps"), len(record.numbers) == 2 * self.top.shape[0]
        weight, bias = record.take(
            2, self.top.shape[0] if is_by_channel else prod(self._fixed(self.top.shape))
        )
        if is_by_channel:
            self._add(layers.GroupNorm(1, **options), weight=weight, bias=bias)
        else:
            self._add_flat(partial(self._add, layers.LayerNorm(**options), weight=weight, bias=bias))

    def _read_rms_norm(self, record: Record) -> None:
        """x/√(mean(x²) + eps) over the whole sample, and then a gain for each channel."""
        count, channels = prod(self._fixed(self.top.shape)), self.top.shape[0]
        self._add_helper(layers.L2Normalize(count * record.number("eps")))
        layer = layers.BatchNorm(1e-30, fixed_statistics=True, **_multipliers(record, bias_lr_mult=0))
        self._add(layer, weight=record.take(channels), running_var=np.full(channels, 1 / count))

    def _read_embeddings(self, record: Record) -> None:
        if self.top.layer or len(self.top.shape) != 1 or self._is_open:
            raise ValueError("it must take the net's input, and input_shape must be the number of tokens")
        shape = record.number("num_embeddings", int), record.number("embedding_dim", int)
        weight = record.take(*shape)
        self._add(layers.Embedding(*shape, lr_mult=record.number("learning_rate_mult")), weight=weight)
        self._add_helper(layers.Reshape((1, *self.top.shape)))

    def _read_prelu(self, record: Record) -> None:
        record.number("initial_param_value")
        self._add(layers.PReLU(), weight=record.take(1))

    # Layers without

    def _read_max_pool(self, record: Record) -> None:
        self._add(layers.MaxPool(*self._window(record)))

    def _read_avg_pool(self, record: Record) -> None:
        """dlib leaves padding out of the mean, so ours is divided by the share of each window that is real."""
        if self._is_open and record.attributes.get("nr") == record.attributes.get("nc") == "0":
            record.attributes.clear()
            return self._add(layers.GlobalAvgPool()) if len(self.top.shape) > 1 else None
        window, before = self._window(record), self.top.shape
        self._add(layers.AvgPool(*window))
        if any(window[2]):
            self._make_up(prod(self.top.shape[1:]))
            shares = []
            for size, stride, padding, length, count in zip(
                *window, self._fixed(before)[1:], self.top.shape[1:], strict=True
            ):
                starts = np.arange(count) * stride - padding
                shares.append((np.minimum(starts + size, length) - np.maximum(starts, 0)) / size)
            self._add_helper(layers.Normalize(0, np.outer(*shares)))

    def _read_positional_encodings(self, record: Record) -> None:
        _, rows, columns = self._fixed(self._as_image())
        self._make_up(rows * columns)
        angles = np.arange(rows)[:, None] / 10000 ** (np.arange(columns) / columns)
        self._add(layers.Normalize(-np.where(np.arange(columns) % 2, np.cos(angles), np.sin(angles)), 1))

    def _read_elu(self, record: Record) -> None:
        if (alpha := record.number("alpha")) != 1:
            raise ValueError(f"its alpha is {alpha}, but that of nettk's ELU is 1")
        self._add(layers.ELU())

    def _read_softmax(self, record: Record) -> None:
        """Over the channels, or in dlib's plane-wise mode along each row."""
        if "mode" not in record.attributes and record.is_binary and self.top.shape[2:] > (1,):
            raise ValueError(f"the file does not say along which axis it works; {ASK_FOR_WIRING}")
        if (mode := record.text("mode", "channel_wise")) not in ("channel_wise", "plane_wise"):
            raise ValueError(f"nettk does not know its mode {quoted(mode)}")
        (self._add if mode == "channel_wise" else self._add_along_rows)(layers.Softmax())

    def _read_softmax_all(self, record: Record) -> None:
        self._add_flat(partial(self._add, layers.Softmax()))

    def _read_multiply(self, record: Record) -> None:
        self._add(layers.Normalize(0, 1 / checked("its val", Positive, record.number("val"))))

    def _read_dropout(self, record: Record) -> None:
        """dlib does not scale up what it keeps, so our scaling is undone."""
        self._add(dropout := layers.Dropout(record.number("drop_rate")))
        self._add_helper(layers.Normalize(0, 1 / (1 - dropout.rate)))

    # Layers that move numbers about

    def _read_upsample(self, record: Record) -> None:
        self._as_image()
        self._add(layers.Upsample(record.pair("scale_{}"), "bilinear", align_corners=True))

    def _read_resize_to(self, record: Record) -> None:
        self._as_image()
        self._add(layers.Resize((record.number("nr", int), record.number("nc", int))))

    def _read_resize_prev_to_tagged(self, record: Record) -> None:
        self._as_image()
        self._add(layers.Resize(self._fixed(self._tagged(record.number("tag", int)).shape)[1:] or 1))

    def _read_reshape_to(self, record: Record) -> None:
        record.text("mode", "")
        is_resized = prod(shape := _shape(record)) != prod(self._fixed(self._as_image()))
        self._add(layers.Resize(shape[1:]) if is_resized else layers.Reshape(shape))

    def _read_transpose(self, record: Record) -> None:
        self._as_image()
        self._add(layers.Transpose((0, 2, 1)))

    def _read_extract(self, record: Record) -> None:
        shape, length = _shape(record), self._as_vector()
        self._add(layers.Take(_span(record.number("offset", int), prod(shape), length)))
        self._add_helper(layers.Reshape(shape))

    def _read_slice(self, record: Record) -> None:
        """Each axis comes first in turn."""
        sizes = zip(("k", "nr", "nc"), _shape(record), self._fixed(self._as_image()), strict=True)
        for name, size, length in sizes:
            self._add_helper(layers.Take(_span(record.number(f"offset_{name}", int), size, length)))
            (self._add if name == "nc" else self._add_helper)(layers.Transpose((1, 2, 0)))

    def _read_reorg(self, record: Record) -> None:
        """Each block of pixels becomes channels."""
        (channels, rows, columns), names = self._fixed(self._as_image()), ("row_stride", "col_stride")
        down, across = (checked(f"its {name}", Count, record.number(name, int)) for name in names)
        self._add_helper(layers.Reshape((channels, rows // down, down, columns // across, across)))
        self._add(layers.Transpose((2, 4, 0, 1, 3)))
        self._add_helper(layers.Reshape((-1, rows // down, columns // across)))

    # Branches

    def _read_tag(self, record: Record) -> None:
        self._tags[record.number("id", int)] = self.top

    def _read_skip(self, record: Record) -> None:
        self.top = self._tagged(record.number("id", int))

    def _tagged(self, tag: int) -> _Node:
        if tag not in self._tags:
            raise ValueError(f"no layer before it has the tag {tag}")
        return self._tags[tag]

    def _read_add_prev(self, record: Record) -> None:
        ends = self._alike([self.top, self._tagged(record.number("tag", int))])
        shape = tuple(map(max, *(end.shape for end in ends)))
        is_as_released = not (record.is_binary or self._is_open)
        main, shortcut = self._branches([self._padded(end, shape) if is_as_released else end for end in ends])
        pad = not is_as_released and (self._is_open or ends[0].shape != ends[1].shape)
        self._add(layers.Residual(main, shortcut or None, pad=pad), shape)

    def _read_concat(self, record: Record) -> None:
        if len(tags := record.text("tags").split(",")) > MOST_BRANCHES:
            raise ValueError(f"it joins more than the limit of {MOST_BRANCHES} branches")
        ends = self._alike([self._tagged(int(tag)) for tag in tags])
        layer = layers.Concat(self._branches(ends))
        self._add(layer, layer._joined_shape([end.shape for end in ends]))

    def _read_mult_prev(self, record: Record) -> None:
        """And `scale` and `scale_prev`, in which one side is a number for each channel of the other."""
        ends = self._alike([self.top, self._tagged(record.number("tag", int))])
        whole, factor = (end.shape for end in (ends[::-1] if record.kind == "scale" else ends))
        if factor != (whole if record.kind == "mult_prev" else (whole[0], 1, 1)[: len(whole)]):
            raise ValueError(f"nettk cannot multiply the shapes {whole} and {factor} as dlib does")
        self._add(layers.Multiply(self._branches(ends)), whole)

    _read_scale = _read_scale_prev = _read_mult_prev

    def _alike(self, ends: list[_Node]) -> list[_Node]:
        """All as images, if any is one."""
        if len({len(end.shape) for end in ends}) > 1:
            for place, self.top in enumerate(ends):
                self._as_image()
                ends[place] = self.top
        return ends

    def _branches(self, ends: list[_Node]) -> list[list[Layer]]:
        """The layers on the way to each end from their fork, which becomes the top."""
        if not self._nests:
            self.top = self._nodes[-1]
            return [[] if end is self.top else [_from(end)] for end in ends]
        self.top = reduce(_fork, ends)
        return [_between(self.top, end) for end in ends]

    def _padded(self, end: _Node, shape: Shape) -> _Node:
        """dlib adds unequal shapes as if the smaller ended in zeros. A fixed identity does the same."""
        if end.shape == shape:
            return end
        taps = [wanted - size + 1 for wanted, size in zip(shape[1:], end.shape[1:], strict=True)]
        self._make_up(end.shape[0] * shape[0] * prod(taps))
        weight = np.zeros((end.shape[0], shape[0], *taps), np.float32)
        weight.reshape(*weight.shape[:2], -1)[..., 0] = np.eye(end.shape[0], shape[0], dtype=np.float32)
        layer = (
            layers.ConvTranspose(shape[0], tuple(taps), bias=False) if taps else layers.Dense(shape[0], False)
        )
        self.top = end
        layer._freeze(True)
        self._add_helper(layer, weight=weight if taps else weight.T)
        return self.top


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
