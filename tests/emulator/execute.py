"""Runs a plan's real kernel source on the CPU, so that schedules, indexing and barriers are tested without a GPU.

This says nothing about the hardware's own behaviour or speed, and is no substitute for the GPU tests.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from warpmark.runtime.compiler import SOURCE_ROOT, headers_digest
from warpmark.runtime.params import TENSOR_MAP_BYTES, PackedParams
from warpmark.runtime.views import VECTOR_BYTES, View

INCLUDE = Path(__file__).parent / "include"
BUILDS = Path(__file__).parents[2] / "build" / "emulator"
FLAGS = [
    "-std=c++20",
    "-O2",
    "-w",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-fno-gnu-unique",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
GUARD_BYTES = 4096
MAP_TYPES = ("float32", "float16", "bfloat16")
ENTRY = """
extern "C" const char* launch(const void* params, unsigned size, unsigned blocks, unsigned shared_bytes) {
  return emulator::launch<Kernel>(params, size, blocks, shared_bytes);
}
"""


@cache
def _build(kernel, gpu):
    source = kernel.source(gpu) + ENTRY
    headers = headers_digest(SOURCE_ROOT) + headers_digest(INCLUDE) + (INCLUDE / "threads.h").read_bytes()
    library = BUILDS / f"{hashlib.sha256(source.encode() + headers).hexdigest()}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            command = ["g++", *FLAGS, f"-I{INCLUDE}", f"-I{SOURCE_ROOT}", "-o", f"{folder}/kernel.so", "-xc++", "-"]
            subprocess.run(command, input=source, text=True, check=True)
            os.replace(f"{folder}/kernel.so", library)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return launch


def _encode_map(tiled, address):
    view = tiled.view
    assert address % VECTOR_BYTES == 0
    sizes = [size if step else 1 for size, step in zip(view.shape, view.steps, strict=True)]
    return struct.pack("<11q", address, *sizes, *view.steps, tiled.box_rows, MAP_TYPES.index(view.dtype)).ljust(
        TENSOR_MAP_BYTES
    )


def view_of(name, array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(name, array.dtype.name, array.shape, strides, 0, array.ctypes.data % VECTOR_BYTES == 0)


class Memory:
    """Hands out buffers full of NaN, with margins that must stay so."""

    def __init__(self):
        self._blocks = []

    def allocate(self, nbytes):
        self._blocks.append(np.full(nbytes + 2 * GUARD_BYTES, 0xFF, np.uint8))
        return self._blocks[-1][GUARD_BYTES : GUARD_BYTES + nbytes]

    def assert_margins_intact(self):
        for block in self._blocks:
            assert (block[:GUARD_BYTES] == 0xFF).all() and (block[-GUARD_BYTES:] == 0xFF).all()


def execute(plan, arrays, kept):
    """Runs a plan over named NumPy arrays and returns its results. `kept` holds the buffers that outlive a call."""
    memory, arrays = Memory(), dict(arrays)
    for view in filter(None, plan.results):
        if view.buffer not in arrays:
            dtype = getattr(ml_dtypes, view.dtype, view.dtype)
            strides = [stride * np.dtype(dtype).itemsize for stride in view.strides]
            arrays[view.buffer] = np.ndarray(view.shape, dtype, memory.allocate(view.nbytes), strides=strides)
    for buffer, size in plan.sizes.items():
        arrays[buffer] = memory.allocate(size)
        if buffer not in plan.call_buffers()[0]:
            arrays[buffer] = kept.setdefault(buffer, arrays[buffer])
            assert arrays[buffer].nbytes >= size
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    for kernel, blocks, params in plan.launches:
        packed = bytes(PackedParams(params, plan.gpu.is_hopper).bind(addresses, _encode_map))
        fault = _build(kernel, plan.gpu)(packed, len(packed), blocks, kernel.shared_bytes)
        assert fault is None, f"{kernel.name}: {fault.decode()}"
    memory.assert_margins_intact()
    return [view and arrays[view.buffer] for view in plan.results]
