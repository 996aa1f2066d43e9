"""What the yardstick needs of an array, whether NumPy or CuPy holds it."""

from typing import Any, TypeAlias

import cupy
import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # CuPy ships no type information
Arrays: TypeAlias = dict[str, Array]

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def array_module(array: Array) -> Any:
    """`numpy` or `cupy`, whichever holds the array."""
    return cupy.get_array_module(array)


def to_float64(array: Array) -> Array:
    return array.astype(np.float64, copy=False)
