"""A solver's memory of one parameter, and the types in which it may be kept."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from .compiler import Array, Tensor, scramble
from .compiler.backend import to_host

BFLOAT16 = np.dtype(np.uint16)  # NumPy lacks the type, so we hold the upper halves of float32s
STORAGE = {"bfloat16": BFLOAT16, "float32": np.dtype(np.float32), "float64": np.dtype(np.float64)}

Buffers = dict[str, Array]


class _StorageName:
    """Takes a type or its name, and gives the name."""

    def __call__(self, value: Any) -> str:
        if (name := getattr(value, "__name__", str(value))) not in STORAGE:
            raise ValueError(
                f"{self} (other types lack the range: "
                "float16 rounds the square of a gradient of 1e-4 to zero, and that of 300 to infinity)"
            )
        return name

    def __repr__(self) -> str:
        return '"bfloat16", "float32" or "float64"'


StorageName = Annotated[str | np.dtype | type, _StorageName()]
StateDtype = StorageName | Mapping[str, StorageName] | None


def widened(buffer: Any) -> Any:
    """The numbers in a buffer, whether an array or a tensor."""
    return (buffer.astype(np.uint32) << 16).view(np.float32) if buffer.dtype == BFLOAT16 else buffer


def narrowed(values: Any, dtype: np.dtype, noise: Any = 0x8000) -> Any:
    if dtype != BFLOAT16:
        return values
    bits = values.astype(np.float32).view(np.uint32)
    # Noise would carry a GPU's NaN, 0x7FFFFFFF, over into -0.
    return (np.where(values == values, bits + noise, bits) >> 16).astype(BFLOAT16)


def rounding_noise(buffer: Tensor, step: Tensor, salt: int) -> Tensor:
    """Makes rounding to bfloat16 unbiased. To nearest, an average with a decay of 0.999 would never move."""
    return scramble(salt, step, buffer.plan.positions(buffer.shape, np.uint32, like=buffer)) & 0xFFFF


def shown(buffer: Array) -> Array:
    """The buffer itself, or for bfloat16 a read-only float32 copy on the host."""
    if buffer.dtype != BFLOAT16:
        return buffer
    values = np.asarray(widened(to_host(buffer)))
    values.flags.writeable = False
    return values


def checked_buffers(where: str, given: Any, names: list[str] | None) -> Buffers:
    """Host copies of the step and of exactly the named buffers, or with no names of all that are given."""
    if names is None:
        names = [name for name in given if name != "step"] if isinstance(given, Mapping) else []
    names = [*names, "step"]
    if not isinstance(given, Mapping) or set(given) != set(names):
        found = sorted(given) if isinstance(given, Mapping) else type(given).__name__
        raise ValueError(f"{where} must hold the buffers {names}, not {found}")
    buffers = {name: np.array(to_host(given[name])) for name in names}
    for name, array in buffers.items():
        if array.dtype.kind not in "iuf":
            raise TypeError(f"{where}: {name!r} must be real numbers, not {array.dtype}")
        buffers[name] = array if array.dtype.kind == "f" else array.astype(np.float64)
    step = buffers["step"]
    if step.shape or not (0 <= step < 2**63 and step == int(step)):
        raise ValueError(f"{where}: 'step' must be one whole number, 0 or more, not {step!r:.80}")
    return buffers | {"step": to_host(given["step"]).astype(np.int64)}
