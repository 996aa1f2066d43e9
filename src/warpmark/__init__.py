"""CUDA kernels that NVRTC compiles at run time. Importing this package starts no CUDA."""

from warpmark.elementwise.api import add, gelu, multiply, relu, tanh
from warpmark.flash.api import append_to_cache, attention, paged_attention, paged_mla
from warpmark.flash.backward_api import (
    AttentionGradients,
    MlaGradients,
    PagedGradients,
    attention_backward,
    paged_attention_backward,
    paged_mla_backward,
)
from warpmark.flash.backward_workspace import BackwardWorkspace
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.plan_buffer import PlanBuffer
from warpmark.product.api import matmul
from warpmark.recurrent.api import RecurrentGradients, recurrent_attention, recurrent_attention_backward
from warpmark.runtime.capture import GraphMemory
from warpmark.runtime.device import NoDeviceError, require_device
from warpmark.runtime.operation import Saved
from warpmark.transfer.api import to_device, to_host

__all__ = [
    "AttentionGradients",
    "BackwardWorkspace",
    "GraphMemory",
    "MlaGradients",
    "NoDeviceError",
    "PagePlan",
    "PagedGradients",
    "PlanBuffer",
    "RecurrentGradients",
    "Saved",
    "add",
    "append_to_cache",
    "attention",
    "attention_backward",
    "gelu",
    "matmul",
    "multiply",
    "paged_attention",
    "paged_attention_backward",
    "paged_mla",
    "paged_mla_backward",
    "recurrent_attention",
    "recurrent_attention_backward",
    "relu",
    "require_device",
    "tanh",
    "to_device",
    "to_host",
]
