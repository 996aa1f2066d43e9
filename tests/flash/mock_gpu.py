"""A mock driver, which queues its copies until told to run and records launches."""

import ctypes
import functools
import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

import warpmark as wm
from warpmark.runtime import arrays, operation, pinned, upload
from warpmark.runtime.device import Device, Gpu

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
            "cuCtxSetCurrent": int,
            "cuStreamIsCapturing": self.capturing.__contains__,
            "cuStreamGetId": int,
            "cuThreadExchangeStreamCaptureMode": int,
            "cuStreamCreate": lambda flags: next(self._handles),
            "cuEventCreate": lambda flags: next(self._handles),
            "cuEventDestroy": int,
            "cuMemAlloc": self.allocate,
            "cuMemHostAlloc": self.allocate,
            "cuMemcpyHtoDAsync": self.copy,
            "cuMemcpyDtoHAsync": self.copy,
            "cuMemcpy2DAsync": self.copy_rows,
            "cuEventRecord": self.record,
            "cuStreamSynchronize": self.wait,
        }
        for name, call in calls.items():
            monkeypatch.setattr(driver, name, lambda *arguments, call=call: (0, call(*arguments)))
        monkeypatch.setattr(driver, "cuEventQuery", lambda event: (event in self.pending_events,))
        monkeypatch.setattr(driver, "cuStreamQuery", lambda stream: (stream in self.queued,))
        monkeypatch.setattr(operation, "library_for", lambda array_type: self.library)
        monkeypatch.setattr(operation, "open_device", lambda ordinal: Device(Gpu("sm_90a", 132), None, CONTEXT))
        monkeypatch.setattr(operation, "hold_if_capturing", lambda stream, owner: self.held.append(owner))
        monkeypatch.setattr(operation, "Launcher", self.launcher)
        monkeypatch.setattr(operation, "launch_all", self.launches.append)
        monkeypatch.setattr(upload, "_graph_uploader", functools.cache(lambda context: upload._GraphUploader()))
        monkeypatch.setattr(pinned, "pool", pinned.Pool())

    def words(self, buffer, count, launch=-1):
        return list((ctypes.c_int32 * count).from_address(self.launches[launch][buffer]))


def step(length):
    return wm.PagePlan(4, 9, [[3, 1, 4], [5, 2, 6]], [length, 2], [0, 1], [length - 1, 1])
