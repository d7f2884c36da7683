"""Asks for the next batch's rows while a step computes.

Shuffled rows come from main memory, and a small net would wait for them for a fifth of each step. A core can
have only so many lines on their way at once, so they are asked for a few at a time, between the step's kernels.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..backend import Upcoming
from ..kernel import INT64
from .codegen import LINE
from .host import Host
from .ir import UINT8, Value, Writer, constant
from .jit import Address, compiled

FAR = 2**19  # bytes of data from which it does not simply stay in the second cache
MOST_BYTES = 2**16  # in a batch. A larger one is gathered by several threads, each into its own cache
BURST = 16  # lines that are asked for at one time, if the step has enough kernels


def bursts(upcoming: Upcoming, most: int, host: Host) -> tuple[Address, np.ndarray] | None:
    """The function and the records of up to `most` calls that share the rows. None if they would not pay."""
    cursor, order, count, arrays = upcoming
    widths = tuple(array[:1].nbytes for array in arrays)
    if sum(array.nbytes for array in arrays) < FAR or not 0 < count * sum(widths) <= MOST_BYTES:
        return None
    calls = min(most, count, -(-count * sum(len(_offsets(width)) for width in widths) // BURST))
    function = compiled(("prefetch", widths), lambda: _source(widths), host)
    edges = pairwise(count * call // calls for call in range(calls + 1))
    addresses = [array.ctypes.data for array in (cursor, order, *arrays)]
    return function, np.array([[function, low, high - low, len(order), *addresses] for low, high in edges])


def _offsets(width: int) -> list[int]:
    """A byte in each line of a row. Its last byte may lie in one more, unless the row is a single number."""
    offsets = list(range(0, width, LINE))
    return [*offsets, width - 1] if width > INT64.itemsize else offsets


def _source(widths: Sequence[int]) -> str:
    """f(first, count, len(order), cursor, order, *arrays) asks for the rows order[cursor[0] + first:][:count]."""
    writer = Writer()
    first, count, length = map(writer.field, range(3))
    cursor, order, *arrays = (writer.field(3 + k, "ptr") for k in range(2 + len(widths)))
    start = writer.apply("add", writer.load(cursor, INT64), first)

    def ask_for_row(k: Value, _: list[Value]) -> list[Value]:
        place = writer.apply("add", start, k)
        is_inside = writer.apply("less", place, length)  # no batch follows an epoch's last
        row = writer.load(writer.or_spare(writer.address(order, place, INT64), is_inside, False), INT64)
        for array, width in zip(arrays, widths, strict=True):
            begin = writer.address(array, writer.apply("multiply", row, constant(INT64, width)), UINT8)
            for offset in _offsets(width):
                writer.prefetch(writer.address(begin, constant(INT64, offset), UINT8))
        return []

    writer.repeat(count, [], ask_for_row)
    return writer.module()
