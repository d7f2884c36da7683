"""Builds a module's PTX for the host, and runs its kernels under the checker of runner.cpp."""

import ctypes
import subprocess
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

from build_cache import cached

from . import ptx

HERE = Path(__file__).parent
KERNEL_FLAGS = [
    *("-xc", "-O0", "-w", "-nostdlib", "-fno-plt", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-ffp-contract=off", *(["-mfma"] if " fma " in Path("/proc/cpuinfo").read_text() else [])),
]


def built(write_source, flags, libraries=(), depends_on=None):
    """The path of a shared library. Its source is written only if it has not been built before."""

    def make(path):
        command = ["gcc", "-pipe", "-shared", "-fPIC", *flags, "-", "-xnone", *libraries, "-o", path]
        done = subprocess.run(command, input=write_source(), text=True, capture_output=True)
        assert done.returncode == 0, done.stderr

    return str(cached(make, ".so", depends_on or write_source(), flags, libraries))


@cache
def checker():
    flags = ["-xc++", "-std=c++17", "-O2", "-fno-exceptions", "-fno-semantic-interposition"]
    flags += ["-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both forbid jumps between stacks
    library = ctypes.PyDLL(built((HERE / "runner.cpp").read_text, flags, ["-Wl,--no-as-needed", "-lm"]))
    library.first_address.argtypes, library.first_address.restype = [c_int], c_void_p
    library.set_usable.argtypes = [c_void_p, c_size_t, c_ssize_t]
    library.release.argtypes = [c_void_p, c_size_t]
    library.run_grid.argtypes, library.run_grid.restype = [c_void_p] * 4, c_char_p
    return library


@cache
def _translator():
    return (HERE / "ptx.h").read_text(), (HERE / "ptx.py").read_text()


@cache
def _library(text):
    header = _translator()[0]
    return ctypes.PyDLL(
        built(lambda: header + ptx.translated(text), KERNEL_FLAGS, [checker()._name], (text, _translator()))
    )


def bound(text, name, sizes, card, values):
    """A launch as a function that returns what went wrong, if anything.

    `sizes` are the grid's, the block's and the bytes of dynamic shared memory. `values` are the arguments' bytes.
    CuPy's own kernels are not checked for races, since some allow them, as in a scatter.
    """
    slots = [-(-len(value) // 16) * 16 for value in values]
    packed = ctypes.create_string_buffer(b"".join(map(bytes.ljust, values, slots)))
    addresses = (c_void_p * len(values))(
        *(ctypes.addressof(packed) + sum(slots[:k]) for k in range(len(slots)))
    )
    addresses.keeps = packed
    launch = (c_uint * 9)(*sizes, card, name.startswith("nettk"))

    def run():
        library = _library(text)
        fault = checker().run_grid(library[name], library.module, launch, addresses)
        return fault and f"{name}: {fault.decode()}"

    return run
