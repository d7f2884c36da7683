"""The pieces that dlib's `serialize` writes. A stream has no lengths or checksums, so each is checked as it is read."""

import math
import os
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

LONGEST_TEXT = 2**16
_NOT_FINITE = {32000: math.inf, 32001: -math.inf, 32002: math.nan}  # by the exponent that stands for each


class Stream:
    """A file, read from the start. Nothing is allocated before its bytes are known to be there."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size

    def fault(self, problem: str) -> ValueError:
        return ValueError(f"at byte {self._file.tell():,}, {problem}")

    def _require(self, count: int) -> int:
        if not 0 <= count <= self._size - self._file.tell():
            raise self.fault(f"{count:,} more bytes are needed, but the file is cut short or damaged")
        return count

    def _bytes(self, count: int) -> bytes:
        return self._file.read(self._require(count))

    def peek(self, count: int) -> bytes:
        data = self._file.read(count)
        self._file.seek(-len(data), os.SEEK_CUR)
        return data

    def fields(self, kinds: str) -> list[Any]:
        """A value for each letter: integer, float, bool, char, string, tensor, or alias (a tensor's shape)."""
        readers: dict[str, Callable[[], Any]] = {"i": self.integer, "f": self.real, "b": self.flag}
        readers |= {"c": self.char, "s": self.text, "t": self.tensor, "a": lambda: self.shape(1)}
        return [readers[kind]() for kind in kinds]

    def char(self) -> int:
        return self._bytes(1)[0]

    def integer(self) -> int:
        """A byte with the sign and the length, and then the magnitude."""
        control = self.char()
        if not 1 <= control & 0x7F <= 8:
            raise self.fault("a number was expected, so the file is damaged or holds something else")
        magnitude = int.from_bytes(self._bytes(control & 0x7F), "little")
        return -magnitude if control & 0x80 else magnitude

    def version(self, what: str, *known: int) -> int:
        if (version := self.integer()) not in known:
            raise self.fault(f"{what} has the unknown version {version}")
        return version

    def real(self) -> float:
        mantissa, exponent = self.integer(), self.integer()
        if exponent > 970 and exponent not in _NOT_FINITE:
            raise self.fault("a number is too large")
        return _NOT_FINITE.get(exponent) or math.ldexp(mantissa, exponent)

    def flag(self) -> bool:
        if (byte := self._bytes(1)) not in b"01":
            raise self.fault("a flag was expected, so the file is damaged")
        return byte == b"1"

    def text(self) -> str:
        if (length := self.integer()) > LONGEST_TEXT:
            raise self.fault(f"a name has {length:,} characters")
        return self._bytes(length).decode(errors="replace")

    def vector(self, item: Callable[[], Any], count: int | None = None) -> list[Any]:
        return [item() for _ in range(self._require(self.integer() if count is None else count))]

    def shape(self, version: int) -> tuple[int, ...]:
        self.version("a tensor", version)
        if min(shape := tuple(self.fields("iiii"))) < 0:
            raise self.fault(f"a tensor has the shape {shape}")
        return shape

    def tensor(self) -> np.ndarray:
        """Its numbers, in one row."""
        return np.frombuffer(self._bytes(4 * math.prod(self.shape(2))), "<f4")

    def skip_tensors(self, count: int) -> None:
        for _ in range(count):
            self._file.seek(self._require(4 * math.prod(self.shape(2))), os.SEEK_CUR)
