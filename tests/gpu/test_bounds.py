"""Nothing is read or written outside the arrays.

Poison around the arrays shows most faults in an ordinary run. These tests are also small, and give every array an
allocation of its own, to suit `compute-sanitizer --tool memcheck python -m pytest tests/gpu/test_bounds.py`.
"""

import pytest

import warpmark as wm
from tests.gpu.calls import (
    BLOCKED,
    DEEP,
    SEGMENTED,
    SINGLE_BLOCK,
    SLICED,
    SPLIT_STEP,
    STEP,
    WHOLE_HEADS,
    check_layouts,
    check_problem,
    each,
    each_dtype,
    each_schedule,
    on_both_paths,
)
from tests.gpu.layouts import Layout, fenced, offset_by_one, reversed_axes
from tests.recurrent_cases import Problem

pytestmark = [*on_both_paths, pytest.mark.usefixtures("unpooled_memory")]

ODD_SIZES = {
    "sliced": SLICED.but(length=67, key_width=37, value_width=67),
    "whole_heads": WHOLE_HEADS.but(length=65, key_width=63, value_width=127),
    "deep": DEEP.but(key_width=293, value_width=147),
    "segmented": SEGMENTED.but(length=2053, key_width=37, value_width=67),
    "blocked": BLOCKED.but(length=1031, key_width=131, value_width=67),
    "single_block": SINGLE_BLOCK.but(length=131, key_width=257, value_width=129),
    "step": STEP.but(key_width=37, value_width=67),
    "split_step": SPLIT_STEP.but(key_width=4099, value_width=67),
}


@each_dtype
@each_schedule
def test_aligned_rows_that_end_with_their_allocation(problem: Problem, dtype: str) -> None:
    check_problem(problem.but(dtype=dtype), saved=wm.Saved())


@each_dtype
@each("problem", ODD_SIZES)
def test_unaligned_rows_that_end_with_their_allocation(problem: Problem, dtype: str) -> None:
    check_problem(problem.but(dtype=dtype).as_retnet())


@pytest.mark.parametrize("layout", [fenced, offset_by_one, reversed_axes])
@each_schedule
def test_inputs_and_outputs_with_poison_around_them(problem: Problem, layout: Layout) -> None:
    check_layouts(problem, input_layout=layout, output_layout=layout)
