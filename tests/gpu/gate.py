"""Holds a stream back, so that tests of ordering do not depend on who wins a race."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cupy as cp
import numpy as np

from tests.gpu.layouts import POISON
from tests.recurrent_cases import Inputs

# Only a host that waits for the stream, and so never opens the gate, runs into this.
GIVE_UP_NANOSECONDS = 10**10

_WAIT_SOURCE = r"""
extern "C" __global__ void wait_until_open(const volatile int* is_open, unsigned long long patience) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (!*is_open && now - start < patience);
}
"""
_wait_until_open = cp.RawKernel(_WAIT_SOURCE, "wait_until_open")


@contextmanager
def held_back(stream: cp.cuda.Stream) -> Iterator[None]:
    """Work that the block queues on a non-blocking stream starts after the block. Fails if the host waits for it."""
    gc.collect()  # A pool or a kernel left by an earlier test waits for the device as it is freed.
    is_open = np.frombuffer(cp.cuda.alloc_pinned_memory(4), np.int32, 1)
    is_open[0] = 0
    with stream:
        _wait_until_open((1,), (1,), (np.uint64(is_open.ctypes.data), np.uint64(GIVE_UP_NANOSECONDS)))
        passed = stream.record()
    try:
        yield
        assert not passed.done, "the host waited for the stream"
        # Work that strayed onto the default stream now runs too early for certain.
        cp.cuda.Stream.null.synchronize()
    finally:
        is_open[0] = 1
        cp.cuda.runtime.deviceSynchronize()


def call_while_inputs_are_pending(call: Callable[[], dict], arrays: Inputs, stream: cp.cuda.Stream) -> dict:
    """Make the call while the contiguous `arrays` hold poison, with their values on the way on `stream`."""
    copies = [(array, cp.cuda.alloc(array.nbytes)) for array in arrays.values() if isinstance(array, cp.ndarray)]
    call()  # The warm-up, which also leaves the pool with the blocks that the next call needs.
    cp.cuda.runtime.deviceSynchronize()
    with stream:
        for array, copy in copies:
            copy.copy_from_device_async(array.data, array.nbytes)
            array.data.memset_async(POISON, array.nbytes)
    stream.synchronize()
    with held_back(stream):
        for array, copy in copies:
            array.data.copy_from_device_async(copy, array.nbytes, stream)
        return call()
