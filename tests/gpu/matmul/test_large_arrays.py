"""Arrays past 2³¹ elements, more than 65,535 batches, and the bound on scratch memory."""

import cupy as cp
import pytest

import warpmark as wm
from tests.gpu.calls import each, on_both_paths
from tests.gpu.matmul.products import assert_right, operands
from tests.gpu.single_arrays import on_device
from tests.gpu.transfers import ending_with, far_end

pytestmark = [*on_both_paths, pytest.mark.usefixtures("large_gpu", "meter")]


@each("batch", {"past_2_to_the_31_elements": 2**15 + 2, "past_65535": 2**16 + 3})
def test_live_data_in_the_last_batches(batch):
    size = 256 if batch < 2**16 else 16
    a, b = operands("bfloat16", (size, size, size), ((2,), (2,)))
    result = wm.matmul(*(ending_with(array, (batch, size, size)) for array in (a, b)))
    assert_right(far_end(result, a.shape).get(), a, b)
    assert not result[0].get().any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_live_rows_past_two_to_the_31_elements(dtype):
    a, b = operands(dtype, (200, 264, 264), ((), ()))
    result = wm.matmul(ending_with(a, (2**23, 264)), on_device(b))
    assert_right(result[-200:].get(), a, b)
    assert not result[0].get().any()


@each(
    "shapes",
    {
        "square": ((2, 12288, 12288), (2, 12288, 12288)),
        "crossed_batches": ((96, 1, 128, 16384), (96, 16384, 128)),
        "long_sums": ((16, 256, 1 << 17), (16, 1 << 17, 256)),
    },
)
def test_scratch_stays_under_its_bound(meter, shapes):
    inputs = {name: cp.zeros(shape, "float32") for name, shape in zip("ab", shapes, strict=True)}
    scratch, limit = meter.scratch_and_limit(lambda: {"c": wm.matmul(*inputs.values())}, inputs)
    assert 0 <= scratch < limit
