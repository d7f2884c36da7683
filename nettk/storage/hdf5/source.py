"""The superblock, object headers and B-trees: what groups and datasets are both built from."""

import os
from collections.abc import Iterator
from enum import IntEnum
from struct import Struct, calcsize, unpack_from
from typing import Any, BinaryIO

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNDEFINED = 2**64 - 1


class Message(IntEnum):
    """The types of message in an object's header, by HDF5's own numbers."""

    DATASPACE = 1
    LINK_INFO = 2
    DATATYPE = 3
    LINK = 6
    EXTERNAL_FILES = 7
    LAYOUT = 8
    FILTERS = 11
    ATTRIBUTE = 12
    CONTINUATION = 16
    SYMBOL_TABLE = 17
    ATTRIBUTE_INFO = 21


Header = dict[int, list[bytes]]  # The bodies of an object's messages, by type.

_SHARED = 2


def require(condition: object, structure: str) -> None:
    if not condition:
        raise ValueError(f"its HDF5 {structure} is malformed or of a kind that nettk does not read")


def number(data: bytes, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")


def padded(size: int) -> int:
    return size + -size % 8


class Source:
    """An HDF5 file whose superblock is at `base`, from which its addresses count.

    No structure may be entered twice, and little more may be read than the file holds. Together these
    keep time and memory in proportion to its size, whatever its pointers and lengths say.
    """

    def __init__(self, file: BinaryIO, base: int):
        self.base = base
        self.size = file.seek(0, os.SEEK_END)
        self._file = file
        self._allowance = 3 * self.size
        self._entered: set[int] = set()
        file.seek(base)
        superblock = file.read(72).ljust(72, b"\xff")
        if superblock[8] == 0:
            sizes, self.declared_size, self.root = unpack_from("<2s25xQ16xQ", superblock, 13)
        else:
            sizes, self.declared_size, self.root = unpack_from("<2s17xQQ", superblock, 9)
        self.is_supported = superblock[8] in (0, 2, 3) and sizes == b"\x08\x08"

    def read(self, address: int, size: int) -> bytes:
        self._allowance -= size
        require(0 <= size <= self.size - self.base - address and self._allowance >= 0, "address or length")
        self._file.seek(self.base + address)
        return self._file.read(size)

    def read_number(self, address: int, size: int) -> int:
        return number(self.read(address, size), 0, size)

    def enter(self, address: int, signature: bytes, layout: str) -> tuple[Any, ...]:
        """The fixed fields that follow a structure's signature."""
        if address in self._entered:
            raise ValueError("it has a second link to an object")
        self._entered.add(address)
        data = self.read(address, len(signature) + calcsize(layout))
        require(data.startswith(signature), signature[:4].decode() + " block")
        return unpack_from(layout, data, len(signature))

    def header(self, address: int) -> Header:
        (start,) = self.enter(address, b"", "6s")
        if modern := start.startswith(b"OHDR\2"):
            flags = start[5]
            address += 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10)
            width = 1 << (flags & 3)
            blocks = [self.read(address + width, self.read_number(address, width))]
            prefix = Struct("<BHB2x" if flags & 4 else "<BHB")
        else:
            require(start[0] == 1, "object header")
            blocks = [self.read(address + 16, self.read_number(address + 8, 4))]
            prefix = Struct("<HHB3x")

        header: Header = {}
        for block in blocks:
            end = 0
            while end + prefix.size <= len(block):
                kind, size, flags = prefix.unpack_from(block, end)
                end += prefix.size + size
                require(end <= len(block) and not flags & _SHARED, "header message")
                body = block[end - size : end]
                if kind == Message.CONTINUATION:
                    address, size = unpack_from("<QQ", body)
                    self.enter(address, b"OCHK" if modern else b"", "")
                    blocks.append(self.read(address, size)[slice(4, -4) if modern else slice(None)])
                elif kind:
                    header.setdefault(kind, []).append(body)
        return header

    def old_tree(self, root: int, key_size: int) -> Iterator[tuple[bytes, int]]:
        """The keys and addresses in the leaves of a version 1 B-tree."""
        entry = Struct(f"<{key_size}sQ")
        nodes = [root]
        for node in nodes:
            level, count = self.enter(node, b"TREE", "<xBH")
            for key, child in entry.iter_unpack(self.read(node + 24, count * entry.size)):
                if level:
                    nodes.append(child)
                else:
                    yield key, child

    def tree(self, address: int, layout: str) -> Iterator[tuple[Any, ...]]:
        """The records of a version 2 B-tree, in no particular order."""
        node_size, record_size, depth, root, count = self.enter(address, b"BTHD\0", "<xIHH2xQH")
        require(record_size == calcsize(layout) and depth < 16, "B-tree")
        # The counts in a child pointer are just wide enough for the most that could lie below it.
        most = (node_size - 10) // record_size
        count_size = _bytes_for(most)
        pointer_sizes = [0, 8 + count_size]
        while len(pointer_sizes) <= depth:
            fan = (node_size - 10 - pointer_sizes[-1]) // (record_size + pointer_sizes[-1])
            most = (fan + 1) * most + fan
            pointer_sizes.append(8 + count_size + _bytes_for(most))

        nodes = [] if root == UNDEFINED else [(root, count, depth)]
        for node, count, depth in nodes:
            self.enter(node, b"BTIN" if depth else b"BTLF", "")
            yield from Struct(layout).iter_unpack(self.read(node + 6, count * record_size))
            if step := pointer_sizes[depth]:
                pointers = self.read(node + 6 + count * record_size, (count + 1) * step)
                for at in range(0, len(pointers), step):
                    nodes.append((number(pointers, at, 8), number(pointers, at + 8, count_size), depth - 1))


def _bytes_for(most: int) -> int:
    return (most.bit_length() + 7) // 8
