"""Keeps memory alive for as long as a captured CUDA graph uses it.

CuPy's pool knows nothing of graphs: it would hand a call's scratch to the next array, which a replay would then
overwrite. The graph gets a user object instead. Its destructor runs on a driver thread, where Python must not, so it
only posts a semaphore, and a later call frees what has been posted.
"""

import ctypes
import threading
from contextvars import ContextVar, Token
from typing import Any, Self

from cuda.bindings import driver

from warpmark.runtime.driver import checked

_SEMAPHORE_BYTES = 64  # above sizeof(sem_t) on every Linux ABI
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
# One entry for each capture, however many calls it has, since later calls poll them all.
_held: dict[int, tuple[ctypes.c_void_p, list[object]]] = {}
_lock = threading.Lock()
_callers_owners: ContextVar[list[object] | None] = ContextVar("owners", default=None)


class GraphMemory:
    """Owns the scratch and index memory of the calls that are captured inside its `with` block.

    Keep it for as long as the graph. Without one the graph owns that memory, which adds about 2 µs to each replay.
    """

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._entries: list[Token[list[object] | None]] = []

    def __enter__(self) -> Self:
        self._entries.append(_callers_owners.set(self._owners))
        return self

    def __exit__(self, *_: object) -> None:
        _callers_owners.reset(self._entries.pop())


class OutsideCaptures:
    """A capture in any thread forbids allocating and polling, unless a thread declares that they are no part of it.

    This is a class because a generator would cost a small transfer a tenth of its time.
    """

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = checked(driver.cuThreadExchangeStreamCaptureMode(_RELAXED))

    def __exit__(self, *_: object) -> None:
        checked(driver.cuThreadExchangeStreamCaptureMode(self._mode))


def is_capturing(stream: int) -> bool:
    return bool(stream and checked(driver.cuStreamIsCapturing(stream)))


def hold_if_capturing(stream: int, owner: object) -> None:
    if not is_capturing(stream):
        return
    if (owners := _callers_owners.get()) is not None:
        owners.append(owner)
        return
    capture_id, graph = driver.cuStreamGetCaptureInfo(stream)[2:4]
    release_finished()
    with _lock:
        if int(capture_id) not in _held:
            _held[int(capture_id)] = _semaphore_posted_at_end_of(graph), []
        _held[int(capture_id)][1].append(owner)


def _semaphore_posted_at_end_of(graph: Any) -> ctypes.c_void_p:
    # Not Python's memory, because the driver may post it while the interpreter shuts down.
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    destructor = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    user_object = checked(driver.cuUserObjectCreate(semaphore.value, destructor, 1, no_sync))
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    checked(driver.cuGraphRetainUserObject(graph, user_object, 1, move))
    return semaphore


def release_finished() -> None:
    """Frees what destroyed graphs held."""
    if not _held:
        return
    with _lock:
        for capture_id, (semaphore, _) in list(_held.items()):
            if _libc.sem_trywait(semaphore) == 0:
                del _held[capture_id]
                _libc.free(semaphore)
