"""Matrix products and convolutions: a tiled kernel of our own, or cuBLAS for large plain ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from math import prod
from string import Template
from typing import NamedTuple

import numpy as np

from ..kernel import Call, Kernel, load
from ..view import Buffer, View, ceil_divide
from .loops import loop_jobs, second_stage
from .schedule import TAIL_TRIPS
from .source import C_TYPES, THREADS, Job, Writer

LARGE = 2**28  # multiplications from which cuBLAS is worth leaving the graph for
THINNEST = 4  # with fewer rows or columns there is too little to reuse, and a plain reduction does better
DEPTH = 16
TRIP = 400  # clock cycles that a trip to memory takes
MULTIPROCESSORS = 128  # fixed rather than asked, so that the order of a sum depends on shapes alone

_TEMPLATE = Template(files(__package__).joinpath("product.cu").read_text("utf-8"))


class Tile(NamedTuple):
    """The part of a product that one block computes, and the part of that which is one thread's own."""

    rows: int
    columns: int
    own_rows: int
    own_columns: int


TILES = [
    Tile(16, 16, 1, 1),
    Tile(32, 32, 2, 2),
    Tile(64, 64, 4, 4),
    Tile(128, 64, 8, 4),
    Tile(128, 32, 4, 4),
    Tile(32, 128, 4, 4),
    Tile(128, 16, 4, 2),
    Tile(16, 128, 2, 4),
    Tile(128, 8, 2, 2),
    Tile(8, 128, 2, 2),
    Tile(32, 8, 1, 1),
    Tile(8, 32, 1, 1),
]


def product_jobs(kernel: Kernel, library: Callable[[], Callable[..., None] | None]) -> list[Job | Call]:
    """`kernel` is flattened and has factors. `library()` gives cuBLAS's `matmul(a, b, out)`, if that may be used."""
    product = _Product(kernel)
    if min(product.rows, product.columns) < THINNEST or kernel.reductions[0].dtype.kind != "f":
        return [*loop_jobs(kernel)]
    if prod(kernel.shape) >= LARGE and product.is_plain and (matmul := library()):
        return product.by_library(matmul)
    tile, parts = product.quickest()
    if parts == 1:
        return [product.tiled(tile, 1)]
    first, second = kernel.in_two_stages(parts, kernel.late[0].target.value)
    return [_Product(first).tiled(tile, parts), second_stage(second)]


