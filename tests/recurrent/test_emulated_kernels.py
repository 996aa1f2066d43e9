"""The real kernels and plans, run on the CPU."""

import shutil

import numpy as np
import pytest

from tests.emulator.execute import execute, view_of
from tests.recurrent.schedules import (
    any_schedule,
    blocked,
    direct,
    preferring,
    segmented_sweeps,
    sliced_blocks,
    whole_sweeps,
)
from tests.recurrent_cases import (
    DTYPES,
    FLOAT16_SCALES,
    INPUT_OF_GRADIENT,
    Problem,
    assert_accurate,
    make_inputs,
    scaled,
    with_faded_state,
)
from warpmark.recurrent import planning
from warpmark.runtime.device import Gpu
from warpmark_bench.errors import allowed_error, relative_error
from warpmark_bench.workloads.recurrent_reference import reference

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

GRADIENTS = tuple(INPUT_OF_GRADIENT.values())
NARROW = Problem(1, 2, 1, 150, 40, 72)
WIDE = Problem(2, 2, 1, 300, 136, 40)
STATELESS = Problem(1, 2, 1, 150, 136, 136, has_state=False, has_grad_state=False)

# The problem, the multiprocessors, the kind of schedule, and a kernel that shows it to be the one meant.
SCHEDULES = {
    "sliced": (NARROW, 132, whole_sweeps, "sweep_backward"),
    "whole_heads": (NARROW.but(batch=3, length=70), 2, whole_sweeps, "sweep_backward"),
    "deep": (Problem(2, 1, 1, 70, 296, 152).as_retnet(), 2, whole_sweeps, "sweep_forward"),
    "segmented": (Problem(1, 1, 1, 1100, 16, 24), 8, segmented_sweeps, "segment_carry"),
    "stretched": (Problem(1, 1, 1, 1100, 72, 24, has_grad_state=False), 6, segmented_sweeps, "segment_carry"),
    "blocked": (WIDE, 3, blocked, "block_carry_term"),
    "blocked_with_key": (WIDE.but(key_width=40, value_width=136).as_retnet(), 3, blocked, "block_carry_term"),
    "sliced_blocks": (Problem(3, 2, 1, 40, 264, 72), 132, sliced_blocks, "block_carry_term"),
    "symmetric": (STATELESS.but(include_current=True), 3, blocked, "block_scores"),
    "short_symmetric": (STATELESS.but(batch=3, length=21), 2, blocked, "block_scores"),
    "unaligned": (Problem(2, 2, 1, 67, 5, 7), 132, whole_sweeps, "sweep_backward"),
    "step": (Problem(2, 2, 1, 1, 40, 72), 132, any_schedule, "step"),
    "split_step": (Problem(2, 2, 1, 1, 3100, 16, include_current=True), 132, any_schedule, "step"),
}


def run(inputs, gpu, saves=False, need=GRADIENTS):
    """Returns the results and the names of the kernels that ran."""
    arrays = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
    views = {name: view_of(name, array) for name, array in arrays.items()}
    forward = planning.plan_forward(gpu, views, saves, inputs["include_current"], "grad_state" in views)
    backward = planning.plan_backward(gpu, views, forward.sizes["saved"] > 0, inputs["include_current"], need)
    kept = {}
    arrays_out = [*execute(forward, arrays, kept), *execute(backward, arrays, kept)]
    results = dict(zip(("context", "state", *INPUT_OF_GRADIENT), arrays_out, strict=True))
    kernels = [launch.kernel.name for launch in (*forward.launches, *backward.launches)]
    return {name: array for name, array in results.items() if array is not None}, kernels


def check(schedule, inputs, arch="sm_90a", **options):
    _, multiprocessors, rule, _ = SCHEDULES[schedule]
    with preferring(rule):
        results, kernels = run(inputs, Gpu(arch, multiprocessors), **options)
    assert_accurate(results, inputs)
    return results, kernels


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hopper_kernels_match_the_reference(schedule, dtype):
    problem, *_, telling_kernel = SCHEDULES[schedule]
    _, kernels = check(schedule, make_inputs(problem.but(dtype=dtype)), saves=dtype != "bfloat16")
    assert telling_kernel in kernels


@pytest.mark.parametrize(
    ("schedule", "dtype"),
    [("whole_heads", "float16"), ("sliced", "float32"), ("blocked", "bfloat16"), ("blocked", "float32")],
)
def test_portable_kernels_match_the_reference(schedule, dtype):
    check(schedule, make_inputs(SCHEDULES[schedule][0].but(dtype=dtype)), "sm_80")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    "problem",
    [Problem(2, 2, 1, 37, 5, 7), Problem(1, 2, 1, 64, 64, 128, has_state=False), NARROW.but(key_width=72).as_retnet()],
    ids=["unaligned", "stateless", "largest"],
)
def test_short_float32_sequences_are_formed_directly(problem, arch):
    inputs = make_inputs(problem.but(dtype="float32"))
    with preferring(direct):
        results, kernels = run(inputs, Gpu(arch, 132), need={"state"})
    assert_accurate(results, inputs)
    assert (kernels[0] == "direct_forward") == (arch == "sm_90a" or problem.length <= 64)


@pytest.mark.parametrize("scales", FLOAT16_SCALES)
@pytest.mark.parametrize("schedule", ["sliced", "blocked"])
def test_float16_intermediates_past_its_range(schedule, scales):
    check(
        schedule, scaled(make_inputs(SCHEDULES[schedule][0].but(dtype="float16").as_retnet()), **FLOAT16_SCALES[scales])
    )


@pytest.mark.parametrize("zeros", ["key", "value"])
@pytest.mark.parametrize("schedule", ["sliced", "blocked"])
def test_float16_state_far_below_its_range(schedule, zeros):
    check(schedule, with_faded_state(SCHEDULES[schedule][0], zeros))


@pytest.mark.parametrize("name", GRADIENTS[:4])
@pytest.mark.parametrize("schedule", ["whole_heads", "blocked"])
def test_one_gradient_alone(schedule, name):
    results, _ = check(schedule, make_inputs(SCHEDULES[schedule][0]), need={name})
    assert set(results) == {"context", "state", f"grad_{name}"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("schedule", ["sliced", "blocked", "blocked_with_key"])
def test_a_lone_sequences_decay_gradient_is_far_within_its_bound(schedule, seed):
    """It is one number, so an error of the usual size would pass the bound in some draws."""
    problem = SCHEDULES[schedule][0].but(batch=1, heads=1, value_heads=1, length=140)
    inputs = make_inputs(problem, seed)
    results, _ = check(schedule, inputs, need={"decay"})
    expected = reference(**inputs)
    error = relative_error(results["grad_decay"], expected["grad_decay"], expected["grad_decay_magnitude"])
    assert error < allowed_error(problem.dtype) / 100


@pytest.mark.parametrize("empty", ["batch", "heads", "length", "key_width", "value_width"])
def test_empty_dimension(empty):
    inputs = make_inputs(NARROW.but(**{empty: 0}))
    assert_accurate(run(inputs, Gpu("sm_90a", 132))[0], inputs)
