"""The process's one pool of pinned host memory, for page plans and transfers.

Nothing goes back to the driver, since freeing waits for the whole device. Instead blocks are split in halves and merged
again, so that memory pinned for one size serves any other. The pool has at most one slab of each power of two, and
numbers the bytes of the slab of size S from S to 2S. A block's other half then lies at its number XOR its size.
"""

import threading
from collections import defaultdict, deque
from typing import Any

import numpy as np
from cuda.bindings import driver

from warpmark.runtime.driver import checked

LIMIT_BYTES = 1 << 30
_SMALLEST_SLAB_BYTES = 1 << 20
_SMALLEST_BLOCK_BYTES = 4096
_UNTIMED = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def block_bytes(nbytes: int) -> int:
    return max(_SMALLEST_BLOCK_BYTES, 1 << (nbytes - 1).bit_length())


class _Lease:
    """The base of a block's array and so of all its views. The block is free once the last of them is gone."""

    __slots__ = ("__array_interface__", "_block", "_returned")

    def __init__(self, address: int, nbytes: int, block: tuple[int, int], returned: deque[tuple[int, int]]) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}
        self._block, self._returned = block, returned

    def __del__(self) -> None:
        # The collector may run this while the thread holds the pool's lock.
        self._returned.append(self._block)


class Pool:
    """Use it with a context current, and inside `OutsideCaptures`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slabs: dict[int, int] = {}  # addresses, by size
        self._free: defaultdict[int, set[int]] = defaultdict(set)  # numbers, by size
        self._used_bytes = 0
        self._returned: deque[tuple[int, int]] = deque()
        self._in_flight: deque[tuple[Any, np.ndarray]] = deque()

    @property
    def pinned_bytes(self) -> int:
        return sum(self._slabs)

    def take(self, nbytes: int, share: float = 1) -> np.ndarray | None:
        """An array of bytes, or None if there is no room for it within that share of the limit."""
        size, most_used = block_bytes(nbytes), share * LIMIT_BYTES
        with self._lock:
            while self._in_flight and _has_ended(self._in_flight[0][0]):
                self._in_flight.popleft()
            number = self._split_off(size, most_used)
            if not number:
                self._gather()
                number = self._split_off(size, most_used)
            if not number and self._used_bytes + size <= most_used:
                self._grow(size)
                number = self._split_off(size, most_used)
        if not number:
            return None
        slab = 1 << number.bit_length() - 1
        return np.asarray(_Lease(self._slabs[slab] + number - slab, nbytes, (number, size), self._returned))

    def hold(self, block: np.ndarray, stream: Any) -> None:
        """Keeps a block from reuse until the stream has done what is queued on it now."""
        event = checked(driver.cuEventCreate(_UNTIMED))
        checked(driver.cuEventRecord(event, stream))
        with self._lock:
            self._in_flight.append((event, block))

    def _split_off(self, size: int, most_used: float) -> int | None:
        self._take_back()
        found = size
        while found < LIMIT_BYTES and not self._free[found]:
            found *= 2
        if found >= LIMIT_BYTES or self._used_bytes + size > most_used:
            return None
        number = self._free[found].pop()
        while found > size:
            found //= 2
            self._free[found].add(number + found)
        self._used_bytes += size
        return number

    def _take_back(self) -> None:
        while self._returned:
            number, size = self._returned.popleft()
            self._free[size].add(number)
            self._used_bytes -= size

    def _gather(self) -> None:
        """Finds all that is free, and merges it. Only a request that fails pays for this, since sizes mostly recur."""
        self._in_flight = deque(copy for copy in self._in_flight if not _has_ended(copy[0]))
        self._take_back()
        size = _SMALLEST_BLOCK_BYTES
        while size < LIMIT_BYTES:
            halves = {number for number in self._free[size] if number ^ size in self._free[size]}
            self._free[size] -= halves
            self._free[2 * size] |= {number & ~size for number in halves}
            size *= 2

    def _grow(self, size: int) -> None:
        size = max(size, _SMALLEST_SLAB_BYTES)
        while size in self._slabs:
            size *= 2
        if size < LIMIT_BYTES:  # all the smaller powers of two add up to less
            reply = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_PORTABLE)
            if reply[0] != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                self._slabs[size] = int(checked(reply))
                self._free[size].add(size)


def _has_ended(event: Any) -> bool:
    """Destroys the event if so."""
    if driver.cuEventQuery(event)[0]:
        return False
    checked(driver.cuEventDestroy(event))
    return True


pool = Pool()
