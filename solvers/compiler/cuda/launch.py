"""From jobs to one launch. CuPy checks no argument of a raw kernel, so all are checked here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend import Backend, is_on_gpu
from ..view import View
from .entry import Part, entry_name, source_of
from .schedule import Bundle, Group, blocks_of
from .source import Function

FEW = 256  # blocks that a card runs at once, however many registers they take
MOST_PARAMETERS = 440  # passed directly. With those that find the jobs, they must fit in 4 kB


class Card(Backend):
    """What a launch needs of its back end."""

    index: int

    def kernel(self, source: str, name: str) -> Any:
        """The function of this name in that CUDA source, compiled and loaded."""
        raise NotImplementedError


class Launch:
    """A job that is alone in its group passes its arguments directly. Several put theirs in a table.

    `tables` holds what has been uploaded, by the id of the host's array, for the other turns of a loop.
    """

    def __init__(self, backend: Card, bundle: Bundle, tables: dict[int, Any]) -> None:
        self.bundle, self._backend, self._tables = bundle, backend, tables
        self._arrays: list[Any] = []  # graphs and tables hold bare addresses; these keep the memory there
        groups, parts, arguments = bundle.head + bundle.tail, [], list[Any]()
        for group in groups:
            function = _as_shared(group, groups) if bundle.tail else group[0].function
            is_tabled = len(group) > 1 or len(arguments) + len(function.parameters) > MOST_PARAMETERS
            rows = [self._checked(function, job.arguments) for job in group]
            arguments.append(np.uint32(sum(job.blocks for job in group)))
            arguments += map(backend.upload, _table(group, rows)) if is_tabled else rows[0]
            parts.append(Part(function, is_tabled))
        if bundle.tail:
            arguments.append(backend.zeros((), np.uint32))  # counts the blocks that have finished
        threads = max(part.function.threads for part in parts)
        blocks = sum(blocks_of(group, threads) for group in bundle.head)
        self._sizes, self._arguments = ((blocks,), (threads,)), tuple(arguments)
        has_scalars = any(part.function.threads == 1 for part in parts)  # whose float64 needs many registers
        has_loop = any(part.function.kind == "recurrence" for part in parts)  # as do its unrolled sums
        is_roomy = has_loop or (len(parts) > 1 and (blocks <= FEW or has_scalars))
        self.source = source_of(tuple(parts), len(bundle.head), is_roomy)
        self._kernel = backend.kernel(self.source, entry_name(parts))

    def __call__(self) -> None:
        self._kernel(*self._sizes, self._arguments)

    def _checked(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        self._arrays.append(found := list(map(self._on_device, arguments)))
        check_arguments(function, found, self._backend.index)
        return found

    def _on_device(self, argument: Any) -> Any:
        if isinstance(argument, View):
            onwards = argument.span[1] - argument.offset + 1
            return self._backend.window(View.strided(argument.buffer, [onwards], [1], argument.offset))
        if isinstance(argument, np.ndarray) and id(argument) not in self._tables:
            self._tables[id(argument)] = self._backend.upload(argument)
        return self._tables[id(argument)] if isinstance(argument, np.ndarray) else argument


def _as_shared(group: Group, groups: Sequence[Group]) -> Function:
    """The group's function, less its promise of sole use for memory that it shares with another in the launch."""
    others = [job.kernel for other in groups if other is not group for job in other]
    written = {x.value.buffer.whole for kernel in others for x in kernel.writes}
    touched = written | {x.value.buffer.whole for kernel in others for x in kernel.reads}
    function, parameters = group[0].function, []
    for parameter, *given in zip(function.parameters, *(job.arguments for job in group), strict=True):
        buffers = {x.buffer.whole for x in given if isinstance(x, View) and x.buffer}
        is_shared = bool(buffers & (touched if parameter.is_written else written))
        parameters.append(parameter._replace(is_aliased=parameter.is_aliased or is_shared))
    return function._replace(parameters=tuple(parameters))


def _table(group: Group, rows: Sequence[Sequence[Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of each job's `struct Job`, and the job to which each block belongs."""
    fields = [(x.name, np.uint64 if x.is_pointer else x.dtype) for x in group[0].function.parameters]
    blocks = [job.blocks for job in group]
    records = [
        (sum(blocks[:number]), *(x.data.ptr if is_on_gpu(x) else x for x in arguments))
        for number, arguments in enumerate(rows)
    ]
    table = np.array(records, np.dtype([("first_block", np.int64), *fields], align=True))
    return table.view(np.uint8), np.repeat(np.arange(len(blocks), dtype=np.int32), blocks)


def check_arguments(function: Function, arguments: Sequence[Any], device: int) -> None:
    where = f"the {function.kind} kernel"
    if len(arguments) != len(function.parameters):
        raise TypeError(f"{where} takes {len(function.parameters)} arguments, not {len(arguments)}")
    for parameter, given in zip(function.parameters, arguments, strict=True):
        is_right_kind = is_on_gpu(given) if parameter.is_pointer else isinstance(given, np.generic)
        if not is_right_kind or given.dtype != parameter.dtype:
            kind, dtype = type(given), getattr(given, "dtype", "no dtype")
            found = f"{kind.__module__}.{kind.__name__} of {dtype}"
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
