"""Opens any of dlib's three kinds of file, and supplies the tag numbers that the binary ones leave out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..storage import AnyPath
from ..storage.errors import FileFormatError, quoted
from . import dlib_dat, dlib_xml
from .dlib_dat import MARK
from .dlib_stream import Stream
from .dlib_xml import ASK_FOR_WIRING, Record

_TRAINER = b"\1\x0d"  # the version of a synchronization file, 13
_SOLVER_FIELDS = {"sgd2": "tff", "adam2": "tttffff"}
_JOINS = ("add_prev", "mult_prev", "scale", "scale_prev", "concat", "resize_prev_to_tagged")


@dataclass
class DlibRun:
    """What a synchronization file holds beside its net."""

    losses: list[float]  # the latest, for the test of progress
    batch_size: int
    solvers: list[tuple[str, list[Any]]]  # the name and fields of each layer's, from the input on
    rate: float
    least_rate: float
    patience: int
    shrink: float
    steps: int
    schedule: list[float] | None  # the rates that are still to come after `rate`


class Contents(NamedTuple):
    """What a file holds: the net's records, and the run if a trainer wrote it."""

    records: list[Record]
    run: DlibRun | None = None


@contextmanager
def as_import_errors(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(f"{path} cannot be imported: {error}") from None


def is_from_dlib(path: AnyPath) -> bool:
    """Whether the file looks like one of dlib's, and so is none of nettk's."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(3).startswith((b"\1", b"BZh")) or Path(path).suffix.lower() == ".xml"


def read(path: AnyPath) -> Contents:
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
        raise FileFormatError(f"{path} cannot be imported: it is a folder, a pipe or a device")
    with open(path, "rb") as file, as_import_errors(path):
        if (start := file.peek(3)).startswith(b"BZh"):
            raise ValueError("it is compressed; unpack it with bunzip2")
        if not start.startswith(b"\1"):
            return Contents(dlib_xml.records(file.read()))
        stream = Stream(file)
        return _synchronized(stream) if start.startswith(_TRAINER) else Contents(dlib_dat.records(stream))


def _synchronized(stream: Stream) -> Contents:
    def solver() -> tuple[str, list[Any]]:
        if (name := stream.text()) not in _SOLVER_FIELDS:
            raise stream.fault(f"it has the solver {quoted(name)}, but only dlib's sgd and adam are known")
        return name, stream.fields(_SOLVER_FIELDS[name])

    stream.fields("ii" + "ifffffff" + "iffff")  # its version, its depth, and two running averages of the loss
    losses, (_, batch_size, _) = stream.vector(stream.real), stream.fields("iib")
    records, solvers = dlib_dat.records(stream), stream.vector(solver)[::-1]
    if not solvers:
        raise stream.fault("it has no solvers")
    rate, least_rate, patience, _, shrink, _, _, steps, _ = stream.fields("ffiifiiii")
    schedule, done = stream.vector(stream.real, stream.integer() * stream.integer()), stream.integer()
    rest = [*schedule[done:], 0.99 * schedule[-1]] if schedule else None
    for _ in range(2):  # the state of test_one_step and of reloading, read to see that the file is whole
        stream.fields("ii")
        stream.vector(stream.real)
    run = DlibRun(losses, batch_size, solvers, rate, least_rate, patience, shrink, steps, rest)
    return Contents(records, run)


def wire(records: list[Record], wiring: AnyPath | None) -> None:
    """Say which marks are tags and which are skips, and what each join takes."""
    if wiring is not None:
        _copy_wiring(records, read(wiring).records, wiring)
    elif records[0].is_binary:
        _assume_residuals(records)


def _copy_wiring(records: list[Record], others: list[Record], path: AnyPath) -> None:
    def kind(record: Record) -> str:
        """dlib's users declare the same net with other layers for inference."""
        for names in ("tag|skip", "affine|bn_", "multiply|dropout", "input", "loss"):
            if re.match(names, record.kind):
                return names
        return record.kind

    if others[0].is_binary or len(others) != len(records):
        raise ValueError(
            f"wiring must be what net_to_xml writes of these {len(records)} layers, but {path} is not"
        )
    for record, other in zip(records, others, strict=True):
        if kind(record) != kind(other):
            raise ValueError(
                f"layer {record.index} is {quoted(record.kind)}, but in {path} it is {quoted(other.kind)}"
            )
        if record.kind in (MARK, "softmax", *_JOINS):
            defaults = {"mode": "channel_wise"} if other.kind == "softmax" else {}
            record.kind, record.attributes = other.kind, defaults | other.attributes


def _assume_residuals(records: list[Record]) -> None:
    """The two forms in dlib's examples: f(x) + x, and f(x) + g(x) by way of a second tag and a skip."""
    marks: list[Record] = []
    for record in records:
        if record.kind == MARK:
            marks.append(record)
        elif record.kind in _JOINS:
            is_projected = len(marks) == 3 and marks[0].index - 1 > marks[1].index == marks[2].index + 1
            if record.kind != "add_prev" or not (len(marks) == 1 or is_projected):
                raise ValueError(
                    f"layer {record.index}, {quoted(record.kind)}: the file does not say what it joins; "
                    + ASK_FOR_WIRING
                )
            for mark, kind, tag in zip(marks, ("tag", "tag", "skip"), "121", strict=False):
                mark.kind, mark.attributes = kind, {"id": tag}
            record.attributes["tag"], marks = "2" if is_projected else "1", []
    for mark in marks:
        if any(record.kind == "tag" for record in records):  # the first of all cannot be a skip
            raise ValueError(f"layer {mark.index} may be a tag or a skip; {ASK_FOR_WIRING}")
        mark.kind, mark.attributes = "tag", {"id": "1"}
