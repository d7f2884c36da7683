"""A tiled kernel as LLVM loops.

The function takes one record of int64s: the address of each view, then for each loop the number of whole
tiles and whether the ragged one follows. So it knows nothing of threads, and serves many sizes.

Kept loops are outermost. Inside them a tile's sums stay in registers through the reduced loops. Within a
tile each load and each operation is written once for all the elements that share it, and that alone
turns a sum of products into a register-blocked matrix kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import count, product
from math import prod
from operator import mul
from typing import NamedTuple

from ..kernel import BOOL, INT64, Kernel, Node, Store, walk
from ..view import View, ceil_divide
from .host import Host
from .ir import Value, Writer, constant
from .tiling import NEAR, Tiling, is_near

Element = tuple[int, ...]  # a place in a tile: its offset along each loop

LINE = 64  # bytes
STREAMING = 2**15  # elements of a view that is likely to lie beyond the second cache, or in another core's
# How far a prefetch leads its load: in a stream, and in a product's innermost loop.
BYTES_AHEAD = 1024
TURNS_AHEAD = 6
WINDOW_ROWS = range(1025, 2**14 + 1)  # strides that the processor does not follow, and a row's lead can cover
BLOCK = 12  # terms that are worth a sum of their own, as a sum of sums rounds less than one long one


class Tile(NamedTuple):
    """The part of a kernel's loops that is held in registers at one time."""

    starts: dict[int, Value]  # by the place of a view that is its own anchor
    extents: tuple[int, ...]
    later: dict[int, Value] | None = None  # the starts a few indexed rows on


def signature(kernel: Kernel, tiling: Tiling) -> object:
    """All that the code depends on."""
    loops = tuple((size % step, size > step) for size, step in zip(kernel.shape, tiling.steps, strict=True))
    views = tuple((view.strides, _lead(view)) for view in kernel.views)
    anchors = tuple(_anchors(kernel).values())
    return kernel.code, views, anchors, tiling, loops, _indexed_rows(kernel), _has_blocks(kernel, tiling)


def _has_blocks(kernel: Kernel, tiling: Tiling) -> bool:
    """Whether each turn of the outermost reduced loop has sums of its own."""
    inner = [loop for loop in tiling.order if loop in kernel.reduced][1:]
    return not kernel.factors and prod(ceil_divide(kernel.shape[k], tiling.steps[k]) for k in inner) >= BLOCK


def _anchors(kernel: Kernel) -> dict[View, tuple[int, int]]:
    """For each view, the first that moves in step with it, and how far apart they are. They share a pointer."""
    firsts: dict[object, tuple[int, int]] = {}
    found = [firsts.setdefault(view[:2], (place, view.offset)) for place, view in enumerate(kernel.views)]
    return {view: (place, view.offset - at) for view, (place, at) in zip(kernel.views, found, strict=True)}


