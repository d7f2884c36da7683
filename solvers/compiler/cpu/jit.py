"""From LLVM's text to a callable address, by way of object code cached on disk."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import count

import llvmlite.binding as llvm

from .disk import cache_folder, name_for, read, write
from .host import Host, this_host

WORTH_MENTIONING = 12  # kernels compiled before the wait is noticeable
MOST_LOADED = 1000  # in one engine. Then another begins, and the old one goes with the last plan that uses it


class Address(int):
    """That of a function, which stays in memory for as long as this object does."""

    name: str
    engine: llvm.ExecutionEngine


_addresses: dict[str, Address] = {}
_name_for = lru_cache(MOST_LOADED, typed=True)(name_for)
_compilations = count(1)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(signature: object, source: Callable[[], str], host: Host) -> Address:
    """The address of the function @main in source(), which `signature` must determine."""
    name = _name_for(signature, host)
    with _lock:
        return _addresses.get(name) or _load(name, read(name) or _compile(name, source(), host))


def loaded(name: str) -> Address:
    """The address of a function that was compiled before. It raises `KeyError` if that is gone."""
    with _lock:
        if name not in _addresses and (code := read(name)):
            _load(name, code)
        return _addresses[name]


def _load(name: str, code: bytes) -> Address:
    if len(_addresses) >= MOST_LOADED:
        _addresses.clear()
    engine = next(iter(_addresses.values())).engine if _addresses else _new_engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = Address(engine.get_function_address(name))
    address.name, address.engine = name, engine
    _addresses[name] = address
    return address


def _compile(name: str, source: str, host: Host) -> bytes:
    if next(_compilations) == WORTH_MENTIONING:
        from tqdm import tqdm  # which keeps the line clear of any progress bar

        notice = f"nettk: compiling kernels for this processor; they are kept in {cache_folder()}"
        tqdm.write(notice, sys.stderr)
    module = llvm.parse_assembly(source.replace("@main", f"@{name}"))
    module.triple = host.triple
    module.verify()
    write(name, code := _machine(host).emit_object(module))
    return code


def inlined(source: str, host: Host) -> str:
    """The source with its calls inlined by LLVM's optimiser. Generated kernels skip this, to compile sooner."""
    module = llvm.parse_assembly(source)
    module.triple = host.triple
    passes = llvm.create_pass_builder(_machine(host), llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    return str(module)


def _new_machine(host: Host) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(cpu=host.name, features=host.features, opt=2, jit=True)


_machine = cache(_new_machine)


def _new_engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(this_host()))