class _Product(Writer):
    """result[batch, row, column] sums a[batch, row, depth] * b[batch, depth, column]; each is some loops."""

    def __init__(self, kernel: Kernel) -> None:
        assert kernel.factors
        a, b = (factor.value for factor in kernel.factors)
        result = kernel.late[0].target.value
        own = [loop for loop in _by_stride(result, kernel.kept) if a.varies(loop) != b.varies(loop)]
        if own and a.varies(own[-1]):  # columns are to be neighbours in the result
            a, b = b, a
        self.a, self.b = a, b
        self.row_loops = _by_stride(a, [loop for loop in own if a.varies(loop)])
        self.column_loops = [loop for loop in own if b.varies(loop)]
        self.depth_loops = _by_stride(max(a, b, key=lambda view: view.count), sorted(kernel.reduced))
        self.batch_loops = [loop for loop in kernel.kept if loop not in own]
        self.batches, self.rows, self.columns, self.depth = (
            prod(kernel.shape[loop] for loop in loops)
            for loops in (self.batch_loops, self.row_loops, self.column_loops, self.depth_loops)
        )
        self.results = self.batches * self.rows * self.columns
        super().__init__(kernel, max(self.results, 2 * self.depth))

    # cuBLAS

    @property
    def is_plain(self) -> bool:
        """Two matrices that cuBLAS can read where they lie."""
        if len(self.kernel.shape) != 3:
            return False
        return all(x.strides in ((x.shape[1], 1), (1, x.shape[0])) for x in self._matrices())

    def _matrices(self) -> tuple[View, View]:
        return (
            self.a.transposed(self.row_loops + self.depth_loops),
            self.b.transposed(self.depth_loops + self.column_loops),
        )

    def by_library(self, matmul: Callable[..., None]) -> list[Job | Call]:
        """The library fills scratch memory, so the guard and the epilogue are left to a map."""
        (total,), shape = self.kernel.reductions, (self.rows, self.columns)
        out = View.row_major(Buffer(total.dtype, self.results), shape)
        rest = replace(self.kernel, reduced=frozenset(), shape=shape).rewritten(
            lambda view: view.transposed(self.row_loops + self.column_loops), {total: load(out)}
        )
        return [Call(matmul, self._matrices(), (out,)), *loop_jobs(rest.flattened())]

    # Our own kernel

    def quickest(self) -> tuple[Tile, int]:
        """The tile and the number of parts of the depth, by a rough count of clock cycles."""
        slices = ceil_divide(self.depth, DEPTH)

        def cycles(choice: tuple[Tile, int]) -> float:
            tile, parts = choice
            blocks = self.batches * prod(self._tile_counts(tile)) * parts
            work = 32 * tile.own_rows * tile.own_columns + 3 * (tile.rows + tile.columns)
            one_slice = max(ceil_divide(blocks, MULTIPROCESSORS) * work, TRIP)
            second_stage = (TAIL_TRIPS + 2) * TRIP + parts * self.results / 256 if parts > 1 else 0
            return (ceil_divide(slices, parts) + 2) * one_slice + second_stage

        shares = {ceil_divide(slices, 2**power) for power in range(10)}
        splits = sorted(ceil_divide(slices, share) for share in shares)  # none of these leaves a part empty
        return min(((tile, parts) for tile in TILES for parts in splits), key=cycles)

    def _tile_counts(self, tile: Tile) -> tuple[int, int]:
        return ceil_divide(self.rows, tile.rows), ceil_divide(self.columns, tile.columns)

    def tiled(self, tile: Tile, parts: int) -> Job:
        (total,), (row_tiles, column_tiles) = self.kernel.reductions, self._tile_counts(tile)
        walks = [self.a.strides, self.b.strides]  # a line of each table for each

        def place(view: View) -> str:
            if view.strides not in walks[2:]:
                walks.append(view.strides)
            line = walks.index(view.strides, 2)
            return f"row_at[{line} * all_rows + batch_row + row] + column_at[{line} * columns + column]"

        body = _TEMPLATE.substitute(
            tile._asdict(),
            depth=DEPTH,
            real=C_TYPES[total.dtype],
            fma="fmaf" if total.dtype.itemsize == 4 else "fma",
            a=self.pointer(self.a),
            b=self.pointer(self.b),
            sum=self.name(total),
            epilogue="\n      ".join(self.late_stores(place)),
        )
        self.table("row_at", self._places(walks, self.batch_loops + self.row_loops))
        self.table("column_at", self._places(walks, self.column_loops))
        self.table("depth_at", self._places(walks[:2], self.depth_loops))
        self.numbers(rows=self.rows, columns=self.columns, depth=self.depth, results=self.results)
        self.numbers(all_rows=self.batches * self.rows, row_tiles=row_tiles, column_tiles=column_tiles)
        self.numbers(parts=parts, share=ceil_divide(self.depth, DEPTH * parts) * DEPTH)
        self.number("a_runs_deep", self._runs_deep(self.a, self.row_loops), bool)
        self.number("b_runs_deep", self._runs_deep(self.b, self.column_loops), bool)
        blocks = self.batches * row_tiles * column_tiles * parts
        shared_bytes = DEPTH * (tile.rows + tile.columns + 8) * total.dtype.itemsize
        trips = ceil_divide(self.depth, DEPTH * parts) + 2
        return self.job("product", [*self.guard(), body.rstrip()], THREADS, blocks, trips, shared_bytes)

    def _places(self, walks: Sequence[Sequence[int]], loops: Sequence[int]) -> np.ndarray:
        indices = np.indices([self.kernel.shape[loop] for loop in loops]).reshape(len(loops), -1)
        return np.array(walks)[:, loops] @ indices

    def _runs_deep(self, factor: View, own_loops: Sequence[int]) -> bool:
        return abs(factor.strides[self.depth_loops[-1]]) < abs(factor.strides[own_loops[-1]])


def _by_stride(view: View, loops: Sequence[int]) -> list[int]:
    return sorted(loops, key=lambda loop: -abs(view.strides[loop]))
