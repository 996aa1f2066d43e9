"""Finds the GPUs and describes them, so that choosing a schedule needs only the description."""

import os
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import driver

from warpmark.runtime.driver import checked

# What a block may use on compute capability 8.6, 8.9 and 12.0, the least of the supported GPUs.
PORTABLE_SHARED_BYTES = 99 * 1024
HOPPER_SHARED_BYTES = 227 * 1024
SMALL_BYTES = 3072  # of those, for barriers and tables: SharedArena::kSmallBytes
SQUARE_SIDE = 64  # of SharedSquare in tiles/square.cuh
SQUARE_BYTES = 4 * SQUARE_SIDE * (SQUARE_SIDE + 1)


class NoDeviceError(RuntimeError):
    """There is no GPU that the kernels can run on."""


class Gpu(NamedTuple):
    """All that a schedule may depend on."""

    arch: str
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        """Whether kernels use wgmma and TMA. Plain sm_90 is the portable path on the same chip."""
        return self.arch == "sm_90a"

    @property
    def shared_bytes(self) -> int:
        return HOPPER_SHARED_BYTES if self.is_hopper else PORTABLE_SHARED_BYTES


class Device(NamedTuple):
    gpu: Gpu
    handle: Any
    context: int
    name: str = ""


# Callbacks that drop whatever was derived from a Device.
on_forget: list[Any] = []


def _start_driver() -> None:
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise NoDeviceError(f"no usable GPU: the NVIDIA driver did not start ({reason})") from error
    version = checked(driver.cuDriverGetVersion())
    if version < 13000:
        raise NoDeviceError(f"no usable GPU: the driver supports CUDA {version // 1000}, and warpmark needs 13")


@cache
def open_device(ordinal: int) -> Device:
    _start_driver()
    handle = checked(driver.cuDeviceGet(ordinal))
    major, minor, multiprocessors = (
        checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    if major < 8:
        raise NoDeviceError(f"no usable GPU: device {ordinal} has compute capability {major}.{minor}, below 8.0")
    tuned = (major, minor) == (9, 0) and os.environ.get("WARPMARK_PORTABLE") != "1"
    gpu = Gpu("sm_90a" if tuned else f"sm_{major}{minor}", multiprocessors)
    name = checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    return Device(gpu, handle, int(checked(driver.cuDevicePrimaryCtxRetain(handle))), name)


def require_device() -> None:
    """Raises NoDeviceError, with the reason, unless the current GPU can run the kernels."""
    _start_driver()
    has_context = int(checked(driver.cuCtxGetCurrent()))
    open_device(int(checked(driver.cuCtxGetDevice())) if has_context else 0)


def forget_gpus() -> None:
    """Makes the next call read WARPMARK_PORTABLE again."""
    open_device.cache_clear()
    for forget in on_forget:
        forget()
