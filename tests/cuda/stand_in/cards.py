"""The state of two cards. Work waits in its stream until the host needs it, so a missing order gives wrong values."""

import threading
import weakref
from collections import Counter

from .runner import checker

CARDS, PAGE = 2, 4096
RED_ZONE = 256  # bytes after each array, which no kernel may touch

capacity = 8 << 30  # bytes on each card; a test may lower it
counts = Counter()  # of "kernels", "graphs", "captures", "products", "uploads", "downloads" and "waits"
faults = []  # what would be undefined behaviour on a GPU; the product may catch the errors, but these remain
is_visible = True  # whether the driver tells of the cards, to `"auto"` for one
lock = threading.RLock()


class _Selected(threading.local):
    card = 0


selected = _Selected()


class Work:
    def __init__(self, run, after):
        self.run, self.after = run, [work for work in after if work and work.run]

    def finish(self):
        """Do this and all that it waits for, and nothing else."""
        stack = [self]
        while stack:
            if stack[-1].after:
                stack.append(stack[-1].after.pop())
            elif run := (work := stack.pop()).run:
                work.run = None
                if isinstance(fault := run(), str):
                    faults.append(fault)


class Stream:
    """Work on a card's default stream is ordered against that on its blocking streams, both ways."""

    def __init__(self, card, is_blocking):
        self.card, self.is_blocking = card, is_blocking
        self.last = None
        self.captured = None  # a graph's nodes
        self.edges = set()  # those of them that this stream's next will follow

    def add(self, run=lambda: None, after=None):
        default = default_streams[self.card]
        others = [x for x in list(_busy[self.card]) if x.is_blocking] if self is default else [default]
        before = [after, self.last, *(other.last for other in others if self.is_blocking)]
        self.last = Work(run, before)
        _busy[self.card][self] = None
        return self.last

    def submit(self, run):
        if self.captured is None:
            self.add(run)
        else:
            self.captured.append((run, self.edges))
            self.edges = {len(self.captured) - 1}


def run_graph(nodes):
    """The last node first, after only what it waits for, so that a missing edge gives wrong values."""
    works = []
    for run, edges in nodes:
        works.append(Work(run, [works[edge] for edge in sorted(edges)]))
    for work in reversed(works):
        work.finish()


default_streams = [Stream(card, True) for card in range(CARDS)]
_busy = [{} for _ in range(CARDS)]  # the streams, in order, that may have work left
handles = {}  # whatever CuPy has a handle to


def stream(handle):
    return handles[handle] if (handle or 0) > 2 else default_streams[selected.card]


def synchronize(*cards):
    with lock:
        for card in cards or range(CARDS):
            while _busy[card]:
                _busy[card].popitem()[0].last.finish()


# Memory. Addresses are never used again, so a stale one is always caught.

blocks = {}  # each one's bytes and card, by its address
_taken = Counter()


def used(card):
    return sum(size for size, owner in list(blocks.values()) if owner == card)


def allocate(size):
    card = selected.card
    address = checker().first_address(card) + _taken[card] + PAGE
    _taken[card] += (size // PAGE + 2) * PAGE
    assert card_of(address + size) == card, "the stand-in has used up its addresses"
    blocks[address] = size, card
    checker().set_usable(address, size, size)
    return address


def free(address):
    synchronize(card_of(address))
    checker().release(address, blocks.pop(address)[0])


def card_of(address):
    """None for the host's memory."""
    first, second = map(checker().first_address, (0, 1))
    card = ((address or 0) - first) // (second - first)
    return card if 0 <= card < CARDS else None


class _Loan:
    """Memory from CuPy's pool. The pool hides where arrays end and when they die, so this tells the checker.

    Both happen in the order of the stream that it was taken on, which is all that the pool promises.
    """

    def __init__(self, cupy, size):
        self.pointer = cupy.get_default_memory_pool().malloc(size + RED_ZONE)
        place = stream(cupy.cuda.get_current_stream().ptr), self.pointer.ptr, self.pointer.mem.size
        _set_usable(*place, size)
        weakref.finalize(self, _set_usable, *place, -1).atexit = False


def _set_usable(stream, *arguments):
    with lock:
        stream.add(lambda: checker().set_usable(*arguments))


def watch_arrays(cupy):
    def allocator(size):
        if not size:
            return cupy.get_default_memory_pool().malloc(0)
        loan = _Loan(cupy, size)
        memory = cupy.cuda.UnownedMemory(loan.pointer.ptr, size, loan, selected.card)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocator)
