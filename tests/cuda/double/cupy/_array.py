"""An array in the runner's memory. NumPy does its arithmetic, but it never mixes with NumPy's arrays."""

import math
import operator
import re
from functools import cache
from importlib.metadata import distributions
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from . import cuda

_PRODUCTS = {"matmul", "dot", "vdot", "tensordot", "einsum", "inner"}
_VIEWS = {"reshape", "transpose", "view", "squeeze", "swapaxes", "moveaxis", "expand_dims", "broadcast_to"}
_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumsum", "dot", "fill"),
    *("flatten", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "reshape", "round", "squeeze"),
    *("std", "sum", "swapaxes", "take", "transpose", "var", "view"),
}


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype, shape = np.dtype(dtype), tuple(map(int, np.atleast_1d(shape)))
        if dtype.kind not in "biufc" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        if memptr is None:
            if strides is not None:
                raise ValueError("memptr is required if strides is given.")
            memptr = cuda.MemoryPointer(cuda._Memory(math.prod(shape) * dtype.itemsize, dtype.itemsize), 0)
        self._memory = memory = memptr.mem
        self._values = np.ndarray(shape, dtype, np.asarray(memory), memptr.ptr - memory.ptr, strides, order)

    shape, dtype, strides, size, ndim, itemsize, nbytes = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "dtype", "strides", "size", "ndim", "itemsize", "nbytes")
    )
    device = property(lambda self: self._memory.device)
    data = property(lambda self: cuda.MemoryPointer(self._memory, _address(self._values) - self._memory.ptr))
    T = property(lambda self: self.transpose())

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def _view(self, values):
        view = object.__new__(ndarray)
        view._memory, view._values = self._memory, values
        return view

    # To and from the host

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray):
            raise TypeError("Only numpy.ndarray can be set to cupy.ndarray")
        if arr.dtype != self.dtype:
            raise TypeError(f"{arr.dtype} array cannot be set to {self.dtype} array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        with self.device:
            (stream or cuda.get_current_stream())._enqueue("an upload")
        cuda.counts["uploads"] += 1
        self._values[...] = arr

    def get(self, stream=None, order="C", out=None, blocking=True):
        assert out is None and blocking, "the double does not model this"
        with self.device:
            stream = stream or cuda.get_current_stream()
            stream._enqueue("a download")
            stream.synchronize()
        cuda.counts["downloads"] += 1
        return self._values.copy(order)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __repr__(self):
        return repr(self._values)

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return from_host, (self.get(),)

    # On the device

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not any(part is ... for part in key):
            key += (...,)  # one element is a view too
        if all(part is None or part is ... or isinstance(part, int | np.integer | slice) for part in key):
            return self._view(self._values[key])
        return computed(operator.getitem, self, _indices(key))

    def __setitem__(self, key, value):
        computed(operator.setitem, self, _indices(key if isinstance(key, tuple) else (key,)), value)

    def __getattr__(self, name):
        if name not in _METHODS:
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        return lambda *args, **options: computed(getattr(np.ndarray, name), self, *args, **options)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if not all(isinstance(x, ndarray | np.ndarray) or np.isscalar(x) for x in inputs):
            return NotImplemented
        return computed(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, func, types, args, kwargs):
        if func.__name__ not in real_names(func.__module__):
            return NotImplemented
        return computed(func, *args, **kwargs)


@cache
def real_names(module):
    """What the installed CuPy has of one of NumPy's modules. It cannot be imported here, so it is read."""
    wheel = next(x for x in distributions() if x.name.startswith("cupy"))
    path = wheel.locate_file("/".join(["cupy", *module.split(".")[1:], "__init__.py"]))
    return set(re.findall(r"(?:import|as|def) (\w+)", path.read_text())) if path.exists() else set()


def _address(values):
    return values.__array_interface__["data"][0]


def _indices(key):
    """Indices are the one thing that CuPy takes from the host."""
    return tuple(from_host(np.asarray(x)) if isinstance(x, np.ndarray | list) else x for x in key)


def from_host(values):
    array = ndarray(values.shape, values.dtype, order="F" if np.isfortran(values) else "C")
    array.set(values)
    return array


def computed(function, *args, **options):
    """NumPy's function as CuPy's: device arrays in, device arrays out, scalars included."""
    given, name = [], function.__name__

    def unwrapped(x):
        if isinstance(x, np.ndarray):
            raise TypeError(f"Unsupported type {type(x)}")
        if isinstance(x, ndarray):
            given.append(x)
            return x._values
        return type(x)(map(unwrapped, x)) if type(x) in (tuple, list) else x

    def wrapped(x):
        if type(x) in (tuple, list):
            return type(x)(map(wrapped, x))
        if not isinstance(x, np.ndarray | np.generic):
            return x
        x = np.asarray(x)
        for array in given:
            if 0 <= _address(x) - array._memory.ptr < array._memory.size:
                return array if x is array._values else array._view(x)
        x = x.copy("K")
        result = ndarray(x.shape, x.dtype, ndarray(x.size, x.dtype).data, x.strides if x.size else None)
        result._values[...] = x
        return result

    args, options = unwrapped(args), {key: unwrapped(value) for key, value in options.items()}
    if name not in _VIEWS:
        if name not in ("copy", "copyto") and any(array.device != cuda.Device() for array in given):
            raise ValueError("The device where the array resides is different from the current device")
        cuda.get_current_stream()._enqueue("cuBLAS" if name in _PRODUCTS else name)
        cuda.counts["products" if name in _PRODUCTS else "kernels"] += 1
    with np.errstate(all="ignore"):
        return wrapped(function(*args, **options))
