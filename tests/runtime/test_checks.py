"""Overlap, `out=` and `need=`."""

import numpy as np
import pytest

from tests.emulator.execute import view_of
from warpmark.runtime.checks import needed_gradients, output_buffers, require_disjoint, result
from warpmark.runtime.views import View

MEMORY = np.zeros((8, 12), np.float32)
NAMES = ("query", "value")


def check_overlap(outputs, inputs):
    """Host addresses serve as well as a device's. "new" may replace "state"."""
    addresses = {name: array.ctypes.data for name, array in (outputs | inputs).items()}
    views = ([view_of(name, array) for name, array in arrays.items()] for arrays in (outputs, inputs))
    try:
        require_disjoint(*views, addresses, [("new", "state")])
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("output", "other"),
    [
        (MEMORY, MEMORY),
        (MEMORY[:4], MEMORY[3:]),
        (MEMORY[::-1], MEMORY[:1, :1]),
        (MEMORY[:, ::2], MEMORY[:, 3::3]),
        (MEMORY[:, :1], MEMORY.view(np.float16)[:, 1:2]),
        (MEMORY[2], np.broadcast_to(MEMORY[2, 5:6], (9, 9))),
    ],
    ids=["same", "one_row", "reversed", "interleaved", "half_an_element", "broadcast"],
)
def test_overlap_is_refused(output, other):
    assert check_overlap({"out": output}, {"x": other}) == "out overlaps x; expected separate memory"
    assert check_overlap({"first": other, "out": output}, {}) == "out overlaps first; expected separate memory"


@pytest.mark.parametrize(
    ("output", "other"),
    [
        (MEMORY[:4], MEMORY[4:]),
        (MEMORY[:, :4], MEMORY[:, 4:]),
        (MEMORY[:, ::2], MEMORY[:, 1::2]),
        (MEMORY[::-2], MEMORY[::2]),
        (MEMORY[:0], MEMORY),
    ],
    ids=["adjacent", "packed_columns", "interleaved", "reversed", "empty"],
)
def test_disjoint_slices_of_one_array_pass(output, other):
    assert check_overlap({"out": output}, {"x": other}) is None


def test_inputs_may_overlap_each_other():
    assert check_overlap({"out": MEMORY[4:]}, {"x": MEMORY[:4], "y": MEMORY[:4]}) is None


def test_only_the_very_same_view_updates_in_place():
    state = MEMORY[:4, :4]
    assert check_overlap({"new": state}, {"state": state}) is None
    assert "the very same view as state" in check_overlap({"new": state.T}, {"state": state})
    assert "the very same view as state" in check_overlap({"new": MEMORY[1:5, :4]}, {"state": state})
    assert "new overlaps x" in check_overlap({"new": state}, {"state": state, "x": state})
    assert "out overlaps state" in check_overlap({"out": state}, {"state": state})


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (3, 1), (-3, 1)])
def test_buffer_that_overlaps_itself(strides):
    with pytest.raises(ValueError, match=r"out has strides .* overlaps itself"):
        result(View("out", "float32", (3, 4), strides), "out", "float32", "M,N", (3, 4))


@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 4), (1, 3)), ((3, 4), (-9, 2)), ((1, 4), (0, 1)), ((0, 4), (0, 0))]
)
def test_buffer_may_have_any_other_layout(shape, strides):
    view = View("out", "float32", shape, strides)
    assert result(view, "out", "float32", "M,N", shape) is view


@pytest.mark.parametrize(
    ("out", "expected"), [(None, (None, None)), (1, (1, None)), ((1,), (1, None)), ([None, 2], (None, 2))]
)
def test_out_is_padded_to_the_results(out, expected):
    assert output_buffers(out, 2) == expected


@pytest.mark.parametrize(
    ("need", "expected"), [(None, NAMES), ("value", ["value"]), (["value", "value"], ["value"]), ((), [])]
)
def test_need(need, expected):
    assert needed_gradients(need, NAMES) == set(expected)


@pytest.mark.parametrize(("need", "error"), [(("query", "key"), ValueError), ((0,), ValueError), (True, TypeError)])
def test_bad_need(need, error):
    with pytest.raises(error, match=r"need .* among query, value"):
        needed_gradients(need, NAMES)
