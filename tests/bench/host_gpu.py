"""Lets the yardstick itself run on the host: NumPy stands in for CuPy, and host tensors for the device's."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import cupy
import numpy as np
import torch

from tests.flash.mock_gpu import HostLibrary
from tests.pytorch.emulated_gpu import EmulatedGpu
from warpmark.runtime import operation
from warpmark_bench import gpu, measure, timing, torch_peer, warm_up
from warpmark_bench.workloads import array_function, matmul_candidates


class HostArrays(HostLibrary):
    def restrided(self, array, strides):
        return np.ndarray(array.shape, array.dtype, array, strides=[step * array.itemsize for step in strides])


class Replay:
    def __init__(self, call):
        self._call, self.result = call, {}

    def __call__(self):
        self.result = self._call()


class HostGpu(EmulatedGpu):
    def install(self, monkeypatch):
        super().install(monkeypatch)
        arrays = HostArrays()
        monkeypatch.setattr(operation, "library_for", lambda kind: arrays if kind is np.ndarray else self.library)
        monkeypatch.setattr(matmul_candidates, "open_device", operation.open_device)
        monkeypatch.setattr(cupy.random, "RandomState", self.random)
        monkeypatch.setattr(cupy, "asarray", np.asarray)
        monkeypatch.setattr(cupy, "from_dlpack", np.from_dlpack)
        for name in ("matmul", "tanh", "add", "multiply", "maximum"):
            monkeypatch.setattr(cupy, name, getattr(np, name))
        monkeypatch.setitem(array_function._CUPY_ACTIVATIONS, "gelu", _gelu)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "ExternalStream", int)
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: SimpleNamespace(ptr=1))
        monkeypatch.setattr(torch_peer, "capture", lambda call: (call(), call)[1])
        monkeypatch.setattr(torch_peer, "TorchReplay", _replay_into_its_results(torch_peer.TorchReplay))
        monkeypatch.setattr(gpu, "clocks", lambda: gpu.Clocks(1, 1, []))
        for module in (measure, warm_up):
            monkeypatch.setattr(module, "measuring_stream", nullcontext)
            monkeypatch.setattr(module, "release_cached_memory", int)
        for module in (timing, warm_up):
            monkeypatch.setattr(module, "synchronize", int)
        monkeypatch.setattr(measure, "Replay", Replay)
        monkeypatch.setattr(measure, "scratch_bytes", lambda call: 0)
        monkeypatch.setattr(measure, "device_times", _one_sample)
        monkeypatch.setattr(measure, "call_times", _one_sample)

    def random(self, seed):
        return np.random.default_rng(seed)


class PlanningGpu(HostGpu):
    """Runs nothing, and never touches an array's memory. `launches` gets the kernels."""

    def random(self, seed):
        return SimpleNamespace(standard_normal=lambda shape, dtype: _Unwritten(shape))

    def launcher(self, plan, device):
        return SimpleNamespace(bind=lambda addresses, stream: [launch.kernel for launch in plan.launches])

    def launch_all(self, launches):
        self.launches += launches


class _Unwritten(tuple):
    def astype(self, dtype, copy):
        return np.empty(self, dtype)


def _gelu(x):
    return (x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2).astype(x.dtype)


def _one_sample(calls, *_, **__):
    return {name: [timing.wall_time(call)] for name, call in calls.items()}


def _replay_into_its_results(replay_type):
    """As a graph writes to the same memory again."""

    class Rewriting(replay_type):
        def __init__(self, call):
            super().__init__(call)
            self._replay = lambda: [self.result[name].copy_(tensor.detach()) for name, tensor in call().items()]

    return Rewriting
