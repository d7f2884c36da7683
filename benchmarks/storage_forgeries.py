"""Endless supplies of malformed files for `storage_trials.py`, changed so that no checksum notices."""

import hashlib
import io
import random
import re
import struct
import zlib
from collections.abc import Iterator

import h5py
import numpy as np

EDGE_BYTES = [0, 1, 2, 3, 4, 8, 16, 32, 64, 127, 128, 255]


def sealed(data: bytes) -> bytes:
    """Seal any bytes, as the format's description tells anyone to."""
    digest = hashlib.sha256(data[512:]).hexdigest()
    text = f"nettk sealed HDF5, format 1\nsize {len(data)}\nsha256 {digest}\nchecksums 0 0 0\n"
    block = text.ljust(502).encode()
    return block + b"\n%08x\n" % zlib.crc32(block) + data[512:]


def forge_objects(whole: bytes, rng: random.Random) -> Iterator[bytes]:
    """Valid HDF5 in which an object has been removed, replaced or added."""
    while True:
        with h5py.File(image := io.BytesIO(whole), "r+") as file:
            names: list[str] = []
            file.visit(names.append)
            name = rng.choice([*names, "settings", "settings", "layers/new", "\x1b[2J"])
            file.pop(name, None)
            _put_something(file, name, rng)
        yield image.getvalue()


def _put_something(file: h5py.File, name: str, rng: random.Random) -> None:
    shape = tuple(rng.choice([0, 1, 3, 2**14, 2**28]) for _ in range(rng.randrange(3)))
    dtype = rng.choice(["f4", ">f8", "u1", "?", "c8", "g", "S7", "V3", "i4,f4", h5py.string_dtype()])
    texts = [b"", b"[]", b"{", b"\xff", b"[" * 10**5, b'{"a":' + b"9" * 10**5 + b"}", b'"\\' * 10**5, b"{}"]
    match rng.randrange(10):
        case 0:
            file[name] = rng.choice([h5py.SoftLink("/"), h5py.SoftLink(name), h5py.ExternalLink("x", "/")])
        case 1:
            file[name] = rng.choice(
                [file["/"], file.get("mask", file["/"]), np.dtype("f4"), h5py.Empty("f4")]
            )
        case 2:
            file.create_dataset(name, shape, dtype)
        case 3:
            file.create_dataset(name, (2**40,), dtype, chunks=(rng.choice([1, 2**20]),), compression="gzip")
        case 4:
            file.create_dataset(name, (4,), "u1", external=[("elsewhere", 0, 4)])
        case 5:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource("elsewhere", "x", (4,))
            file.create_virtual_dataset(name, layout)
        case 6:
            file[name] = rng.choice([np.bytes_, bytes])(rng.choice(texts))
        case 7:
            file.create_group(name + "/g" * rng.choice([0, 5, 100]))
        case 8:
            file.attrs[rng.choice(["format_version", "x"])] = rng.choice([0, -1, 2, 1.0, "1", [1], 2**63])
        case 9 if not np.dtype(dtype).hasobject:
            file[name] = np.zeros([min(length, 4) for length in shape], dtype)


def forge_bytes(whole: bytes, rng: random.Random) -> Iterator[bytes]:
    """Changed bytes inside HDF5's own structures, with their checksums computed afresh."""
    signatures = (
        rb"\x89HDF|OHDR|OCHK|FRHP|FHDB|FHIB|BTHD|BTLF|BTIN|TREE|SNOD|HEAP|\x01\0[\x01-\x09]\0\x01\0\0\0"
    )
    blocks = [(m.start(), *_checksummed(whole, m.start())) for m in re.finditer(signatures, whole)]
    while True:
        data = bytearray(whole)
        start, end, checksum_at = rng.choice(blocks)
        used = len(whole[start:end].rstrip(b"\0"))
        for _ in range(rng.choice([1, 1, 2, 4])):
            data[start + rng.randrange(used)] = rng.choice([rng.randrange(256), rng.choice(EDGE_BYTES)])
        if checksum_at:
            data[checksum_at : checksum_at + 4] = bytes(4)
            data[checksum_at : checksum_at + 4] = _lookup3(data[start:end])
        yield bytes(data)


def _checksummed(data: bytes, start: int) -> tuple[int, int | None]:
    """Where the structure at `start` ends, and where its checksum is, if it has one."""
    if data.startswith(b"FHDB", start):
        return start + 512, start + 17
    if data[start : start + 2] in (b"\x89H", b"OH", b"OC", b"FR", b"FH", b"BT"):
        for end in range(start + 8, min(start + 600, len(data))):
            stored = data[end : end + 4]
            if stored.count(0) < 2 and stored == _lookup3(data[start:end]):
                return end, end
    return start + 160, None


def _lookup3(data: bytes | bytearray) -> bytes:
    """Bob Jenkins's lookup3 hash, which is HDF5's metadata checksum."""
    mask = 2**32 - 1

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) & mask

    a = b = c = 0xDEADBEEF + len(data)
    for number, (x, y, z) in enumerate(struct.iter_unpack("<3I", data + bytes(-len(data) % 12))):
        for bits in (4, 6, 8, 16, 19, 4) if number else ():
            a, b, c = b, (c + b) & mask, ((a - c) & mask) ^ rotated(c, bits)
        a, b, c = (a + x) & mask, (b + y) & mask, (c + z) & mask
    for bits in 14, 11, 25, 16, 4, 14, 24:
        a, b, c = b, ((c ^ b) - rotated(b, bits)) & mask, a
    return struct.pack("<I", b)
