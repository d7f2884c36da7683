"""Read, verify and reseal files."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from . import migrations, seal, system
from .atomic import AnyPath, replacing
from .errors import FileFormatError, quoted
from .slabs import bytes_of, copy_in_tiles, is_packed, slabs
from .survey import Survey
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
    version: int  # of the format that it was written in


@contextmanager
def read(path: AnyPath, verify: bool = True) -> Iterator[Contents]:
    """Open a file and check all of it. `verify=False` skips the seal, but no check of the structure."""
    with _open(path) as file:
        if verify:
            seal.check(file)
        survey = Survey(file)
        arrays = {}
        with survey.refusing():
            for key, dataset in survey.datasets.items():
                if dataset.offset is None:
                    raise ValueError(f"{quoted(key)} is not stored contiguously; `nettk reseal` unpacks it")
                arrays[key] = StoredArray(file, key, dataset.shape, dataset.dtype, dataset.offset)
            migrations.migrate(survey.version, survey.settings, arrays)
        yield Contents(survey.settings, arrays, survey.version)


def verify(path: AnyPath) -> None:
    """Raise `FileFormatError` unless the file is whole and readable; damage to an array is named."""
    with read(path):
        pass


def reseal(path: AnyPath) -> None:
    """Rewrite and seal a file that was edited on purpose, with h5py or h5repack.

    This vouches for whatever values the file now holds. Its versions are kept, not migrated.
    """
    with _open(path) as file:
        survey = Survey(file)
        with replacing(path) as output, survey.refusing():
            dump(output, survey.settings, survey.datasets, survey.unpack, survey.version)
            file.close()  # Windows replaces no file that is open.


def _open(path: AnyPath) -> BinaryIO:
    name = os.fspath(path)
    if not stat.S_ISREG(os.stat(name).st_mode):  # Opening a pipe would wait for ever.
        raise FileFormatError(f"{name} is not a nettk file: it is a folder, a pipe or a device")
    return system.patiently(lambda: open(name, "rb"))  # noqa: SIM115
