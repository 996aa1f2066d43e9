"""Puts small host-made int32 matrices on the device, without making the host wait for the device's work.

The device's context must be current.
"""

import ctypes
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from warpmark.runtime.arrays import Library
from warpmark.runtime.driver import checked

PINNED_LIMIT_BYTES = 256 << 20
_WORD_BYTES = 4
_SMALLEST_BLOCK_BYTES = 4096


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
        return cls(library, device, context, stream, bool(stream and checked(driver.cuStreamIsCapturing(stream))))

    @property
    def identity(self) -> tuple[int, int | None]:
        """Equal for queues that may share an upload. A stream's handle would not do: handles are reused."""
        return self.device, None if self.is_capturing else int(checked(driver.cuStreamGetId(self.stream)))

    def wait(self) -> None:
        if not self.is_capturing:
            with _outside_captures():
                checked(driver.cuStreamSynchronize(self.stream))


class DeviceMatrix(NamedTuple):
    owner: object
    address: int
    columns: int


@contextmanager
def _outside_captures() -> Iterator[None]:
    """A capture in any thread forbids allocating and polling, unless a thread declares that they are no part of it."""
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(mode))


def _block_bytes(nbytes: int) -> int:
    return max(_SMALLEST_BLOCK_BYTES, 1 << (nbytes - 1).bit_length())


class _Pinned(NamedTuple):
    words: np.ndarray
    address: int
    copied: Any  # an event, after which the block is free again


class _GraphMemory:
    """Device memory that belongs to no stream, and goes back to `spare` when it is dropped."""

    def __init__(self, spare: deque[int], nbytes: int) -> None:
        try:
            self.address = spare.pop()
        except IndexError:
            self.address = int(checked(driver.cuMemAlloc(nbytes)))
        weakref.finalize(self, spare.append, self.address)


class _Uploader:
    """One context's pools. Nothing is given back to the driver, since freeing waits for the whole device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pinned: defaultdict[int, deque[_Pinned]] = defaultdict(deque)
        self._pinned_bytes = 0
        self._spare: defaultdict[int, deque[int]] = defaultdict(deque)
        self._side_stream: Any = None

    def write(self, matrix: DeviceMatrix, values: np.ndarray, stream: Any) -> None:
        if not values.size:
            return
        size = _block_bytes(values.nbytes)
        block = self._take_pinned(size)
        if block is None:
            # The driver has read pageable memory by the time it returns.
            values = np.ascontiguousarray(values)
            _copy(matrix, values.ctypes.data, values.shape, stream)
            return
        try:
            block.words[: values.size] = values.ravel()
            _copy(matrix, block.address, values.shape, stream)
            checked(driver.cuEventRecord(block.copied, stream))
        finally:
            self._pinned[size].append(block)

    def _take_pinned(self, size: int) -> _Pinned | None:
        with self._lock:
            blocks = self._pinned[size]
            if blocks and not driver.cuEventQuery(blocks[0].copied)[0]:
                return blocks.popleft()
            if self._pinned_bytes + size > PINNED_LIMIT_BYTES:
                return None
            address = int(checked(driver.cuMemHostAlloc(size, 0)))
            self._pinned_bytes += size
        words = np.frombuffer((ctypes.c_char * size).from_address(address), np.int32)  # type: ignore[call-overload]
        return _Pinned(words, address, checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def upload_for_graph(self, values: np.ndarray, nbytes: int, columns: int) -> DeviceMatrix:
        """Copies now, on a stream with no other work, so that replays copy nothing."""
        size = _block_bytes(nbytes)
        with self._lock:
            if self._side_stream is None:
                self._side_stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            memory = _GraphMemory(self._spare[size], size)
        matrix = DeviceMatrix(memory, memory.address, columns)
        self.write(matrix, values, self._side_stream)
        checked(driver.cuStreamSynchronize(self._side_stream))
        return matrix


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
def _uploader(context: int) -> _Uploader:
    return _Uploader()


def upload(values: np.ndarray, room: tuple[int, int], queue: Queue) -> DeviceMatrix:
    """A new matrix of shape `room`, with `values` in its top left corner, for queues of the same identity."""
    nbytes = max(room[0] * room[1], 1) * _WORD_BYTES
    if queue.is_capturing:
        with _outside_captures():
            return _uploader(queue.context).upload_for_graph(values, nbytes, room[1])
    matrix = DeviceMatrix(*queue.library.scratch(nbytes, queue.device, queue.stream), room[1])
    refill(matrix, values, queue)
    return matrix


def refill(matrix: DeviceMatrix, values: np.ndarray, queue: Queue) -> None:
    """Writes in the order of the queue, which must not be capturing."""
    with _outside_captures():
        _uploader(queue.context).write(matrix, values, queue.stream)
