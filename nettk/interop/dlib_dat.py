"""Parses a net that dlib has serialized into the same records as its XML gives, with batch norm's statistics.

Each of dlib's layers wraps all those before it, and writes its version, then them, then its own record. So a
file is a run of versions, outermost first, and then the records from the input on. A tag and a skip both
write the version 1 and nothing else. A `repeat` writes 1, a count, its blocks, and what comes before them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ..model.wiring import MOST_LAYERS
from ..storage.errors import quoted
from .dlib_stream import Stream
from .dlib_xml import Record

MARK = "tag_or_skip"

# Each record's fields, as the letter that `Stream.fields` takes and the name that the XML has. Fields without
# a name are of no use here.
_MULTIPLIERS = "f:learning_rate_mult f:weight_decay_mult f:bias_learning_rate_mult f:bias_weight_decay_mult"
_WINDOW = "i:nr i:nc i:stride_y i:stride_x i:padding_y i:padding_x"
_CON = f"t:numbers i:num_filters {_WINDOW} aa {_MULTIPLIERS}"
_FC = f"i:num_outputs i t:numbers aa i:mode {_MULTIPLIERS}"
_RUNNING = "t:running_mean t:running_var i:updates i:running_stats_window_size"
_BN = f"t:numbers aatt {_RUNNING} {_MULTIPLIERS} f:eps"
_MEANS = "f:r f:g f:b"
_FIELDS = {
    "con_4": _CON,
    "con_5": f"{_CON} b:use_bias",
    "con_6": f"{_CON} b:use_bias b:use_relu",
    "cont_1": _CON,
    "cont_2": f"{_CON} b:use_bias",
    "fc_2": _FC,
    "fc_3": f"{_FC} b:use_bias",
    "linear_": "i:num_outputs i t:numbers aa i:mode f:learning_rate_mult",
    "bn_con2": _BN,
    "bn_fc2": _BN,
    "affine_": "t:numbers aa i:mode",
    "affine_2": "t:numbers aa i:mode b:disabled",
    "layer_norm_": f"t:numbers aatt {_MULTIPLIERS} f:eps",
    "rms_norm_": f"t:numbers a {_MULTIPLIERS} f:eps",
    "max_pool_2": _WINDOW,
    "avg_pool_2": _WINDOW,
    "relu_2": "b:disabled",
    "prelu_": "t:numbers f:initial_param_value",
    "embeddings_": "t:numbers i:num_embeddings i:embedding_dim f:learning_rate_mult b",
    "leaky_relu_": "f:alpha",
    "elu_": "f:alpha",
    "clipped_relu_": "f:ceiling",
    "smelu_": "f:beta",
    "multiply_": "f:val",
    "l2normalize_": "f:eps",
    "dropout_": "f:drop_rate t",
    "concat_": "i",
    "scale_": "aa",
    "scale_prev_": "aa",
    "upsample_": "i:scale_y i:scale_x",
    "resize_to_": "i:nr i:nc ff",
    "reshape_to_": "iii i:k i:nr i:nc b",
    "reorg_": "i:row_stride i:col_stride",
    "extract_": "i:offset i:k i:nr i:nc",
    "slice_": "i:offset_k i:offset_nr i:offset_nc i:k i:nr i:nc",
    "input_rgb_image": _MEANS,
    "input_rgb_image_pair": _MEANS,
    "input_rgb_image_sized": f"{_MEANS} i:nr i:nc",
    "input_rgb_image_pyramid": _MEANS,
    "input_rgb_image_pyramid2": f"{_MEANS} ii",
    "input_grayscale_image_pyramid": "ii",
    "loss_metric_2": "f:margin f:distance_threshold",
    "loss_multibinary_log_2": "f:gamma",
    "loss_epsilon_insensitive_": "f:epsilon",
    "loss_barlow_twins_": "f:lambda",
} | dict.fromkeys(
    """relu_ sig_ htan_ mish_ gelu_ silu_ softmax_ softmax_all_ transpose_ add_prev_ mult_prev_
    positional_encodings_ resize_prev_to_tagged_ input<matrix> input<array2d> input<array<matrix>>
    input_tensor""".split(),  # noqa: SIM905
    "",
)


@dataclass
class _Repeat:
    count: int
    blocks: list[list[Record]] = field(default_factory=list)  # the one nearest the output comes first


class _Parser:
    """Reads one serialized net from a stream.

    It keeps its own stack of the versions whose layers are still to come, as nets nest hundreds deep.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream, self.stack, self.count = stream, list[int | _Repeat](), 0

    def layers(self) -> list[Record]:
        stack, chain = self.stack, self._innermost()
        while stack:
            top = stack.pop()
            is_block_over = not (chain[0].kind.startswith("input") or self._is_at_name())
            if isinstance(top, _Repeat) and len(top.blocks) < top.count:
                top.blocks.append(chain)
                stack.append(top)
                chain = self._innermost()
            elif isinstance(top, _Repeat):
                chain += [record for block in reversed(top.blocks) for record in block]
            elif is_block_over and top >= 1 and stack[-1:] == [1]:  # so that was no version, but a count
                stack[-1:] = [_Repeat(top)]
            elif top in (1, 2):
                chain.append(self._layer() if top == 2 else Record(0, MARK))
            else:
                raise self.stream.fault(f"a layer has the unknown version {top}")
        if not chain[0].kind.startswith("input"):
            raise self.stream.fault("the net has ended without an input layer")
        return chain

    def _innermost(self) -> list[Record]:
        """Stack up versions as far as the input, and read that and the first layer. A block's input is no bytes."""
        stream, depth = self.stream, len(self.stack)
        while not (self._is_at_name() or stream.peek(4) == b"\1\2\1\0"):  # or at a tag's empty tensor
            self.count += 1
            if not 0 < (version := stream.integer()) <= MOST_LAYERS:
                raise stream.fault("there is no net; the file is damaged, or holds something else")
            if self.count > MOST_LAYERS:
                raise stream.fault(f"the net has more than the limit of {MOST_LAYERS:,} layers")
            self.stack.append(version)
        if len(self.stack) == depth:
            raise stream.fault("a layer's version is missing")
        last, chain = self.stack.pop(), [_record(stream)] if stream.peek(7)[2:] == b"input" else []
        if self._is_at_name():
            chain.append(self._layer())
            stream.fields("i" * (last == 3))
        else:
            stream.skip_tensors(2)
            stream.fields("bi" if last == 2 else "b")
            chain.append(Record(0, MARK))
        return chain

    def _is_at_name(self) -> bool:
        """A number is followed by another, but a name's length by a letter."""
        start = self.stream.peek(3)
        return start[:1] == b"\1" and start[2:].islower()

    def _layer(self) -> Record:
        record = _record(self.stream)
        self.stream.fields("bbb")
        self.stream.skip_tensors(3)  # its latest outputs and gradients
        return record


