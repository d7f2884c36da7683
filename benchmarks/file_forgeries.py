"""Changes to the settings and arrays of a good file, and to XML and IDX files, for the trials to load."""

import copy
import gzip
import random
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from solvers.registry import CLASSES

NUMBERS = [0, 1, -1, 2, 7, 4096, 2**20, 2**31, 2**40, 2**62, 2**63, 10**400, 0.5, -0.0, 1e300, np.nan, np.inf]
OTHERS = [None, True, "", "*", "a.b", "\x1b[2J", "\ud800", "x" * 100_000, [], {}, [[]], [None], [2**30] * 3]
OTHERS += [{"array": "options/0"}, {"array": "layers"}, {"same_as": "head"}, {"layer_class": "Adam"}]
SHAPES = [(), (0,), (1,), (3, 3), (1,) * 32, (2**36, 0), (0, 2**36), (2**18, 2**18, 0)]


def _places(node: Any, kind: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each value in the settings: what kind of place it is in, its parent and its key."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        here = f"{kind}/{'*' if isinstance(node, list) or kind.endswith(('began', 'solvers')) else key}"
        yield here, node, key
        yield from _places(node[key], here)


def change_settings(settings: dict, arrays: dict, rng: random.Random) -> str:
    kinds = defaultdict(list)
    for kind, *place in _places(settings):
        kinds[kind].append(place)
    kind = rng.choice(list(kinds))
    (parent, key), (other_parent, other_key) = (
        rng.choice(kinds[kind]),
        rng.choice(rng.choice([*kinds.values()])),
    )
    value, roll = parent[key], rng.random()
    if roll < 0.1:
        del parent[key]
        return f"{kind} removed"
    if roll < 0.2:
        value = other_parent[other_key]
    elif roll < 0.6 and isinstance(value, int | float):
        value = rng.choice(NUMBERS)
    elif roll < 0.7 and key == "class":
        value = rng.choice(sorted(CLASSES))
    elif roll < 0.4 and isinstance(value, dict) and "class" in value:
        value = {"class": rng.choice(sorted(CLASSES)), "version": 1} | {
            k: "new" for k in value if k == "name"
        }
    elif roll < 0.5 and isinstance(value, list):
        value = rng.choice([value[::-1], value[1:], value * 2, value * 300])
    else:
        value = rng.choice([*NUMBERS, *OTHERS, [value]])
    parent[key] = copy.deepcopy(value)
    return f"{kind} = {value!a:.60}"


def change_array(settings: dict, arrays: dict, rng: random.Random) -> str:
    folder = rng.choice(sorted({key.split("/")[0] for key in arrays}))
    key = rng.choice([key for key in arrays if key.startswith(folder)])
    array, roll = arrays[key], rng.random()
    if roll < 0.1:
        del arrays[key]
        return f"{key} removed"
    if roll < 0.25:
        arrays[rng.choice([f"{key}2", f"{folder}2", f"{folder}2/x", f"{key}2/x"])] = array
        return f"{key} copied"
    with np.errstate(all="ignore"):
        if roll < 0.45:
            array = array.astype(rng.choice(["?", "i1", "u2", "i8", "f2", "f8"]))
        elif roll < 0.6:
            array = np.full(array.shape, rng.choice([np.nan, np.inf, -1, 1e300])).astype(array.dtype)
        else:
            array = np.zeros(rng.choice([*SHAPES, array.shape[::-1], (1, *array.shape)]), array.dtype)
    arrays[key] = array
    return f"{key} = {array.dtype} {array.shape} {array.flat[:1]}"


def _layer(cls: str, name: str, **options: Any) -> dict:
    return {"class": cls, "version": 1, "name": name, **options}


def _nested(depth: int) -> dict:
    return _layer("Sequential", "s", layers=[_nested(depth - 1)] if depth else [])


def _doubling(count: int, width: int) -> list[dict]:
    """Each container holds the one before, `width` times."""
    inside = [[{"same_as": f"s{k}"}] * width for k in range(count)]
    return [_layer("Sequential", f"s{k}", layers=layers) for k, layers in enumerate([[], *inside])]


def _with_layers(layers: Callable[[], list], **trainer: Callable[[dict], Any]) -> Callable[[dict], None]:
    def change(settings: dict) -> None:
        settings["net"]["layers"] += layers()
        settings["trainer"] |= {name: make(settings["trainer"]) for name, make in trainer.items()}

    return change


def _relus(count: int, name: str = "r") -> list[dict]:
    return [_layer("ReLU", f"{name}{k}") for k in range(count)]


# Files of under a megabyte that ask for far more work or memory than their size
BLOW_UPS = {
    "same_as doubling": _with_layers(lambda: _doubling(60, 2)),
    "same_as in a long chain": _with_layers(lambda: _doubling(5000, 1)),
    "deep containers": _with_layers(lambda: [_nested(90)]),
    "a huge dense layer": _with_layers(lambda: [_layer("Dense", "d", outputs=2**27)]),
    "a huge window": _with_layers(
        lambda: [_layer("Reshape", "r", shape=[-1, 1, 1]), _layer("MaxPool", "p", size=2**40, padding=2**39)]
    ),
    "a shape of many open sizes": _with_layers(lambda: [_layer("Reshape", "r", shape=[-1] * 30_000)]),
    "a shape of many large sizes": _with_layers(lambda: [_layer("Reshape", "r", shape=[2**62] * 30_000)]),
    "a long name over many layers": _with_layers(
        lambda: [_layer("Sequential", "x" * 400_000, layers=_relus(10_000))]
    ),
    "a shared layer with many regularizers": _with_layers(
        lambda: (
            [_layer("PReLU", "p", regularizers=[{"class": "LowerBound", "version": 1}] * 10_000)]
            + [{"same_as": "p"}] * 15_000
        )
    ),
    "many selectors over many layers": _with_layers(
        lambda: _relus(1000), clip_norm=lambda _: [[f"r{k}x*", 1.0] for k in range(20_000)]
    ),
    "many rules over many layers": _with_layers(
        lambda: _relus(1000), rules=lambda saved: saved["rules"] + [[["*"] * 100_000, saved["rules"][0][1]]]
    ),
}


def changed_xml(text: str, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        odd = str(rng.choice([*NUMBERS, "", "1,1,1", "true", "&a;", "<", "\0"]))
        pattern, new = rng.choice(
            [
                (r"(?<==')[^']*", odd),
                (r"(?<==')\d+(?=')", str(rng.choice([0, 1, 2, 3, 5, 1000, 2**13, 2**31]))),
                (r" \w+='[^']*'", ""),
                (r"(?<=\s)-?\d\S*", odd),
                (r"<\w+( [^>]*)?/>(?=\s*</layer)", rng.choice(re.findall(r"<\w+[^>]*/>", text))),
                (r"<relu/>|<sig/>", rng.choice(["<a>" * 100_000 + "</a>" * 100_000, "<!DOCTYPE a>"])),
                (r"type='(tag|skip)'", rng.choice(["type='tag'", "type='skip'"])),
                (r"(?s).{1,40}", ""),
            ]
        )
        if spans := [found.span() for found in re.finditer(pattern, text)]:
            start, stop = rng.choice(spans)
            text = text[:start] + new + text[stop:]
    return text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "utf-32"]))


def changed_idx(rng: random.Random) -> bytes:
    """From a good file of 4 images of 3 by 2."""
    fields = [
        rng.choice([0, 1, 1024, 2**16, 2**31, 2**32 - 1]) if rng.random() < 0.3 else x for x in (4, 3, 2)
    ]
    data = struct.pack(">4I", rng.choice([0x803] * 8 + [0x801, 0xD03]), *fields)
    data += bytes(rng.choice([24] * 4 + [0, 23, 25, 2**20]))
    packed = bytearray(gzip.compress(data, 1) if rng.random() < 0.5 else data)
    if rng.random() < 0.3:
        packed[rng.randrange(len(packed))] ^= 1 << rng.randrange(8)
    return bytes(packed[: rng.randrange(len(packed))] if rng.random() < 0.2 else packed)
