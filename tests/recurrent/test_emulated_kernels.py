"""The real kernels and plans, run on the CPU. With few multiprocessors, small problems take every schedule."""

import shutil

import numpy as np
import pytest

from tests.emulator.execute import execute, view_of
from tests.recurrent_cases import DTYPES, INPUT_OF_GRADIENT, Problem, assert_accurate, make_inputs
from warpmark.recurrent import planning
from warpmark.runtime.device import Gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

GRADIENTS = tuple(INPUT_OF_GRADIENT.values())
NARROW = Problem(1, 2, 1, 150, 40, 72)
WIDE = Problem(1, 2, 1, 300, 136, 40)
STATELESS = Problem(1, 2, 1, 150, 136, 136, has_state=False, has_grad_state=False)

# The problem, the multiprocessors, and a kernel that shows the schedule to be the one meant.
SCHEDULES = {
    "sliced": (NARROW, 132, "sweep_backward"),
    "whole_heads": (NARROW, 2, "sweep_backward"),
    "deep": (NARROW.but(key_width=72, value_width=40).as_retnet(), 2, "sweep_forward"),
    "segmented": (Problem(1, 1, 1, 2100, 16, 24), 4, "segment_carry"),
    "blocked": (WIDE, 3, "block_carry_term"),
    "blocked_with_key": (WIDE.but(key_width=40, value_width=136).as_retnet(), 3, "block_carry_term"),
    "symmetric": (STATELESS.but(include_current=True), 3, "block_scores"),
    "unaligned": (Problem(2, 2, 1, 67, 5, 7), 132, "sweep_backward"),
    "step": (Problem(2, 2, 1, 1, 40, 72), 132, "step"),
    "split_step": (Problem(1, 2, 2, 1, 600, 72, include_current=True), 132, "step"),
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hopper_kernels_match_the_reference(schedule, dtype):
    problem, multiprocessors, telling_kernel = SCHEDULES[schedule]
    inputs = make_inputs(problem.but(dtype=dtype))
    results, kernels = run(inputs, Gpu("sm_90a", multiprocessors), saves=dtype != "float16")
    assert telling_kernel in kernels
    assert_accurate(results, inputs)


@pytest.mark.parametrize(
    ("schedule", "dtype"), [("whole_heads", "bfloat16"), ("sliced", "float32"), ("blocked", "bfloat16")]
)
def test_portable_kernels_match_the_reference(schedule, dtype):
    problem, multiprocessors, _ = SCHEDULES[schedule]
    inputs = make_inputs(problem.but(dtype=dtype))
    assert_accurate(run(inputs, Gpu("sm_80", multiprocessors))[0], inputs)


@pytest.mark.parametrize("name", GRADIENTS[:4])
@pytest.mark.parametrize("schedule", ["whole_heads", "blocked"])
def test_one_gradient_alone(schedule, name):
    problem, multiprocessors, _ = SCHEDULES[schedule]
    inputs = make_inputs(problem)
    results, _ = run(inputs, Gpu("sm_90a", multiprocessors), need={name})
    assert set(results) == {"context", "state", f"grad_{name}"}
    assert_accurate(results, inputs)


def test_windows_of_time_give_the_results_of_one(monkeypatch):
    inputs, gpu = make_inputs(WIDE), Gpu("sm_90a", 3)
    _, whole = run(inputs, gpu)
    monkeypatch.setattr(planning, "SCRATCH_ALLOWANCE_BYTES", -(1 << 30))
    results, windowed = run(inputs, gpu)
    assert windowed.count("block_mix") > 2 * whole.count("block_mix")
    assert_accurate(results, inputs)


@pytest.mark.parametrize("empty", ["batch", "heads", "length", "key_width", "value_width"])
def test_empty_dimension(empty):
    inputs = make_inputs(NARROW.but(**{empty: 0}))
    assert_accurate(run(inputs, Gpu("sm_90a", 132))[0], inputs)
