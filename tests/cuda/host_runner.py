"""Builds CUDA C with g++ and runs it under the race and bounds checker of runner.cpp."""

import ctypes
import platform
import re
import subprocess
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
from build_cache import cached

HERE = Path(__file__).parent
CPU_INFO = Path("/proc/cpuinfo")
HAS_FMA = platform.machine() == "x86_64" and CPU_INFO.exists() and " fma " in CPU_INFO.read_text()
KERNEL_FLAGS = [
    *("-O1", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", *["-mfma"] * HAS_FMA),
    *("-fsanitize=thread,bounds", "-fno-sanitize-recover=bounds"),
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",  # leaves out the sanitizers' own libraries
    "-fno-plt",
]
DTYPES = {
    "bool": "?",
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
    "float": "f4",
    "double": "f8",
}


class KernelFault(AssertionError):
    """What would be undefined behaviour on a GPU. No handler in the product may catch it."""


def _build(source, flags, libraries=()):
    def make(path):
        command = ["g++", "-std=c++17", "-pipe", "-shared", "-fPIC", *flags, "-xc++", "-", "-xnone"]
        done = subprocess.run(
            [*command, *libraries, "-o", path], input=source, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr

    return str(cached(make, ".so", source, flags, libraries, platform.machine()))


@cache
def runtime():
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both forbid jumps between stacks
    # PyDLL keeps the GIL, which is the runner's only lock.
    library = ctypes.PyDLL(_build((HERE / "runner.cpp").read_text(), flags, ["-Wl,--no-as-needed", "-lm"]))
    library.host_allocate.argtypes, library.host_allocate.restype = [c_size_t, c_int], c_void_p
    library.host_free.argtypes = [c_void_p]
    library.host_launch.argtypes = [c_void_p, c_void_p, c_bool, c_uint, c_uint, c_void_p]
    library.host_launch.restype = c_char_p
    return library


class HostKernel:
    """`signature` has (dtype, is a pointer) for each parameter. A struct counts as its bytes."""

    def __init__(self, source, name):
        self.name, self._has_barriers = name, "__syncthreads" in source
        declared = re.search(rf"\b{name}\((.*?)\)", source, re.DOTALL)[1]
        types = [re.sub(r"const |__restrict__|\w+$", "", x).strip() for x in declared.split(",") if x]
        self.signature = [(np.dtype(DTYPES.get(x.rstrip("*"), "u1")), x.endswith("*")) for x in types]
        arguments = ", ".join(f"*({x}*)values[{place}]" for place, x in enumerate(types))
        whole = f"""{(HERE / "device.h").read_text()}
#line 1 "{name}"
{source}
extern "C" __attribute__((no_sanitize_thread)) void entry(void** values) {{ {name}({arguments}); }}
char* shared[] = {{__start_block_memory, __stop_block_memory}};
"""
        library = ctypes.PyDLL(_build(whole, KERNEL_FLAGS, [runtime()._name]))
        self._entry, self._shared = library.entry, library.shared

    def bound(self, blocks, threads, values):
        """The launch as a function. Like a real one it copies the values, which are NumPy scalars."""
        packed = ctypes.create_string_buffer(b"".join(x.tobytes().ljust(8, b"\0") for x in values))
        addresses = (c_void_p * len(values))(*(ctypes.addressof(packed) + 8 * k for k in range(len(values))))
        addresses.keeps = packed

        def run():
            launch = runtime().host_launch
            if fault := launch(self._entry, self._shared, self._has_barriers, blocks, threads, addresses):
                raise KernelFault(f"{self.name}: {fault.decode()}")

        return run
