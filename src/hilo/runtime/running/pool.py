"""Memory for results and temporaries. Fresh pages can cost more than a kernel, so large blocks are reused."""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from hilo.buffers.program import ALIGNMENT
from hilo.errors import UnsupportedError
from hilo.reference.memory import address_of
from hilo.reference.values import Array
from hilo.runtime.running import cgroups

PHYSICAL_MEMORY = min(filter(None, [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, cgroups.memory_limit()]))
"""The machine's, or the container's share of it."""
POOLED_BYTES = 64 << 10
"""Below this, malloc reuses memory well enough."""

_HUGE_PAGE = 2 << 20


def require_memory(size: int, what: str) -> None:
    if size > PHYSICAL_MEMORY:
        raise UnsupportedError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, but this machine has {PHYSICAL_MEMORY / 2**30:,.1f} GiB."
        )


def available_memory() -> int:
    """What could be allocated now without swapping. Where the system does not say, all of it."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
        for name, kibibytes, *_ in map(str.split, lines):
            if name == "MemAvailable:":
                return min(int(kibibytes) << 10, PHYSICAL_MEMORY)
    return PHYSICAL_MEMORY


def trim_heap() -> None:
    """Give the system back what malloc holds idle. glibc keeps all that a compiler's threads have freed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class _Block:
    __slots__ = ("interface", "mapping", "returned", "size")

    def __init__(self, size: int) -> None:
        require_memory(size, "An array")
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        self.size, self.mapping = size, mmap.mmap(-1, size + alignment - mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        start = address_of(np.frombuffer(self.mapping, np.uint8))
        self.interface = {"data": (start + -start % alignment, False), "shape": (size,), "typestr": "|u1"}
        self.returned = 0
        if alignment == _HUGE_PAGE:
            with contextlib.suppress(AttributeError, OSError):  # Not every kernel has transparent huge pages.
                whole_pages = (size + _HUGE_PAGE // 4) // _HUGE_PAGE  # One that is touched is all resident.
                self.mapping.madvise(mmap.MADV_HUGEPAGE, -start % alignment, whole_pages * _HUGE_PAGE)


class _Lease:
    """The owner of a pooled array's memory: it lives as long as any view does."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: "Pool", block: _Block) -> None:
        self._pool, self._block, self.__array_interface__ = pool, block, block.interface

    def __del__(self) -> None:
        pool, block = self._pool, self._block
        block.returned = next(pool._clock)
        pool._shelves[block.size].append(block)
        if pool._mapped_bytes > pool.capacity:
            pool._shrink(pool.capacity)


class Pool:
    """Keeps at most `capacity` idle bytes, dropping first those that have gone unused for longest.

    The collector may give a block back at any line, so there is no lock: a shelf changes by single, atomic calls.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._shelves = defaultdict[int, deque[_Block]](deque)
        self._clock, self._mapped_bytes = itertools.count(), 0

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(shelf) for size, shelf in self._shelves.copy().items())

    def release(self) -> None:
        """Give the idle blocks back to the system."""
        self._shrink(0)

    def empty(self, dims: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """An uninitialised, row-major array on a cache line. Its memory comes back when its last view dies."""
        size = math.prod(dims) * dtype.itemsize
        if size < POOLED_BYTES:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            return np.ndarray(dims, dtype, memory, -address_of(memory) % ALIGNMENT)
        return np.ndarray(dims, dtype, self.take(size))

    def take(self, size: int) -> Array:
        """At least so many bytes."""
        size += -size % (1 << size.bit_length() - 4)  # Eight classes of size to each doubling.
        try:
            block = self._shelves[size].pop()
        except IndexError:
            block = _Block(size)
            self._mapped_bytes += size
        return np.asarray(_Lease(self, block))

    def _shrink(self, most: int) -> None:
        while self.idle_bytes > most:
            stocked = filter(None, self._shelves.copy().values())
            try:
                size = min(stocked, key=lambda shelf: (shelf[0].size <= most, shelf[0].returned)).popleft().size
            except (IndexError, ValueError):  # Another thread has emptied a shelf meanwhile.
                continue
            self._mapped_bytes -= size


_POOL, _NO_POOL = Pool(min(1 << 30, PHYSICAL_MEMORY // 8)), Pool(0)
os.register_at_fork(after_in_child=_POOL.release)

empty, take, release = _POOL.empty, _POOL.take, _POOL.release
unpooled = _NO_POOL.empty
"""For memory that its owner reuses, and drops only when it is outgrown."""
