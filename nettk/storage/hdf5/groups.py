"""The links of a group, which HDF5 keeps in one of three ways."""

from collections.abc import Iterator
from struct import iter_unpack, unpack_from

from .source import UNDEFINED, Header, Message, Source, number, require

Link = tuple[bytes, int | None]  # A name and, for a hard link only, the address of its object.


def is_group(header: Header) -> bool:
    return Message.LINK_INFO in header or Message.SYMBOL_TABLE in header


def links(source: Source, header: Header) -> Iterator[Link]:
    if Message.SYMBOL_TABLE in header:
        return _symbol_table(source, *unpack_from("<QQ", header[Message.SYMBOL_TABLE][0]))
    info = header[Message.LINK_INFO][0]
    heap, names = unpack_from("<QQ", info, 2 + 8 * (info[1] & 1))
    if heap == UNDEFINED:
        return map(_link, header.get(Message.LINK, []))
    fractal_heap = _FractalHeap(source, heap)
    return (_link(fractal_heap[identifier]) for (identifier,) in source.tree(names, "<4x7s"))


def _link(message: bytes) -> Link:
    version, flags = message[:2]
    require(version == 1, "link")
    is_hard = not flags & 8 or message[2] == 0
    at = 2 + bool(flags & 8) + 8 * bool(flags & 4) + bool(flags & 16)  # Kind, creation order, encoding.
    start = at + (1 << (flags & 3))
    end = start + number(message, at, start - at)
    return message[start:end], unpack_from("<Q", message, end)[0] if is_hard else None


def _symbol_table(source: Source, tree: int, heap: int) -> Iterator[Link]:
    size, address = source.enter(heap, b"HEAP\0", "<3xQ8xQ")
    names = source.read(address, size)
    for _, node in source.old_tree(tree, key_size=8):
        (count,) = source.enter(node, b"SNOD\1", "<xH")
        for start, address in iter_unpack("<QQ24x", source.read(node + 8, 40 * count)):
            yield names[start : names.index(0, start)], None if address == UNDEFINED else address


class _FractalHeap:
    """Where a large group keeps its link messages."""

    def __init__(self, source: Source, address: int):
        fields = source.enter(address, b"FRHP\0", "<2xH13xQ80xHQQH2xQH")
        filtered, huge_tree, self.width, self.first_size, self.largest_direct, bits = fields[:6]
        self.root, self.rows = fields[6:]
        require(not filtered and bits == 32 and self.width > 1 and self.first_size, "fractal heap")
        self.source = source
        huge = [] if huge_tree == UNDEFINED else source.tree(huge_tree, "<QQQ")
        self.huge = {key: (address, size) for address, size, key in huge}

    def __getitem__(self, identifier: bytes) -> bytes:
        if identifier[0] == 0x10:
            return self.source.read(*self.huge[number(identifier, 1, 6)])
        kind, offset, size = unpack_from("<BIH", identifier)
        require(kind == 0, "fractal heap")
        block, is_indirect = self.root, self.rows > 0
        while is_indirect:
            # An indirect block is a table of blocks, whose size doubles with each row after the second.
            row = (offset // (self.width * self.first_size)).bit_length()
            block_size = self.first_size << max(row - 1, 0)
            column, offset = divmod(offset - (self.width * block_size if row else 0), block_size)
            block = self.source.read_number(block + 17 + 8 * (row * self.width + column), 8)
            is_indirect = row > 0 and block_size > self.largest_direct
        return self.source.read(block + offset, size)
