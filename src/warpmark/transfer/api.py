"""`to_device` and `to_host`: what they accept, and how they turn it into plain bytes."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from warpmark.runtime.arrays import Array, Library, PyTorch, library_for, require_cuda_array
from warpmark.runtime.capture import OutsideCaptures, is_capturing
from warpmark.runtime.device import open_device, require_device
from warpmark.runtime.operation import enter_context, leave_context
from warpmark.transfer.staging import download, upload

Result = TypeVar("Result")


def to_device(host: Any) -> Array:
    """A CuPy copy of a host array on the current GPU, in the order of CuPy's current stream.

    `host` may be changed as soon as this returns. The copy keeps the order of its axes in memory.
    """
    cupy, source, axes = _cupy(), _as_numpy(host), None
    if not source.flags.c_contiguous:  # reading in the order of memory is many times faster than transposing
        axes = np.argsort([-abs(stride) or -math.inf for stride in source.strides], kind="stable")
        source = source.transpose(axes)
    dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    library, device = library_for(cupy.ndarray), cupy.cuda.runtime.getDevice()
    array = _on_current_stream("to_device", library, device, _uploaded, source, dtype)
    return array if axes is None else array.transpose(np.argsort(axes).tolist())


def to_host(array: Array) -> np.ndarray:
    """A finished, C-contiguous NumPy copy of a CUDA array, made in the order of its library's current stream."""
    library = library_for(type(array))  # type: ignore[arg-type]
    if not isinstance(array, library.array_type):
        array = library.adopt("array", array)
    if type(library) is PyTorch:
        if not array.is_cuda:
            require_cuda_array("array", array)
        device, dtype = array.get_device(), _tensor_type(array.dtype)
    else:
        device, dtype = array.data.device_id, array.dtype
    return _on_current_stream("to_host", library, device, _downloaded, array, dtype)


@cache
def _cupy() -> Any:
    require_device()
    import cupy

    return cupy


def _on_current_stream(
    name: str, library: Library, device: int, copy: Callable[[Any, np.dtype, int], Result], source: Any, dtype: np.dtype
) -> Result:
    with_other_context = enter_context(open_device(device).context)
    try:
        stream = library.current_stream(device)
        if is_capturing(stream):
            raise RuntimeError(f"{name} cannot be captured in a CUDA graph; call it before or after the capture")
        with OutsideCaptures():
            return copy(source, dtype, stream)
    finally:
        if with_other_context:
            leave_context()


def _uploaded(source: np.ndarray, dtype: np.dtype, stream: int) -> Array:
    cupy = _cupy()
    memory = cupy.cuda.alloc(source.nbytes)
    upload(memory.ptr, source, dtype, stream)
    # Given the memory, CuPy also holds the types that it cannot compute with.
    return cupy.ndarray(source.shape, dtype, memory)


def _downloaded(array: Array, dtype: np.dtype, stream: int) -> np.ndarray:
    nbytes = array.nbytes
    if not nbytes:
        return np.empty(array.shape, dtype)
    _owner, address = _packed_tensor(array) if hasattr(array, "data_ptr") else _packed_array(array)
    return np.ndarray(array.shape, dtype, download(address, nbytes, stream))


def _as_numpy(host: Any) -> np.ndarray:
    if type(host) is not np.ndarray:
        if hasattr(type(host), "__cuda_array_interface__") and getattr(host, "is_cuda", True):
            raise TypeError(f"host is a CUDA array ({type(host).__name__}); expected an array in host memory")
        if isinstance(host, np.ma.MaskedArray):
            raise TypeError("host is a masked array, whose mask would be lost; expected host.filled()")
        if isinstance(library_for(type(host)), PyTorch):  # type: ignore[arg-type]
            host = _tensor_as_numpy(host)
    array = np.asarray(host)
    if array.dtype.hasobject:
        kind = f"{type(host).__name__} of type {array.dtype}"
        raise TypeError(f"host holds Python objects ({kind}); expected an array of plain values")
    return array


def _tensor_as_numpy(tensor: Any) -> np.ndarray:
    """By way of bytes, since PyTorch hands over only the types that NumPy itself has."""
    import torch

    dtype, values = _tensor_type(tensor.dtype), tensor.detach().resolve_conj().resolve_neg()
    array: np.ndarray = values.unsqueeze(-1).view(torch.uint8).numpy().view(dtype)[..., 0]
    return array


@cache
def _tensor_type(dtype: Any) -> np.dtype:
    import ml_dtypes

    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise TypeError(f"the tensor has type {name}; expected one that NumPy or ml_dtypes has") from None


def _packed_tensor(array: Array) -> tuple[Any, int]:
    tensor = array.resolve_conj().resolve_neg().contiguous()
    return tensor, tensor.data_ptr()


def _packed_array(array: Array) -> tuple[Array, int]:
    if not array.flags.c_contiguous:
        # Copied as whole numbers, since CuPy has no kernels for many of the types that it holds.
        word = math.gcd(8, array.itemsize, array.data.ptr, *array.strides)
        shape, strides = (*array.shape, array.itemsize // word), (*array.strides, word)
        array = _cupy().ndarray(shape, f"u{word}", array.data, strides).copy()
    return array, array.data.ptr
