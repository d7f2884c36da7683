"""The functions of CUDA's runtime, its driver and cuBLAS that CuPy calls, under their C names."""

import ctypes
import itertools
import mmap
import os
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache, partial
from math import prod

import numpy as np

from . import cards, ptx, runner
from .cards import CARDS, counts, faults, handles, selected, stream

ERRORS = {
    (INVALID_VALUE := 1): "cudaErrorInvalidValue",
    (OUT_OF_MEMORY := 2): "cudaErrorMemoryAllocation",
    (NOT_INITIALIZED := 3): "cudaErrorInitializationError",
    (NO_DEVICE := 100): "cudaErrorNoDevice",
    (INVALID_DEVICE := 101): "cudaErrorInvalidDevice",
    (INVALID_HANDLE := 400): "cudaErrorInvalidResourceHandle",
    (ILLEGAL_STATE := 401): "cudaErrorIllegalState",
    (NOT_FOUND := 500): "cudaErrorSymbolNotFound",
    (NOT_READY := 600): "cudaErrorNotReady",
    (LAUNCH_FAILURE := 719): "cudaErrorLaunchFailure",
    (NOT_WHILE_CAPTURING := 900): "cudaErrorStreamCaptureUnsupported",
    (NOT_JOINED := 904): "cudaErrorStreamCaptureUnjoined",
}
# By their numbers in cudaDeviceAttr: the limits of a block and a grid, the warp, and compute capability 9.0.
ATTRIBUTES = {1: 1024, 5: 2**31 - 1, 8: 48 * 1024, 10: 32, 16: 132, 39: 2048, 75: 9}
C_TYPES = {"p": c_void_p, "i": c_int, "z": c_size_t, "s": c_char_p}

FUNCTIONS = {}
_numbers, _pinned = itertools.count(4096, 8), {}
_started_in = []  # the process that first used the cards


def exported(signature, name=None, returns=c_int):
    """`signature` has a letter of C_TYPES for each parameter. A function that returns nothing has succeeded."""

    def export(function):
        def call(*arguments):
            if "GetError" in c_name:
                return function(*arguments) or 0
            _started_in[:] = _started_in or [os.getpid()]
            if _started_in != [os.getpid()]:
                return NOT_INITIALIZED
            with cards.lock:
                known = len(faults)
                try:
                    status = function(*arguments)
                except Exception:
                    status = faults.append(traceback.format_exc())
                return LAUNCH_FAILURE if len(faults) > known else status or 0

        c_name = name or function.__name__
        FUNCTIONS[c_name] = ctypes.CFUNCTYPE(returns, *map(C_TYPES.get, signature))(call)
        return function

    return export


def unknown(name):
    return exported("", name)(lambda: faults.append(f"the stand-in has no {name}"))


def put(address, value, c_type=c_int):
    c_type.from_address(address).value = value


def put_handle(address, thing):
    handles[number := next(_numbers)] = thing
    put(address, number, c_void_p)


def drop_handle(handle):
    del handles[handle]


for _name in ("cudaStreamDestroy", "cudaEventDestroy", "cudaGraphDestroy", "cudaGraphExecDestroy"):
    exported("p", _name)(drop_handle)
for _name in ("cudaGetLastError", "cudaFreeHost", "cublasSetMathMode", "cublasDestroy"):
    exported("", _name)(lambda: None)
for _name in ("cudaDriverGetVersion", "cudaRuntimeGetVersion", "cuDriverGetVersion"):
    exported("p", _name)(partial(put, value=13000))


# Errors


@cache
def _c_text(text):
    return ctypes.create_string_buffer(text.encode())


@exported("i", returns=c_void_p)
def cudaGetErrorName(status):
    return ctypes.addressof(_c_text(ERRORS[status]))


@exported("i", returns=c_void_p)
def cudaGetErrorString(status):
    return ctypes.addressof(
        _c_text(faults[-1] if status == LAUNCH_FAILURE and faults else "from the stand-in")
    )


@exported("ip")
def cuGetErrorName(status, out):
    put(out, cudaGetErrorName(status), c_void_p)


@exported("ip")
def cuGetErrorString(status, out):
    put(out, cudaGetErrorString(status), c_void_p)


# Cards


@exported("i")
def cuInit(flags):
    return 0 if cards.is_visible else NO_DEVICE


@exported("pp")
def cuGetExportTable(out, key):
    """NVRTC asks for the driver's private functions, and does without them."""
    put(out, None, c_void_p)
    return NOT_FOUND


