"""Arrays past 2³¹ elements, grids past 65,535 blocks, and the bound on scratch memory."""

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import Paged, assert_accurate, make_inputs
from tests.gpu.calls import assert_same_bits, each, on_both_paths
from tests.gpu.flash.appending import APPEND, append, append_inputs, appended
from tests.gpu.flash.calls import device_zeros, float_arrays, forward, on_device, output_buffers
from tests.gpu.flash.far_ends import DENSE_FAR_ENDS, FULL_WIDTH, put_at_far_end, with_pages_past_two_to_the_31
from tests.gpu.flash.schedules import DECODE, DECODE_128, DENSE_128, MLA, MLA_512, PREFILL, PREFILL_128
from tests.gpu.transfers import download, far_end
from warpmark_bench.workloads.page_tables import as_arrays

pytestmark = [*on_both_paths, pytest.mark.usefixtures("large_gpu", "meter")]

TEN_TIMES_USUAL = {
    "dense": DENSE_128.but(batch=1, heads=8, key_heads=8, rows=81920, length=81920),
    "dense_float32": DENSE_128.but(batch=1, heads=12, key_heads=12, rows=720, length=72000, dtype="float32"),
    "history": PREFILL_128.but(heads=32, key_heads=8, lengths=(81920,) * 2, rows=512),
    "decode": DECODE_128.but(heads=32, key_heads=8, lengths=(327680,)),
    "mla": MLA_512.but(heads=128, lengths=(40960,) * 8, rows=1),
}


def assert_accurate_at_far_end(results, inputs):
    shapes = {name: buffer.device.shape for name, buffer in output_buffers(inputs).items()}
    assert_accurate(download({name: far_end(results[name], shape) for name, shape in shapes.items()}), inputs)


@each("case", DENSE_FAR_ENDS)
def test_dense_data_at_the_far_end(case):
    small, large_sizes = case
    inputs, arrays = make_inputs(small), device_zeros(small.but(**large_sizes))
    put_at_far_end(arrays, float_arrays(inputs))
    assert_accurate_at_far_end(forward(arrays), inputs)


@each("problem", {"paged": PREFILL, "decode": DECODE.but(page_size=1), "mla": MLA})
def test_live_pages_at_the_far_end(problem):
    inputs = make_inputs(problem)
    assert_accurate(download(forward(with_pages_past_two_to_the_31(inputs))), inputs)


def test_append_at_the_far_end():
    inputs = append_inputs(APPEND)
    cache = append(with_pages_past_two_to_the_31(inputs))["cache"]
    assert_same_bits({"cache": far_end(cache, inputs["cache"].shape).get()}, {"cache": appended(**inputs)})


def test_live_rows_after_two_to_the_31_elements_and_66000_empty_sequences():
    inputs = make_inputs(Paged(heads=64, lengths=(50, 7), rows=3, **FULL_WIDTH))
    plan, idle_rows, idle_sequences = as_arrays(inputs["plan"]), 2**19, 66000
    large_plan = plan._replace(
        tables=np.pad(plan.tables, ((idle_sequences, 0), (0, 0))),
        lengths=np.pad(plan.lengths, (idle_sequences, 0)),
        sequence_ids=np.concatenate([np.arange(idle_rows) % idle_sequences, plan.sequence_ids + idle_sequences]),
        positions=np.pad(plan.positions, (idle_rows, 0)),
    )
    query = cp.zeros((len(large_plan.positions), *inputs["query"].shape[1:]), inputs["query"].dtype)
    put_at_far_end({"query": query}, {"query": inputs["query"]})
    results = forward(on_device(inputs) | {"query": query, "plan": wm.PagePlan(*large_plan)})
    assert_accurate_at_far_end(results, inputs)
    assert np.isneginf(results["lse"][idle_rows - idle_sequences : idle_rows].get()).all()


@each("problem", TEN_TIMES_USUAL)
def test_scratch_stays_under_its_bound(meter, problem):
    arrays = device_zeros(problem)
    scratch, limit = meter.scratch_and_limit(lambda: forward(arrays), arrays)
    assert 0 <= scratch < limit
