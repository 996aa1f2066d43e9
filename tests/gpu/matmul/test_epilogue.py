"""The steps that follow the product."""

import numpy as np
import pytest

from tests.gpu import layouts
from tests.gpu.calls import on_both_paths
from tests.gpu.matmul.products import (
    BATCH,
    COLUMNS,
    RESULT_SHAPE,
    ROWS,
    check,
    check_inside_poison,
    fused,
    multiply,
    operands,
)
from tests.gpu.single_arrays import normal

pytestmark = on_both_paths


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_array_of_every_shape_that_broadcasts(dtype):
    a, b = operands(dtype)
    full_rank = [tuple(np.where(kept, RESULT_SHAPE, 1).tolist()) for kept in np.ndindex(2, 2, 2)]
    for shape in ((), (1,), (COLUMNS,), (ROWS, 1), (ROWS, COLUMNS), *full_rank):
        check(a, b, ["relu", layouts.fenced(normal(shape, dtype)), "gelu"])


def test_an_array_that_varies_along_other_batch_axes_than_the_operands():
    a, b = operands(batches=((2, 1, 3), (2, 1)))
    for batch in ((2, 1, 1), (2, 1), (3,), (2, 2, 3)):
        check(a, b, ["relu", normal((*batch, 1, COLUMNS)), "gelu"])


def test_an_array_that_is_a_view():
    a, b = operands(batches=((2, 2), (2, 2)))
    for layout in layouts.VIEWS:
        for shape in ((COLUMNS,), (2, 2, ROWS, COLUMNS)):
            check(a, b, ["relu", layout(normal(shape)), "gelu"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.usefixtures("each_kind")
def test_a_bias_at_ragged_ends(dtype):
    relu, bias, gelu = fused(dtype, 131)
    check_inside_poison(*operands(dtype, (67, 45, 131)), [relu, layouts.fenced(bias), gelu])


@pytest.mark.usefixtures("each_kind")
def test_steps_run_in_order_and_may_repeat():
    row, column, whole = (normal(shape) for shape in ((COLUMNS,), (BATCH, ROWS, 1), RESULT_SHAPE))
    check(*operands(), [row, "tanh", column, "gelu", whole, "relu", row, "tanh"])


def test_tanh_is_accurate_near_zero_and_saturates():
    a, b = operands()
    for scale in (1e-4, 1, 1e4):
        check(a * np.float32(scale), b, ["tanh"])


def test_steps_see_the_float32_sum_and_not_the_rounded_one():
    a, b = (np.zeros_like(array) for array in operands("bfloat16"))
    a[..., :2], b[:, 0], b[:, 1] = 1, 1024, 3
    result = multiply(a, b, ["relu", np.full(COLUMNS, -1024, a.dtype), "gelu"])
    assert (result == 3).all()  # gelu(3) is 2.996, where 1027 rounded to 1024 would give 0


def test_infinity_and_nan_in_an_array_reach_only_their_own_elements():
    relu, bias, gelu = fused("float32")
    bias[[0, 100]] = np.inf, np.nan
    check(*operands(), [relu, bias, gelu])
