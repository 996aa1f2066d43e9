"""Which results a call computes (need=) and where it puts them (out=)."""

import cupy as cp
import pytest

import warpmark as wm
from tests.gpu.calls import (
    BACKWARD_RESULTS,
    SLICED,
    assert_same_bits,
    backward,
    both_passes,
    both_passes_into,
    each_schedule,
    forward,
    on_both_paths,
    run,
)
from tests.gpu.transfers import download, output_buffers, upload
from tests.recurrent_cases import INPUT_OF_GRADIENT, Problem, assert_accurate, make_inputs

pytestmark = on_both_paths

NEEDS = [("query",), ("value",), ("state",), ("decay",), ("key",), ("key", "value")]


def test_defaults_need_only_a_query_and_a_value() -> None:
    inputs = make_inputs(SLICED.but(has_state=False, has_decay=False, has_grad_state=False))
    arrays = upload(inputs)
    context, state = wm.recurrent_attention(arrays["query"], arrays["value"])
    grads = wm.recurrent_attention_backward(arrays["grad_context"], arrays["query"], arrays["value"])
    assert state is None
    assert isinstance(context, cp.ndarray)
    assert grads._fields == ("query", "value", "state", "decay", "key")
    assert_accurate(download({"context": context, **dict(zip(BACKWARD_RESULTS, grads, strict=True))}), inputs)


@pytest.mark.parametrize("need", NEEDS, ids="+".join)
@pytest.mark.parametrize("has_key", [False, True], ids=["no_key", "key"])
@each_schedule
def test_need_gives_the_named_gradients_alone(problem: Problem, has_key: bool, need: tuple[str, ...]) -> None:
    inputs = make_inputs(problem.but(dtype="float32", has_key=has_key))
    grads = download(backward(upload(inputs), need=need))
    computed = {name: grad for name, grad in grads.items() if grad is not None}
    assert {INPUT_OF_GRADIENT[name] for name in computed} == {name for name in need if inputs[name] is not None}
    if computed:
        assert_accurate(computed, inputs)


def test_needing_nothing_gives_nothing() -> None:
    assert backward(upload(make_inputs(SLICED)), need=()) == dict.fromkeys(BACKWARD_RESULTS)


@pytest.mark.parametrize("given", [slice(None), slice(0, None, 2), slice(1, None, 2)], ids=["all", "even", "odd"])
@each_schedule
def test_out_buffers_are_overwritten_whole_and_returned(problem: Problem, given: slice) -> None:
    problem = problem.as_retnet()
    inputs = make_inputs(problem)
    buffers = dict(list(output_buffers(problem).items())[given])
    results = both_passes_into(buffers, upload(inputs))
    assert [results[name].data.ptr for name in buffers] == [buffer.device.data.ptr for buffer in buffers.values()]
    assert_same_bits(download(results) | {name: buffers[name].read_inside_poison() for name in buffers}, run(inputs))


def test_a_single_out_buffer_takes_the_first_result() -> None:
    inputs = make_inputs(SLICED)
    arrays, buffers = upload(inputs), output_buffers(SLICED)
    results = forward(arrays, out=buffers["context"].device) | backward(arrays, out=buffers["grad_query"].device)
    written = {name: buffers[name].read_inside_poison() for name in ("context", "grad_query")}
    assert_accurate(download(results) | written, inputs)


@each_schedule
def test_inputs_are_left_as_they_were(problem: Problem) -> None:
    inputs = make_inputs(problem.as_retnet())
    arrays = upload(inputs)
    both_passes(arrays, saved=wm.Saved())
    del inputs["include_current"], arrays["include_current"]
    assert_same_bits(download(arrays), inputs)
