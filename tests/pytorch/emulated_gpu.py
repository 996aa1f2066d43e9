"""Runs the library's own launches on the emulator, with host tensors standing in for the device's."""

import ctypes
from types import SimpleNamespace

import torch

from tests.emulator.execute import _build, _encode_map
from tests.flash.mock_gpu import MockGpu
from warpmark.recurrent import kept
from warpmark.runtime import arrays, operation
from warpmark.runtime.params import PackedParams


class HostTorch(arrays.PyTorch):
    def describe(self, array):
        (shape, strides, dtype, _, misalignment), address = super().describe(array)
        return (shape, strides, dtype, 0, misalignment), address

    def empty(self, shape, dtype, device):
        tensor, address = super().empty(shape, dtype, torch.device("cpu"))
        ctypes.memset(address, 0xFF, tensor.nbytes)  # NaN in every type
        return tensor, address

    def current_stream(self, device):
        return 1


class EmulatedGpu(MockGpu):
    """`launches` gets the name of each kernel that runs."""

    def __init__(self):
        super().__init__()
        self.library = HostTorch()

    def copy(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def record(self, event, stream):
        pass

    def launcher(self, plan, device):
        def bind(addresses, stream):
            return [
                (kernel, blocks, bytes(PackedParams(params, True).bind(addresses, _encode_map)), plan.gpu)
                for kernel, blocks, params in plan.launches
            ]

        return SimpleNamespace(bind=bind)

    def launch_all(self, launches):
        for kernel, blocks, packed, gpu in launches:
            fault = _build(kernel, gpu)(packed, len(packed), blocks, kernel.shared_bytes)
            assert fault is None, f"{kernel.name}: {fault.decode()}"
            self.launches.append(kernel.name)

    def install(self, monkeypatch):
        super().install(monkeypatch)
        monkeypatch.setenv("WARPMARK_AUTOTUNE", "0")
        monkeypatch.setattr(operation, "launch_all", self.launch_all)
        monkeypatch.setattr(kept, "open_device", operation.open_device)
