"""A `Saved` may speed the backward pass up, and never changes what it means."""

import pytest

import warpmark as wm
from tests.gpu.calls import (
    SCHEDULES,
    assert_same_bits,
    backward,
    check_problem,
    each_dtype,
    each_schedule,
    forward,
    on_both_paths,
)
from tests.gpu.transfers import download, overwrite, upload
from tests.recurrent_cases import Inputs, Problem, assert_accurate, make_inputs

pytestmark = on_both_paths


def filled_by(arrays: Inputs, **options: bool) -> wm.Saved:
    saved = wm.Saved()
    forward(arrays, saved=saved, **options)
    return saved


@each_dtype
@pytest.mark.parametrize("is_retnet", [False, True], ids=["bdh", "retnet"])
@each_schedule
def test_gradients_with_saved(problem: Problem, is_retnet: bool, dtype: str) -> None:
    check_problem((problem.as_retnet() if is_retnet else problem).but(dtype=dtype), saved=wm.Saved())


@each_schedule
def test_saved_that_no_forward_pass_filled(problem: Problem) -> None:
    inputs = make_inputs(problem)
    assert_accurate(download(backward(upload(inputs), saved=wm.Saved())), inputs)


@each_schedule
def test_two_backward_passes_from_one_forward_pass(problem: Problem) -> None:
    arrays = upload(make_inputs(problem))
    saved = filled_by(arrays)
    assert_same_bits(download(backward(arrays, saved=saved)), download(backward(arrays, saved=saved)))


@each_schedule
def test_saved_refilled_after_the_same_arrays_took_new_values(problem: Problem) -> None:
    arrays = upload(make_inputs(problem, seed=1))
    saved = filled_by(arrays)
    inputs = make_inputs(problem)
    overwrite(arrays, inputs)
    forward(arrays, saved=saved)
    assert_accurate(download(backward(arrays, saved=saved)), inputs)


def test_one_saved_reused_across_shapes() -> None:
    saved = wm.Saved()
    for problem in SCHEDULES.values():
        check_problem(problem, saved=saved)


@pytest.mark.parametrize("changed", ["query", "value", "state", "decay", "key", "include_current"])
@each_schedule
def test_saved_filled_by_a_call_with_another_argument(problem: Problem, changed: str) -> None:
    problem = problem.but(dtype="float32").as_retnet()
    inputs = make_inputs(problem)
    arrays, other = upload(inputs), upload(make_inputs(problem.but(has_state=True, include_current=False), seed=1))
    saved = filled_by(arrays | {changed: other[changed]})
    assert_accurate(download(backward(arrays, saved=saved)), inputs)


@each_schedule
def test_saved_filled_from_arrays_that_were_since_dropped(problem: Problem) -> None:
    """The pool hands the same addresses out again, so an address does not identify an array."""
    saved = filled_by(upload(make_inputs(problem, seed=1)))
    inputs = make_inputs(problem)
    assert_accurate(download(backward(upload(inputs), saved=saved)), inputs)


@pytest.mark.parametrize("has_grad_state", [False, True], ids=["state_returned", "state_differentiated"])
@each_schedule
def test_passes_that_disagree_about_the_final_state(problem: Problem, has_grad_state: bool) -> None:
    inputs = make_inputs(problem.but(has_grad_state=has_grad_state))
    arrays = upload(inputs)
    assert_accurate(download(backward(arrays, saved=filled_by(arrays, return_state=not has_grad_state))), inputs)
