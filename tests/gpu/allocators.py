"""CuPy allocators that expose what a call does with memory."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cupy as cp

from tests.gpu.layouts import POISON

Allocator = Callable[[int], cp.cuda.MemoryPointer]


def poisoned(allocate: Allocator) -> Allocator:
    def allocate_poisoned(size: int) -> cp.cuda.MemoryPointer:
        pointer = allocate(size)
        pointer.memset_async(POISON, size)
        return pointer

    return allocate_poisoned


class MemoryMeter:
    """Allocates from a pool of its own, and records every size asked for and the most bytes held at once."""

    def __init__(self) -> None:
        self.pool = cp.cuda.MemoryPool()
        self.sizes: list[int] = []
        self.peak_bytes = 0

    def allocate(self, size: int) -> cp.cuda.MemoryPointer:
        pointer = self.pool.malloc(size)
        self.sizes.append(size)
        self.peak_bytes = max(self.peak_bytes, self.pool.used_bytes())
        return pointer

    def scratch_and_limit(self, call: Callable[[], dict], inputs: dict) -> tuple[int, int]:
        """The most bytes that the call holds beyond its results, and what it must stay under."""
        self.peak_bytes = held_before = self.pool.used_bytes()
        results = call()
        cp.cuda.runtime.deviceSynchronize()
        return self.peak_bytes - held_before - _total_bytes(results), _total_bytes(inputs, results) + (512 << 20)


@contextmanager
def metered_memory() -> Iterator[MemoryMeter]:
    meter = MemoryMeter()
    try:
        with cp.cuda.using_allocator(poisoned(meter.allocate)):
            yield meter
    finally:
        meter.pool.free_all_blocks()


def failing_after(successes: int) -> Allocator:
    """Serves that many requests, and then raises as CuPy's pool does when the device is full."""
    full_pool = cp.cuda.MemoryPool()
    full_pool.set_limit(size=1)
    requests = itertools.count()
    return lambda size: (cp.get_default_memory_pool() if next(requests) < successes else full_pool).malloc(size)


def _total_bytes(*groups: dict) -> int:
    return sum(array.nbytes for group in groups for array in group.values() if isinstance(array, cp.ndarray))
