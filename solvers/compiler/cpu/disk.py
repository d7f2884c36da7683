"""The folder in which compiled kernels and plans are kept from one process to the next.

It may be missing, damaged or read-only. Then the work is only done again.
"""

import hashlib
import os
import re
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import llvmlite
import numpy as np
from platformdirs import user_cache_dir

MOST_ENTRIES = 10_000  # of about 8 kB each; a net has 20 to 200
PRUNING_PERIOD = 200  # new entries between two looks at the folder's size

_writes = count()


def cache_folder() -> Path:
    return Path(os.environ.get("NETTK_CACHE") or user_cache_dir("nettk", appauthor=False))


def name_for(*key: object) -> str:
    """The name of the entry that the key's `repr` determines. It serves as a function's name too."""
    return "k" + hashlib.sha256(repr((key, _generator())).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    """Damaged object code would crash the process, so it counts as missing."""
    with suppress(OSError):
        entry = (path := cache_folder() / name).read_bytes()
        if entry[:32] == _seal(name, entry[32:]):
            with suppress(OSError):  # its time is that of its last use
                os.utime(path)
            return entry[32:]
    return None


def write(name: str, contents: bytes) -> None:
    if next(_writes) % PRUNING_PERIOD == 0:
        _prune()
    with suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = cache_folder() / f"{name}.{os.getpid()}"
        draft.write_bytes(_seal(name, contents) + contents)
        draft.replace(cache_folder() / name)


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _prune() -> None:
    """Make way for new entries by removing those that have gone unused the longest. Other files stay."""
    with suppress(OSError):  # there is no cache yet, or another process is pruning it
        entries = [x for x in os.scandir(cache_folder()) if re.fullmatch(r"k[0-9a-f]{32}(\.[0-9]+)?", x.name)]
        if (excess := len(entries) + PRUNING_PERIOD - MOST_ENTRIES) > 0:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:excess]:
                os.unlink(entry)


@cache
def _generator() -> tuple[str, ...]:
    """Changes whenever the code that plans, writes or compiles kernels does."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return digest, llvmlite.__version__, np.__version__
