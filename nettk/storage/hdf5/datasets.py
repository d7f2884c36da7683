"""The shape, type and place of a dataset or an attribute. Errors here continue a sentence about it."""

import math
import zlib
from collections.abc import Iterator
from struct import pack, unpack_from

import numpy as np

from .source import UNDEFINED, Header, Message, Source, number, padded, require

_COMPACT, _CONTIGUOUS, _CHUNKED, _VIRTUAL = range(4)
_STRING, _VARIABLE_LENGTH = 3, 9
_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_HEAP_REFERENCE = np.dtype("V16")  # What stands in the place of a variable-length string.
_NO_DATA = "it declares data that the file does not hold"


def _standard_types() -> Iterator[tuple[bytes, np.dtype]]:
    """Datatype messages, less their version. Data is read raw, so nothing merely similar will do."""
    for big, order in enumerate("<>"):
        for size in 1, 2, 4, 8:
            for signed, kind in enumerate("ui"):
                dtype = np.dtype(f"{order}{kind}{size}")
                yield pack("<BHxIHH", 0, big | signed << 3, size, 0, 8 * size), dtype
        for size in 2, 4, 8:
            bits = np.finfo(dtype := np.dtype(f"f{size}"))
            start = pack("<BBBxIHH", 1, big | 0x20, 8 * size - 1, size, 0, 8 * size)
            fields = pack("<4BI", bits.nmant, bits.nexp, 0, bits.nmant, bits.maxexp - 1)
            yield start + fields, dtype.newbyteorder(order)  # type: ignore[arg-type]
    for version, names in (1, b"FALSE\0\0\0TRUE\0\0\0\0"), (1, b"FALSE\0TRUE\0"), (3, b"FALSE\0TRUE\0"):
        yield pack("<BHxIBHxIHH", 8, 2, 1, version << 4, 8, 1, 0, 8) + names + b"\0\1", np.dtype(bool)


_STANDARD_TYPES = list(_standard_types())


def _dtype(message: bytes) -> np.dtype:
    kind = message[0] & 15
    if kind == _STRING:
        return np.dtype(f"S{number(message, 4, 4)}")
    if kind == _VARIABLE_LENGTH and message[1] & 15 == 1:
        return _HEAP_REFERENCE
    message = bytes([kind]) + message[1:]
    for start, dtype in _STANDARD_TYPES:
        if message.startswith(start):
            return dtype
    raise TypeError("it does not hold booleans, integers or floats of a standard type")


def _shape(message: bytes) -> tuple[int, ...]:
    version, axes, _, kind = message[:4]
    require(version in (1, 2), "dataspace")
    if version == 2 and kind == 2:
        raise ValueError(_NO_DATA)
    return unpack_from(f"<{axes}Q", message, 8 if version == 1 else 4)


def attribute_count(header: Header) -> float:
    """Infinite if they have a heap of their own, which takes many of them or a very large one."""
    for info in header.get(Message.ATTRIBUTE_INFO, []):
        if number(info, 2 + 2 * (info[1] & 1), 8) != UNDEFINED:
            return math.inf
    return len(header.get(Message.ATTRIBUTE, []))


def integer_attribute(header: Header, name: str) -> int | None:
    """The value of an attribute, if it exists and is a single integer."""
    for message in header.get(Message.ATTRIBUTE, []):
        version, *sizes = unpack_from("<BxHHH", message)
        at, parts = 9 if version == 3 else 8, []
        for size in sizes:
            parts.append(message[at : at + size])
            at += padded(size) if version == 1 else size
        if parts[0] == name.encode() + b"\0":
            dtype = _dtype(parts[1])
            if dtype.kind in "iu" and _shape(parts[2]) == ():
                return int(np.frombuffer(message, dtype, 1, at)[0])
    return None


