"""Sealed, versioned, atomically replaced HDF5 files of named arrays and JSON settings.

This package knows no layer and no solver. `docs/file-format.md` describes the bytes.
"""

from .atomic import AnyPath, replacing
from .checkpoint import Checkpoint
from .errors import DamagedFileError, FileFormatError
from .migrations import FORMAT_VERSION, migrate
from .reader import Contents, StoredArray, read, reseal, verify
from .record import Record
from .writer import write

__all__ = [
    "FORMAT_VERSION",
    "AnyPath",
    "Checkpoint",
    "Contents",
    "DamagedFileError",
    "FileFormatError",
    "Record",
    "StoredArray",
    "migrate",
    "read",
    "replacing",
    "reseal",
    "verify",
    "write",
]
