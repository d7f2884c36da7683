"""From a device's name, or an array, to its back end. Each is imported only when asked for."""

import os
import re
from functools import cache

from .backend import Array, Backend, is_on_gpu


def backend_for(device: str) -> Backend:
    """With nothing known of the work, a choice that is left open falls on the CPU."""
    name = _resolved(device)
    return _backend({"auto": "cpu", "cuda": "cuda:0"}.get(name, name))


def is_left_open(device: str) -> bool:
    """Whether neither the caller nor NETTK_DEVICE names a device."""
    return _resolved(device) == "auto"


def _resolved(device: str) -> str:
    if not isinstance(device, str):
        raise TypeError(f'device must be a name such as "cpu" or "cuda", not {device!r}')
    where = "device"
    if device == "auto":
        device, where = os.environ.get("NETTK_DEVICE") or "auto", "NETTK_DEVICE"
    if not re.fullmatch(r"auto|cpu|numpy|cuda(:[0-9]+)?", device):
        raise ValueError(f'{where} is {device!r}; use "auto", "cpu", "cuda", "cuda:N" or "numpy"')
    return device


def backend_of(array: Array) -> Backend:
    if is_on_gpu(array):
        return _backend(f"cuda:{array.device.id}")
    return _backend("numpy" if os.environ.get("NETTK_DEVICE") == "numpy" else "cpu")


@cache
def _backend(device: str) -> Backend:
    if device == "numpy":
        from .reference import Reference

        return Reference()
    if device == "cpu":
        from .cpu import Cpu

        return Cpu()
    from . import cuda

    return cuda.card(int(device.removeprefix("cuda:")))
