"""What the yardstick needs of an array, whether NumPy or CuPy holds it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import cupy
import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # CuPy ships no type information
Arrays: TypeAlias = dict[str, Array]

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
LAYOUTS = ("contiguous", "transposed", "sliced")


def array_module(array: Array) -> Any:
    """`numpy` or `cupy`, whichever holds the array."""
    return cupy.get_array_module(array)


def to_float64(array: Array) -> Array:
    return array.astype(np.float64, copy=False)


def on_device(result: Array) -> Array:
    """A result of any library, as a CuPy array."""
    if isinstance(result, cupy.ndarray | np.ndarray):
        return cupy.asarray(result)
    return cupy.from_dlpack(result.detach().cuda().float())


def random_array(draw: Callable[..., Array], shape: tuple[int, ...], dtype: Any, layout: str, axis: int = -2) -> Array:
    """A transposed array has `axis` and the one before it swapped in memory. A sliced one has half of each row."""
    stored, is_transposed = list(shape), layout == "transposed" and len(shape) > -axis
    if is_transposed:
        stored[axis - 1], stored[axis] = shape[axis], shape[axis - 1]
    if layout == "sliced":
        stored[-1] *= 2
    array = draw(tuple(stored), dtype=np.float32).astype(dtype, copy=False)
    if is_transposed:
        return array.swapaxes(axis - 1, axis)
    return array[..., : shape[-1]] if layout == "sliced" else array
