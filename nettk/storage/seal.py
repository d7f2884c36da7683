"""The seal: 512 bytes of text, ahead of the HDF5 data, that vouch for every byte of the file.

Nothing here trusts the HDF5 structure, which may be the damaged part. A damaged array is found from a
table of checksums whose place the seal records.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from .errors import DamagedFileError, FileFormatError, quoted
from .migrations import refuse_newer

SEAL_BYTES = 512
ADVICE = "Use another copy, or run `nettk reseal` on it if you edited it on purpose"

_TITLE = b"nettk sealed HDF5, format "
_HINT = b"nettk seal, to check by hand: tail -c +513 FILE | sha256sum\n"
_FIELDS = _TITLE + b"%d\nsize %d\nsha256 %s\nchecksums %d %d %d\n" + _HINT
_FIELDS_PATTERN = re.compile(_TITLE + rb"\d+\nsize (\d+)\nsha256 (\w+)\nchecksums (\d+) (\d+) (\d+)\n")
_TEXT_BYTES = SEAL_BYTES - len(b"\n01234567\n")
_CHUNK_BYTES = 2**18


class Extent(NamedTuple):
    """Where some data lies in the file, and the CRC-32 that it should have."""

    offset: int
    size: int
    crc: int


def checksum_table(extents: Mapping[str, Extent]) -> bytes:
    lines = (f"{offset} {size} {crc} {json.dumps(key)}\n" for key, (offset, size, crc) in extents.items())
    return "".join(lines).encode()


def apply(file: BinaryIO, version: int, table: Extent) -> None:
    """Seal a finished file."""
    size = file.seek(0, os.SEEK_END)
    text = _FIELDS % (version, size, _digest(file, size), *table)
    file.seek(0)
    file.write(_block(text.ljust(_TEXT_BYTES)))


def is_ours(file: BinaryIO) -> bool:
    """Whether the file was once sealed: either of two marks will do, or a start that is cut or blank."""
    file.seek(0)
    block = file.read(SEAL_BYTES)
    return block.startswith(_TITLE) or _HINT in block or _TITLE.startswith(block) or not any(block)


def check(file: BinaryIO) -> None:
    """Raise unless the file is, to the last bit, one that a release we can read has sealed."""
    name = file.name
    if not is_ours(file):
        file.seek(0)
        advice = "; if it is a net from dlib, use nt.import_dlib" if file.read(1) == b"\1" else ""
        raise FileFormatError(f"{name} is not a nettk file: it does not begin with a seal{advice}")
    size = file.seek(0, os.SEEK_END)
    if size < SEAL_BYTES:
        raise damaged(name, f"it is cut short, at {size} bytes")
    file.seek(0)
    block = file.read(SEAL_BYTES)
    # The seal's own checksum comes first, so that a flipped digit is not taken for a newer version.
    if block != _block(block[:_TEXT_BYTES]):
        raise damaged(name, "its seal is unreadable")
    if title := re.match(_TITLE + rb"(\d+)\n", block):
        refuse_newer(name, int(title[1]))
    fields = _FIELDS_PATTERN.match(block)
    if not fields:
        raise damaged(name, "its seal is unreadable")
    if size != int(fields[1]):
        raise damaged(name, f"it has {size:,} bytes but was sealed with {int(fields[1]):,}")
    if _digest(file, size) != fields[2]:
        keys = _changed_keys(file, size, Extent(*map(int, fields.groups()[2:])))
        where = ", ".join(map(quoted, keys[:5])) + (f" and {len(keys) - 5:,} more" if keys[5:] else "")
        raise damaged(name, f"{where or 'its structure'} changed after it was sealed")


def damaged(name: str, how: str) -> DamagedFileError:
    return DamagedFileError(f"{name} is damaged: {how}. {ADVICE}")


def _block(text: bytes) -> bytes:
    return b"%s\n%08x\n" % (text, zlib.crc32(text))


def _chunks(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    file.seek(offset)
    while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
        size -= len(chunk)
        yield chunk


def _digest(file: BinaryIO, size: int) -> bytes:
    digest = hashlib.sha256()
    for chunk in _chunks(file, SEAL_BYTES, size - SEAL_BYTES):
        digest.update(chunk)
    return digest.hexdigest().encode()


def _is_intact(file: BinaryIO, extent: Extent) -> bool:
    crc = 0
    for chunk in _chunks(file, extent.offset, extent.size):
        crc = zlib.crc32(chunk, crc)
    return crc == extent.crc


def _changed_keys(file: BinaryIO, size: int, table: Extent) -> list[str]:
    """The arrays that fail their checksums; none if the table itself cannot be trusted."""
    if table.offset + table.size > size or not _is_intact(file, table):
        return []
    text = b"".join(_chunks(file, table.offset, table.size))
    with suppress(ValueError):
        rows = re.findall(rb'(?m)^(\d+) (\d+) (\d+) (".*")$', text)
        extents = {json.loads(key): Extent(*map(int, numbers)) for *numbers, key in rows}
        # A forged table must not have us read the file over and over.
        if sum(e.size for e in extents.values()) <= size and all(e.offset <= size for e in extents.values()):
            return [key for key, extent in extents.items() if not _is_intact(file, extent)]
    return []
