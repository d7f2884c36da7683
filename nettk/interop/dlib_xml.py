"""Parses what dlib's `net_to_xml` writes into a list of records. It knows no layer's meaning."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from math import prod
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..model.wiring import MOST_LAYERS
from ..storage.errors import quoted

ASK_FOR_WIRING = "in dlib, write the same net with net_to_xml, and give that file as wiring="

# dlib writes these layers as ill-formed XML.
_REPAIRS = {
    r"<(leaky_relu|smelu) */>": r"</\1>",
    r"(?m)^layer_norm ": "<layer_norm ",
    r"(<input_grayscale_image_pyramid)'": r"\1",
    r"(offset_nr='\d{1,20}') offset_nr=": r"\1 offset_nc=",
}


@dataclass
class Record:
    """One of dlib's layers. Attributes and numbers are used up as they are read, so none can go unnoticed."""

    index: int
    kind: str
    attributes: dict[str, str] = field(default_factory=dict)
    numbers: np.ndarray = field(default_factory=lambda: np.zeros(0))  # its parameters, in one row
    statistics: dict[str, np.ndarray] = field(default_factory=dict)  # a batch norm's, which the XML lacks
    is_binary: bool = False  # whether it comes from `serialize`

    def text(self, name: str, default: str | None = None) -> str:
        if (text := self.attributes.pop(name, default)) is None:
            raise ValueError(f"it lacks the attribute {name!r}")
        return text

    def number(self, name: str, kind: type = float) -> Any:
        text = self.text(name)
        try:
            return kind(text)
        except ValueError:
            raise ValueError(f"its {name} is {quoted(text)}, which is no {kind.__name__}") from None

    def flag(self, name: str, default: bool) -> bool:
        if (text := self.text(name, str(default).lower())) not in ("true", "false"):
            raise ValueError(f"its {name} is {quoted(text)}, not 'true' or 'false'")
        return text == "true"

    def pair(self, pattern: str) -> tuple[int, int]:
        """Such as stride_y and stride_x, for the pattern "stride_{}"."""
        return self.number(pattern.format("y"), int), self.number(pattern.format("x"), int)

    def take(self, *shape: int) -> np.ndarray:
        if not 0 < (count := prod(shape)) <= len(self.numbers):
            raise ValueError(
                f"it has {len(self.numbers):,} numbers left for an array of shape {shape}; check "
                "input_shape, and that dlib had run the net before writing it"
            )
        taken, self.numbers = self.numbers[:count], self.numbers[count:]
        return taken.reshape(shape)

    def check_used_up(self) -> None:
        if len(self.numbers):
            raise ValueError(f"it has {len(self.numbers):,} numbers too many; check input_shape")
        if self.attributes:
            raise ValueError(f"nettk does not know its attribute {quoted(min(self.attributes))}")


def records(data: bytes) -> list[Record]:
    """From the input up to the loss, which is the reverse of the file's order."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "<!DOCTYPE" in text:  # before parsing, so that no entity is ever expanded
        raise ValueError("it has a document type declaration, which dlib never writes; remove that")
    for fault, repair in _REPAIRS.items():
        text = re.sub(fault, repair, text)
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not XML ({error}); in dlib, write it with serialize or net_to_xml") from None
    if root.tag != "net" or not 0 < len(root) <= MOST_LAYERS:
        raise ValueError(f"it must be a <net> of 1 to {MOST_LAYERS:,} layers, as dlib's net_to_xml writes")
    if root[-1].get("type") != "input" or any(layer.get("type") == "input" for layer in root[:-1]):
        raise ValueError("its last layer, and no other, must be the input")
    return [_record(index, layer) for index, layer in enumerate(root)][::-1]


def _record(index: int, layer: ElementTree.Element) -> Record:
    if layer.tag != "layer" or layer.get("idx") != str(index):
        raise ValueError(f"<layer idx='{index}'> is missing or out of order")
    if (kind := layer.get("type")) in ("tag", "skip") and not len(layer):
        return Record(index, str(kind), {"id": layer.get("id", "")})
    if len(layer) != 1 or len(layer[0]):
        raise ValueError(f"layer {index} must hold one element, with no others inside")
    # dlib 19.24 puts a stray ">" before an fc layer's numbers. Some losses hold text, which we do not need.
    words = [] if kind == "loss" else (layer[0].text or "").lstrip().removeprefix(">").split()
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(words, np.float32)
    except ValueError as error:
        raise ValueError(f"layer {index} holds something other than numbers: {error!s:.200}") from None
    if not np.isfinite(numbers).all():
        raise ValueError(f"layer {index} holds a number that is not finite; its training had diverged")
    return Record(index, layer[0].tag.removesuffix("_"), dict(layer[0].attrib), numbers)
