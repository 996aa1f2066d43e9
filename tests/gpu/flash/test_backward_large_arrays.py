"""Gradients past 2³¹ elements, grids past 65,535 blocks, and the bound on scratch memory.

Each test makes a small call before it takes the device's memory, so that no other worker waits while it compiles.
"""

import numpy as np
import pytest

from tests.attention_cases import make_inputs
from tests.gpu.calls import each, on_both_paths
from tests.gpu.flash.backward_calls import (
    assert_right,
    backward,
    for_backward,
    rounded_reference,
    run_backward,
    with_zero_results,
)
from tests.gpu.flash.calls import check_each, device_zeros, float_arrays
from tests.gpu.flash.far_ends import DENSE_FAR_ENDS, put_at_far_end, with_pages_past_two_to_the_31
from tests.gpu.flash.schedules import DENSE_128, MLA, MLA_512, PREFILL, PREFILL_128
from tests.gpu.transfers import download, far_end

pytestmark = [*on_both_paths, pytest.mark.usefixtures("large_gpu")]

WIDE_PAGED = PREFILL_128.but(heads=32, key_heads=8)
# A small problem, and the sizes that make it ten times as long as is usual.
TEN_TIMES_USUAL = {
    "dense": (DENSE_128.but(batch=1, heads=4, key_heads=4), [{"rows": 81920, "length": 81920}]),
    "paged": (
        WIDE_PAGED,
        [
            {"lengths": (40960,), "rows": 40960},
            {"lengths": (81920,) * 2, "rows": 512},
            {"lengths": (41216,) * 32, "rows": 16, "shared_pages": 2560},
        ],
    ),
    "mla": (MLA_512, [{"lengths": (40960,), "rows": 4096}]),
}


def warmed_up_inputs(problem):
    inputs = for_backward(make_inputs(problem), rounded_reference, with_lse=False)
    run_backward(inputs)
    return inputs


def assert_right_at_far_end(grads, inputs):
    assert_right(download({name: far_end(grad, inputs[name].shape) for name, grad in grads.items()}), inputs)


@each("case", DENSE_FAR_ENDS)
def test_dense_data_at_the_far_end(case, request):
    """The other rows have no incoming gradient, so they add nothing to a key's."""
    small, large_sizes = case
    inputs = warmed_up_inputs(small)
    request.getfixturevalue("meter")
    arrays = with_zero_results(device_zeros(small.but(**large_sizes)))
    put_at_far_end(arrays, float_arrays(inputs))
    assert_right_at_far_end(backward(arrays), inputs)


@each("problem", {"paged": PREFILL.but(shared_pages=2), "mla": MLA})
def test_live_pages_at_the_far_end(problem, request):
    inputs = warmed_up_inputs(problem)
    request.getfixturevalue("meter")
    grads = backward(with_pages_past_two_to_the_31(inputs))
    assert_right_at_far_end(grads, inputs)
    for name in (name for name in grads if name.endswith("cache")):
        skipped = grads[name].shape[0] - len(inputs[name])
        for first in (0, skipped // 2, skipped - 100):
            assert not grads[name][first : first + 100].get().view(np.uint8).any(), f"{name}, from page {first}"


@each("case", TEN_TIMES_USUAL)
def test_scratch_stays_under_its_bound(case, request):
    def check(sizes):
        arrays = with_zero_results(device_zeros(small.but(**sizes)))
        scratch, limit = meter.scratch_and_limit(lambda: backward(arrays), arrays)
        assert 0 <= scratch < limit

    small, large_sizes = case
    backward(with_zero_results(device_zeros(small)))
    meter = request.getfixturevalue("meter")
    check_each(check, large_sizes)
