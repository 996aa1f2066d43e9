"""A call that is refused, or runs out of memory, does no harm."""

import math

import cupy as cp
import numpy as np
import pytest

from tests.attention_cases import assert_accurate, make_inputs, make_plan
from tests.gpu.calls import assert_same_bits, each
from tests.gpu.flash.calls import (
    check_failing_allocations,
    device_zeros,
    float_arrays,
    forward,
    on_device,
    output_buffers,
    run,
)
from tests.gpu.flash.schedules import DENSE, MLA, PREFILL, each_main_schedule, each_operation
from tests.gpu.transfers import assert_untouched, download

pytestmark = pytest.mark.gpu

# A problem, the arguments that are taken from another one, and how that differs. The first argument is at fault.
MISFITS = {
    "mixed_types": (DENSE, ["value"], {"dtype": "float16"}),
    "key_width": (DENSE, ["key"], {"key_width": 48}),
    "key_batch": (DENSE, ["key", "value"], {"batch": 1}),
    "value_length": (DENSE, ["value"], {"length": 209}),
    "value_heads": (DENSE, ["value"], {"key_heads": 1}),
    "head_ratio": (DENSE, ["key", "value"], {"key_heads": 3}),
    "key_range_batch": (DENSE, ["key_range"], {"key_range": ((0, 9),)}),
    "query_past_1024": (DENSE, ["query", "key"], {"key_width": 1025}),
    "value_past_1024": (DENSE, ["value"], {"value_width": 1025}),
    "paged_mixed_types": (PREFILL, ["key_cache"], {"dtype": "float32"}),
    "paged_head_ratio": (PREFILL, ["key_cache", "value_cache"], {"key_heads": 3}),
    "page_size": (PREFILL, ["key_cache", "value_cache"], {"page_size": 17}),
    "page_count": (PREFILL, ["key_cache", "value_cache"], {"lengths": (210, 0, 77, 100)}),
    "plan_rows": (PREFILL, ["plan"], {"rows": 1}),
    "latent_width": (MLA, ["latent_cache"], {"key_width": 48}),
    "rope_width": (MLA, ["rope_cache"], {"rope_width": 16}),
    "rope_heads": (MLA, ["query_rope"], {"heads": 2}),
    "rope_past_256": (MLA, ["query_rope", "rope_cache"], {"rope_width": 257}),
}


def assert_refused(problem, changes, argument):
    buffers = output_buffers(make_inputs(problem))
    with pytest.raises((TypeError, ValueError), match=argument):
        forward(device_zeros(problem) | changes, out=tuple(buffer.device for buffer in buffers.values()))
    assert_untouched(buffers)


@each("case", MISFITS)
def test_arguments_that_do_not_fit(case):
    problem, arguments, difference = case
    other = device_zeros(problem.but(**difference))
    assert_refused(problem, {name: other[name] for name in arguments}, arguments[0])


@each_operation
def test_host_arrays_other_types_and_other_ranks(problem):
    for name, host in float_arrays(make_inputs(problem)).items():
        for wrong in (host, cp.zeros(host.shape, np.float64), cp.zeros(host.shape[1:], host.dtype), None):
            assert_refused(problem, {name: wrong}, name)


@each_operation
def test_scale_that_is_no_finite_number(problem):
    for scale in (math.nan, math.inf, -math.inf, "1"):
        assert_refused(problem, {"scale": scale}, "scale")


def test_key_range_that_is_no_int32_device_array():
    for wrong in (np.zeros((2, 2), np.int32), [[0, 9], [0, 9]], cp.zeros((2, 2), np.int64), cp.zeros((2, 3), np.int32)):
        assert_refused(DENSE, {"key_range": wrong}, "key_range")


@each("problem", {"paged": PREFILL, "mla": MLA})
def test_plan_that_is_no_plan(problem):
    for wrong in (None, make_plan(problem)):
        assert_refused(problem, {"plan": wrong}, "plan")


@each_operation
def test_out_buffers_that_do_not_fit_or_overlap_an_input(problem):
    inputs = make_inputs(problem.but(value_width=problem.key_width))
    arrays = on_device(inputs)
    shape, dtype = inputs["query"].shape, inputs["query"].dtype
    for out, message in [
        (cp.empty((*shape[:-1], 8), dtype), "out"),
        (cp.empty(shape, np.float32), "out"),
        ((None, cp.empty(shape[:-1], dtype)), "lse"),
        ((None, None, None), "out"),
        (arrays["query"], "query"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            forward(arrays, out=out)
    assert_same_bits(download(forward(arrays)), run(inputs))


@each_operation
def test_work_runs_on_the_inputs_device_and_mixed_devices_are_refused(problem, second_gpu):
    inputs = make_inputs(problem)
    with second_gpu:
        arrays = on_device(inputs)
    results = forward(arrays)
    assert results["output"].device == second_gpu
    assert_accurate(download(results), inputs)
    name = list(float_arrays(arrays))[-1]
    assert_refused(problem, {name: arrays[name]}, name)


@each_main_schedule
def test_each_allocation_may_fail_and_the_next_call_works(problem):
    check_failing_allocations(forward, make_inputs(problem))
