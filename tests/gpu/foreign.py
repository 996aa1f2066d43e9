"""Arrays of other libraries than CuPy: PyTorch's, and those of one that warpmark knows only through DLPack."""

import ctypes
from types import ModuleType
from typing import Any

import cupy as cp
import numpy as np

from tests.gpu.transfers import map_arrays
from tests.recurrent_cases import DTYPES, Inputs, Results

# Byte offsets from dlpack.h: of the tensor in each kind of capsule, and of `byte_offset` in the tensor.
TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
BYTE_OFFSET_FIELD = 40

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ForeignArray:
    """Exports an array as a pointer `byte_offset` short of its data, from a library that works on `stream`."""

    def __init__(self, array: cp.ndarray, byte_offset: int = 0, stream: cp.cuda.Stream | None = None) -> None:
        self._array, self._byte_offset, self._stream = array, byte_offset, stream

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        with self._stream or cp.cuda.get_current_stream():
            capsule = self._array.__dlpack__(**options)
        name = capsule_name(capsule)
        tensor = capsule_pointer(capsule, name) + TENSOR_OFFSETS[name]
        ctypes.c_uint64.from_address(tensor).value -= self._byte_offset
        ctypes.c_uint64.from_address(tensor + BYTE_OFFSET_FIELD).value += self._byte_offset
        return capsule


def as_tensors(torch: ModuleType, arrays: Inputs) -> Inputs:
    """Tensors that share the arrays' memory."""
    return map_arrays(torch.from_dlpack, arrays)


def download_tensors(results: Results) -> Results:
    def to_numpy(tensor: Any) -> np.ndarray:
        # PyTorch cannot hand bfloat16 to NumPy. The round trip through float32 is exact.
        return tensor.cpu().float().numpy().astype(DTYPES[str(tensor.dtype).removeprefix("torch.")])

    return map_arrays(to_numpy, results)
