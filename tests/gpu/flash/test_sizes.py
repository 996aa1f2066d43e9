"""Head sizes from 1 to their limits, and lengths that are empty or ragged against a tile."""

import pytest

from tests.gpu.calls import each, on_both_paths
from tests.gpu.flash.calls import check_each, check_layouts, check_problem
from tests.gpu.flash.schedules import (
    DENSE,
    MLA,
    PREFILL,
    RAGGED_LENGTHS,
    WIDE,
    each_operation,
)

pytestmark = on_both_paths


@each("problem", WIDE)
def test_wide_heads(problem):
    """In whole tiles, with the keys split, and in more tiles than there are multiprocessors."""
    is_decode = problem.rows == 1
    if hasattr(problem, "length"):
        others = [{"batch": 1, "rows": 35, "length": 1100}, {"batch": 68, "rows": 33, "length": 5, "causal": False}]
    elif is_decode:
        others = [{"lengths": tuple(range(140)), "page_size": 5, "heads": 2, "key_heads": 1}]
    else:
        others = [{"lengths": (1100, 3), "rows": (35, 1), "page_size": 1}, {"lengths": (5, 70), "rows": 33}]
    check_each(check_layouts, [problem, *(problem.but(**sizes) for sizes in others)])


@each_operation
def test_narrow_heads(problem):
    # The widths that are a multiple of 8 take the aligned loader, and the rest the other.
    widths = [(1, 1), (1, 56), (40, 1), (2, 3), (8, 8), (17, 31), (63, 64), (64, 63), (64, 64)]
    second = "rope_width" if problem is MLA else "value_width"
    check_each(check_layouts, [problem.but(key_width=first, **{second: other}) for first, other in widths])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_ragged_dense_lengths(causal, dtype):
    # One head to a key head, so that the rows meet a tile's end exactly.
    problem = DENSE.but(key_heads=DENSE.heads, dtype=dtype, causal=causal)
    sizes = [pair for size in RAGGED_LENGTHS for pair in ((size, size), (size, 131), (67, size))]
    check_each(check_layouts, [problem.but(batch=1 + 8 // rows, rows=rows, length=length) for rows, length in sizes])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("problem", {"paged": PREFILL, "mla": MLA})
def test_ragged_paged_lengths(problem, dtype):
    problem = problem.but(heads=1, key_heads=1, lengths=RAGGED_LENGTHS, dtype=dtype)
    row_counts = (1, RAGGED_LENGTHS, RAGGED_LENGTHS[::-1])
    check_each(
        check_layouts, [problem.but(rows=rows, causal=causal) for rows in row_counts for causal in (True, False)]
    )


def test_empty_dense_dimensions():
    changes = [{"batch": 0}, {"batch": 0, "key_range": ()}, {"heads": 0}, {"heads": 0, "key_heads": 0}]
    changes += [{"rows": 0}, {"length": 0}, {"length": 0, "causal": False, "key_range": ((0, 5), (0, 0))}]
    check_each(check_problem, [DENSE.but(**change) for change in changes])


@each("problem", {"paged": PREFILL, "mla": MLA})
def test_empty_paged_dimensions(problem):
    changes = [{"rows": 0}, {"heads": 0}, {"lengths": (), "rows": ()}, {"lengths": (0, 0), "rows": (70, 1)}]
    check_each(check_problem, [problem.but(**change) for change in changes])
