"""Inputs and the accuracy rule for the matrix product and the elementwise operations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tests.gpu.layouts import Layout, poison_array
from tests.gpu.transfers import Mirror, upload
from tests.recurrent_cases import DTYPES
from warpmark_bench.errors import allowed_error, relative_error


def normal(shape: tuple[int, ...], dtype: str = "float32", seed: int = 0, scale: float = 1) -> np.ndarray:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)
    return np.array(values, DTYPES[dtype])


def on_device(value: Any) -> Any:
    """With the host view's strides and surroundings. What is no array passes through."""
    return upload({"value": value})["value"]


def through_buffer(call: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype, layout: Layout) -> np.ndarray:
    """What `call(out=buffer)` writes, which must leave the poison around the buffer alone."""
    buffer = Mirror(layout(poison_array(shape, dtype)))
    assert call(out=buffer.device) is buffer.device
    return buffer.read_inside_poison()


def assert_accurate(result: np.ndarray, exact: np.ndarray, plain: Callable[[], np.ndarray] | None = None) -> None:
    """Infinities and NaN lie where the rounded `exact` has them, and the rest meets the accuracy rule."""
    assert result.shape == exact.shape
    with np.errstate(all="ignore"):
        rounded, values = exact.astype(result.dtype).astype(np.float64), result.astype(np.float64)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(np.where(np.isfinite(values), 0, values), np.where(is_finite, 0, rounded))

    error, allowed = relative_error(values[is_finite], exact[is_finite]), allowed_error(result.dtype.name)
    if plain and not error <= allowed:
        allowed = allowed_error(result.dtype.name, relative_error(plain()[is_finite], exact[is_finite]))
    assert error <= allowed


def assert_same_bits(result: np.ndarray, expected: np.ndarray) -> None:
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    is_same = result.tobytes() == expected.tobytes()  # not in the assertion, or pytest would compare them bytewise
    assert is_same, f"{np.count_nonzero(result != expected)} of {result.size} elements differ"
