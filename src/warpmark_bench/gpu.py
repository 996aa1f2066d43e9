"""Which GPU is measuring, and what state it is in."""

import functools
from dataclasses import dataclass

import cupy
from cuda.bindings import nvml
from cuda.core import Device


@dataclass(frozen=True)
class Identity:
    name: str
    compute_capability: str
    driver: str


@dataclass(frozen=True)
class Clocks:
    sm_mhz: int
    memory_mhz: int
    throttled_by: list[str]


def is_present() -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


def identity() -> Identity:
    _start_nvml()
    device = Device()
    major, minor = device.compute_capability
    return Identity(device.name, f"{major}.{minor}", nvml.system_get_driver_version())


def card() -> str:
    """Tells this card from others of its model. It is empty without one."""
    return str(Device().uuid)[:8] if is_present() else ""


def clocks() -> Clocks:
    """Read these straight after the work they describe: an idle GPU slows its clocks."""
    _start_nvml()
    handle = nvml.device_get_handle_by_uuid(f"GPU-{Device().uuid}")
    return Clocks(
        sm_mhz=nvml.device_get_clock_info(handle, nvml.ClockType.CLOCK_SM),
        memory_mhz=nvml.device_get_clock_info(handle, nvml.ClockType.CLOCK_MEM),
        throttled_by=throttle_reasons(nvml.device_get_current_clocks_event_reasons(handle)),
    )


def throttle_reasons(mask: int) -> list[str]:
    """The names of NVML's clock event bits. Being idle is not throttling."""
    mask &= ~int(nvml.ClocksEventReasons.EVENT_REASON_GPU_IDLE)
    reasons = nvml.ClocksEventReasons.__members__
    return [name.partition("_REASON_")[2].lower() for name, bit in reasons.items() if mask & int(bit)]


@functools.cache
def _start_nvml() -> None:
    nvml.init_v2()
