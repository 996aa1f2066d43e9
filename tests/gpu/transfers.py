"""Copies between host and device that run no CuPy kernel: each would cost a compile, and few take bfloat16."""

import math
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

from tests.gpu.layouts import POISON, Layout, fenced, poison_array
from tests.recurrent_cases import Inputs, Problem, Results


class Mirror:
    """A host view and its twin on the device, with the same strides, offset and surrounding bytes."""

    def __init__(self, host: np.ndarray) -> None:
        owner = host
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._host = host
        self._host_bytes = owner.ravel(order="K").view(np.uint8)
        self._device_bytes = cp.asarray(self._host_bytes, blocking=True)
        start = self._device_bytes.data + (host.ctypes.data - owner.ctypes.data)
        self.device = cp.ndarray(host.shape, host.dtype, start, host.strides)

    def read_inside_poison(self) -> np.ndarray:
        """The device's values, once the poison around them is found untouched."""
        self._host_bytes[:] = self._device_bytes.get()
        values = self._host.copy()
        self._host[...] = poison_array(values.shape, values.dtype)
        stray = np.flatnonzero(self._host_bytes != POISON)
        assert stray.size == 0, f"{stray.size} bytes were written outside a {values.shape} view, from byte {stray[0]}"
        return values


def assert_untouched(buffers: dict[str, Mirror]) -> None:
    written = [name for name, buffer in buffers.items() if (buffer.read_inside_poison().view("uint8") != POISON).any()]
    assert not written, f"{', '.join(written)} was written"


def map_arrays(convert: Callable[[Any], Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Convert the arrays, and pass options and None through."""
    return {name: convert(array) if hasattr(array, "__dlpack__") else array for name, array in arrays.items()}


def upload(inputs: Inputs) -> Inputs:
    return map_arrays(lambda host: Mirror(host).device if host.size else cp.empty(host.shape, host.dtype), inputs)


def download(results: Results) -> Results:
    return map_arrays(lambda array: array.get(), results)


def overwrite(arrays: Inputs, inputs: Inputs) -> None:
    """Put new host values into contiguous device arrays, on the current stream."""
    for name, source in upload(inputs).items():
        if isinstance(source, cp.ndarray):
            arrays[name].data.copy_from_device_async(source.data, source.nbytes)


def output_buffers(problem: Problem, layout: Layout = fenced) -> dict[str, Mirror]:
    """A poisoned buffer for each result that the problem has."""
    return {
        name: Mirror(layout(poison_array(shape, problem.dtype_of(name))))
        for name, shape in problem.result_shapes().items()
        if problem.has_result(name)
    }


def device_zeros(problem: Problem) -> Inputs:
    """Inputs that never exist on the host, for sizes where only the shapes matter."""
    return {
        name: cp.zeros(shape, problem.dtype_of(name)) if problem.is_given(name) else None
        for name, shape in problem.input_shapes().items()
    } | {"include_current": problem.include_current}


def far_end(array: cp.ndarray, shape: tuple[int, ...]) -> cp.ndarray:
    return cp.ndarray(shape, array.dtype, array.data + (array.size - math.prod(shape)) * array.itemsize)


def ending_with(values: np.ndarray, shape: tuple[int, ...]) -> cp.ndarray:
    """Zeros, with the values at the far end."""
    array = cp.zeros(shape, values.dtype)
    overwrite({"end": far_end(array, values.shape)}, {"end": values})
    return array
