"""The processor that kernels are fitted to."""

from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class Host(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def masks_stores(self) -> bool:
        """Whether a masked store is quick. AMD's AVX2 one is slower than two or three narrow ones."""
        return self.has("avx512f")

    @property
    def lanes(self) -> int:
        """The float32s in a vector register."""
        return _vectors(self)[0]

    @property
    def registers(self) -> int:
        return _vectors(self)[1]


@cache
def _vectors(host: Host) -> tuple[int, int]:
    if host.has("avx512f"):
        return 16, 32
    return 8 if host.has("avx") else 4, 16 if host.is_x86 else 32


@cache
def this_host() -> Host:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every system
        features = ""
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
