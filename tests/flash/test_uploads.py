"""Plans reach the device in order and stay there long enough. A mock driver queues its copies until told to run."""

import ctypes
import gc
import itertools
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

import warpmark as wm
from warpmark.flash.index import TABLES, TARGETS, WORK
from warpmark.runtime import arrays, operation, upload
from warpmark.runtime.device import Device, Gpu, forget_gpus

CONTEXT = 7


class HostLibrary(arrays.CuPy):
    """NumPy arrays stand in for the device's."""

    array_type = np.ndarray

    def __init__(self):
        self.stream, self._scratch = 1, []

    def describe(self, array):
        return (array.shape, array.strides, array.dtype, 0, array.ctypes.data % 16), array.ctypes.data

    def empty(self, shape, dtype, device):
        array = np.empty(shape, dtype)
        return array, array.ctypes.data

    def scratch(self, nbytes, device, stream):
        # NumPy would free at once, under copies that are still queued.
        self._scratch.append(self.empty(nbytes, "uint8", device))
        return self._scratch[-1]

    def current_stream(self, device):
        return self.stream


class MockGpu:
    def __init__(self):
        self.library, self.capturing = HostLibrary(), set()
        self.queued, self.pending_events = defaultdict(list), set()
        self.memory, self.waits, self.held, self.launches, self.prepared = [], [], [], [], []
        self._handles = itertools.count(100)

    def run(self, stream):
        for step in self.queued.pop(stream, []):
            step()

    def allocate(self, nbytes, *_):
        self.memory.append(np.zeros(nbytes, np.uint8))
        return self.memory[-1].ctypes.data

    def copy(self, target, source, nbytes, stream):
        assert stream not in self.capturing
        self.queued[stream].append(lambda: ctypes.memmove(target, source, nbytes))

    def copy_rows(self, copy, stream):
        for row in range(copy.Height):
            target, source = int(copy.dstDevice) + row * copy.dstPitch, copy.srcHost + row * copy.srcPitch
            self.copy(target, source, copy.WidthInBytes, stream)

    def record(self, event, stream):
        self.pending_events.add(event)
        self.queued[stream].append(lambda: self.pending_events.remove(event))

    def wait(self, stream):
        self.waits.append(stream)
        self.run(stream)

    def launcher(self, plan, device):
        self.prepared.append(plan)
        return SimpleNamespace(bind=lambda addresses, stream: addresses)

    def install(self, monkeypatch):
        calls = {
            "cuCtxGetCurrent": lambda: CONTEXT,
            "cuStreamIsCapturing": self.capturing.__contains__,
            "cuStreamGetId": int,
            "cuThreadExchangeStreamCaptureMode": int,
            "cuStreamCreate": lambda flags: next(self._handles),
            "cuEventCreate": lambda flags: next(self._handles),
            "cuMemAlloc": self.allocate,
            "cuMemHostAlloc": self.allocate,
            "cuMemcpyHtoDAsync": self.copy,
            "cuMemcpy2DAsync": self.copy_rows,
            "cuEventRecord": self.record,
            "cuStreamSynchronize": self.wait,
        }
        for name, call in calls.items():
            monkeypatch.setattr(driver, name, lambda *arguments, call=call: (0, call(*arguments)))
        monkeypatch.setattr(driver, "cuEventQuery", lambda event: (event in self.pending_events,))
        monkeypatch.setattr(operation, "library_for", lambda array_type: self.library)
        monkeypatch.setattr(operation, "open_device", lambda ordinal: Device(Gpu("sm_90a", 132), None, CONTEXT))
        monkeypatch.setattr(operation, "hold_if_capturing", lambda stream, owner: self.held.append(owner))
        monkeypatch.setattr(operation, "Launcher", self.launcher)
        monkeypatch.setattr(operation, "launch_all", self.launches.append)
        uploader = upload._Uploader()
        monkeypatch.setattr(upload, "_uploader", lambda context: uploader)

    def words(self, buffer, count, launch=-1):
        return list((ctypes.c_int32 * count).from_address(self.launches[launch][buffer]))


