"""Accuracy, over each type's whole range."""

import ml_dtypes
import numpy as np
import pytest

from tests.gpu.calls import each_dtype, on_both_paths
from tests.gpu.elementwise.operations import apply, check, each_operation, exact, operand_count
from tests.gpu.single_arrays import normal
from tests.recurrent_cases import DTYPES
from warpmark_bench.errors import ERROR_BOUNDS

pytestmark = on_both_paths

SIZE = 1 << 16


def whole_range(dtype, seed=0):
    """Every 16-bit value, or as many float32 ones, with subnormals, infinities and NaN."""
    random = np.random.default_rng(seed)
    if dtype != "float32":
        return random.permutation(SIZE).astype(np.uint16).view(DTYPES[dtype])
    values = random.integers(0, 1 << 32, SIZE, np.uint32).view(np.float32)
    values[:5] = np.inf, -np.inf, 0, np.finfo(np.float32).max, np.finfo(np.float32).min
    return values


@each_dtype
@each_operation
def test_normal_values_of_several_scales(name, dtype):
    for scale in (1, 1e-2, 30, *([] if dtype == "float16" else [1e-5, 1e-20])):
        check(name, *(normal((SIZE,), dtype, seed, scale) for seed in range(operand_count(name))))


@each_dtype
@pytest.mark.parametrize("name", ["relu", "add", "multiply"])
def test_exact_operations_are_rounded_correctly_everywhere(name, dtype):
    check(name, *(whole_range(dtype, seed) for seed in range(operand_count(name))))


@each_dtype
@pytest.mark.parametrize("name", ["tanh", "gelu"])
def test_every_value_of_a_smooth_activation_is_close_and_nan_is_kept(name, dtype):
    x = whole_range(dtype)
    with np.errstate(invalid="ignore"):
        wide, result, expected = x.astype(np.float64), apply(name, x).astype(np.float64), exact(name, x)
        # gelu's formula cancels for negative inputs, and gives NaN at -inf, where its limit is 0.
        scale = np.maximum(abs(expected), np.minimum(abs(wide), 1))
        allowed = 2 * ERROR_BOUNDS[dtype] * scale + float(ml_dtypes.finfo(x.dtype).smallest_normal)
        is_right = np.where(np.isfinite(expected), abs(result - expected) <= allowed, result == expected)
    is_right |= np.isnan(expected) & (np.isnan(result) | ((wide == -np.inf) & (result == 0)))
    assert wide[~is_right].tolist() == []


def test_infinities_that_cancel_or_meet_zero_give_nan():
    x, y = np.float32([np.inf, np.inf, -np.inf, np.nan]), np.float32([-np.inf, 0, np.inf, 0])
    check("add", x, y)
    check("multiply", x, y)
