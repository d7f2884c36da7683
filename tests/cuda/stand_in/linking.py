"""Puts the stand-in under CuPy.

CuPy reaches CUDA's runtime, its driver and cuBLAS through the tables of C functions that NVIDIA's Cython bindings
export. Each entry is pointed at an empty function, whose first instruction becomes a jump to `api.py`.
"""

import atexit
import ctypes
import mmap
import os
import sys
from functools import cache
from importlib import import_module

from build_cache import FOLDER

from . import api, cards
from .runner import built

BINDINGS = ("cuda.bindings.cyruntime", "cuda.bindings.cydriver", "nvmath.bindings.cycublas")
RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret
_redirected = []


@cache
def install():
    """From here on, this process has the stand-in's cards. It must not have loaded a driver or CuPy before."""
    assert "cupy" not in sys.modules
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="", CUPY_CACHE_DIR=str(FOLDER / "cupy"))
    entries = {name: x for module in BINDINGS for name, x in import_module(module).__pyx_capi__.items()}
    library = _library("libcuda.so.1", sorted({*entries, *api.FUNCTIONS}))
    for soname in ("libcublas.so.13", "libcublasLt.so.13"):  # CuPy makes sure that they can be loaded
        _library(soname, [])
    for name, capsule in entries.items():
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), library[name])
    atexit.register(_retire)

    import cupy

    cards.watch_arrays(cupy)


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _library(soname, names):
    source = "".join(f'void {name}(void) {{ __asm__(".skip 16"); }}\n' for name in names)
    flags = ["-xc", f"-Wl,-soname,{soname},--default-symver"]
    library = ctypes.CDLL(built(lambda: source, flags))
    for name in names:
        _redirect(_address(library[name]), name)
    return library


def _redirect(address, name):
    if name not in api.FUNCTIONS:
        api.unknown(name)
    page, everything = address - address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    target = _address(api.FUNCTIONS[name]).to_bytes(8, "little")
    jump = b"\x49\xbb" + target + b"\x41\xff\xe3"  # mov r11, target; jmp r11
    size = ctypes.c_size_t(address + len(jump) - page)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), size, everything) == 0
    ctypes.memmove(address, jump, len(jump))
    _redirected.append(address)


def _retire():
    """CuPy frees things while Python shuts down, when calls into Python are no longer safe."""
    for address in _redirected:
        ctypes.memmove(address, RETURN_ZERO, len(RETURN_ZERO))
