"""CUDA kernels that NVRTC compiles at run time. Importing this package starts no CUDA."""

from warpmark.recurrent.api import RecurrentGradients, recurrent_attention, recurrent_attention_backward
from warpmark.runtime.device import NoDeviceError, require_device
from warpmark.runtime.operation import Saved

__all__ = [
    "NoDeviceError",
    "RecurrentGradients",
    "Saved",
    "recurrent_attention",
    "recurrent_attention_backward",
    "require_device",
]
