"""Loads a plan's kernels and launches them through the driver."""

import ctypes
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from cuda.bindings import driver
from cuda.core import ObjectCode

from warpmark.runtime.compiler import Kernel, compile_kernels
from warpmark.runtime.device import Device
from warpmark.runtime.driver import checked
from warpmark.runtime.params import TENSOR_MAP_BYTES, PackedParams, Tiled
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES

# The objects own the code, which captured graphs may use for as long as the process lives.
_loaded: dict[tuple[Kernel, str, int], Any] = {}


def loaded_kernel_count() -> int:
    return len(_loaded)


def load_kernels(kernels: list[Kernel], device: Device) -> list[Any]:
    place = device.gpu.arch, device.context
    missing = [kernel for kernel in kernels if (kernel, *place) not in _loaded]
    for kernel, binary in compile_kernels(missing, device.gpu).items():
        function = ObjectCode.from_cubin(binary.cubin).get_kernel(kernel.name)
        shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuKernelSetAttribute(shared_limit, kernel.shared_bytes, function.handle, device.handle))
        _loaded.setdefault((kernel, *place), function)
    return [driver.CUfunction(int(_loaded[kernel, *place].handle)) for kernel in kernels]


@lru_cache(maxsize=1024)
def _map_geometry(tiled: Tiled) -> tuple[Any, ...]:
    view = tiled.view
    assert view is not None
    item_bytes = ITEM_BYTES[view.dtype]
    sizes = [size if step else 1 for size, step in zip(view.shape, view.steps, strict=True)]
    return (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{view.dtype.upper()}"),
        [driver.cuuint64_t(size) for size in reversed(sizes)],
        [driver.cuuint64_t(item_bytes * step or VECTOR_BYTES) for step in view.steps[2::-1]],
        [driver.cuuint32_t(size) for size in (128 // item_bytes, tiled.box_rows, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@lru_cache(maxsize=4096)
def _encode_map(tiled: Tiled, address: int) -> bytes:
    dtype, *geometry = _map_geometry(tiled)
    tensor_map = checked(driver.cuTensorMapEncodeTiled(dtype, 4, address, *geometry))
    return ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)


class BoundLaunch(NamedTuple):
    config: Any
    function: Any
    arguments_address: int
    owners: tuple[object, ...]


class Launcher:
    """A plan whose kernels are loaded on a device."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._launches = plan.launches
        self._functions = load_kernels([launch.kernel for launch in plan.launches], device)
        self._params = [PackedParams(launch.params, device.gpu.is_hopper) for launch in plan.launches]
        self._overlaps = device.gpu.is_hopper
        self._configs = lru_cache(maxsize=16)(self._configure)

    def _configure(self, stream: int) -> list[Any]:
        # Hopper kernels may start while their predecessor runs: they wait for it in follow_previous_kernel().
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        configs = []
        for launch in self._launches:
            config = driver.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
            config.sharedMemBytes, config.hStream = launch.kernel.shared_bytes, driver.CUstream(stream)
            if self._overlaps:
                config.attrs, config.numAttrs = [overlap], 1
            configs.append(config)
        return configs

    def bind(self, addresses: Mapping[str, int], stream: int) -> list[BoundLaunch]:
        """The result never changes, so threads may share it."""
        bound = []
        for config, function, params in zip(self._configs(stream), self._functions, self._params, strict=True):
            packed = ctypes.c_char.from_buffer(params.bind(addresses, _encode_map))
            arguments = ctypes.c_void_p(ctypes.addressof(packed))
            bound.append(BoundLaunch(config, function, ctypes.addressof(arguments), (packed, arguments)))
        return bound


def launch_all(launches: list[BoundLaunch]) -> None:
    for config, function, arguments_address, _ in launches:
        checked(driver.cuLaunchKernelEx(config, function, arguments_address, 0))
