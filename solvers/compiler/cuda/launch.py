"""From jobs to one launch. CuPy checks no argument of a raw kernel, so all are checked here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from textwrap import indent
from typing import Any

import numpy as np

from ..backend import Backend, is_on_gpu
from ..view import View
from .source import C_TYPES, Function, Job

MOST_PARAMETERS = 4096 // 8  # a kernel's parameters may fill 4 kB

_PRELUDE = files(__package__).joinpath("prelude.cuh").read_text("utf-8")


class Card(Backend):
    """What a launch needs of its back end."""

    index: int

    def kernel(self, source: str, name: str) -> Any:
        """The function of this name in that CUDA source, compiled and loaded."""
        raise NotImplementedError


class Launch:
    """One job passes its arguments directly. Several put theirs in a table, in which each block looks."""

    def __init__(self, backend: Card, jobs: Sequence[Job]) -> None:
        self.jobs, function = jobs, jobs[0].function
        # A graph or a table holds bare addresses: these arrays are what keeps the memory there.
        self._arrays = [[_on_device(backend, x) for x in job.arguments] for job in jobs]
        for arguments in self._arrays:
            check_arguments(function, arguments, backend.index)
        is_tabled = len(jobs) > 1 or len(function.parameters) > MOST_PARAMETERS
        self._arguments = tuple(map(backend.upload, self._tables()) if is_tabled else self._arrays[0])
        self._sizes = (sum(job.blocks for job in jobs),), (function.threads,)
        self.source = _source(function, is_tabled)
        self._kernel = backend.kernel(self.source, f"nettk_{function.kind}")

    def __call__(self) -> None:
        self._kernel(*self._sizes, self._arguments)

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of each job's `struct Job`, and the job to which each block belongs."""
        fields = [(x.name, np.uint64 if x.is_pointer else x.dtype) for x in self.jobs[0].function.parameters]
        blocks = [job.blocks for job in self.jobs]
        rows = [
            (sum(blocks[:number]), *(x.data.ptr if is_on_gpu(x) else x for x in arguments))
            for number, arguments in enumerate(self._arrays)
        ]
        table = np.array(rows, np.dtype([("first_block", np.int64), *fields], align=True))
        return table.view(np.uint8), np.repeat(np.arange(len(blocks), dtype=np.int32), blocks)


def _on_device(backend: Backend, argument: Any) -> Any:
    if isinstance(argument, View):
        onwards = argument.span[1] - argument.offset + 1
        return backend.window(View.strided(argument.buffer, [onwards], [1], argument.offset))
    return backend.upload(argument) if isinstance(argument, np.ndarray) else argument


def check_arguments(function: Function, arguments: Sequence[Any], device: int) -> None:
    where = f"the {function.kind} kernel"
    if len(arguments) != len(function.parameters):
        raise TypeError(f"{where} takes {len(function.parameters)} arguments, not {len(arguments)}")
    for parameter, given in zip(function.parameters, arguments, strict=True):
        is_right_kind = is_on_gpu(given) if parameter.is_pointer else isinstance(given, np.generic)
        if not is_right_kind or given.dtype != parameter.dtype:
            found = (
                f"{type(given).__module__}.{type(given).__name__} of {getattr(given, 'dtype', 'no dtype')}"
            )
            raise TypeError(f"{where} takes `{parameter.declaration(restrict=False)}`, not a {found}")
        if parameter.is_pointer and not given.flags.c_contiguous:
            raise ValueError(
                f"{where} needs {parameter.name} to be contiguous; its strides are {given.strides}"
            )
        if parameter.is_pointer and given.device.id != device:
            raise ValueError(
                f"{where} runs on cuda:{device}, but was given an array on cuda:{given.device.id}; "
                "keep all the arrays of one step on one card"
            )


@cache
def _source(function: Function, is_tabled: bool) -> str:
    parameters = function.parameters
    declarations = ", ".join(x.declaration() for x in parameters)
    entry = f'extern "C" __global__ void __launch_bounds__(THREADS) nettk_{function.kind}'
    if is_tabled:
        fields = "".join(f"  {x.declaration(restrict=False)};\n" for x in parameters)
        entry = f"struct Job {{\n  long long first_block;\n{fields}}};\n\n{entry}"
        entry += f"""(const Job* __restrict__ jobs, const int* __restrict__ owners) {{
  const Job& job = jobs[owners[blockIdx.x]];
  work(blockIdx.x - job.first_block, threadIdx.x, {", ".join(f"job.{x.name}" for x in parameters)});
}}"""
    else:
        entry += f"""({declarations}) {{
  work(blockIdx.x, threadIdx.x, {", ".join(x.name for x in parameters)});
}}"""
    return f"""{_PRELUDE}
using Index = {C_TYPES[function.index_type]};
constexpr int THREADS = {function.threads};

static __device__ __forceinline__ void work(const Index block, const int thread, {declarations}) {{
{indent(function.body, "  ")}
}}

{entry}
"""