@exported("p")
def cudaGetDeviceCount(out):
    put(out, CARDS)


@exported("p", "cuCtxGetDevice")
@exported("p")
def cudaGetDevice(out):
    put(out, selected.card)


@exported("p")
def cuCtxGetCurrent(out):
    put(out, 1 + selected.card, c_void_p)


@exported("i")
def cudaSetDevice(card):
    if not 0 <= card < CARDS:
        return INVALID_DEVICE
    selected.card = card


@exported("pii")
def cudaDeviceGetAttribute(out, attribute, card):
    put(out, ATTRIBUTES.get(attribute, 0))


@exported("pi")
def cudaGetDeviceProperties(out, card):
    ctypes.memmove(out, b"stand-in".ljust(1000, b"\0"), 1000)


@exported("pii")
def cudaDeviceCanAccessPeer(out, card, other):
    put(out, False)  # as with most cards


@exported("")
def cudaDeviceSynchronize():
    counts["waits"] += 1
    cards.synchronize(selected.card)


# Memory


@exported("pp")
def cudaMemGetInfo(free, total):
    put(free, cards.capacity - cards.used(selected.card), c_size_t)
    put(total, cards.capacity, c_size_t)


@exported("pz")
def cudaMalloc(out, size):
    if cards.used(selected.card) + size > cards.capacity:
        return OUT_OF_MEMORY
    put(out, cards.allocate(size), c_void_p)


@exported("p")
def cudaFree(address):
    if address:
        cards.free(address)


@exported("pzi")
def cudaHostAlloc(out, size, flags):
    memory = mmap.mmap(-1, size)
    _pinned[address := ctypes.addressof(ctypes.c_char.from_buffer(memory))] = memory
    put(out, address, c_void_p)


def _is_pinned(address):
    return any(0 <= address - start < len(memory) for start, memory in list(_pinned.items()))


@exported("pp")
def cudaPointerGetAttributes(out, address):
    card = cards.card_of(address)
    put(out, int(_is_pinned(address)) if card is None else 2)
    put(out + 4, -2 if card is None else card)
    put(out + 8, address, c_void_p)
    put(out + 16, address, c_void_p)


@exported("ppzip")
def cudaMemcpyAsync(target, source, size, direction, handle):
    """Memory that is neither pinned nor on a card is read at once, or is written before this returns."""
    if cards.card_of(source) is None:
        counts["uploads"] += 1
        source = source if _is_pinned(source) else ctypes.string_at(source, size)
    stream(handle).submit(partial(ctypes.memmove, target, source, size))
    if cards.card_of(target) is None:
        counts["downloads"] += 1
        if not _is_pinned(target):
            return _wait_for(stream(handle))


@exported("ppzi")
def cudaMemcpy(target, source, size, direction):
    return cudaMemcpyAsync(target, source, size, direction, None) or _wait_for(stream(None))


@exported("pipizp")
def cudaMemcpyPeerAsync(target, target_card, source, source_card, size, handle):
    return cudaMemcpyAsync(target, source, size, None, handle)


@exported("pizp")
def cudaMemsetAsync(address, byte, size, handle):
    stream(handle).submit(partial(ctypes.memset, address, byte, size))


@exported("piz")
def cudaMemset(address, byte, size):
    cudaMemsetAsync(address, byte, size, None)


# Streams and events


@exported("pii")
def cudaStreamCreateWithPriority(out, is_non_blocking, priority):
    put_handle(out, cards.Stream(selected.card, not is_non_blocking))


def _wait_for(stream):
    if stream.captured is not None:
        return NOT_WHILE_CAPTURING
    stream.add().finish()


@exported("p")
def cudaStreamSynchronize(handle):
    counts["waits"] += 1
    return _wait_for(stream(handle))


class _Event:
    def __init__(self):
        self.card, self.work, self.captured = selected.card, None, None


@exported("pi")
def cudaEventCreateWithFlags(out, flags):
    put_handle(out, _Event())


@exported("pp")
def cudaEventRecord(event, handle):
    event, its = handles[event], stream(handle)
    if its.card != event.card:
        return INVALID_HANDLE
    event.captured, event.edges = its.captured, its.edges
    event.work = its.add() if its.captured is None else None


@exported("p")
def cudaEventQuery(event):
    return NOT_READY if handles[event].work and handles[event].work.run else 0


