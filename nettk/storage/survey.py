"""Walk the HDF5 structure of a file without reading its data, and refuse all that we would not write.

Anyone can compute a seal, so these checks always run. They keep a file from naming another file, and
from costing much more time or memory than its size suggests. A refusal is a `ValueError` or `TypeError`.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from . import rules
from .errors import quoted

# A long group name is repeated in the key of everything under it.
SPARE_NAME_BYTES = 2**24
# What `reseal` will unpack: weights hardly compress, so only a bomb comes near this.
SPARE_UNPACKED_BYTES = 2**26
MAX_COMPRESSION = 100

_SAFE_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}


class Placed(NamedTuple):
    """Elements that lie in C order at an offset from the start of the file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def format_version(root: Any) -> int:
    name = rules.VERSION_ATTRIBUTE.encode()
    if not h5a.exists(root, name):
        raise ValueError(f"it has no {rules.VERSION_ATTRIBUTE} attribute, so it is not a nettk file")
    attribute = h5a.open(root, name)
    version = np.zeros((), np.int64)
    if attribute.get_type().get_class() == h5t.INTEGER and attribute.shape == ():
        attribute.read(version)
    if version < 1:
        raise ValueError(f"its {rules.VERSION_ATTRIBUTE} is not a positive integer")
    return int(version)


def placed_datasets(root: Any, file_size: int) -> dict[str, Placed]:
    """Where each dataset lies, in a file laid out as we write them."""
    placed = {}
    for key, dataset in _datasets(root, file_size):
        if _creation_properties(key, dataset).get_layout() != h5d.CONTIGUOUS:
            raise ValueError(f"{quoted(key)} is not stored contiguously; `nettk reseal` unpacks such a file")
        shape, dtype = _shape_and_type(key, dataset)
        if dtype.hasobject:
            raise TypeError(f"{quoted(key)} is a variable-length string; `nettk reseal` converts it")
        size = math.prod(shape) * dtype.itemsize
        _require_data(key, dataset.get_storage_size() == size)
        placed[key] = Placed(shape, dtype, dataset.get_offset() if size else 0)

    spans = sorted((p.offset, p.offset + p.nbytes, key) for key, p in placed.items())
    for (_, end, key), (start, _, _) in itertools.pairwise([*spans, (file_size, 0, "")]):
        if end > start:
            raise ValueError(f"{quoted(key)} overlaps other data or runs past the end of the file")
    return placed


def edited_datasets(root: Any, file_size: int) -> list[str]:
    """The datasets of a file that other tools have touched, all of them safe for libhdf5 to read."""
    keys = []
    limit = SPARE_UNPACKED_BYTES + MAX_COMPRESSION * file_size
    unpacked = 0
    for key, dataset in _datasets(root, file_size):
        properties = _creation_properties(key, dataset)
        shape, dtype = _shape_and_type(key, dataset)
        size = math.prod(shape) * dtype.itemsize
        if properties.get_layout() == h5d.CHUNKED:
            filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
            if len(filters) != len(_SAFE_FILTERS.intersection(filters)):
                raise ValueError(f"{quoted(key)} has filters other than one gzip, shuffle and fletcher32")
            chunk = properties.get_chunk()
            chunks = math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True))
            _require_data(key, dataset.get_num_chunks() == chunks)
            size = chunks * math.prod(chunk) * dtype.itemsize
        else:
            _require_data(key, dataset.get_storage_size() >= size)
        unpacked += size
        if unpacked > limit:
            raise ValueError(f"it unpacks to over {limit:,} bytes, the limit for a file of its size")
        keys.append(key)
    return keys


def _datasets(root: Any, file_size: int) -> Iterator[tuple[str, Any]]:
    """Every dataset, reached by hard links alone, one name at a time, and each object only once."""
    seen = {h5o.get_info(root).addr}
    name_bytes_left = file_size + SPARE_NAME_BYTES

    def walk(group: Any, parents: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal name_bytes_left
        rules.check_object_count(len(seen) - 1 + group.get_num_objs())
        for name, kind, address in _links(group):
            parts = (*parents, name.decode(errors="surrogateescape"))
            rules.check_path(parts)
            key = "/".join(parts)
            if kind != h5l.TYPE_HARD:
                raise ValueError(f"{quoted(key)} is a soft or external link")
            if address in seen:
                raise ValueError(f"{quoted(key)} is a second link to an object")
            seen.add(address)
            child = h5o.open(group, name)
            _refuse_attributes(key, child, allowed=0)
            if isinstance(child, h5g.GroupID):
                yield from walk(child, parts)
            elif isinstance(child, h5d.DatasetID):
                name_bytes_left -= len(key)
                if name_bytes_left < 0:
                    raise ValueError("the names of its arrays add up to far more than its size")
                yield key, child
            else:
                raise ValueError(f"{quoted(key)} is neither a group nor an array")

    _refuse_attributes("/", root, allowed=1)
    yield from walk(root, ())


def _links(group: Any) -> list[tuple[bytes, int, int]]:
    links = []
    group.links.iterate(lambda name, link: links.append((name, link.type, link.u)), info=True)
    return links


def _refuse_attributes(key: str, holder: Any, allowed: int) -> None:
    if h5a.get_num_attrs(holder) > allowed:
        raise ValueError(f"{quoted(key)} has an attribute that nettk does not write; delete it")


def _creation_properties(key: str, dataset: Any) -> Any:
    """Ask this first: even the shape of a virtual dataset can open other files."""
    properties = dataset.get_create_plist()
    if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
        raise ValueError(f"{quoted(key)} takes its data from other files")
    return properties


def _shape_and_type(key: str, dataset: Any) -> tuple[tuple[int, ...], np.dtype]:
    space, kind = dataset.get_space(), dataset.get_type()
    _require_data(key, space.get_simple_extent_type() != h5s.NULL)
    if key in (rules.SETTINGS, rules.CHECKSUMS):
        if kind.get_class() != h5t.STRING or space.shape != ():
            raise TypeError(f"{quoted(key)} is not a single string")
        return (), kind.dtype
    # The bytes are read raw, so a type that merely resembles a standard one will not do.
    numeric = kind.get_class() in (h5t.INTEGER, h5t.FLOAT, h5t.ENUM)
    if not numeric or not kind.equal(h5t.py_create(dtype := np.dtype(kind.dtype.str), logical=True)):
        raise TypeError(f"{quoted(key)} does not hold booleans, integers or floats of a standard type")
    rules.check_array(key, space.shape, dtype)
    return space.shape, dtype


def _require_data(key: str, present: bool) -> None:
    if not present:
        raise ValueError(f"{quoted(key)} declares data that the file does not hold")
