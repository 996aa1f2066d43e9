"""A call that is refused, or runs out of memory, does no harm."""

from collections.abc import Callable

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu.allocators import failing_after, metered_memory
from tests.gpu.calls import (
    BACKWARD_RESULTS,
    FORWARD_RESULTS,
    SLICED,
    assert_same_bits,
    backward,
    both_passes,
    each_schedule,
    forward,
    out_argument,
    run,
)
from tests.gpu.layouts import POISON
from tests.gpu.transfers import device_zeros, download, output_buffers, upload
from tests.recurrent_cases import Inputs, Problem, assert_accurate, make_inputs

pytestmark = pytest.mark.gpu

PROBLEM = SLICED.but(has_key=True)

# The argument at fault, and the problem that its array is taken from.
MISFITS = {
    "mixed_types": ("value", PROBLEM.but(dtype="float16")),
    "value_length": ("value", PROBLEM.but(length=99)),
    "value_heads": ("value", PROBLEM.but(value_heads=2)),
    "key_width": ("key", PROBLEM.but(key_width=41)),
    "state_batch": ("state", PROBLEM.but(batch=1)),
    "decay_heads": ("decay", PROBLEM.but(heads=1)),
}


def assert_refused(arrays: Inputs, argument: str, calls: tuple[Callable, ...] = (forward, backward)) -> None:
    buffers = output_buffers(PROBLEM)
    for call in calls:
        names = FORWARD_RESULTS if call is forward else BACKWARD_RESULTS
        with pytest.raises((TypeError, ValueError), match=argument):
            call(arrays, out=out_argument(buffers, names))
    written = [name for name, buffer in buffers.items() if (buffer.read_inside_poison().view("uint8") != POISON).any()]
    assert written == []


@pytest.mark.parametrize("case", MISFITS)
def test_array_that_does_not_fit_the_query(case: str) -> None:
    argument, other = MISFITS[case]
    assert_refused(device_zeros(PROBLEM) | {argument: device_zeros(other)[argument]}, argument)


@pytest.mark.parametrize("argument", ["grad_context", "grad_state"])
def test_gradient_of_the_wrong_shape(argument: str) -> None:
    wrong = device_zeros(PROBLEM.but(value_width=8))[argument]
    assert_refused(device_zeros(PROBLEM) | {argument: wrong}, argument, calls=(backward,))


def test_state_that_is_not_float32() -> None:
    state = cp.zeros(PROBLEM.input_shapes()["state"], np.float16)
    assert_refused(device_zeros(PROBLEM) | {"state": state}, "state")


def test_host_array() -> None:
    assert_refused(device_zeros(PROBLEM) | {"decay": make_inputs(PROBLEM)["decay"]}, "decay")


@pytest.mark.parametrize(("argument", "size"), [("query", {"key_width": 65537}), ("value", {"value_width": 1025})])
def test_width_past_its_limit(argument: str, size: dict[str, int]) -> None:
    with pytest.raises(ValueError, match=argument):
        forward(device_zeros(SLICED.but(length=2, **size)))


def test_output_that_overlaps_an_input() -> None:
    problem = SLICED.as_retnet()
    inputs = make_inputs(problem)
    arrays = upload(inputs)
    with pytest.raises(ValueError, match="value"):
        forward(arrays, out=arrays["value"])
    with pytest.raises(ValueError, match="key"):
        backward(arrays, out=arrays["key"])
    assert_same_bits(download(both_passes(arrays)), run(inputs))


def test_state_output_that_only_partly_overlaps_the_state() -> None:
    states = device_zeros(SLICED.but(batch=SLICED.batch + 1))["state"]
    with pytest.raises(ValueError, match="state"):
        forward(device_zeros(SLICED) | {"state": states[:-1]}, out=(None, states[1:]))


def test_work_runs_on_the_inputs_device_and_mixed_devices_are_refused(second_gpu: cp.cuda.Device) -> None:
    inputs = make_inputs(PROBLEM)
    with second_gpu:
        arrays = upload(inputs)
    results = forward(arrays)
    assert results["context"].device == second_gpu
    assert_accurate(download(results), inputs)
    assert_refused(device_zeros(PROBLEM) | {"value": arrays["value"]}, "value")


@each_schedule
def test_each_allocation_may_fail_and_the_next_call_works(problem: Problem) -> None:
    inputs = make_inputs(problem)
    expected = run(inputs, saved=wm.Saved())
    arrays = upload(inputs)
    with metered_memory() as meter:
        both_passes(arrays, saved=wm.Saved())
    assert meter.sizes

    for successes in range(len(meter.sizes)):
        saved = wm.Saved()
        with cp.cuda.using_allocator(failing_after(successes)), pytest.raises(cp.cuda.memory.OutOfMemoryError):
            both_passes(arrays, saved=saved)
        assert_same_bits(download(both_passes(arrays, saved=saved)), expected)
