"""Arrays past 2³¹ elements, grids past 65,535 blocks, and the bound on scratch memory."""

import pytest

import warpmark as wm
from tests.gpu.allocators import MemoryMeter
from tests.gpu.calls import backward, both_passes, each, forward, on_both_paths
from tests.gpu.transfers import device_zeros, download, far_end, overwrite
from tests.recurrent_cases import Inputs, Problem, Results, assert_accurate, make_inputs

pytestmark = [*on_both_paths, pytest.mark.usefixtures("meter")]

STATELESS = {"has_state": False, "has_grad_state": False}

# A small problem, and the sizes of the large one that ends with it. All that comes before it is zero.
FAR_ENDS = {
    "batches": (Problem(1, 2, 2, 512, 64, 64), {"batch": 2**15 + 1}),
    "time": (Problem(1, 1, 1, 200, 64, 64, has_state=False), {"length": 2**25 + 200}),
    "states": (Problem(2, 4, 1, 3, 128, 128), {"batch": 2**15 + 2}),
    "states_step": (Problem(2, 4, 1, 1, 128, 128), {"batch": 2**15 + 2}),
    "wide_batches": (Problem(1, 2, 1, 256, 2048, 64), {"batch": 2**11 + 1}),
    "wide_batches_stateless": (Problem(1, 2, 1, 128, 4096, 64, **STATELESS), {"batch": 2**11 + 1}),
}
MANY_HEADS = {
    "narrow": Problem(1, 4, 1, 5, 16, 72),
    "step": Problem(1, 4, 1, 1, 16, 72),
    "wide": Problem(1, 4, 1, 5, 136, 16),
    "wide_stateless": Problem(1, 4, 1, 5, 136, 16, **STATELESS),
}
TEN_TIMES_USUAL = {
    "train": Problem(8, 16, 1, 40960, 64, 128),
    "train_heads": Problem(4, 16, 16, 81920, 128, 128),
    "long": Problem(1, 8, 1, 655360, 64, 128),
    "bdh": Problem(32, 4, 1, 5120, 8192, 256, has_decay=False, **STATELESS),
    "bdh_long": Problem(2, 4, 1, 81920, 2048, 256),
    "largest_state": Problem(1, 1, 1, 2100, 65536, 1024, "float32", **STATELESS),
}


def run_at_far_end(inputs: Inputs, small: Problem, large: Problem) -> tuple[Results, bool]:
    """The results at the far end, and whether the context and the query's gradient start with zeros."""
    arrays = device_zeros(large)
    shapes = small.input_shapes()
    overwrite({name: far_end(arrays[name], shape) for name, shape in shapes.items() if small.is_given(name)}, inputs)
    results = both_passes(arrays)
    shapes = small.result_shapes()
    starts = [results[name][0, 0, 0].get() for name in ("context", "grad_query")]
    ends = {name: far_end(results[name], shape) for name, shape in shapes.items() if small.has_result(name)}
    return download(ends), all((start == 0).all() for start in starts)


def check_far_end(small: Problem, **large_sizes: int) -> None:
    inputs = make_inputs(small)
    results, starts_with_zeros = run_at_far_end(inputs, small, small.but(**large_sizes))
    assert_accurate(results, inputs)
    assert starts_with_zeros


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("case", FAR_ENDS)
def test_live_data_past_two_to_the_31_elements(case: str) -> None:
    small, large_sizes = FAR_ENDS[case]
    check_far_end(small, **large_sizes)


@pytest.mark.parametrize("dimension", ["batch", "heads"])
@each("problem", MANY_HEADS)
def test_more_than_65535_batches_or_heads(problem: Problem, dimension: str) -> None:
    small = problem if dimension == "heads" else problem.but(batch=problem.heads, heads=1)
    check_far_end(small, **{dimension: 66000})


@pytest.mark.usefixtures("large_gpu")
def test_short_heads_whose_scratch_takes_several_groups() -> None:
    check_far_end(Problem(1, 16, 1, 4, 8, 136, **STATELESS), batch=100_000)


def scratch_and_limit(meter: MemoryMeter, problem: Problem) -> dict[str, tuple[int, int]]:
    arrays, saved = device_zeros(problem), wm.Saved()
    forward_inputs = arrays | {"grad_context": None, "grad_state": None}

    return {
        "backward": meter.scratch_and_limit(lambda: backward(arrays), arrays),
        "forward, saving": meter.scratch_and_limit(lambda: forward(arrays, saved=saved), forward_inputs),
        "backward, saved": meter.scratch_and_limit(lambda: backward(arrays, saved=saved), arrays),
    }


@pytest.mark.usefixtures("large_gpu")
@each("problem", TEN_TIMES_USUAL)
def test_scratch_stays_under_its_bound(meter: MemoryMeter, problem: Problem) -> None:
    figures = scratch_and_limit(meter, problem)
    assert all(0 <= scratch < limit for scratch, limit in figures.values()), f"bytes of scratch and limit: {figures}"
