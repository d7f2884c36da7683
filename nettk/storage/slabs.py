"""Move arrays of any strides to and from C order, a few megabytes at a time."""

from collections.abc import Iterator

import numpy as np

SLAB_BYTES = 2**22
TILE_ELEMENTS = 2**15


def slabs(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views of at most `SLAB_BYTES` that cover the array in C order."""
    if array.nbytes <= SLAB_BYTES:
        yield array
    elif rows := SLAB_BYTES // array[0].nbytes:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from slabs(row)


def is_packed(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the array's memory is already what a file of that type holds."""
    return array.flags.c_contiguous and array.dtype == dtype


def bytes_of(packed: np.ndarray) -> memoryview:
    return packed.reshape(-1).view(np.uint8).data


def copy_in_tiles(target: np.ndarray, source: np.ndarray) -> None:
    """Halve the longest axis until both sides fit the cache: NumPy's own transposing copy misses it."""
    if source.size <= TILE_ELEMENTS:
        target[...] = source
        return
    axis = source.shape.index(max(source.shape))
    middle = source.shape[axis] // 2
    for half in slice(middle), slice(middle, None):
        index = (slice(None),) * axis + (half,)
        copy_in_tiles(target[index], source[index])
