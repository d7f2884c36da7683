"""What NVIDIA's own compiler makes of a kernel. It needs no GPU."""

import ctypes
import json
import re
from functools import cache

from build_cache import cached

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")
CUPY_FLAGS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")


@cache
def nvrtc():
    from cuda.pathfinder import load_nvidia_dynamic_lib  # how CuPy finds it

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _text(program, what):
    size = ctypes.c_size_t()
    getattr(nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc(), f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def _without_cache():
    """Beside a driver, NVRTC 12.9 and later may answer from its cache, and ptxas then reports nothing."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return ["--no-cache"] if (major.value, minor.value) >= (12, 9) else []


def _compile(source, flags):
    program = ctypes.c_void_p()
    nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc().nvrtcCompileProgram(program, len(flags), encoded)
        log = _text(program, "ProgramLog")
        assert status == 0, f"NVRTC refused this kernel with {flags}:\n{log}\n{source}"
        return {
            "registers": int(re.search(r"Used (\d+) registers", log)[1]),
            "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
            "stack": int(re.search(r"(\d+) bytes stack frame", log)[1]),
            "float64": len(re.findall(r"^\s*[a-z][\w.]*\.f64\b", _text(program, "PTX"), re.MULTILINE)),
        }
    finally:
        nvrtc().nvrtcDestroyProgram(ctypes.byref(program))


def report(source, options, architecture):
    """A kernel's registers, bytes spilled, bytes of stack and float64 instructions."""
    flags = [*options, *CUPY_FLAGS, f"-arch={architecture}", "--ptxas-options=-v"]

    def make(path):
        path.write_text(json.dumps(_compile(source, flags + _without_cache())))

    return json.loads(cached(make, ".json", source, flags, nvrtc()._name).read_text())


@cache
def check(source, options, architecture=ARCHITECTURES[-1]):
    found, where = report(source, options, architecture), f"on {architecture}:\n{source}"
    # The library's sine and cosine reduce huge arguments in float64, in a table on the stack.
    has_sine = re.search(r"\b(sin|cos)f?\(", source)
    assert not found["spilled"], f"{found['spilled']} bytes of registers spill {where}"
    assert has_sine or not found["stack"], f"an array is not in registers {where}"
    assert has_sine or "double" in source or not found["float64"], f"stray float64 {where}"
