"""Two cards, with their streams, graphs and memory."""

import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import host_runner
from host_runner import KernelFault

CARDS = 2
capacity = 8 << 30  # bytes on each card; a test may lower it
used = Counter()
counts = Counter()  # of "kernels", "graphs", "captures", "products", "uploads", "downloads" and "waits"


class _RuntimeError(RuntimeError):
    pass


class _OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")


class _Selected(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], [[] for _ in range(CARDS)]


_selected = _Selected()


class Device:
    def __init__(self, device=None):
        self.id = _selected.devices[-1] if device is None else device

    def __enter__(self):
        if not 0 <= self.id < CARDS:
            raise _RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _selected.devices.append(self.id)
        return self

    def __exit__(self, *args):
        _selected.devices.pop()

    def __eq__(self, other):
        return self.id == other.id

    def synchronize(self):
        counts["waits"] += 1
        _busy.pop(self.id, None)


# Work is really done at once, but is held to a rule stricter than CUDA's: a card's unfinished work must all
# be on one stream, or behind it by an event. That stream is here, with a token for its latest work.
_busy = {}


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._follows = None


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = (0, -1) if null else (id(self), Device().id)
        self._captured = None

    def __enter__(self):
        if self.device_id not in (-1, Device().id):
            raise RuntimeError("The device that the stream is created on does not match the current device")
        _selected.streams[Device().id].append(self)
        return self

    def __exit__(self, *args):
        _selected.streams[Device().id].pop()

    def _unfinished(self):
        stream, work = _busy.get(Device().id, (None, None))
        return work if stream is self else None

    def _enqueue(self, what):
        if self._captured is not None:
            raise RuntimeError(f"{what} is refused while the stream is capturing")
        if Device().id in _busy and not self._unfinished():
            raise KernelFault(f"{what} is not ordered against unfinished work on another stream")
        _busy[Device().id] = self, object()

    def _launch(self, run):
        if self._captured is not None:
            self._captured.append(run)
        else:
            self._enqueue("a kernel")
            counts["kernels"] += 1
            run()

    def synchronize(self):
        if self._captured is not None:
            raise _RuntimeError("cudaErrorStreamCaptureUnsupported")
        counts["waits"] += 1
        if self._unfinished():
            del _busy[Device().id]

    def record(self, event=None):
        event = event or Event()
        event._follows = self._unfinished()
        return event

    def wait_event(self, event):
        if event._follows and event._follows is _busy.get(Device().id, (None, None))[1]:
            _busy[Device().id] = self, event._follows

    def begin_capture(self, mode=None):
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self._captured = []

    def end_capture(self):
        if self._captured is None:
            raise _RuntimeError("cudaErrorIllegalState")
        graph = Graph()
        graph._launches, graph._device, self._captured = self._captured, Device(), None
        counts["captures"] += 1
        return graph


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return [Stream.null, *_selected.streams[Device().id if device_id == -1 else device_id]][-1]


class Graph:
    """It holds addresses and values as they were at capture, and no array."""

    def launch(self, stream=None):
        if self._device != Device():
            raise KernelFault("a graph was launched with another card selected")
        counts["graphs"] += 1
        for run in self._launches:
            (stream or get_current_stream())._launch(run)


class _Memory:
    def __init__(self, size, itemsize):
        self.size, self.device = max(size, itemsize), Device()
        if used[self.device.id] + self.size > capacity:
            raise _OutOfMemoryError(size, used[self.device.id])
        self.ptr = host_runner.runtime().host_allocate(self.size, itemsize)
        assert self.ptr, "the runner has used up its addresses"
        used[self.device.id] += self.size
        weakref.finalize(self, _free, self.ptr, self.size, self.device.id).atexit = False
        self.__array_interface__ = {"data": (self.ptr, False), "shape": (self.size,), "typestr": "|u1"}


def _free(address, size, card):
    used[card] -= size
    host_runner.runtime().host_free(address)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class MemoryPool:
    def free_bytes(self):
        return 0


memory = SimpleNamespace(OutOfMemoryError=_OutOfMemoryError)
runtime = SimpleNamespace(
    CUDARuntimeError=_RuntimeError,
    getDeviceCount=lambda: CARDS,
    getDeviceProperties=lambda device: {"name": b"host runner"},
    driverGetVersion=lambda: 0,
    memGetInfo=lambda: (capacity - used[Device().id], capacity),
)
