"""Bad arguments are refused by the planners, which run before any launch."""

import re

import pytest

import warpmark as wm
from tests.recurrent.test_planning import H100, views_of
from tests.recurrent_cases import Problem
from warpmark.recurrent.planning import BACKWARD_OUTPUTS, FORWARD_OUTPUTS, plan_backward, plan_forward
from warpmark.runtime.checks import MAX_EXTENT
from warpmark.runtime.views import View

PROBLEM = Problem(2, 3, 1, 5, 16, 24, has_key=True)
GRADIENTS = wm.RecurrentGradients._fields
CONTEXT, FINAL_STATE = FORWARD_OUTPUTS


def views_with(*changed, problem=PROBLEM):
    return views_of(problem) | {name: View.contiguous(name, dtype, shape) for name, dtype, shape in changed}


def forward(views, return_state=True):
    return plan_forward(H100, views, False, False, return_state)


def backward(views, need=GRADIENTS):
    return plan_backward(H100, views, False, False, need)


def raises(error, *words):
    return pytest.raises(error, match=".*".join(map(re.escape, words)))


@pytest.mark.parametrize("plan", [forward, backward])
@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("query", "float64", "float32, float16 or bfloat16"),
        ("query", "int32", "float32, float16 or bfloat16"),
        ("value", "float16", "bfloat16"),
        ("key", "float32", "bfloat16"),
        ("state", "bfloat16", "float32"),
        ("decay", "float64", "float32"),
    ],
)
def test_wrong_type(name, dtype, expected, plan):
    with raises(TypeError, name, dtype, f"expected {expected}"):
        plan(views_with((name, dtype, PROBLEM.input_shapes()[name])))


@pytest.mark.parametrize("plan", [forward, backward])
@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("query", (3, 5, 16), "[B,H,T,L]"),
        ("value", (2, 5, 24), "[B,1 or H,T,E]"),
        ("value", (2, 2, 5, 24), "(2, 1, 5, 24) or (2, 3, 5, 24)"),
        ("value", (1, 1, 5, 24), "(2, 1, 5, 24)"),
        ("value", (2, 1, 6, 24), "(2, 1, 5, 24)"),
        ("key", (2, 1, 5, 16), "(2, 3, 5, 16)"),
        ("state", (2, 3, 24, 16), "(2, 3, 16, 24)"),
        ("decay", (), "(3,)"),
        ("decay", (1, 3), "(3,)"),
    ],
)
def test_wrong_shape(name, shape, expected, plan):
    with raises(ValueError, name, str(shape), "expected", expected):
        plan(views_with((name, PROBLEM.dtype_of(name).name, shape)))


@pytest.mark.parametrize("name", ["grad_context", "grad_state"])
def test_wrong_incoming_gradient(name):
    with raises(TypeError, name, "float16"):
        backward(views_with((name, "float16", PROBLEM.input_shapes()[name])))
    with raises(ValueError, name, "(2, 1, 5, 24)"):
        backward(views_with((name, PROBLEM.dtype_of(name).name, (2, 1, 5, 24))))


@pytest.mark.parametrize("name", ["query", "value", "grad_context"])
def test_missing_array(name):
    views = views_with()
    del views[name]
    with raises(TypeError, f"{name} is None"):
        backward(views)


@pytest.mark.parametrize(("size", "limit"), [("key_width", 65_536), ("value_width", 1_024), ("length", MAX_EXTENT)])
def test_limits_are_exact(size, limit):
    assert forward(views_of(PROBLEM.but(**{size: limit}))).launches
    with raises(ValueError, f"{limit:,}"):
        forward(views_of(PROBLEM.but(**{size: limit + 1})))


def test_wrong_output_buffer():
    with raises(TypeError, CONTEXT, "float32", "expected bfloat16"):
        forward(views_with((CONTEXT, "float32", (2, 3, 5, 24))))
    with raises(ValueError, FINAL_STATE, "(2, 3, 24, 16)", "(2, 3, 16, 24)"):
        forward(views_with((FINAL_STATE, "float32", (2, 3, 24, 16))))
    with raises(ValueError, "gradient of value", "(2, 3, 5, 24)", "(2, 1, 5, 24)"):
        backward(views_with((BACKWARD_OUTPUTS[1], "bfloat16", (2, 3, 5, 24))))


def test_buffer_for_a_result_that_is_not_computed():
    with raises(ValueError, FINAL_STATE, "return_state"):
        forward(views_with((FINAL_STATE, "float32", (2, 3, 16, 24))), return_state=False)
    grad_decay = BACKWARD_OUTPUTS[3], "float32", (3,)
    with raises(ValueError, "gradient of decay", "need does not name it"):
        backward(views_with(grad_decay), need={"query"})
    with raises(ValueError, "gradient of decay", "decay was left out"):
        backward(views_with(grad_decay, problem=PROBLEM.but(has_decay=False)))


def test_gradients_are_those_both_given_and_needed():
    plan = backward(views_of(PROBLEM.but(has_state=False)), need={"value", "state", "key"})
    assert [view and view.shape for view in plan.results] == [None, (2, 1, 5, 24), None, None, (2, 3, 5, 16)]


def test_nothing_needed_launches_nothing():
    assert backward(views_with(), need=()).launches == []


def test_state_that_may_be_replaced_is_read_by_one_block_only():
    """A short sweep is otherwise sliced along time, and every slice reads the entering state."""
    problem = PROBLEM.but(length=256)
    sliced, in_place = (
        forward(views_with(*buffers, problem=problem)).launches[0].blocks
        for buffers in ([], [(FINAL_STATE, "float32", (2, 3, 16, 24))])
    )
    assert sliced > in_place == problem.batch * problem.heads


def test_need_and_out_are_checked_before_any_array():
    with raises(ValueError, "need names 'keys'"):
        wm.recurrent_attention_backward(None, None, None, need=("keys",))
    with raises(ValueError, "out has 3 entries"):
        wm.recurrent_attention(None, None, out=(None,) * 3)
