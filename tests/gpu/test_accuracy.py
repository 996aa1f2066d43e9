"""Every schedule, type, width and option against the float64 reference."""

import numpy as np
import pytest

from tests.gpu.calls import (
    BLOCKED,
    DEEP,
    SEGMENTED,
    SINGLE_BLOCK,
    SLICED,
    WHOLE_HEADS,
    check_inputs,
    check_problem,
    each,
    each_dtype,
    each_schedule,
    on_both_paths,
)
from tests.recurrent_cases import Problem, make_inputs

pytestmark = on_both_paths

SINGLE_CHANGES = {
    "key": {"has_key": True},
    "include_current": {"include_current": True},
    "no_state": {"has_state": False},
    "no_decay": {"has_decay": False},
    "no_grad_state": {"has_grad_state": False},
    "query_and_value_alone": {"has_state": False, "has_decay": False, "has_grad_state": False},
}
FULL_TILES = {
    "64x64": WHOLE_HEADS.but(key_width=64, value_width=64, length=128),
    "64x128": WHOLE_HEADS.but(batch=8, heads=16, key_width=64, value_width=128, length=128),
    "128x64": WHOLE_HEADS.but(key_width=128, value_width=64),
    "128x128": WHOLE_HEADS.but(key_width=128, value_width=128).as_retnet(),
    "sliced_128x128": SLICED.but(key_width=128, value_width=128),
    "segmented_128x128": SEGMENTED.but(key_width=128, value_width=128, length=2048),
    "deep_512x256": DEEP.but(key_width=512, value_width=256, length=128),
    "two_blocks_resident": WHOLE_HEADS.but(key_width=32, value_width=32, length=128),
    "segmented_16x16": SEGMENTED.but(key_width=16, value_width=16, length=4096),
    "blocked": BLOCKED.but(key_width=256, value_width=256, length=2048),
    "single_block": SINGLE_BLOCK.but(key_width=256, value_width=256, length=512, has_decay=False),
}


@each_dtype
@each_schedule
def test_shared_value_without_key(problem: Problem, dtype: str) -> None:
    check_problem(problem.but(dtype=dtype))


@each_dtype
@each_schedule
def test_key_current_token_and_value_per_head(problem: Problem, dtype: str) -> None:
    check_problem(problem.but(dtype=dtype).as_retnet())


@each("change", SINGLE_CHANGES)
@each_schedule
def test_one_option_at_a_time(problem: Problem, change: dict) -> None:
    check_problem(problem.but(dtype="float32", **change))


@each_schedule
def test_value_per_head_without_key(problem: Problem) -> None:
    check_problem(problem.but(dtype="float32", value_heads=problem.heads))


@each_dtype
@each("problem", FULL_TILES)
def test_sizes_that_fill_their_tiles(problem: Problem, dtype: str) -> None:
    check_problem(problem.but(dtype=dtype))


@pytest.mark.parametrize("heads", [1, 5, 7, 33, 101])
def test_shared_value_gradient_sums_any_number_of_heads(heads: int) -> None:
    check_problem(WHOLE_HEADS.but(batch=-(-100 // heads), heads=heads))


@each_dtype
@each_schedule
def test_same_signed_inputs(problem: Problem, dtype: str) -> None:
    """Nothing cancels here, so truncation adds up, and the decay's gradient is judged against its own size."""
    inputs = make_inputs(problem.but(dtype=dtype))
    for name, array in inputs.items():
        if isinstance(array, np.ndarray) and name != "decay":
            inputs[name] = (abs(array) / 4).astype(array.dtype)
    check_inputs(inputs)
