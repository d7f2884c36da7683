"""From LLVM's text to a callable address, by way of object code cached on disk."""

import hashlib
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_dir

from .host import Host, this_host

WORTH_MENTIONING = 12  # kernels compiled before the wait is noticeable
MOST_ENTRIES = 10_000  # in the cache, of about 8 kB each; a net has 20 to 200
PRUNING_PERIOD = 200  # compilations between two looks at the cache's size
MOST_LOADED = 1000  # in one engine. Then another begins, and the old one goes with the last plan that uses it


class Address(int):
    """That of a function, which stays in memory for as long as this object does."""

    engine: llvm.ExecutionEngine


_addresses: dict[object, Address] = {}
_compilations = count(1)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(signature: object, source: Callable[[], str], host: Host) -> Address:
    """The address of the function @main in source(), which `signature` must determine."""
    with _lock:
        if (signature, host) not in _addresses:
            name = "k" + hashlib.sha256(repr((signature, host, _generator())).encode()).hexdigest()[:32]
            code = _cached(name) or _compile(name, source(), host)
            if len(_addresses) >= MOST_LOADED:
                _addresses.clear()
            engine = next(iter(_addresses.values())).engine if _addresses else _new_engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = _addresses[signature, host] = Address(engine.get_function_address(name))
            address.engine = engine
        return _addresses[signature, host]


def cache_folder() -> Path:
    return Path(os.environ.get("NETTK_CACHE") or user_cache_dir("nettk", appauthor=False))


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _cached(name: str) -> bytes | None:
    """Damaged object code would crash the process, so it counts as missing."""
    with suppress(OSError):
        entry = (cache_folder() / name).read_bytes()
        if entry[:32] == _seal(name, entry[32:]):
            with suppress(OSError):  # its time is that of its last use
                os.utime(cache_folder() / name)
            return entry[32:]
    return None


def _compile(name: str, source: str, host: Host) -> bytes:
    if (number := next(_compilations)) % PRUNING_PERIOD == 1:
        _prune()
    if number == WORTH_MENTIONING:
        from tqdm import tqdm  # which keeps the line clear of any progress bar

        tqdm.write(
            f"nettk: compiling kernels for this processor; they are kept in {cache_folder()}", sys.stderr
        )
    module = llvm.parse_assembly(source.replace("@main", f"@{name}"))
    module.triple = host.triple
    module.verify()
    code = _machine(host).emit_object(module)
    with suppress(OSError):  # without a cache, the next process compiles again
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = cache_folder() / f"{name}.{os.getpid()}"
        draft.write_bytes(_seal(name, code) + code)
        draft.replace(cache_folder() / name)
    return code


def _prune() -> None:
    """Make way for new entries by removing those that have gone unused the longest. Other files stay."""
    with suppress(OSError):  # there is no cache yet, or another process is pruning it
        entries = [x for x in os.scandir(cache_folder()) if re.fullmatch(r"k[0-9a-f]{32}(\.[0-9]+)?", x.name)]
        if (excess := len(entries) + PRUNING_PERIOD - MOST_ENTRIES) > 0:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:excess]:
                os.unlink(entry)


@cache
def _generator() -> str:
    """Changes whenever the code that writes or compiles kernels does."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    return llvmlite.__version__ + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _new_machine(host: Host) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(cpu=host.name, features=host.features, opt=2, jit=True)


_machine = cache(_new_machine)


def _new_engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(this_host()))
