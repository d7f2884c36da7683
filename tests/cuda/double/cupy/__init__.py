"""A strict double of CuPy, for machines with no GPU. It refuses what CuPy refuses, and some of what CuPy
lets through to corrupt memory. Raw kernels are compiled by NVRTC, and then run on the host.
"""

from functools import cache, partial

import compiler_report
import numpy as np
from host_runner import HostKernel, KernelFault

from . import cuda
from ._array import computed, from_host, ndarray, real_names

__version__ = "double"


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    array = empty(shape, dtype, order)
    cuda.get_current_stream()._enqueue("a memset")
    array._values[...] = 0
    return array


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, order or "K", copy=bool(copy))
    return from_host(np.asarray(a, dtype, order))


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, ndarray) else np.asarray(a, order=order)


def copyto(dst, src, casting="same_kind", where=None):
    computed(np.copyto, dst, src, casting, True if where is None else where)


def get_array_module(*args):
    return __import__(__name__) if any(isinstance(x, ndarray) for x in args) else np


def get_default_memory_pool():
    return cuda.MemoryPool()


array = partial(asarray, copy=True)


def __getattr__(name):
    """The rest of NumPy's names, for tests that play a user."""
    if name not in real_names("numpy"):
        raise AttributeError(name)
    found = getattr(np, name)
    return partial(computed, found) if callable(found) and not isinstance(found, type) else found


class RawModule:
    def __init__(self, code=None, *, options=()):
        if not (isinstance(code, str) and isinstance(options, tuple)):
            raise TypeError("code must be a str, and options a tuple")
        self._code, self._options = code, options

    def get_function(self, name):
        return RawKernel(self._code, name, self._options)


@cache
def _compiled(code, name, options):
    compiler_report.check(code, options)
    return HostKernel(code, name)


class RawKernel:
    def __init__(self, code, name, options=()):
        self._kernel, self._device = _compiled(code, name, options), cuda.Device()

    def __call__(self, grid, block, args):
        if not all(isinstance(x, tuple) for x in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        (blocks,), (threads,), signature = grid, block, self._kernel.signature
        if not (0 < blocks < 2**31 and 0 < threads <= 1024) or self._device != cuda.Device():
            raise KernelFault(f"cannot launch {blocks} blocks of {threads} threads on this card")
        if len(args) != len(signature):
            raise KernelFault(f"{len(args)} arguments were given for {len(signature)} parameters")
        values = [self._value(x, *parameter) for x, parameter in zip(args, signature, strict=True)]
        cuda.get_current_stream()._launch(self._kernel.bound(blocks, threads, values))

    def _value(self, given, dtype, is_pointer):
        given = np.array(given)[()] if isinstance(given, int | float) else given  # 64 bits, as in CuPy
        if not isinstance(given, ndarray if is_pointer else np.generic) or given.dtype != dtype:
            raise KernelFault(f"{given!r} was passed for a {dtype}{' pointer' * is_pointer}")
        if is_pointer and not (given.flags.c_contiguous and given.device == self._device):
            raise KernelFault("an array is strided, or is on another card")
        return np.uint64(given.data.ptr) if is_pointer else given