def _lead(view: View) -> int:
    """How many elements ahead to prefetch in a map: a little, or to the next row of windows. 0 is not at all."""
    if not view.buffer or view.buffer.whole.size < STREAMING or not any(view.strides):
        return 0
    rows = [stride for stride in view.strides if stride in WINDOW_ROWS]
    return min(rows, default=BYTES_AHEAD // view.buffer.dtype.itemsize)


def _indexed_rows(kernel: Kernel) -> tuple[int | None, int]:
    """The innermost loop over rows that are picked by an index, and how many rows ahead to prefetch."""
    offsets = walk(arg for node in kernel.nodes if node.op == "load" for arg in node.args)
    loops = {loop for node in offsets for loop in _own_loops(node)}
    length = prod(size for loop, size in enumerate(kernel.shape) if loop not in loops)
    return max(loops, default=None), 2 if length > 256 else 12


def _own_loops(node: Node) -> set[int]:
    """Those along which its view moves, if it has one."""
    return {loop for loop, stride in enumerate(node.value.strides) if stride} if node.has_view else set()


def _offset(view: View, element: Element) -> int:
    return sum(map(mul, view.strides, element))


class LoopWriter(Writer):
    """Writes the LLVM function for one kernel, under one tiling."""

    def __init__(self, kernel: Kernel, tiling: Tiling, host: Host) -> None:
        super().__init__()
        self.kernel, self.tiling, self.host = kernel, tiling, host
        self.row_loop, self.rows_ahead = _indexed_rows(kernel)
        self.known: dict[tuple[Node, Element], Value] = {}  # the values of the tile being written
        self.varies: dict[Node, set[int]] = {}
        for node in kernel.nodes:
            self.varies[node] = _own_loops(node).union(*(self.varies[arg] for arg in node.args))

        self.anchors = _anchors(kernel)
        starts = {
            place: self.field(place, "ptr" if kernel.views[place].buffer else "i64")
            for place in sorted({place for place, _ in self.anchors.values()})
        }
        fields = count(len(kernel.views))
        self.trips = [(self.field(next(fields)), self.field(next(fields))) for _ in kernel.shape]
        kept = [loop for loop in tiling.order if loop not in kernel.reduced]
        self._nest(kept, Tile(starts, tiling.steps), [], self._kept_tile)

    def _nest(
        self,
        loops: Sequence[int],
        tile: Tile,
        carried: list[Value],
        body: Callable[[Tile, list[Value]], list[Value]],
    ) -> list[Value]:
        if not loops:
            return body(tile, carried)
        loop, size, step = loops[0], self.kernel.shape[loops[0]], self.tiling.steps[loops[0]]

        def inner(index: Value, extent: int, carried: list[Value]) -> list[Value]:
            starts = self._advanced(tile.starts, index, loop)
            extents = (*tile.extents[:loop], extent, *tile.extents[loop + 1 :])
            later = tile.later and self._advanced(tile.later, index, loop)
            if loop == self.row_loop and size > step == 1:
                last = self.apply("subtract", self.trips[loop][0], constant(INT64, 1))  # indices end there
                ahead = self.apply("add", index, constant(INT64, self.rows_ahead))
                ahead = self.apply("where", self.apply("less", ahead, last), ahead, last)
                later = self._advanced(tile.starts, ahead, loop)
            return self._nest(loops[1:], Tile(starts, extents, later), carried, body)

        if size <= step:
            return inner(constant(INT64, 0), size, carried)
        whole, ragged = self.trips[loop]
        carried = self.repeat(whole, carried, lambda index, sums: inner(index, step, sums))
        if size % step:
            carried = self.repeat(ragged, carried, lambda _, sums: inner(whole, size % step, sums))
        return carried

    def _advanced(self, starts: dict[int, Value], index: Value, loop: int) -> dict[int, Value]:
        moved = dict(starts)
        for place in starts:
            view = self.kernel.views[place]
            if (stride := view.strides[loop] * self.tiling.steps[loop]) and index.name != "0":
                offset = self.apply("multiply", index, constant(INT64, stride))
                moved[place] = self._moved(view, starts[place], offset)
        return moved

    def _moved(self, view: View, start: Value, offset: Value) -> Value:
        if view.buffer:
            return self.address(start, offset, view.buffer.dtype)
        return self.apply("add", start, offset)

    def _at(self, view: View, tile: Tile, *offsets: int) -> Value:
        """The addresses, or positions, that lie so many elements beyond the start of the view's tile."""
        place, shift = self.anchors[view]
        return self._moved(view, tile.starts[place], constant(INT64, *(shift + x for x in offsets)))

    def _elements(self, tile: Tile, loops: Sequence[int]) -> Iterator[Element]:
        """The first lane of each vector in the tile, along these loops."""
        order = [loop for loop in self.tiling.nesting if loop in loops]
        spans = [range(0, tile.extents[loop], self._lanes(loop)) for loop in order]
        for offsets in product(*spans):
            place = dict(zip(order, offsets, strict=True))
            yield tuple(place.get(loop, 0) for loop in range(len(tile.extents)))

    def _lanes(self, loop: int) -> int:
        return self.tiling.lanes if loop == self.tiling.vector else 1

    def _kept_tile(self, tile: Tile, _: list[Value]) -> list[Value]:
        kernel, vector = self.kernel, self.tiling.vector
        # Along a reduced vector loop, each vector of a tile has its own running sum.
        summed = [loop for loop in range(len(kernel.shape)) if loop not in kernel.reduced or loop == vector]
        slots = [(node, element) for element in self._elements(tile, summed) for node in kernel.reductions]

        reduced = [loop for loop in self.tiling.order if loop in kernel.reduced]

        def add_terms(inner: Tile, running: list[Value]) -> list[Value]:
            self.known, sums = {}, dict(zip(slots, running, strict=True))
            self._prefetch_body(inner, reduced[-1] if reduced else None)
            for element in self._elements(inner, range(len(kernel.shape))):
                slot = tuple(offset if loop in summed else 0 for loop, offset in enumerate(element))
                for node in kernel.reductions:
                    total = self._combine(node, sums[node, slot], self._value(node.args[0], inner, element))
                    if vector in kernel.reduced and (mask := self._mask(inner, element)):
                        total = self.apply("where", mask, total, sums[node, slot])
                    sums[node, slot] = total
                self._store(kernel.early, inner, element, self.tiling.lanes)
            return list(sums.values())

        empty = [self.widened(constant(node.dtype, _identity(node)), self.tiling.lanes) for node, _ in slots]

        def add_block(inner: Tile, running: list[Value]) -> list[Value]:
            block = self._nest(reduced[1:], inner, empty, add_terms)
            return list(map(self._combine, (node for node, _ in slots), running, block))

        if kernel.factors:
            self._prefetch(kernel.late[0].target.value, tile, 0)
        if _has_blocks(kernel, self.tiling):
            totals = self._nest(reduced[:1], tile, empty, add_block)
        else:
            totals = self._nest(reduced, tile, empty, add_terms)

        # By their place along the reduced lanes. A sum that is the same along a kept loop is there only once.
        parts: dict[tuple[Node, Element], dict[int, Value]] = defaultdict(dict)
        for (node, element), total in zip(slots, totals, strict=True):
            result = tuple(0 if loop in kernel.reduced else k for loop, k in enumerate(element))
            parts[self._key(node, result)][sum(element[loop] for loop in kernel.reduced)] = total
        self.known = {}
        for key, vectors in parts.items():
            total = reduce(combine := partial(self._combine, key[0]), vectors.values())
            self.known[key] = self.folded(total, combine) if vector in kernel.reduced else total
        for element in self._elements(tile, kernel.kept):
            self._store(kernel.late, tile, element, 1 if vector in kernel.reduced else self.tiling.lanes)
        return []

    def _prefetch(self, view: View, tile: Tile, lead: int, most: int = 64) -> None:
        """Ask for the cache lines that lie `lead` elements beyond the view's tile, unless they are many."""
        assert view.buffer
        line = LINE // view.buffer.dtype.itemsize
        places = [_offset(view, x) for x in self._elements(tile, range(len(tile.extents)))]
        if 0 < (stride := self._lane_stride(view)) <= NEAR:  # a vector may span several lines
            places = [first + k for first in places for k in range(0, stride * self.tiling.lanes, line)]
        lines = {place // line: place for place in sorted(places)}
        is_store = any(target.value == view for target in self.kernel.writes)
        for place in lines.values() if len(lines) <= most else ():
            self.prefetch(self._at(view, tile, place + lead), is_store)

    def _prefetch_body(self, tile: Tile, loop: int | None) -> None:
        """The processor foresees neither long strides, nor rows picked by index, nor the next page."""
        for factor in self.kernel.factors or ():
            assert loop is not None
            stride = factor.value.strides[loop] * self.tiling.steps[loop]
            if abs(stride) * factor.dtype.itemsize >= 2 * LINE:
                self._prefetch(factor.value, tile, TURNS_AHEAD * stride, most=3)
        for node in () if self.kernel.factors else dict.fromkeys([*self.kernel.body, *self.kernel.writes]):
            if node.op == "load" and node.args and tile.later:
                for element in self._elements(tile, range(len(tile.extents))):
                    address, _, _ = self._access(node, Tile(tile.later, tile.extents), element)
                    if address.lanes == 1:
                        self.prefetch(address)
                self.known = {}
            elif node.is_plain_load and _lead(node.value) and 0 < self._lane_stride(node.value) <= NEAR:
                self._prefetch(node.value, tile, _lead(node.value))

    def _combine(self, reduction: Node, total: Value, term: Value) -> Value:
        if reduction.op == "sum":
            return self.apply("add", total, term)
        wins = self.apply("bitwise_or", self.apply("less", total, term), self.apply("not_equal", term, term))
        return self.apply("where", wins, term, total)

    def _key(self, node: Node, element: Element) -> tuple[Node, Element]:
        return node, tuple(offset if loop in self.varies[node] else 0 for loop, offset in enumerate(element))

    def _value(self, node: Node, tile: Tile, element: Element) -> Value:
        key = self._key(node, element)
        if key not in self.known:
            args = [self._value(arg, tile, element) for arg in node.args]
            if node.op == "position":
                self.known[key] = self._position(node, tile, element)
            elif node.op != "load":
                self.known[key] = self.evaluate(node, args)
            elif self.tiling.crosses(node):
                self._load_block(node, tile, element)
            elif self._is_near(node, is_store=False):
                address, places, wanted = self._stretch(node.value, tile, element)
                stretch = self.load(address, node.dtype, wanted.lanes, wanted)
                self.known[key] = self.shuffle(stretch, stretch, places)
            else:
                address, lanes, mask = self._access(node, tile, element)
                self.known[key] = self.load(address, node.dtype, lanes, mask)
        return self.known[key]

    def _store(self, stores: Sequence[Store], tile: Tile, element: Element, lanes: int) -> None:
        values = [self._value(value, tile, element) for _, value in stores]
        accesses = [self._access(target, tile, element, is_store=True) for target, _ in stores]
        for (target, _), value, (address, _, mask) in zip(stores, values, accesses, strict=True):
            value = self.widened(value, lanes)
            if self._is_near(target, is_store=True):
                address, places, mask = self._stretch(target.value, tile, element)
                picks = [places.index(k) if k in places else 0 for k in range(mask.lanes)]
                value = self.shuffle(value, value, picks)
            elif mask and address.lanes == 1 < lanes and not self._may_mask(target):
                assert self.tiling.vector is not None
                value, mask = self.first_lanes(value, tile.extents[self.tiling.vector] % lanes), None
            self.store(address, value, mask)

    def _may_mask(self, target: Node) -> bool:
        """In place, a masked store would reach into the next row, and stall the load of that."""
        return self.host.masks_stores and target not in self.kernel.body

    def _is_near(self, access: Node, is_store: bool) -> bool:
        return self.tiling.vector is not None and is_near(access, self.tiling.vector, is_store, self.host)

    def _stretch(self, view: View, tile: Tile, element: Element) -> tuple[Value, list[int], Value]:
        """The address of the memory that holds all of a vector, each lane's place in it, and a mask of those."""
        assert self.tiling.vector is not None
        lanes, stride = self.tiling.lanes, self._lane_stride(view)
        count = min(lanes, tile.extents[self.tiling.vector] - element[self.tiling.vector])
        lowest = min(0, (count - 1) * stride)
        places = [min(lane, count - 1) * stride - lowest for lane in range(lanes)]
        mask = constant(BOOL, *(k in places for k in range(max(lanes, 1 << max(places).bit_length()))))
        return self._at(view, tile, _offset(view, element) + lowest), places, mask

    def _mask(self, tile: Tile, element: Element, loop: int | None = None) -> Value | None:
        """The lanes that are inside the tile, unless all are."""
        loop = self.tiling.vector if loop is None else loop
        if loop is None or element[loop] + self.tiling.lanes <= tile.extents[loop]:
            return None
        inside = tile.extents[loop] - element[loop]
        return constant(BOOL, *(lane < inside for lane in range(self.tiling.lanes)))

    def _lane_stride(self, view: View) -> int:
        return 0 if self.tiling.vector is None else view.strides[self.tiling.vector]

    def _position(self, node: Node, tile: Tile, element: Element) -> Value:
        view = node.value
        first, stride = _offset(view, element), self._lane_stride(view)
        offsets = [first + lane * stride for lane in range(self.tiling.lanes if stride else 1)]
        start = self.cast(self._at(view, tile, 0), node.dtype)
        return self.apply("add", start, constant(node.dtype, *offsets))

    def _access(
        self, node: Node, tile: Tile, element: Element, is_store: bool = False
    ) -> tuple[Value, int, Value | None]:
        """The address of a load or store, its number of lanes, and those that count."""
        view = node.value
        first, stride = _offset(view, element), self._lane_stride(view)
        lanes = self.tiling.lanes if self.tiling.vector in self.varies[node] else 1
        is_whole = self.tiling.overreads and not is_store and node in (self.kernel.factors or ())
        mask = self._mask(tile, element) if lanes > 1 and not is_whole else None
        extra = self._value(node.args[0], tile, element) if node.args else None
        adjacent = lanes == 1 or (stride == 1 and (extra is None or extra.lanes == 1))
        offsets = [first + lane * stride for lane in range(1 if adjacent else lanes)]
        if not extra:
            return self._at(view, tile, *offsets), lanes, mask
        start = self._at(view, tile, 0)
        address = self._moved(view, start, self.apply("add", constant(INT64, *offsets), extra))
        valid = self.apply("less_equal", constant(INT64, 0), extra)
        if adjacent:
            return self.or_spare(address, valid, is_store), lanes, mask
        return address, lanes, self.apply("bitwise_and", mask, valid) if mask else valid

    def _load_block(self, node: Node, tile: Tile, element: Element) -> None:
        """Load a square along the loop where its memory is adjacent, and transpose it in registers."""
        view, lanes, vector, across = node.value, self.tiling.lanes, self.tiling.vector, self.tiling.across
        assert vector is not None and across is not None
        corner = (*element[:across], 0, *element[across + 1 :])
        first, mask = _offset(view, corner), self._mask(tile, corner, across)
        rows = [self.widened(constant(node.dtype, 0), lanes)] * lanes
        for row in range(min(lanes, tile.extents[vector] - corner[vector])):
            address = self._at(view, tile, first + row * view.strides[vector])
            rows[row] = self.load(address, node.dtype, lanes, mask)
        for offset, column in enumerate(self.transposed(rows)):
            self.known[self._key(node, (*corner[:across], offset, *corner[across + 1 :]))] = column


def _identity(reduction: Node) -> float:
    if reduction.op == "sum":
        return 0
    return float("-inf") if reduction.dtype.kind == "f" else -(2**63)
