"""What the NVIDIA driver says, asked directly: importing CuPy takes most of a second."""

import ctypes
import os
import sys

_NO_DEVICE, _STUB_LIBRARY = 100, 34  # of CUresult
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def probe() -> tuple[bool, str | None]:
    """Whether there is any sign of a GPU, and what is wrong with its driver, if anything."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return os.path.exists("/dev/nvidiactl"), f"no NVIDIA driver was found ({_LIBRARY}); install one"
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        return False, "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if status == _STUB_LIBRARY:
        return False, f"{_LIBRARY} is only the toolkit's stub; install an NVIDIA driver"
    if status:
        return True, f"the NVIDIA driver did not start (CUDA error {status}); check nvidia-smi"
    return True, None
