"""Puts the stand-in under CuPy.

The driver and cuBLAS are shared libraries, so empty ones of those names are loaded first. The runtime is linked
into one of CuPy's own modules. In all three, each function's first instruction becomes a jump to `api.py`.
"""

import atexit
import ctypes
import mmap
import os
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from build_cache import FOLDER, cached

from . import api, cards
from .runner import built

RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret
_redirected = []


@cache
def install():
    """From here on, this process has the stand-in's cards. It must not have loaded a driver or CuPy before."""
    assert "cupy" not in sys.modules
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="", CUPY_CACHE_DIR=str(FOLDER / "cupy"))
    folder = Path(find_spec("cupy_backends").origin).parent / "cuda"
    (runtime,), (blas,) = folder.glob("api/runtime.*.so"), folder.glob("libs/cublas.*.so")
    _library("libcuda.so.1", [name for name in api.FUNCTIONS if re.match("cu[A-Z]", name)])
    _library("libcublas.so.13", re.findall(r" U (cublas\w+)", _symbols(blas)))
    _library("libcublasLt.so.13", [])

    symbols = _symbols(runtime)
    offset, anchor = re.search(r"(\w+) T (PyInit_\w+)", symbols).groups()
    start = _address(ctypes.CDLL(str(runtime))[anchor]) - int(offset, 16)
    for offset, name in re.findall(r"(\w+) t (cuda[A-Z]\w+)$", symbols, re.MULTILINE):
        _redirect(start + int(offset, 16), name)
    atexit.register(_retire)

    import cupy

    cards.watch_arrays(cupy)


def _symbols(path):
    def make(listing):
        listing.write_bytes(subprocess.run(["nm", path], capture_output=True, check=True).stdout)

    return cached(make, ".txt", str(path), path.stat().st_size).read_text()


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _library(soname, names):
    source = "".join(f'void {name}(void) {{ __asm__(".skip 16"); }}\n' for name in names)
    flags = ["-xc", f"-Wl,-soname,{soname},--default-symver"]
    library = ctypes.CDLL(built(lambda: source, flags))
    for name in names:
        _redirect(_address(library[name]), name)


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
