"""What a PagePlan and a PlanBuffer accept, and where rows are appended."""

import copy
import pickle

import numpy as np
import pytest

from warpmark.flash.page_plan import PagePlan
from warpmark.flash.plan_buffer import PlanBuffer
from warpmark.flash.targets import require_appendable, row_targets

GOOD = {
    "page_size": 4,
    "page_count": 8,
    "tables": [[5, 2, 7], [], [5, 0]],
    "lengths": [10, 0, 5],
    "sequence_ids": [2, 0, 1, 0],
    "positions": [4, 9, 70, 4],
}


def plan_with(**changes):
    return PagePlan(**GOOD | changes)


@pytest.mark.parametrize(
    "tables",
    [
        [[5, 2, 7, 7], [99], (5, 0, -1)],
        [np.array([5, 2, 7], np.uint64), range(0), np.array([5, 0], np.int8)],
        np.array([[5, 2, 7, 5], [-1, -1, 2**40, 0], [5, 0, 0, 0]]),
        np.array([[5, 2, 7], [9, 9, 9], [5, 0, 5]], np.uint8),
        np.asfortranarray([[5, 2, 7], [0, 0, 0], [5, 0, 0]], np.int32),
    ],
)
def test_padding_and_the_form_of_the_tables_make_no_difference(tables):
    assert plan_with(tables=tables) == plan_with()
    assert hash(plan_with(tables=tables)) == hash(plan_with())


@pytest.mark.parametrize(
    "change",
    [
        {"page_count": 9},
        {"tables": [[5, 2, 6], [], [5, 0]]},
        {"lengths": [11, 0, 5]},
        {"sequence_ids": [0, 0, 1, 2]},
        {"positions": [4, 9, 70, 3]},
    ],
)
def test_any_other_change_makes_another_plan(change):
    assert plan_with(**change) != plan_with()


@pytest.mark.parametrize("length", [4, 8])
def test_a_plan_neither_shares_nor_changes_the_callers_arrays(length):
    arrays = [np.array(values, np.int32) for values in ([[0, 1], [2, 3]], [8, length], [1], [2])]
    before = copy.deepcopy(arrays)
    plan = PagePlan(4, 4, *arrays)
    for array, original in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, original)
        array[...] = 0
    assert plan == PagePlan(4, 4, *before)


def test_a_plan_is_immutable_and_can_be_pickled():
    plan = plan_with()
    with pytest.raises(AttributeError):
        plan.page_size = 2
    with pytest.raises(ValueError, match="read-only"):
        plan.lengths[0] = 1
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_plan_may_be_empty():
    assert PagePlan(1, 0, [], [], [], []) == PagePlan(1, 0, np.zeros((0, 3), int), [], [], [])
    assert PagePlan(1, 0, [[]], [0], [0], [5]).row_count == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"page_size": 0}, ValueError, "page_size is 0"),
        ({"page_size": 4.0}, TypeError, "page_size is 4.0"),
        ({"page_count": -1}, ValueError, "page_count is -1"),
        ({"page_count": 7}, ValueError, "sequence 0 has page 7 at entry 2"),
        ({"page_count": 0}, ValueError, "sequence 0 has page 5 at entry 0"),
        ({"tables": [[5, 2, 7], [], [5, -1]]}, ValueError, "sequence 2 has page -1 at entry 1"),
        ({"tables": [[5, 2, 7], [], [2**32, 1]]}, ValueError, "sequence 2 has page 4294967296"),
        ({"tables": [[5, 2, 7], [], [5]]}, ValueError, "sequence 2 has a table of 1 pages; its length needs 2"),
        ({"tables": np.array([[0, 1]] * 3)}, ValueError, "sequence 0 has a table of 2 pages"),
        ({"tables": [[5, 2, 7], [], [3, 3]]}, ValueError, "sequence 2 uses page 3 twice"),
        ({"tables": [[5, 2, 7], []]}, ValueError, "tables has 2 sequences; expected 3"),
        ({"tables": [[5, 2, 7], [], [5, 0.5]]}, TypeError, "table of sequence 2 has type float64"),
        ({"tables": np.arange(3)}, ValueError, r"tables has shape \(3,\)"),
        ({"tables": None}, ValueError, "tables has shape"),
        ({"lengths": [10, -1, 5]}, ValueError, "sequence 1 has length -1"),
        ({"lengths": [10, 2**32, 5]}, ValueError, "sequence 1 has length 4294967296"),
        ({"sequence_ids": [2, 0, 3, 0]}, ValueError, "row 2 has sequence id 3"),
        ({"sequence_ids": [2, -1, 1, 0]}, ValueError, "row 1 has sequence id -1"),
        ({"sequence_ids": [True] * 4}, TypeError, "sequence_ids has type bool"),
        ({"positions": [4, 9, -1, 4]}, ValueError, "row 2 has position -1"),
        ({"positions": [5, 9, 0, 4]}, ValueError, "row 0 has position 5; expected less than 5, .* sequence 2"),
        ({"positions": [4, 9, 0, 2**32]}, ValueError, "row 3 has position 4294967296"),
        ({"positions": [4, 9]}, ValueError, "positions has 2 rows; expected 4"),
    ],
)
def test_a_bad_plan_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        plan_with(**change)


def test_targets_skip_empty_sequences_and_padding_rows():
    assert row_targets(plan_with(), 5).tolist() == [[0, 0], [7, 1], [-1, -1], [2, 0], [-1, -1]]


@pytest.mark.parametrize("page_count", [8, 10**9])
@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([4, 9, 0, 9], "rows 1 and 3 both append to slot 1 of page 7"),
        ([4, 9, 0, 3], "row 3 of sequence 0 appends to page 5, which sequence 2 uses too"),
    ],
)
def test_clashing_appends_are_refused(page_count, positions, message):
    require_appendable(plan_with(page_count=page_count))
    with pytest.raises(ValueError, match=message):
        require_appendable(plan_with(page_count=page_count, positions=positions))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((2, 8, 4, 3, 10), "page_size = 4; expected 2"),
        ((4, 9, 4, 3, 10), "page_count = 8; expected 9"),
        ((4, 8, 3, 3, 10), "4 rows; expected at most max_rows = 3"),
        ((4, 8, 4, 2, 10), "3 sequences; expected at most max_sequences = 2"),
        ((4, 8, 4, 3, 9), "sequence 0 has length 10; expected at most max_length = 9"),
    ],
)
def test_a_buffer_refuses_a_plan_that_does_not_fit(sizes, message):
    buffer = PlanBuffer(*sizes)
    with pytest.raises(ValueError, match=message):
        buffer.load(plan_with())
    assert buffer.plan.row_count == 0


def test_a_buffer_takes_a_plan_at_its_limits_without_a_gpu():
    buffer = PlanBuffer(4, 8, 4, 3, 10)
    buffer.load(plan_with())
    assert buffer.plan == plan_with()
