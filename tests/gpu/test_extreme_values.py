"""Decays and magnitudes at the ends of their ranges."""

import numpy as np
import pytest

from tests.gpu.calls import (
    BLOCKED,
    DEEP,
    SEGMENTED,
    SEQUENCE_SCHEDULES,
    SINGLE_BLOCK,
    SLICED,
    STEP,
    WHOLE_HEADS,
    check_inputs,
    each,
    each_dtype,
    each_schedule,
    on_both_paths,
    run,
)
from tests.gpu.transfers import map_arrays
from tests.recurrent_cases import FLOAT16_SCALES, Problem, assert_accurate, make_inputs, scaled, with_faded_state

pytestmark = on_both_paths

DECAYS = [0, 1e-30, 0.37, 0.999999, 1, 1.001, -0.01]
DECAY_PROBLEMS = {
    "sliced": SLICED.as_retnet(),
    "whole_heads": WHOLE_HEADS.but(length=130),
    "deep": DEEP,
    "segmented": SEGMENTED.but(batch=2),
    "blocked": BLOCKED.but(batch=2, length=2100),
    "single_block": SINGLE_BLOCK.as_retnet(),
    "step": STEP,
}
each_wide_range_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.mark.parametrize("decay", DECAYS)
@each_dtype
@each("problem", DECAY_PROBLEMS)
def test_extreme_decay(problem: Problem, dtype: str, decay: float) -> None:
    # All heads take the same decay, since one that remembers more would drown out the others' error.
    check_inputs(make_inputs(problem.but(dtype=dtype)) | {"decay": np.full(problem.heads, decay, np.float32)})


@each("scales", FLOAT16_SCALES)
@each_schedule
def test_float16_intermediates_past_its_range(problem: Problem, scales: dict[str, float]) -> None:
    check_inputs(scaled(make_inputs(problem.but(dtype="float16").as_retnet()), **scales))


@pytest.mark.parametrize("zeros", ["key", "value"])
@each("problem", SEQUENCE_SCHEDULES)
def test_float16_state_far_below_its_range(problem: Problem, zeros: str) -> None:
    check_inputs(with_faded_state(problem, zeros))


@each_wide_range_dtype
@each_schedule
def test_rows_that_mix_tiny_and_huge_values(problem: Problem, dtype: str) -> None:
    scale = np.resize([1e-20, 1e20], problem.key_width)
    inputs = make_inputs(problem.but(dtype=dtype).as_retnet())
    # Each tiny column meets a huge one, so that every column counts in the context.
    check_inputs(scaled(inputs, query=scale, key=1 / scale, state=1 / scale[:, None], grad_state=scale[:, None]))


@pytest.mark.parametrize("scale", [1e-22, 1e22])
@each_schedule
def test_float32_far_from_one(problem: Problem, scale: float) -> None:
    inputs = make_inputs(problem.but(dtype="float32"))
    check_inputs(scaled(inputs, value=scale, state=scale, grad_context=1 / scale, grad_state=1 / scale))


@each("problem", {"width": BLOCKED.but(length=40, key_width=16384), "time": SEGMENTED.but(heads=1, length=16384)})
def test_long_same_signed_float32_sums(problem: Problem) -> None:
    inputs = make_inputs(problem.but(dtype="float32", has_decay=False))
    check_inputs(map_arrays(abs, inputs))


@each_dtype
@each_schedule
def test_one_infinity_spoils_only_its_own_sequence(problem: Problem, dtype: str) -> None:
    inputs = make_inputs(problem.but(batch=problem.batch + 1, dtype=dtype).as_retnet())
    inputs["value"][-1, 0, 0, 0] = np.inf
    results = run(inputs)
    assert not np.isfinite(results["context"][-1, 0, 0, 0].astype(np.float32))

    del results["grad_decay"]  # A sum over the batch.
    other_inputs = map_arrays(lambda array: array[:-1], inputs) | {"decay": inputs["decay"]}
    assert_accurate(map_arrays(lambda array: array[:-1], results), other_inputs)