def records(stream: Stream) -> list[Record]:
    """From the input up to the loss, if the net has one."""
    loss = []
    if stream.peek(9)[4:] == b"loss_":
        stream.version("the net", 1)
        loss.append(_record(stream))
    found = _Parser(stream).layers() + loss
    for index, record in enumerate(reversed(found)):
        record.index = index
        if not all(np.isfinite(x).all() for x in (record.numbers, *record.statistics.values())):
            raise ValueError(
                f"layer {index} holds a number that is not finite; it is damaged, or had diverged"
            )
    return found


def _record(stream: Stream) -> Record:
    name = stream.text()
    record = Record(0, name.partition("<")[0].rstrip("123456").removesuffix("_"), is_binary=True)
    if name not in _FIELDS:
        if not (name.startswith("loss_") and name.endswith("_")):
            raise stream.fault(f"it has the layer {quoted(name)}, and nettk has no such layer")
        _skip_options(stream, record.kind)
    for kinds, _, key in (each.partition(":") for each in _FIELDS.get(name, "").split()):
        value = stream.fields(kinds)[0]
        if key == "numbers":
            record.numbers = value
        elif key and kinds == "t":
            record.statistics[key] = value
        elif key:
            record.attributes[key] = str(value).lower()
    _reword(record, name)
    return record


def _reword(record: Record, name: str) -> None:
    """Where the XML says the same thing in another way."""
    attributes = record.attributes
    is_first_mode = attributes.pop("mode", "0") == "0"
    if record.kind == "affine":
        record.kind = "affine_con" if is_first_mode else "affine_fc"
    elif record.kind == "linear":
        attributes["bias"] = str(is_first_mode).lower()
    elif record.kind == "fc" and not is_first_mode:
        record.kind = "fc_no_bias"
        record.attributes = {key: x for key, x in attributes.items() if "bias" not in key}
    elif name == "loss_metric_":
        attributes.update(margin="0.1", distance_threshold="0.75")


def _skip_options(stream: Stream, loss: str) -> None:
    """Those of the losses that nettk lacks. The others that are not in `_FIELDS` have none."""
    if loss == "loss_mmod":
        if (version := stream.version(loss, 1, 2, 3, 4)) == 1:
            stream.fields("ii")
        else:
            stream.vector(lambda: stream.fields("iis" if stream.integer() == 2 else "ii"))
        stream.fields("fffffff" + {3: "c", 4: "cbf"}.get(version, ""))
    elif loss == "loss_yolo":
        _, version = stream.integer(), stream.version(loss, 1, 2)
        stream.vector(lambda: (stream.integer(), stream.vector(lambda: stream.fields("iii"))))
        stream.vector(stream.text)
        stream.fields("ffbfffff" if version == 1 else "ffbfffffff")
    elif loss == "loss_multimulticlass_log":
        stream.vector(lambda: (stream.text(), stream.vector(stream.text)))
