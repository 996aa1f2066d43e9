"""Any strides, offset and alignment."""

import numpy as np
import pytest

from tests.gpu.allocators import metered_memory
from tests.gpu.calls import (
    both_passes,
    check_inputs,
    check_layouts,
    each_schedule,
    on_both_paths,
)
from tests.gpu.layouts import VIEWS, Layout, offset_by_one, packed, time_major, transposed_rows, with_layout
from tests.gpu.transfers import download, upload
from tests.recurrent_cases import Problem, assert_accurate, make_inputs

pytestmark = on_both_paths

# Shared by the axes that are kept at length 1, through strides of 0.
BROADCAST_SOURCES = {
    "query": np.s_[:, :1],
    "value": np.s_[:1, :1],
    "state": np.s_[:1],
    "decay": np.s_[:1],
    "key": np.s_[:, :1],
    "grad_state": np.s_[:, :, :1, :1],
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", VIEWS)
@each_schedule
def test_views_as_inputs(problem: Problem, layout: Layout, dtype: str) -> None:
    check_inputs(with_layout(make_inputs(problem.but(dtype=dtype).as_retnet()), layout))


@pytest.mark.parametrize("layout", VIEWS)
@each_schedule
def test_views_as_outputs(problem: Problem, layout: Layout) -> None:
    check_layouts(problem.as_retnet(), output_layout=layout)


@pytest.mark.parametrize("name", ["query", "value", "key", "grad_context"])
@each_schedule
def test_one_unaligned_input_among_aligned_ones(problem: Problem, name: str) -> None:
    inputs = make_inputs(problem.but(dtype="float16").as_retnet())
    check_inputs(inputs | {name: offset_by_one(inputs[name])})


@each_schedule
def test_broadcast_inputs(problem: Problem) -> None:
    inputs = make_inputs(problem.but(dtype="float32").as_retnet())
    for name, source in BROADCAST_SOURCES.items():
        if inputs[name] is not None:
            inputs[name] = np.broadcast_to(inputs[name][source], inputs[name].shape)
    check_inputs(inputs)


@each_schedule
def test_key_that_is_the_query_itself(problem: Problem) -> None:
    inputs = make_inputs(problem)
    arrays = upload(inputs)
    results = download(both_passes(arrays | {"key": arrays["query"]}))
    assert_accurate(results, inputs | {"key": inputs["query"]})


@each_schedule
def test_gradient_of_a_plain_sum(problem: Problem) -> None:
    inputs = make_inputs(problem)
    ones = np.broadcast_to(np.ones(1, problem.dtype_of("grad_context")), inputs["grad_context"].shape)
    check_inputs(inputs | {"grad_context": ones})


@each_schedule
def test_transposed_gradient(problem: Problem) -> None:
    inputs = make_inputs(problem)
    check_inputs(inputs | {"grad_context": transposed_rows(inputs["grad_context"])})


@pytest.mark.parametrize("layout", [time_major, packed, offset_by_one])
@each_schedule
def test_views_with_a_unit_last_stride_are_not_copied(problem: Problem, layout: Layout) -> None:
    def bytes_allocated(inputs: dict) -> int:
        arrays = upload(inputs)
        both_passes(arrays)  # The first call may allocate for good.
        with metered_memory() as meter:
            both_passes(arrays)
        return sum(meter.sizes)

    inputs = make_inputs(problem.as_retnet())
    assert 0 < bytes_allocated(with_layout(inputs, layout)) <= bytes_allocated(inputs)
