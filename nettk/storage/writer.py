"""Write a file. libhdf5 lays out the groups and reserves the space; the data goes straight into it."""

import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from . import migrations, rules, seal
from .atomic import AnyPath, replacing
from .errors import quoted
from .hdf5.output import meanwhile, new_hdf5
from .slabs import bytes_of, copy_in_tiles, is_packed, slabs


def write(path: AnyPath, settings: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replace `path` with a sealed file of these settings and arrays, or raise and leave it as it was.

    Keys are slash paths. Arrays may have any strides; each is fetched once and never copied whole.
    """
    with replacing(path) as file:
        dump(file, settings, arrays, arrays.__getitem__, migrations.FORMAT_VERSION)


def dump(
    file: BinaryIO,
    settings: dict[str, Any],
    keys: Iterable[str],
    fetch: Callable[[str], np.ndarray],
    version: int,
) -> None:
    """Fill an empty file."""
    text = rules.encode_settings(settings)
    keys = _checked(keys)
    with new_hdf5(file, seal.SEAL_BYTES) as hdf5:
        hdf5.attrs[rules.VERSION_ATTRIBUTE] = np.array(version, "<i8")
        store = _dataset_writer(file, hdf5)
        extents = {rules.SETTINGS: store(rules.SETTINGS, np.array(text))}
        for key in keys:
            extents[key] = store(key, _numeric(key, fetch(key)))
        table = store(rules.CHECKSUMS, np.array(seal.checksum_table(extents)))
    with meanwhile(lambda: os.fsync(file.fileno())):  # The disk works while we hash.
        seal.apply(file, version, table)


def _checked(keys: Iterable[str]) -> list[str]:
    """The keys in order, so that the bytes do not depend on how the mapping was filled."""
    keys = list(keys)
    is_array: dict[tuple[str, ...], bool] = {(rules.SETTINGS,): True, (rules.CHECKSUMS,): True}
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"the name of an array must be a string, not {key!r}")
        parts = tuple(key.split("/"))
        for depth in range(1, len(parts) + 1):
            path, last = parts[:depth], depth == len(parts)
            if path not in is_array:
                rules.check_path(path)
                is_array[path] = last
            elif last or is_array[path]:
                raise ValueError(f"cannot store {quoted(key)}: the name {quoted('/'.join(path))} is taken")
    rules.check_object_count(len(is_array))
    return sorted(keys)


def _numeric(key: str, value: object) -> np.ndarray:
    if not isinstance(value, np.ndarray | np.generic) or hasattr(value, "mask"):
        raise TypeError(f"{quoted(key)} must be a plain NumPy array, not {type(value).__name__}")
    array = np.asarray(value)
    rules.check_array(key, array.shape, array.dtype)
    return array


def _dataset_writer(file: BinaryIO, hdf5: Any) -> Callable[[str, np.ndarray], seal.Extent]:
    from h5py import h5d, h5p, h5s, h5t

    link = h5p.create(h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5t.CSET_UTF8)
    reserve = h5p.create(h5p.DATASET_CREATE)
    reserve.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    reserve.set_fill_time(h5d.FILL_TIME_NEVER)
    reserve.set_obj_track_times(False)

    def store(key: str, array: np.ndarray) -> seal.Extent:
        dtype = array.dtype.newbyteorder("<")
        kind = h5t.py_create(dtype, logical=True)
        dataset = h5d.create(hdf5.id, key.encode(), kind, h5s.create_simple(array.shape), reserve, link)
        offset = dataset.get_offset() if array.size else 0
        file.seek(offset)
        return seal.Extent(offset, array.nbytes, _write_data(file, array, dtype))

    return store


def _write_data(file: BinaryIO, array: np.ndarray, dtype: np.dtype) -> int:
    """Write the elements in C order, and return their CRC-32."""
    crc = 0
    for slab in slabs(array) if array.ndim else [array]:
        packed = slab
        if not is_packed(slab, dtype):
            packed = np.empty(slab.shape, dtype)
            copy_in_tiles(packed, slab)
        crc = zlib.crc32(bytes_of(packed), crc)
        file.write(bytes_of(packed))
    return crc