@exported("p")
def cudaEventSynchronize(event):
    counts["waits"] += 1
    if handles[event].work:
        handles[event].work.finish()


@exported("ppi")
def cudaStreamWaitEvent(handle, event, flags):
    """An event that was recorded in a capture draws the stream into it, and makes edges."""
    event, its = handles[event], stream(handle)
    if its.captured is not None and its.captured is not event.captured:
        return NOT_WHILE_CAPTURING
    if event.captured is None:
        its.add(after=event.work)
    else:
        its.captured, its.edges = event.captured, its.edges | event.edges


# Graphs, which hold addresses and values as they were at capture


@exported("pp")
def cudaStreamIsCapturing(handle, out):
    put(out, stream(handle).captured is not None)


@exported("pi")
def cudaStreamBeginCapture(handle, mode):
    if stream(handle) in cards.default_streams:
        return NOT_WHILE_CAPTURING
    stream(handle).captured = []


@exported("pp")
def cudaStreamEndCapture(handle, out):
    if (nodes := stream(handle).captured) is None:
        return ILLEGAL_STATE
    joined = stream(handle).edges.union(*(edges for _, edges in nodes))
    for each in list(handles.values()):
        if isinstance(each, cards.Stream) and each.captured is nodes:
            each.captured, each.edges = None, set()
    if len(joined) < len(nodes):
        return NOT_JOINED
    counts["captures"] += 1
    put_handle(out, (stream(handle).card, nodes))


@exported("ppz")
def cudaGraphInstantiate(out, graph, flags):
    put_handle(out, handles[graph])


@exported("pp")
def cudaGraphLaunch(graph, handle):
    card, nodes = handles[graph]
    if card != stream(handle).card:
        return INVALID_HANDLE
    counts.update(graphs=1, kernels=len(nodes))
    stream(handle).submit(partial(cards.run_graph, nodes))


# Kernels


@exported("ps")
def cuModuleLoadData(out, image):
    put_handle(out, (image.decode(), selected.card))


exported("p", "cuModuleUnload")(drop_handle)


@exported("pps")
def cuModuleGetFunction(out, module, name):
    entry = ptx.entries(handles[module][0]).get(name.decode())
    return put_handle(out, (module, name.decode(), entry)) if entry else NOT_FOUND


@exported("pip")
def cuFuncGetAttribute(out, attribute, function):
    put(out, handles[function][2].most_threads if attribute == 0 else 0)


@exported("piiiiiiippp")
def cuLaunchKernel(function, *rest):
    (module, name, entry), (*sizes, handle, arguments, _) = handles[function], rest
    text, card = handles[module]
    if not card == stream(handle).card == selected.card:
        return INVALID_HANDLE
    if min(sizes[:6]) < 1 or prod(sizes[3:6]) > entry.most_threads or sum(entry.parameter_bytes) > 4096:
        return INVALID_VALUE
    addresses = (c_void_p * len(entry.parameter_bytes)).from_address(arguments or 0)
    run = runner.bound(text, name, sizes, card, list(map(ctypes.string_at, addresses, entry.parameter_bytes)))
    if stream(handle).captured is None:
        counts["kernels"] += 1
    stream(handle).submit(run)


# cuBLAS, whose matrices are column-major


@exported("p")
def cublasCreate(out):
    put_handle(out, None)


@exported("pp")
def cublasSetStream(library, handle):
    handles[library] = handle


@exported("pp")
def cublasGetMathMode(library, out):
    put(out, 0)


@exported("piiiiippiipiippii")
def cublasGemmEx(library, turn_a, turn_b, m, n, k, alpha, a, kind, lda, b, _, ldb, beta, c, __, ldc):
    c_type = {0: ctypes.c_float, 1: ctypes.c_double}[kind]
    assert (c_type.from_address(alpha).value, c_type.from_address(beta).value) == (1, 0)

    def matrix(address, rows, columns, step, is_turned=False):
        if is_turned:
            return matrix(address, columns, rows, step).T
        assert step >= rows and cards.card_of(address) == selected.card
        return (
            np.ctypeslib.as_array((c_type * (step * columns)).from_address(address))
            .reshape(-1, step)
            .T[:rows]
        )

    factors = matrix(a, m, k, lda, turn_a), matrix(b, k, n, ldb, turn_b)
    counts["products"] += 1
    stream(handles[library]).submit(
        partial(np.errstate(all="ignore")(np.matmul), *factors, matrix(c, m, n, ldc))
    )
