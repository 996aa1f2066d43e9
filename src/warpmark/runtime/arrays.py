"""Reads and allocates the arrays of CuPy and PyTorch. Neither is imported until a caller needs it."""

import sys
from abc import ABC, abstractmethod
from functools import cache
from importlib import import_module
from typing import Any

from warpmark.runtime.capture import hold_if_capturing
from warpmark.runtime.device import require_device
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View

Array = Any
# All that planning may know of an array: shape, strides, type, device, and its address modulo a vector.
Layout = tuple[Any, Any, Any, int, int]

_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory


class Library(ABC):
    array_type: type

    @abstractmethod
    def describe(self, array: Array) -> tuple[Layout, int]:
        """Returns the layout and the address. This runs for every array of every call."""

    @abstractmethod
    def view(self, name: str, layout: Layout) -> View: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Array, int]:
        """Returns a new array and its address."""

    @abstractmethod
    def restrided(self, array: Array, strides: tuple[int, ...]) -> Array:
        """The same memory with other strides, which count elements."""

    @abstractmethod
    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[object, int]:
        """Returns an owner and an address. Dropping the owner frees the memory in the stream's order."""

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    @abstractmethod
    def from_dlpack(self, array: Array) -> Array: ...

    def adopt(self, name: str, array: Array) -> Array:
        """Wraps another library's array without a copy. DLPack orders its producer before the current stream."""
        require_cuda_array(name, array)
        if hasattr(array, "is_neg") and array.is_neg():
            raise _lazily_negated(name)
        # PyTorch refuses to export a tensor that needs a gradient.
        return self.from_dlpack(array.detach() if getattr(array, "requires_grad", False) else array)


def _lazily_negated(name: str) -> ValueError:
    return ValueError(f"{name} is lazily negated, so its memory has the wrong sign; expected {name}.resolve_neg()")


def require_cuda_array(name: str, array: Array) -> None:
    is_array = hasattr(array, "__dlpack_device__")
    if not is_array or array.__dlpack_device__()[0] not in _DLPACK_CUDA_DEVICES:
        require_device()
        kind = f"{'a host array' if is_array else 'not an array'} ({type(array).__name__})"
        raise TypeError(f"{name} is {kind}; expected a CuPy array, a PyTorch CUDA tensor or a CUDA array with DLPack")


class CuPy(Library):
    def __init__(self) -> None:
        import cupy
        import ml_dtypes
        import numpy

        self._cupy = cupy
        self._dtypes = {name: numpy.dtype(getattr(ml_dtypes, name, name)) for name in ITEM_BYTES}
        self.array_type = cupy.ndarray

    def describe(self, array: Array) -> tuple[Layout, int]:
        data = array.data
        address = data.ptr
        return (array.shape, array.strides, array.dtype, data.device_id, address % VECTOR_BYTES), address

    def view(self, name: str, layout: Layout) -> View:
        shape, strides, dtype, _, misalignment = layout
        if any(nbytes % dtype.itemsize for nbytes in (misalignment, *strides)):
            raise ValueError(f"{name} has an address or strides {strides} that are no multiple of its element's size")
        return View(name, dtype.name, shape, tuple(stride // dtype.itemsize for stride in strides), 0, not misalignment)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Array, int]:
        array = self.array_type(shape, self._dtypes[dtype])
        return array, array.data.ptr

    def restrided(self, array: Array, strides: tuple[int, ...]) -> Array:
        return self.array_type(array.shape, array.dtype, array.data, tuple(step * array.itemsize for step in strides))

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[object, int]:
        memory = self._cupy.cuda.alloc(nbytes)
        hold_if_capturing(stream, memory)
        return memory, memory.ptr

    def current_stream(self, device: int) -> int:
        stream: int = self._cupy.cuda.get_current_stream(device).ptr
        return stream

    def from_dlpack(self, array: Array) -> Array:
        return self._cupy.from_dlpack(array)


class PyTorch(Library):
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.array_type = torch.Tensor

    def describe(self, array: Array) -> tuple[Layout, int]:
        address = array.data_ptr()
        device = array.get_device() if array.is_cuda else -1
        dtype = None if array.is_neg() else array.dtype
        return (array.shape, array.stride(), dtype, device, address % VECTOR_BYTES), address

    def view(self, name: str, layout: Layout) -> View:
        shape, strides, dtype, _, misalignment = layout
        if dtype is None:
            raise _lazily_negated(name)
        return View(name, str(dtype).removeprefix("torch."), tuple(shape), strides, 0, not misalignment)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Array, int]:
        tensor = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=device)
        return tensor, tensor.data_ptr()

    def restrided(self, array: Array, strides: tuple[int, ...]) -> Array:
        return array.as_strided_(array.shape, strides)

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[object, int]:
        return self.empty((nbytes,), "uint8", device)

    def current_stream(self, device: int) -> int:
        # torch.cuda.current_stream builds an object, which takes longer than a launch.
        stream: int = self._torch._C._cuda_getCurrentRawStream(device)
        return stream

    def from_dlpack(self, array: Array) -> Array:
        return self._torch.from_dlpack(array)


@cache
def _instance(library: type[Library]) -> Library:
    return library()


def imported_torch() -> Any:
    """PyTorch if the program uses it, or else None. This waits for a thread that is still importing it."""
    return sys.modules.get("torch") and import_module("torch")


@cache
def library_for(array_type: type) -> Library:
    """The library whose stream and allocator serve a call whose first array has this type."""
    torch = imported_torch()
    return _instance(PyTorch if torch and issubclass(array_type, torch.Tensor) else CuPy)