@pytest.fixture
def gpu(monkeypatch):
    mock = MockGpu()
    mock.install(monkeypatch)
    yield mock
    forget_gpus()


def step(length):
    return wm.PagePlan(4, 9, [[3, 1, 4], [5, 2, 6]], [length, 2], [0, 1], [length - 1, 1])


def attend(plan):
    cache = np.zeros((9, 4, 1, 8), np.float32)
    return wm.paged_attention(np.zeros((2, 2, 8), np.float32), cache, cache, plan)


def append(plan):
    return wm.append_to_cache(np.zeros((9, 4, 1, 8), np.float32), np.zeros((2, 1, 8), np.float32), plan)


def test_new_plans_reuse_the_launches_and_never_wait_or_overwrite_a_pending_copy(gpu):
    plans = [step(length) for length in range(1, 13)]
    for plan in plans:
        attend(plan)
    gpu.run(1)
    assert [gpu.words(WORK, 16, launch)[5::8] for launch in range(12)] == [[length, 2] for length in range(1, 13)]
    assert gpu.words(TABLES, 17)[:3] == [3, 1, 4] and gpu.words(TABLES, 17)[16] == 5
    assert len(gpu.prepared) == 1 and not gpu.waits

    pinned = len(gpu.memory)
    attend(step(5))
    assert len(gpu.memory) == pinned


def test_a_plan_is_uploaded_once_for_each_stream(gpu):
    plan = step(6)
    for gpu.library.stream in (1, 2):
        append(plan)
        gpu.run(gpu.library.stream)
        append(plan)
        assert not gpu.queued
        assert gpu.words(TARGETS, 4) == [1, 1, 5, 1]
    assert len({launch[TARGETS] for launch in gpu.launches}) == 2


def test_a_graph_keeps_its_plan_and_replays_no_copy(gpu):
    gpu.capturing.add(1)
    append(step(6))
    gc.collect()
    append(step(9))
    assert gpu.words(TARGETS, 4, launch=0) == [1, 1, 5, 1]
    assert 1 not in gpu.waits
    owner = weakref.ref(gpu.held.pop(0))
    assert owner() is None
    append(step(7))
    assert gpu.launches[2][TARGETS] == gpu.launches[0][TARGETS]


def test_load_refills_what_the_warm_up_used_in_the_streams_order(gpu):
    buffer = wm.PlanBuffer(4, 9, max_rows=3, max_sequences=2, max_length=12)
    append(buffer)
    attend(buffer)
    gpu.waits.clear()
    gpu.library.stream = 2
    buffer.load(step(9))
    assert gpu.words(TARGETS, 6, launch=0) == [-1] * 6
    gpu.run(2)
    assert gpu.words(TARGETS, 6, launch=0) == [4, 0, 5, 1, -1, -1]
    assert gpu.words(WORK, 24)[5::8] == [9, 2, 0]
    assert gpu.words(TABLES, 3) == [3, 1, 4]
    assert not gpu.waits


def test_a_buffer_that_a_graph_appends_with_refuses_clashing_rows(gpu):
    buffer = wm.PlanBuffer(4, 9, 2, 2, 12)
    clashing = wm.PagePlan(4, 9, [[3]], [2], [0, 0], [1, 1])
    append(buffer)
    buffer.load(clashing)
    with pytest.raises(ValueError, match="rows 0 and 1"):
        append(buffer)
    buffer.load(step(6))
    gpu.run(1)
    gpu.capturing.add(1)
    append(buffer)
    with pytest.raises(RuntimeError, match="capture"):
        buffer.load(step(7))
    gpu.capturing.clear()
    with pytest.raises(ValueError, match="rows 0 and 1"):
        buffer.load(clashing)
    assert buffer.plan == step(6) and not gpu.queued


def test_only_a_plan_or_a_buffer_is_taken(gpu):
    with pytest.raises(TypeError, match="plan is a list"):
        attend([])
    assert not gpu.launches
