"""Keeps blueprints in the cache, since compiling a small net's plans can take longer than training it."""

import marshal
import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from io import BytesIO
from itertools import chain

from ..kernel import Call, Instruction, Kernel, Loop, Node
from ..view import Buffer, View
from . import disk
from .blueprint import Blueprint
from .jit import Address, loaded

LARGEST = 2**21  # bytes of a blueprint that is kept, before it is compressed to about a twentieth


def recalled(
    instructions: Sequence[Instruction | None], settings: object, draft: Callable[[], Blueprint]
) -> Blueprint:
    """The result of `draft`, which the instructions and the settings must determine.

    A pickle is no risk here, beside the machine code that is run from the same folder.
    """
    outline = _Outline()
    description = list(map(outline.of, instructions)), outline.nodes, repr((outline.buffers, outline.axes))
    # From version 3 on, marshal's bytes would depend on which equal objects are the same object.
    name = disk.name_for(sha256(marshal.dumps(description, 2)).hexdigest(), settings)
    if entry := disk.read(name):
        with suppress(KeyError):  # one of its kernels has been dropped
            return _Reader(zlib.decompress(entry), list(outline.numbers)).load()
    _Writer(file := BytesIO(), outline.numbers).dump(blueprint := draft())
    if file.tell() <= LARGEST:
        disk.write(name, zlib.compress(file.getvalue(), 1))
    return blueprint


class _Outline:
    """Describes instructions in full, but for where their arrays lie, what those hold, and what is called.

    Sizes may be of any class, which marshal would refuse, so they go by their `repr`.
    """

    def __init__(self) -> None:
        self.numbers: dict[Buffer | Call, int] = {}
        self.buffers: list[object] = []
        self.nodes: list[object] = []
        self.axes: dict[object, int] = {}  # of views, most of which are met often
        self._places: dict[Node, int] = {}  # in `nodes`

    def of(self, instruction: Instruction | None) -> object:
        match instruction:
            case Kernel(shape, stores, reduced, ordered, guard):
                nodes = list(map(self._node, chain(*stores)))
                return repr((shape, sorted(reduced))), nodes, ordered, guard and self._view(guard)
            case Loop(body, turns):
                return list(map(self.of, body)), repr(turns)
            case Call(_, inputs, outputs):
                self.numbers.setdefault(instruction, len(self.numbers))
                return list(map(self._view, inputs)), list(map(self._view, outputs))
        return None

    def _node(self, node: Node) -> int:
        if (place := self._places.get(node)) is None:
            value = self._view(node.value) if node.has_view else node.op == "const" and repr(node.value)
            self.nodes.append((node.op, node.dtype.char, value, *map(self._node, node.args)))
            place = self._places[node] = len(self._places)
        return place

    def _view(self, view: View) -> object:
        buffer, axes, offset = view
        if buffer and buffer not in self.numbers:
            self.numbers[buffer] = len(self.numbers)
            memory = buffer.dtype.char, buffer.size, buffer.scratch, buffer.pitch, buffer.padding
            self.buffers.append((memory, buffer.by_turn and self._view(buffer.by_turn)))
        return buffer and self.numbers[buffer], self.axes.setdefault(axes, len(self.axes)), int(offset)


class _Writer(pickle.Pickler):
    """Writes a kernel as its name, and what belongs to the traced plan as its number."""

    def __init__(self, file: BytesIO, numbers: Mapping[Buffer | Call, int]) -> None:
        super().__init__(file)
        self._numbers = numbers

    def persistent_id(self, part: object) -> int | str | None:
        if isinstance(part, Address):
            return part.name
        return self._numbers.get(part) if isinstance(part, Buffer | Call) else None


class _Reader(pickle.Unpickler):
    def __init__(self, contents: bytes, parts: Sequence[Buffer | Call]) -> None:
        super().__init__(BytesIO(contents))
        self._parts = parts

    def persistent_load(self, key: int | str) -> Address | Buffer | Call:
        return loaded(key) if isinstance(key, str) else self._parts[key]
