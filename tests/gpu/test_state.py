"""The state that a call takes and returns: chaining, decoding and updates in place."""

import numpy as np
import pytest

from tests.gpu.calls import (
    SEQUENCE_SCHEDULES,
    SINGLE_BLOCK,
    STATEFUL_SCHEDULES,
    STEP_SCHEDULES,
    backward,
    check_inputs,
    each,
    each_dtype,
    each_schedule,
    forward,
    on_both_paths,
)
from tests.gpu.transfers import download, upload
from tests.recurrent_cases import Inputs, Problem, Results, assert_accurate, make_inputs

pytestmark = on_both_paths


def tokens(arrays: Inputs, start: int, stop: int | None) -> Inputs:
    names = [name for name in ("query", "value", "key", "grad_context") if arrays[name] is not None]
    return arrays | {name: arrays[name][:, :, start:stop] for name in names}


def joined(name: str, pieces: list[Results]) -> np.ndarray:
    return np.concatenate([piece[name] for piece in pieces], axis=2)


@pytest.mark.parametrize("cut", [0, 1, 37, 64, 65, -1])
@each("problem", SEQUENCE_SCHEDULES)
def test_two_chained_calls_equal_one(problem: Problem, cut: int) -> None:
    inputs = make_inputs(problem.but(dtype="float32"))
    arrays = upload(inputs)
    head = tokens(arrays, 0, cut)
    head_results = forward(head)
    tail = tokens(arrays, cut, None) | {"state": head_results["state"]}
    tail_results = forward(tail) | backward(tail)
    head_results |= backward(head | {"grad_state": tail_results["grad_state"]})

    first, second = download(head_results), download(tail_results)
    results = {name: joined(name, [first, second]) for name in ("context", "grad_query", "grad_value")} | {
        "state": second["state"],
        "grad_state": first["grad_state"],
        "grad_decay": first["grad_decay"] + second["grad_decay"],
    }
    assert_accurate(results, inputs)


@each_dtype
@pytest.mark.parametrize("is_retnet", [False, True], ids=["bdh", "retnet"])
@each("problem", STEP_SCHEDULES)
def test_decode_loop_in_place_equals_one_call(problem: Problem, is_retnet: bool, dtype: str) -> None:
    problem = problem.but(length=12, dtype=dtype)
    inputs = make_inputs(problem.as_retnet() if is_retnet else problem)
    arrays = upload(inputs)
    steps = [forward(tokens(arrays, t, t + 1), out=(None, arrays["state"])) for t in range(problem.length)]
    context = joined("context", [download({"context": step["context"]}) for step in steps])
    assert_accurate({"context": context, "state": arrays["state"].get()}, inputs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("problem", STATEFUL_SCHEDULES | {"short_and_wide": SINGLE_BLOCK.but(has_state=True, has_grad_state=True)})
def test_state_updated_in_place(problem: Problem, dtype: str) -> None:
    inputs = make_inputs(problem.but(dtype=dtype))
    arrays = upload(inputs)
    results = forward(arrays, out=(None, arrays["state"]))
    assert results["state"].data.ptr == arrays["state"].data.ptr
    assert_accurate(download(results), inputs)


@each_schedule
def test_final_state_of_a_call_that_starts_from_none(problem: Problem) -> None:
    inputs = make_inputs(problem.but(has_state=False, has_grad_state=False))
    assert_accurate(download(forward(upload(inputs), return_state=True)), inputs)


@each_dtype
@each("problem", STATEFUL_SCHEDULES)
def test_loss_on_the_final_state_alone(problem: Problem, dtype: str) -> None:
    inputs = make_inputs(problem.but(dtype=dtype))
    check_inputs(inputs | {"grad_context": np.zeros_like(inputs["grad_context"])})
