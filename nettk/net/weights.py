"""Weights alone, by name: to and from dictionaries, .safetensors and .npz files."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections.abc import Callable, ItemsView, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from solvers.checks import checked, nearest, prefixing
from solvers.compiler.backend import to_host
from solvers.state import widened

from ..extras import require
from ..model.model import Model
from ..storage import AnyPath, FileFormatError, replacing

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}


class Loaded(NamedTuple):
    """The names that were loaded, and those of the net or the source that were not."""

    loaded: list[str]
    skipped: list[str]


def _is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")


def _without_pytorchs_nesting(name: object) -> str:
    """Our name for one of PyTorch's, which numbers a recurrent layer's levels and nests attention's `out_proj`."""
    return re.sub(r"\.out_proj\.(?=\w+$)", ".out_proj_", str(name).removesuffix("_l0"))


def load_state_dict(model: Model, arrays: Any, strict: bool) -> Loaded:
    if isinstance(arrays, Iterator):  # such as PyTorch's named_parameters()
        arrays = list(arrays)
    if isinstance(arrays, list | ItemsView) and all(isinstance(x, tuple) and len(x) == 2 for x in arrays):
        arrays = dict(arrays)
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a mapping from names to arrays, like net.state_dict(), not {arrays!r:.80}")
    own = model.arrays(".")
    missing = own.keys() - arrays.keys()
    arrays = {
        ours if (ours := _without_pytorchs_nesting(name)) in missing else name: x
        for name, x in arrays.items()
    }
    values, problems = {}, {}
    for name in own:
        if name in arrays:
            value = to_host(arrays[name])
            if value.shape != own[name].shape:
                problems[name] = f"{name!r} has shape {value.shape} there, but {own[name].shape} in this net"
                continue
            if value.dtype.kind not in "biuf":
                raise TypeError(f"{name!r} must hold real numbers, not {value.dtype}")
            with np.errstate(all="ignore"):
                values[name] = value.astype(own[name].dtype)  # a copy, as it may be one of our own arrays
            if not (np.isfinite(value).all() and np.isfinite(values[name]).all()):
                raise ValueError(
                    f"{name!r} holds a value that is not finite in {model.dtype}; nothing was loaded"
                )
        elif not _is_counter(name):
            problems[name] = f"{name!r} is missing"
    strangers = [name for name in arrays if name not in own and not _is_counter(str(name))]
    for rank, name in enumerate(strangers):
        problems[name] = f"{name!r} is not in this net" + (f" ({nearest(name, own)})" if rank == 0 else "")
    fits = not all(map(_is_counter, values))
    if problems and (strict or not fits):
        listed = "; ".join(list(problems.values())[:8])
        listed += f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        advice = "pass strict=False to load what fits" if fits else "no name and shape match, so rename them"
        raise ValueError(f"nothing was loaded: {listed}. To go on, {advice}")
    for name, value in values.items():
        model.backend.write(own[name], value)
    model.loads += 1
    model.loaded |= values.keys()
    return Loaded(list(values), list(problems))


def _is_safetensors(path: AnyPath) -> bool:
    if (suffix := Path(path).suffix.lower()) not in (".safetensors", ".npz"):
        raise ValueError(
            f"{path}: a weights file ends in .safetensors or .npz; for a model file use save and nt.load, "
            "and for one of PyTorch's, net.load_state_dict(torch.load(path))"
        )
    return suffix == ".safetensors"


def save(arrays: Mapping[str, np.ndarray], path: AnyPath) -> None:
    is_safetensors = _is_safetensors(path)
    with replacing(path) as file:
        if is_safetensors:
            file.write(require("safetensors.numpy", "weights").save(arrays))
        else:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def load(model: Model, path: AnyPath, rename: Rename, strict: bool) -> Loaded:
    if not (rename is None or callable(rename)):
        rename = checked("rename", Mapping[str, str | None], rename)
    stored, aliases = _read_safetensors(path) if _is_safetensors(path) else (_read_npz(path), {})
    origins: dict[str, str] = {}  # the stored array's name, by the name that it is to have here
    for name in [*stored, *aliases]:
        new, origin = _renamed(name, rename), aliases.get(name, name)
        if new is not None and origins.setdefault(new, origin) != origin and name in stored:
            raise ValueError(f"rename turns both {origins[new]!r} and {name!r} into {new!r}")
    own = model.arrays(".")
    used = {origin for new, origin in origins.items() if new in own}
    if unread := sorted(x for x in (origins.values() if strict else used) if isinstance(stored[x], str)):
        raise FileFormatError(f"{path}: {unread[0]!r} has the type {stored[unread[0]]}; save it as float32")
    # A tied tensor has several names, and a net need not have them all.
    arrays = {new: stored[origin] for new, origin in origins.items() if new in own or origin not in used}
    with prefixing(str(path)):
        return load_state_dict(model, arrays, strict)


def _renamed(name: str, rename: Rename) -> str | None:
    """A mapping's longest key that is the name, or its first dotted parts, applies. None drops the entry.

    The key "" begins every name, so it adds a prefix.
    """
    if callable(rename):
        return rename(name)
    parts, new_names = name.split("."), {old.rstrip("."): new for old, new in (rename or {}).items()}
    for length in range(len(parts), -1, -1):
        if (start := ".".join(parts[:length])) in new_names:
            new = new_names[start]
            return None if new is None else ".".join(filter(None, [new.rstrip("."), *parts[length:]]))
    return name


def _read_safetensors(path: AnyPath) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays, and which of them each further name is tied to. One that NumPy cannot hold is its type's name."""
    safetensors, data, arrays = require("safetensors", "weights"), Path(path).read_bytes(), dict[str, Any]()
    try:
        tensors = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} is damaged, or is no safetensors file: {error}") from None
    for name, tensor in sorted(tensors.items()):
        arrays[name] = kind = tensor["dtype"]
        if kind in _SAFETENSORS_TYPES:
            values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[kind])
            arrays[name] = (widened(values) if kind == "BF16" else values).reshape(tensor["shape"])
    notes = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    return arrays, {alias: name for alias, name in notes.items() if name in arrays and alias not in arrays}


def _read_npz(path: AnyPath) -> dict[str, np.ndarray]:
    """Each member is unpacked whole, as only that tests its checksum: np.load can stop short."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
        except Exception as error:  # zipfile and its codecs raise a dozen kinds for a damaged archive
            raise FileFormatError(f"{path} is damaged, or is no .npz file of plain arrays: {error}") from None
