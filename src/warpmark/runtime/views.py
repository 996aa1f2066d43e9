"""Arrays as planning sees them: a layout within a named buffer, with no address yet."""

from math import prod
from typing import Any, NamedTuple, overload

import numpy as np

FLOAT_TYPES = ("float32", "float16", "bfloat16")
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}
VECTOR_BYTES = 16


@overload
def divide_up(count: int, size: int) -> int: ...
@overload
def divide_up(count: np.ndarray, size: int | np.integer | np.ndarray) -> np.ndarray: ...
def divide_up(count: Any, size: Any) -> Any:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return divide_up(count, size) * size


class View(NamedTuple):
    """Strides count elements. Kernels take views of four dimensions: batch, head, row and column."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset_bytes: int = 0
    buffer_is_aligned: bool = True

    @classmethod
    def contiguous(cls, buffer: str, dtype: str, shape: tuple[int, ...], offset_bytes: int = 0) -> "View":
        return cls(buffer, dtype, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), offset_bytes)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_contiguous(self) -> bool:
        return self.steps == View.contiguous(self.buffer, self.dtype, self.shape).steps

    @property
    def row_vectors(self) -> int:
        """How many 16-byte pieces cover a row."""
        return divide_up(self.shape[-1] * ITEM_BYTES[self.dtype], VECTOR_BYTES)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 along a dimension of one element, so that it broadcasts."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        size = min(stop, self.shape[axis]) - start
        return self._replace(
            shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]),
            offset_bytes=self.offset_bytes + start * self.strides[axis] * ITEM_BYTES[self.dtype],
        )

    def with_axes(self, *axes: int | None) -> "View":
        """Its axes in this order, with a new one of one element for each None."""
        return self._replace(
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in axes),
        )

    def transposed(self) -> "View":
        """Swaps rows and columns."""
        return self._replace(
            shape=(*self.shape[:2], *self.shape[:1:-1]), strides=(*self.strides[:2], *self.strides[:1:-1])
        )

    def along_heads(self) -> "View":
        """A vector as one 1x1 matrix for each head."""
        return self._replace(shape=(1, *self.shape, 1, 1), strides=(0, *self.strides, 0, 0))

    @property
    def has_vectors(self) -> bool:
        """Whether each row consists of whole, aligned 16-byte pieces."""
        item_bytes = ITEM_BYTES[self.dtype]
        sizes = (self.offset_bytes, self.shape[-1] * item_bytes, *(step * item_bytes for step in self.steps[:-1]))
        return self.buffer_is_aligned and self.strides[-1] == 1 and not any(size % VECTOR_BYTES for size in sizes)
