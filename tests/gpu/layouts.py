"""Ways to lay a host array out in memory. Each returns a view with the same values and poison all around them."""

import math
from collections.abc import Callable

import numpy as np

from tests.recurrent_cases import Inputs

POISON = 0xFF  # Any run of this byte is a NaN in all three types.
FENCE_ELEMENTS = 1 << 14  # A whole tile, and a multiple of every alignment.

Layout = Callable[[np.ndarray], np.ndarray]


def poison_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8).view(dtype).reshape(shape)


def with_layout(inputs: Inputs, layout: Layout) -> Inputs:
    return {name: layout(array) if isinstance(array, np.ndarray) else array for name, array in inputs.items()}


def fenced(array: np.ndarray, offset: int = 0) -> np.ndarray:
    memory = poison_array((array.size + 2 * FENCE_ELEMENTS,), array.dtype)
    return _filled(memory[FENCE_ELEMENTS + offset :][: array.size].reshape(array.shape), array)


def offset_by_one(array: np.ndarray) -> np.ndarray:
    return fenced(array, offset=1)


def packed(array: np.ndarray) -> np.ndarray:
    """The middle third of each row, as the key of a packed QKV."""
    width = array.shape[-1]
    return _filled(poison_array((*array.shape[:-1], 3 * width), array.dtype)[..., width : 2 * width], array)


def odd_row_stride(array: np.ndarray) -> np.ndarray:
    width = array.shape[-1]
    return _filled(poison_array((*array.shape[:-1], (width + 1) | 1), array.dtype)[..., :width], array)


def time_major(array: np.ndarray) -> np.ndarray:
    """A [B,T,H,D] array seen as [B,H,T,D]."""
    return _stored_with_swapped(array, 1, 2)


def second_axis_major(array: np.ndarray) -> np.ndarray:
    """A paged query stored by head, or a cache stored by slot."""
    return fenced(array.swapaxes(0, 1)).swapaxes(0, 1)


def transposed_rows(array: np.ndarray) -> np.ndarray:
    return _stored_with_swapped(array, 2, 3)


def every_other(array: np.ndarray) -> np.ndarray:
    return _filled(poison_array((*array.shape, 2), array.dtype)[..., 0], array)


def reversed_axes(array: np.ndarray) -> np.ndarray:
    return np.flip(fenced(np.flip(array)))


def reversed_rows(array: np.ndarray) -> np.ndarray:
    """Negative strides, but for the last: the rows themselves stay aligned and contiguous."""
    outer = tuple(range(array.ndim - 1))
    return np.flip(fenced(np.flip(array, outer)), outer)


VIEWS = (
    offset_by_one,
    packed,
    odd_row_stride,
    time_major,
    transposed_rows,
    every_other,
    reversed_axes,
    reversed_rows,
)


def _stored_with_swapped(array: np.ndarray, first: int, second: int) -> np.ndarray:
    return fenced(array.swapaxes(first, second)).swapaxes(first, second) if array.ndim == 4 else fenced(array)


def _filled(view: np.ndarray, values: np.ndarray) -> np.ndarray:
    view[...] = values
    return view
