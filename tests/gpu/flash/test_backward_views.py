"""Any strides, offset and alignment; which gradients are found, and where they go."""

import itertools

import cupy as cp
import numpy as np

from tests.attention_cases import assert_gradients_accurate, differentiable, make_inputs
from tests.gpu.allocators import metered_memory
from tests.gpu.calls import assert_same_bits, each, on_both_paths, out_argument
from tests.gpu.flash.backward_calls import (
    INCOMING,
    assert_right,
    backward,
    check_backward,
    for_backward,
    gradient_buffers,
    run_backward,
    run_backward_into_buffers,
    split_inputs,
)
from tests.gpu.flash.calls import check_each, float_arrays, on_device
from tests.gpu.flash.schedules import DENSE, MLA, PREFILL, each_operation
from tests.gpu.foreign import ForeignArray
from tests.gpu.layouts import VIEWS, fenced, offset_by_one, packed, second_axis_major, time_major, with_layout
from tests.gpu.transfers import download, map_arrays

pytestmark = on_both_paths

SHORT = {"lengths": (140, 0, 37), "rows": (35, 2, 9), "shared_pages": 1}
SMALL = {
    "dense": DENSE.but(rows=35, length=140, key_range=((3, 140), (70, 131))),
    "paged": PREFILL.but(**SHORT),
    "mla": MLA.but(**SHORT),
}
each_small_problem = each("problem", SMALL)


@each("problem", SMALL | {"paged_float32": SMALL["paged"].but(dtype="float32")})
def test_views_as_inputs_and_as_outputs(problem):
    inputs = for_backward(make_inputs(problem))
    checks = {}
    for layout in (*VIEWS, second_axis_major):
        checks[f"inputs {layout.__name__}"] = {"input_layout": layout}
        checks[f"outputs {layout.__name__}"] = {"output_layout": layout}
    check_each(lambda layouts: check_backward(inputs, **layouts), checks)


@each_small_problem
def test_one_odd_input_among_plain_ones(problem):
    def check(change):
        assert_right(run_backward(inputs | change), inputs | change)

    inputs = for_backward(make_inputs(problem))
    cases = {f"unaligned {name}": {name: offset_by_one(array)} for name, array in float_arrays(inputs).items()}
    for name in INCOMING:
        array = inputs[name]
        cases[f"{name} of a sum"] = {name: np.broadcast_to(np.ones(1, array.dtype), array.shape)}
        cases[f"broadcast {name}"] = {name: np.broadcast_to(array[:1], array.shape)}
        cases[f"transposed {name}"] = {name: np.ascontiguousarray(array.T).T}
    check_each(check, cases)


def test_one_array_as_query_key_and_value():
    inputs = make_inputs(DENSE.but(key_heads=DENSE.heads, scale=0.05))
    inputs = for_backward(inputs | dict.fromkeys(("key", "value"), inputs["query"]))
    arrays = on_device(inputs)
    assert_right(download(backward(arrays | dict.fromkeys(("key", "value"), arrays["query"]))), inputs)


@each_small_problem
def test_views_with_a_unit_last_stride_are_neither_copied_nor_changed(problem):
    inputs = for_backward(make_inputs(problem))

    def bytes_allocated(layout):
        arrays = on_device(with_layout(inputs, layout))
        backward(arrays)  # The first call may allocate for good.
        with metered_memory() as meter:
            backward(arrays)
        if layout is fenced:
            assert_same_bits(download(float_arrays(arrays)), float_arrays(inputs))
        return sum(meter.sizes)

    sizes = {layout.__name__: bytes_allocated(layout) for layout in (fenced, time_major, packed)}
    assert 0 < max(sizes.values()) == sizes["fenced"], sizes


@each_small_problem
def test_dlpack_arrays_with_a_byte_offset_give_cupy_results(problem):
    inputs = for_backward(make_inputs(problem))
    grads = backward(map_arrays(lambda array: ForeignArray(array, byte_offset=256), on_device(inputs)))
    assert {type(grad) for grad in grads.values()} == {cp.ndarray}
    assert_right(download(grads), inputs)


@each_operation
def test_every_choice_of_needed_gradients(problem):
    inputs = for_backward(make_inputs(problem))
    names = differentiable(inputs)

    def check(need):
        grads = run_backward_into_buffers(inputs, need=need)
        assert {name for name, grad in grads.items() if grad is not None} == set(need)
        assert_gradients_accurate(grads, *split_inputs(inputs))

    check_each(check, [need for count in range(1, len(names)) for need in itertools.combinations(names, count)])
    assert run_backward(inputs, need=()) == dict.fromkeys(names)


@each_operation
def test_out_buffers_are_overwritten_whole_and_returned(problem):
    inputs = for_backward(make_inputs(problem))
    names, expected = differentiable(inputs), run_backward(inputs)

    def check(given):
        buffers = gradient_buffers(inputs, need=given)
        grads = backward(on_device(inputs), out=out_argument(buffers, names))
        assert [grads[name].data.ptr for name in given] == [buffers[name].device.data.ptr for name in given]
        assert_same_bits(download(grads) | {name: buffers[name].read_inside_poison() for name in given}, expected)

    check_each(check, [tuple(names), *((name,) for name in names)])
