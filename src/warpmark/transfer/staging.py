"""Moves bytes between the device and the host by way of pinned memory, or without it where the pool has no room.

The device's context must be current, and the thread outside captures.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver

from warpmark.runtime import pinned
from warpmark.runtime.driver import checked
from warpmark.transfer import forks
from warpmark.transfer.copiers import side_by_side

# Results that callers hold always leave part of the pool for staging, and staging leaves part for page plans.
RESULT_SHARE, STAGING_SHARE = 6 / 8, 7 / 8
# Up to this size the driver copies pageable memory as fast as pinned, and an upload does not wait for the stream.
SMALL_BYTES = 64 << 10
# Up to this size, waking threads costs an upload more than it saves.
ONE_THREAD_BYTES = 8 << 20
BLOCK_BYTES = 64 << 20
PIECE_BYTES = 2732 << 10  # two of a block for each thread, so that the bus carries the first while it copies the second

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # from cuda.h


def upload(address: int, source: np.ndarray, dtype: np.dtype, stream: int) -> None:
    """Queues a copy of the values as `dtype`, in C order. They have all been read by the time this returns."""
    if not source.nbytes:
        return
    if source.nbytes <= SMALL_BYTES:
        # The driver has read pageable memory by the time it returns, but the caller's own may be pinned.
        private = np.array(source, dtype, order="C")
        checked(driver.cuMemcpyHtoDAsync(address, private.ctypes.data, private.nbytes, stream))
    elif source.nbytes <= ONE_THREAD_BYTES and _is_idle(stream):
        _upload_and_wait(address, source, dtype, stream)
    else:
        for start, part in _cut(source, BLOCK_BYTES):
            _upload_staged(address + start, part, dtype, stream)


def download(address: int, nbytes: int, stream: int) -> np.ndarray:
    """The finished bytes, in memory that is the caller's for as long as any view of them lives."""
    if nbytes <= SMALL_BYTES:
        return _download_into(np.empty(nbytes, np.uint8), address, stream)
    if (result := pinned.pool.take(nbytes, RESULT_SHARE)) is not None:
        forks.keep_private(result)
        return _download_into(result, address, stream)
    result = np.empty(nbytes, np.uint8)
    block = pinned.pool.take(min(nbytes, BLOCK_BYTES), STAGING_SHARE)
    if block is None:
        return _download_into(result, address, stream)
    for start, part in _cut(result, BLOCK_BYTES):
        staged = _download_into(block[: part.nbytes], address + start, stream)
        side_by_side(np.copyto, [(piece, staged[at : at + piece.nbytes]) for at, piece in _cut(part, PIECE_BYTES)])
    return result


def _is_idle(stream: int) -> bool:
    return not driver.cuStreamQuery(stream)[0]


def _upload_staged(address: int, source: np.ndarray, dtype: np.dtype, stream: int) -> None:
    block = pinned.pool.take(source.nbytes, STAGING_SHARE)
    if block is None:
        _upload_and_wait(address, source, dtype, stream)
        return
    block_address = block.ctypes.data
    # Helpers cannot name this thread's own default stream. The legacy stream keeps order with it.
    stream = _LEGACY_STREAM if stream == _PER_THREAD_STREAM else stream

    def copy(offset: int, piece: np.ndarray) -> None:
        np.copyto(np.ndarray(piece.shape, dtype, block, offset), piece)
        checked(driver.cuMemcpyHtoDAsync(address + offset, block_address + offset, piece.nbytes, stream))

    try:
        side_by_side(copy, list(_cut(source, PIECE_BYTES)))
    finally:
        pinned.pool.hold(block, stream)


def _upload_and_wait(address: int, source: np.ndarray, dtype: np.dtype, stream: int) -> None:
    source = np.ascontiguousarray(source, dtype)
    _copy_and_wait(driver.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, stream)


def _download_into(target: np.ndarray, address: int, stream: int) -> np.ndarray:
    _copy_and_wait(driver.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, stream)
    return target


def _copy_and_wait(copy: Callable[..., tuple[Any, ...]], target: int, source: int, nbytes: int, stream: int) -> None:
    try:
        checked(copy(target, source, nbytes, stream))
    finally:  # after Ctrl-C too, or the copy would meet memory that has been reused
        checked(driver.cuStreamSynchronize(stream))


def _cut(array: np.ndarray, most_bytes: int, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Views that follow one another in C order, each with the offset that it would have in a contiguous copy."""
    if array.nbytes <= most_bytes or array.size == 1:
        yield start, array
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    row_bytes = array.nbytes // len(array)
    rows = most_bytes // row_bytes
    for row in range(0, len(array), max(rows, 1)):
        yield from _cut(array[row : row + rows] if rows else array[row, ...], most_bytes, start + row * row_bytes)
