"""Device memory that a call takes from CuPy's pool."""

import weakref
from collections.abc import Callable
from typing import Any

import cupy

from warpmark_bench.arrays import Arrays

_private_pools: list[tuple[weakref.ref[Any], Any]] = []


def scratch_bytes(call: Callable[[], Arrays]) -> int:
    """The peak of what the call allocates, less its results."""
    with _PeakUse() as use:
        results = call()
    allocations = {array.data.mem.ptr: array.data.mem.size for array in results.values()}
    return max(0, int(use.peak - sum(allocations.values())))


def private_pool(owner: object) -> Any:
    """A pool whose memory is left alone while `owner` lives, and then until `release_cached_memory`.

    Dropping it with its owner would not do: a block that outlived it could be freed in the middle of a later capture.
    """
    pool = cupy.cuda.MemoryPool()
    _private_pools.append((weakref.ref(owner), pool))
    return pool


def release_cached_memory() -> None:
    """Hands free blocks back to the driver, for graphs and peers, which have pools of their own."""
    cupy.get_default_memory_pool().free_all_blocks()
    for owner, pool in _private_pools:
        if owner() is None:
            pool.free_all_blocks()
    _private_pools[:] = [(owner, pool) for owner, pool in _private_pools if owner() is not None or pool.total_bytes()]


class _PeakUse(cupy.cuda.MemoryHook):  # type: ignore[misc]
    name = "warpmark_bench.PeakUse"

    def __init__(self) -> None:
        self.peak = 0
        self._live: dict[int, int] = {}

    def malloc_postprocess(self, **event: Any) -> None:
        self._live[event["mem_ptr"]] = event["mem_size"]
        self.peak = max(self.peak, sum(self._live.values()))

    def free_postprocess(self, **event: Any) -> None:
        self._live.pop(event["mem_ptr"], None)
