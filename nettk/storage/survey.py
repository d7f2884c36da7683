"""Walk the structure of a file without reading its arrays, and refuse all that we would not write.

Anyone can compute a seal, so these checks always run. They keep a file from naming another file, and
from costing much more time or memory than its size suggests.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from . import migrations, rules, seal
from .errors import FileFormatError, quoted
from .hdf5 import datasets, groups
from .hdf5.source import SIGNATURE, Header, Source

# A long group name is repeated in the path of everything under it.
SPARE_NAME_BYTES = 2**24
# Weights hardly compress, so only a bomb comes near this.
SPARE_UNPACKED_BYTES = 2**26
MAX_COMPRESSION = 100


class Survey:
    """The version, settings and datasets of an open file, as they are stored."""

    def __init__(self, file: BinaryIO):
        self._name = file.name
        self._source = _source(file)
        self._objects = 0
        self._name_bytes = 0
        with self.refusing():
            root = self._source.header(self._source.root)
            self.version = datasets.integer_attribute(root, rules.VERSION_ATTRIBUTE) or 0
            if self.version < 1:
                raise ValueError(
                    f"it is not a nettk file, having no positive integer {rules.VERSION_ATTRIBUTE}"
                )
            migrations.refuse_newer(self._name, self.version)
            _refuse_attributes(root, allowed=1)
            self.datasets = dict(sorted(self._walk(root, ())))
            self._check_space()
            self.datasets.pop(rules.CHECKSUMS, None)
            self.settings = self._take_settings()

    def unpack(self, key: str) -> np.ndarray:
        with self.refusing(key):
            return self.datasets[key].unpack()

    @contextmanager
    def refusing(self, key: str | None = None) -> Iterator[None]:
        """Turn a refusal, or whatever a malformed structure raises, into an error that says where."""
        try:
            yield
        except (FileFormatError, OSError, MemoryError):
            raise
        except Exception as error:
            where = "" if key is None else f", because of {quoted(key)}"
            why = error if type(error) in (ValueError, TypeError) else f"it is malformed ({error!r})"
            raise FileFormatError(f"{self._name} cannot be loaded{where}: {why}") from error

    def _walk(self, group: Header, parents: tuple[str, ...]) -> Iterator[tuple[str, datasets.Dataset]]:
        names = set()
        for name, address in groups.links(self._source, group):
            parts = (*parents, name.decode(errors="surrogateescape"))
            key = "/".join(parts)
            self._count(key)
            rules.check_path(parts)
            with self.refusing(key):
                if address is None:
                    raise ValueError("it is a soft or external link")
                if name in names:
                    raise ValueError("two objects have that name")
                names.add(name)
                header = self._source.header(address)
                _refuse_attributes(header, allowed=0)
                dataset = None if groups.is_group(header) else datasets.Dataset(self._source, header)
            if dataset is None:
                yield from self._walk(header, parts)
                continue
            if key not in (rules.SETTINGS, rules.CHECKSUMS):
                rules.check_array(key, dataset.shape, dataset.dtype)
            yield key, dataset

    def _count(self, key: str) -> None:
        self._objects += 1
        rules.check_object_count(self._objects)
        self._name_bytes += len(key)
        if self._name_bytes > rules.MAX_GROUP_DEPTH * self._source.size + SPARE_NAME_BYTES:
            raise ValueError("its paths add up to far more than its size")

    def _check_space(self) -> None:
        spans = sorted((d.offset, d.nbytes, key) for key, d in self.datasets.items() if d.offset and d.nbytes)
        for (start, size, key), (next_start, _, other) in itertools.pairwise(spans):
            if start + size > next_start:
                raise ValueError(f"{quoted(key)} and {quoted(other)} overlap")
        limit = SPARE_UNPACKED_BYTES + MAX_COMPRESSION * self._source.size
        if sum(dataset.unpacked_bytes for dataset in self.datasets.values()) > limit:
            raise ValueError(f"it would unpack to over {limit:,} bytes, the limit for a file of its size")

    def _take_settings(self) -> dict[str, Any]:
        dataset = self.datasets.pop(rules.SETTINGS, None)
        if dataset is None or not dataset.is_text or dataset.shape != ():
            raise ValueError(f"it has no {rules.SETTINGS} dataset that is a single string")
        text = dataset.text()
        rules.check_settings_size(len(text))
        return rules.decode_settings(text)


def _source(file: BinaryIO) -> Source:
    """Look where our seal ends, and at the very start, for a copy that was made without the seal."""
    for base in seal.SEAL_BYTES, 0:
        file.seek(base)
        if file.read(len(SIGNATURE)) == SIGNATURE:
            source = Source(file, base)
            if source.declared_size > source.size:
                raise seal.damaged(file.name, f"it is cut short, at {source.size:,} bytes")
            if source.is_supported:
                return source
    if seal.is_ours(file):
        raise seal.damaged(file.name, "no HDF5 data follows its seal")
    raise FileFormatError(f"{file.name} is not a nettk file: it is not HDF5 of a kind that nettk writes")


def _refuse_attributes(header: Header, allowed: int) -> None:
    """Resealing would drop them without a word."""
    if datasets.attribute_count(header) > allowed:
        raise ValueError("it has an attribute that nettk does not write; delete that")
