"""Two imitated cards under the real CuPy, for Linux on x86-64 with no GPU.

| File | Job |
|---|---|
| `linking.py` | Sends CuPy's calls to CUDA's runtime, its driver and cuBLAS to `api.py` |
| `api.py` | Those functions |
| `cards.py` | Memory, and streams that run their work as late as CUDA's ordering allows |
| `ptx.py`, `ptx.h` | Turn the PTX that NVRTC made into C |
| `runner.cpp`, `runner.py` | Build that and run it, checking every access |
"""