class Dataset:
    """`offset` is where its elements lie in the file, in C order, or None if they need unpacking."""

    def __init__(self, source: Source, header: Header):
        if Message.LAYOUT not in header:
            raise ValueError("it is neither a group nor an array")
        self._source, self._layout = source, header[Message.LAYOUT][0]
        version, self._kind = self._layout[:2]
        if self._kind == _VIRTUAL or Message.EXTERNAL_FILES in header:
            raise ValueError("it takes its data from other files")
        require(version == 3 and self._kind <= _CHUNKED or version == 4 and self._kind < _CHUNKED, "layout")
        self._pipeline = header.get(Message.FILTERS, [b"\2\0"])[0]
        self.shape = _shape(header[Message.DATASPACE][0])
        self.dtype = _dtype(header[Message.DATATYPE][0])
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.is_text = self.dtype.kind in "SV"
        self.offset: int | None = None
        if self._kind == _CONTIGUOUS:
            address, size = unpack_from("<QQ", self._layout, 2)
            if size != self.nbytes or size and source.base + address + size > source.size:
                raise ValueError(_NO_DATA)
            self._address = address if size else 0
            if self.dtype != _HEAP_REFERENCE:
                self.offset = source.base + self._address

    @property
    def unpacked_bytes(self) -> int:
        """What `unpack` has to get through, counting the parts of chunks that overhang the edges."""
        if self._kind != _CHUNKED:
            return self.nbytes
        return math.prod(self._chunk_counts()) * math.prod(self._chunk_shape()) * self.dtype.itemsize

    def unpack(self) -> np.ndarray:
        """Read it, however it is stored. Look at `unpacked_bytes` first."""
        if self._kind == _CHUNKED:
            return self._from_chunks()
        if self._kind == _COMPACT:
            data = self._layout[4 : 4 + number(self._layout, 2, 2)]
        else:
            data = self._source.read(self._address, self.nbytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)

    def text(self) -> bytes:
        """The value of a single string."""
        data = self.unpack().tobytes()
        if self.dtype != _HEAP_REFERENCE:
            return data.rstrip(b"\0")
        length, address, wanted = unpack_from("<IQI", data)
        heap = self._source.read(address, *self._source.enter(address, b"GCOL\1", "<3xQ"))
        at = 16
        while (entry := unpack_from("<H6xQ", heap, at)) != (wanted, length):
            at += 16 + padded(entry[1])
        return heap[at + 16 : at + 16 + length]

    def _chunk_shape(self) -> tuple[int, ...]:
        chunk = unpack_from(f"<{len(self.shape)}I", self._layout, 11)
        require(self._layout[2] == len(chunk) + 1 and chunk and all(chunk), "chunk shape")
        return chunk

    def _chunk_counts(self) -> list[int]:
        return [-(-length // step) for length, step in zip(self.shape, self._chunk_shape(), strict=True)]

    def _from_chunks(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        chunk_shape, filters = self._chunk_shape(), self._filters()
        chunk_bytes = math.prod(chunk_shape) * self.dtype.itemsize
        tree = number(self._layout, 3, 8)
        corners = set()
        for key, address in [] if tree == UNDEFINED else self._source.old_tree(tree, 16 + 8 * array.ndim):
            size, skipped, *corner = unpack_from(f"<II{array.ndim}Q", key)
            edges = list(zip(corner, chunk_shape, strict=True))
            target = array[tuple(slice(start, start + step) for start, step in edges)]
            aligned = not any(start % step for start, step in edges)
            require(target.size and aligned and tuple(corner) not in corners, "chunk")
            corners.add(tuple(corner))
            data = self._source.read(address, size)
            for position, kind in reversed(list(enumerate(filters))):
                if not skipped >> position & 1:
                    data = _undo(kind, data, self.dtype.itemsize, chunk_bytes)
            chunk = np.frombuffer(data, self.dtype).reshape(chunk_shape)
            target[...] = chunk[tuple(map(slice, target.shape))]
        if len(corners) != math.prod(self._chunk_counts()):
            raise ValueError(_NO_DATA)
        return array

    def _filters(self) -> list[int]:
        version, count = self._pipeline[:2]
        at, kinds = 8 if version == 1 else 2, []
        for _ in range(count):
            if version == 1:
                kind, name_size, values = unpack_from("<HH2xH", self._pipeline, at)
                at += 8 + name_size + padded(4 * values)
            else:
                kind, values = unpack_from("<H2xH", self._pipeline, at)
                at += 6 + 4 * values
            if kind not in (_DEFLATE, _SHUFFLE, _FLETCHER32) or kind in kinds:
                raise ValueError(
                    "it has filters other than gzip, shuffle and fletcher32; remove them with h5repack"
                )
            kinds.append(kind)
        return kinds


def _undo(kind: int, data: bytes, itemsize: int, chunk_bytes: int) -> bytes:
    if kind == _FLETCHER32:
        return data[:-4]
    if kind == _SHUFFLE:
        whole = len(data) - len(data) % itemsize
        return np.frombuffer(data, np.uint8, whole).reshape(itemsize, -1).T.tobytes() + data[whole:]
    stream = zlib.decompressobj()
    data = stream.decompress(data, chunk_bytes + 5)  # Room for a fletcher32 sum, and to notice more.
    require(stream.eof, "compressed chunk")
    return data
