"""Gradients at head sizes from 1 to their limits, and at lengths that are empty or ragged against a tile."""

import pytest

from tests.attention_cases import Dense, make_inputs
from tests.gpu.calls import each, on_both_paths
from tests.gpu.flash.backward_calls import (
    assert_right,
    check_backward_alone,
    for_backward,
    rounded_reference,
    run_backward,
)
from tests.gpu.flash.calls import check_each
from tests.gpu.flash.schedules import DENSE, MLA, PREFILL, RAGGED_LENGTHS, WIDE, each_operation

pytestmark = on_both_paths


@each("problem", {name: problem for name, problem in WIDE.items() if "decode" not in name})
def test_wide_heads(problem):
    """In a few tiles each way, and in more tiles than there are multiprocessors."""
    if isinstance(problem, Dense):
        sizes = [{"batch": 1, "rows": 70}, {"batch": 68, "heads": 2, "rows": 3, "length": 5, "causal": False}]
    else:
        sizes = [
            {"rows": (300 // problem.heads, 2, 9, 3), "shared_pages": 2, "shuffled_rows": True},
            {"lengths": (5,) * 140, "rows": 1, "heads": 2, "page_size": 3},
        ]
    check_each(check_backward_alone, [problem.but(**change) for change in sizes])


@each_operation
def test_narrow_heads(problem):
    widths = [(1, 1), (1, 56), (40, 1), (2, 3), (8, 8), (17, 31), (64, 63), (64, 64)]
    second = "rope_width" if problem is MLA else "value_width"
    check_each(check_backward_alone, [problem.but(key_width=first, **{second: other}) for first, other in widths])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ragged_dense_lengths(dtype):
    # One head to a key head, so that the rows meet a tile's end exactly.
    sizes = [(size, size, True) for size in RAGGED_LENGTHS]
    sizes += [
        (*pair, index % 2 == 0) for index, size in enumerate(RAGGED_LENGTHS) for pair in ((size, 131), (67, size))
    ]
    problems = [
        Dense(batch=1 + 8 // rows, key_heads=2, rows=rows, length=length, causal=causal, dtype=dtype)
        for rows, length, causal in sizes
    ]
    check_each(check_backward_alone, problems)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("problem", {"paged": PREFILL, "mla": MLA})
def test_ragged_paged_lengths(problem, dtype):
    problem = problem.but(heads=1, key_heads=1, lengths=RAGGED_LENGTHS, dtype=dtype)
    rows_and_masks = [(1, True), (RAGGED_LENGTHS, True), (RAGGED_LENGTHS[::-1], False)]
    check_each(check_backward_alone, [problem.but(rows=rows, causal=causal) for rows, causal in rows_and_masks])


@each_operation
def test_empty_dimensions(problem):
    def check(change):
        inputs = for_backward(make_inputs(problem.but(**change)), rounded_reference)
        assert_right(run_backward(inputs), inputs)

    if problem is DENSE:
        changes = [{"batch": 0}, {"batch": 0, "key_range": ()}, {"heads": 0, "key_heads": 0}, {"length": 0}]
    else:
        changes = [{"lengths": (), "rows": ()}, {"lengths": (0, 0), "rows": (70, 1)}]
    check_each(check, [{"rows": 0}, {"heads": 0}, *changes])
