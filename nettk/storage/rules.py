"""What a file may hold. The writer and the reader both ask here, so whatever is written can be read.

A broken rule raises `ValueError` or `TypeError`; the reader adds the name of the file.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import quoted

VERSION_ATTRIBUTE = "format_version"
SETTINGS = "settings"
CHECKSUMS = "checksums"

MAX_OBJECTS = 1_000_000
MAX_GROUP_DEPTH = 32
MAX_AXES = 32
MAX_ELEMENTS = 2**40
MAX_SETTINGS_BYTES = 2**28
MAX_SETTINGS_DEPTH = 200

DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]))

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_path(parts: Sequence[str]) -> None:
    """Check the depth of a path, and its last part: HDF5 would quietly read these as something else."""
    name = parts[-1]
    if name in ("", ".") or "\0" in name or "/" in name or name.encode(errors="replace").decode() != name:
        raise ValueError(
            f"{quoted('/'.join(parts))} is not a valid name: each part must be Unicode text with no NUL, "
            "and neither empty nor '.'"
        )
    if len(parts) > MAX_GROUP_DEPTH:
        raise ValueError(f"{quoted('/'.join(parts))} is nested deeper than the limit of {MAX_GROUP_DEPTH}")


def check_object_count(count: int) -> None:
    if count > MAX_OBJECTS:
        raise ValueError(f"there are more arrays and groups than the limit of {MAX_OBJECTS:,}")


def check_array(key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.newbyteorder("=") not in DTYPES:
        raise TypeError(
            f"{quoted(key)} is of type {dtype}; use booleans, integers or floats of up to 64 bits"
        )
    # An axis of length 0 must not excuse the others: callers size their own arrays by them.
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(
            f"{quoted(key)} has shape {shape}, over the limit of {MAX_AXES} axes or {MAX_ELEMENTS:,} elements"
        )


def encode_settings(settings: dict[str, Any]) -> bytes:
    if not isinstance(settings, dict):
        raise TypeError(f"the settings must be a dict, not {type(settings).__name__}")
    try:
        text = json.dumps(settings, default=_plain_number).encode("ascii")
    except RecursionError:
        raise ValueError(f"the settings are nested deeper than the limit of {MAX_SETTINGS_DEPTH}") from None
    check_settings_size(len(text))
    _check_nesting(text)
    return text


def decode_settings(text: bytes) -> dict[str, Any]:
    _check_nesting(text)
    try:
        settings = json.loads(text.decode())
    except ValueError as error:
        raise ValueError(f"the settings are not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise ValueError("the settings are not a JSON object")
    return settings


def check_settings_size(size: int) -> None:
    if size > MAX_SETTINGS_BYTES:
        raise ValueError(f"the settings take {size:,} bytes, over the limit of {MAX_SETTINGS_BYTES:,}")


def _check_nesting(text: bytes) -> None:
    """Count brackets outside strings, so that the recursive JSON parser never meets a deep document."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = b"".join(unescaped.split(b'"')[::2]).translate(_BRACKET_STEPS, _NOT_BRACKETS)
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_SETTINGS_DEPTH:
        raise ValueError(f"the settings are nested deeper than the limit of {MAX_SETTINGS_DEPTH}")


def _plain_number(value: object) -> object:
    if isinstance(value, np.generic) and value.dtype in DTYPES:
        return value.item()
    raise TypeError(f"the settings hold a {type(value).__name__}, which JSON cannot store")
