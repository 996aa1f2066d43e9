"""Memory lives as long as the graph that captured it. A stand-in plays the driver's part."""

import ctypes
import weakref

import pytest
from cuda.bindings import driver

from warpmark.runtime import capture

IDLE_STREAM = 9


class Memory:
    pass


@pytest.fixture
def destructors(monkeypatch):
    """What the driver would call for each graph, which has its stream's number."""
    by_graph = {}

    def create(pointer, function, count, flags):
        return 0, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(function))(pointer)

    def retain(graph, user_object, count, flags):
        by_graph.setdefault(graph, []).append(user_object)
        return (0,)

    monkeypatch.setattr(capture, "_held", {})
    monkeypatch.setattr(driver, "cuStreamIsCapturing", lambda stream: (0, stream != IDLE_STREAM))
    monkeypatch.setattr(driver, "cuStreamGetCaptureInfo", lambda stream: (0, 1, driver.cuuint64_t(stream), stream))
    monkeypatch.setattr(driver, "cuUserObjectCreate", create)
    monkeypatch.setattr(driver, "cuGraphRetainUserObject", retain)
    return by_graph


def used_on(stream):
    memory = Memory()
    capture.hold_if_capturing(stream, memory)
    return weakref.ref(memory)


def test_memory_is_held_until_its_own_graph_ends(destructors):
    held = [used_on(1), used_on(2), used_on(1)]
    capture.release_finished()
    assert all(memory() for memory in held)
    [destroy] = destructors[1]
    destroy()
    capture.release_finished()
    assert [memory() is not None for memory in held] == [False, True, False]


@pytest.mark.parametrize("stream", [0, IDLE_STREAM])
def test_nothing_is_held_outside_a_capture(stream, destructors):
    assert used_on(stream)() is None
    assert not destructors
