"""Puts small host-made int32 matrices on the device, without making the host wait for the device's work.

The device's context must be current.
"""

import weakref
from collections import defaultdict, deque
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from warpmark.runtime import pinned
from warpmark.runtime.arrays import Library
from warpmark.runtime.capture import OutsideCaptures, is_capturing
from warpmark.runtime.driver import checked

_WORD_BYTES = 4


class Queue(NamedTuple):
    """Where a call's work goes."""

    library: Library
    device: int
    context: int
    stream: int
    is_capturing: bool

    @classmethod
    def current(cls, library: Library, device: int, context: int) -> "Queue":
        stream = library.current_stream(device)
        return cls(library, device, context, stream, is_capturing(stream))

    @property
    def identity(self) -> tuple[int, int | None]:
        """Equal for queues that may share an upload. A stream's handle would not do: handles are reused."""
        return self.device, None if self.is_capturing else int(checked(driver.cuStreamGetId(self.stream)))

    def wait(self) -> None:
        if not self.is_capturing:
            with OutsideCaptures():
                checked(driver.cuStreamSynchronize(self.stream))


class DeviceMatrix(NamedTuple):
    owner: object
    address: int
    columns: int


class _GraphMemory:
    """Device memory that belongs to no stream, and goes back to `spare` when it is dropped."""

    def __init__(self, spare: deque[int], nbytes: int) -> None:
        try:
            self.address = spare.pop()
        except IndexError:
            self.address = int(checked(driver.cuMemAlloc(nbytes)))
        weakref.finalize(self, spare.append, self.address)


class _GraphUploader:
    """One context's memory for graphs. None goes back to the driver, since freeing waits for the whole device."""

    def __init__(self) -> None:
        self._spare: defaultdict[int, deque[int]] = defaultdict(deque)
        self._side_stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def upload(self, values: np.ndarray, nbytes: int, columns: int) -> DeviceMatrix:
        """Copies now, on a stream with no other work, so that replays copy nothing."""
        size = pinned.block_bytes(nbytes)
        memory = _GraphMemory(self._spare[size], size)
        matrix = DeviceMatrix(memory, memory.address, columns)
        _write(matrix, values, self._side_stream)
        checked(driver.cuStreamSynchronize(self._side_stream))
        return matrix


def _write(matrix: DeviceMatrix, values: np.ndarray, stream: Any) -> None:
    if not values.size:
        return
    block = pinned.pool.take(values.size * _WORD_BYTES)
    if block is None:
        # The driver has read pageable memory by the time it returns.
        values = np.ascontiguousarray(values)
        _copy(matrix, values.ctypes.data, values.shape, stream)
        return
    block.view(np.int32)[:] = values.ravel()
    try:
        _copy(matrix, block.ctypes.data, values.shape, stream)
    finally:
        pinned.pool.hold(block, stream)


def _copy(matrix: DeviceMatrix, source: int, shape: tuple[int, ...], stream: Any) -> None:
    rows, row_bytes = shape[0], shape[1] * _WORD_BYTES
    if rows == 1 or shape[1] == matrix.columns:
        checked(driver.cuMemcpyHtoDAsync(matrix.address, source, rows * row_bytes, stream))
        return
    copy = driver.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcHost, copy.srcPitch = driver.CUmemorytype.CU_MEMORYTYPE_HOST, source, row_bytes
    copy.dstMemoryType, copy.dstDevice = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, matrix.address
    copy.dstPitch, copy.WidthInBytes, copy.Height = matrix.columns * _WORD_BYTES, row_bytes, rows
    checked(driver.cuMemcpy2DAsync(copy, stream))


@cache
def _graph_uploader(context: int) -> _GraphUploader:
    return _GraphUploader()


def upload(values: np.ndarray, room: tuple[int, int], queue: Queue) -> DeviceMatrix:
    """A new matrix of shape `room`, with `values` in its top left corner, for queues of the same identity."""
    nbytes = max(room[0] * room[1], 1) * _WORD_BYTES
    if queue.is_capturing:
        with OutsideCaptures():
            return _graph_uploader(queue.context).upload(values, nbytes, room[1])
    matrix = DeviceMatrix(*queue.library.scratch(nbytes, queue.device, queue.stream), room[1])
    refill(matrix, values, queue)
    return matrix


def refill(matrix: DeviceMatrix, values: np.ndarray, queue: Queue) -> None:
    """Writes in the order of the queue, which must not be capturing."""
    with OutsideCaptures():
        _write(matrix, values, queue.stream)
