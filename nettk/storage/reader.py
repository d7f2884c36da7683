"""Read, verify and reseal files."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from . import migrations, rules, seal
from .atomic import AnyPath, replacing
from .errors import FileFormatError, quoted
from .slabs import bytes_of, copy_in_tiles, is_packed, slabs
from .writer import dump


class StoredArray:
    """An array in an open file. Its shape and type are known, and its data has not been read."""

    def __init__(self, file: BinaryIO, key: str, shape: tuple[int, ...], dtype: np.dtype, offset: int):
        self.shape = shape
        self.dtype = dtype.newbyteorder("=")
        self._file, self._key, self._stored_dtype, self._offset = file, key, dtype, offset

    def __repr__(self) -> str:
        return f"StoredArray({quoted(self._key)}, shape={self.shape}, dtype={self.dtype})"

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        return array

    def read_into(self, out: np.ndarray) -> None:
        """Fill an array of this shape and any strides. Floats may be rounded; nothing else is lost."""
        fits = np.can_cast(self.dtype, out.dtype) or self.dtype.kind == out.dtype.kind == "f"
        if out.shape != self.shape or not fits:
            raise FileFormatError(
                f"{quoted(self._key)} is {self.dtype} {self.shape} in {self._file.name}, "
                f"but {out.dtype} {out.shape} is needed"
            )
        offset = self._offset
        for slab in slabs(out):
            packed = slab if is_packed(slab, self._stored_dtype) else np.empty(slab.shape, self._stored_dtype)
            self._file.seek(offset)
            if self._file.readinto(bytes_of(packed)) != packed.nbytes:  # type: ignore[attr-defined]
                raise seal.damaged(self._file.name, "it was cut short while it was being read")
            if packed is not slab:
                copy_in_tiles(slab, packed)
            offset += packed.nbytes


@dataclass(frozen=True)
class Contents:
    """A file, brought up to the current format. Its arrays can be read until the `with` block ends."""

    settings: dict[str, Any]
    arrays: Mapping[str, StoredArray]


@contextmanager
def read(path: AnyPath, verify: bool = True) -> Iterator[Contents]:
    """Open a file and check all of it. `verify=False` skips the seal, but no check of the structure."""
    from . import survey

    with _open(path) as file:
        if verify:
            seal.check(file, file.name)
        with _refusing(file), _parsed(file) as (hdf5, version):
            placed = survey.placed_datasets(hdf5["/"].id, os.fstat(file.fileno()).st_size)
            placed.pop(rules.CHECKSUMS, None)
            settings = _settings(hdf5)
            del placed[rules.SETTINGS]
            arrays = {key: StoredArray(file, key, *place) for key, place in placed.items()}
            migrations.migrate(version, settings, arrays)
        yield Contents(settings, arrays)


def verify(path: AnyPath) -> None:
    """Raise `FileFormatError` unless the file is whole and readable; damage to an array is named."""
    with read(path):
        pass


def reseal(path: AnyPath) -> None:
    """Rewrite and seal a file that was edited on purpose, with h5py or h5repack.

    This vouches for whatever values the file now holds. Its versions are kept, not migrated.
    """
    from . import survey

    with _open(path) as file, _parsed(file) as (hdf5, version):
        with _refusing(file):
            keys = set(survey.edited_datasets(hdf5["/"].id, os.fstat(file.fileno()).st_size))
            settings = _settings(hdf5)

        def fetch(key: str) -> np.ndarray:
            with _refusing(file):
                return hdf5[key][...]

        with replacing(path) as output:
            dump(output, settings, keys - {rules.SETTINGS, rules.CHECKSUMS}, fetch, version)


def _open(path: AnyPath) -> BinaryIO:
    name = os.fspath(path)
    if not stat.S_ISREG(os.stat(name).st_mode):  # Opening a pipe would wait for ever.
        raise FileFormatError(f"{name} is not a nettk file: it is a folder, a pipe or a device")
    return open(name, "rb")


@contextmanager
def _parsed(file: BinaryIO) -> Iterator[tuple[Any, int]]:
    """Hand libhdf5 the very file that was checked: by now its path may lead to a newer one."""
    import h5py

    from . import survey

    try:
        hdf5 = h5py.File(file, "r")
    except Exception as error:
        if seal.is_ours(file):
            raise seal.damaged(file.name, f"it cannot be opened as HDF5 ({_described(error)})") from error
        raise FileFormatError(f"{file.name} is not a nettk file: it cannot be opened as HDF5") from error
    with hdf5:
        with _refusing(file):
            version = survey.format_version(hdf5["/"].id)
        migrations.refuse_newer(file.name, version)
        yield hdf5, version


def _settings(hdf5: Any) -> dict[str, Any]:
    """Call this only after the survey, which has refused links and every type but a string."""
    dataset = hdf5.get(rules.SETTINGS)
    if not hasattr(dataset, "dtype"):
        raise ValueError(f"it has no {rules.SETTINGS} dataset")
    rules.check_settings_size(dataset.dtype.itemsize)
    return rules.decode_settings(bytes(dataset[()]))


@contextmanager
def _refusing(file: BinaryIO) -> Iterator[None]:
    """Turn our own refusals, and the many kinds of exception that h5py raises, into one error."""
    try:
        yield
    except (FileFormatError, MemoryError):
        raise
    except Exception as error:
        raise FileFormatError(f"{file.name} cannot be loaded: {_described(error)}") from error


def _described(error: Exception) -> str:
    """libhdf5 repeats names from the file in its messages."""
    return "".join(c if c.isprintable() else "?" for c in str(error)[:1000])
