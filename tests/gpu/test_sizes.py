"""Sizes that are empty, ragged against a tile, or at a stated limit."""

import numpy as np
import pytest

from tests.gpu.calls import (
    BLOCKED,
    SEGMENTED,
    SINGLE_BLOCK,
    SLICED,
    STEP,
    WHOLE_HEADS,
    check_layouts,
    check_problem,
    each,
    on_both_paths,
    run,
)
from tests.recurrent_cases import Problem, make_inputs

pytestmark = on_both_paths

RAGGED_LENGTHS = {
    "sliced": (SLICED, [2, 15, 17, 63, 64, 65, 127, 129, 251, 257, 769]),
    "whole_heads": (WHOLE_HEADS, [1, 2, 63, 64, 129, 193]),
    "segmented": (SEGMENTED, [2003, 2047, 2049, 4097]),
    "blocked": (BLOCKED, [2, 33, 64, 65, 127, 129, 255, 256, 257, 511, 513, 1023, 1025, 2049]),
    "single_block": (SINGLE_BLOCK, [2, 33, 64, 65, 127, 128, 129, 257, 1031]),
}
# In 16-bit types, the widths that are a multiple of 8 take the aligned loader, and the rest the other.
RAGGED_WIDTHS = [(1, 1), (1, 72), (40, 1), (8, 8), (63, 65), (65, 63), (127, 128), (128, 129), (129, 127), (257, 255)]
LIMITS = {
    "widest_key": Problem(1, 2, 1, 9, 65536, 16),
    "widest_key_step": Problem(2, 1, 1, 1, 65536, 32),
    "widest_key_stateless": SINGLE_BLOCK.but(batch=1, length=9, key_width=65536),
    "widest_value": BLOCKED.but(length=300, key_width=40, value_width=1024),
    "widest_value_step": STEP.but(value_width=1024),
}


@each(
    "problem",
    {
        f"{name}-{length}": problem.but(length=length)
        for name, (problem, lengths) in RAGGED_LENGTHS.items()
        for length in lengths
    },
)
def test_ragged_lengths(problem: Problem) -> None:
    check_layouts(problem.but(dtype="float32"))


@pytest.mark.parametrize("length", [1, 67])
@pytest.mark.parametrize(("key_width", "value_width"), RAGGED_WIDTHS)
def test_ragged_widths(key_width: int, value_width: int, length: int) -> None:
    # Narrow rows get more sequences, since the error of a handful of numbers is down to luck.
    batch = 25 if min(key_width, value_width) < 100 else 3
    check_layouts(WHOLE_HEADS.but(batch=batch, length=length, key_width=key_width, value_width=value_width))


@each("problem", LIMITS)
def test_widths_at_their_limits(problem: Problem) -> None:
    check_problem(problem)


@pytest.mark.parametrize("dimension", ["batch", "heads", "length", "key_width", "value_width"])
@each("problem", {"narrow": SLICED, "wide": BLOCKED.as_retnet().but(value_heads=1, value_width=136), "step": STEP})
def test_empty_dimension(problem: Problem, dimension: str) -> None:
    problem = problem.but(**{dimension: 0})
    inputs = make_inputs(problem)
    results = run(inputs)
    # With no tokens the state passes through. With no batch, heads or width, every sum is empty.
    passed_through = {name: inputs[name] for name in ("state", "grad_state")}
    for name, shape in problem.result_shapes().items():
        if problem.has_result(name):
            expected = passed_through.get(name, np.zeros(shape, problem.dtype_of(name)))
            assert (results[name].shape, results[name].dtype) == (shape, expected.dtype), name
            assert np.array_equal(results[name], expected), name


def test_no_tokens_and_no_state_give_a_state_of_zeros() -> None:
    state = run(make_inputs(SLICED.but(length=0, has_state=False)))["state"]
    assert np.array_equal(state, np.zeros(SLICED.result_shapes()["state"]))
