"""The forward functions, called with dictionaries of arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Inputs, Paged, Results, assert_accurate, make_inputs, make_plan, operation_of
from tests.gpu.allocators import failing_after, metered_memory
from tests.gpu.calls import assert_same_bits
from tests.gpu.layouts import Layout, fenced, poison_array, with_layout
from tests.gpu.transfers import Mirror, download, upload
from tests.recurrent_cases import DTYPES

VALUE_OF = {"attention": "value", "paged_attention": "value_cache", "paged_mla": "latent_cache"}
KEY_OF = {"attention": "key", "paged_attention": "key_cache", "paged_mla": "latent_cache"}


def on_device(inputs: Inputs) -> Inputs:
    """The arguments of the public function."""
    return upload(inputs) | ({"plan": wm.PagePlan(*inputs["plan"])} if "plan" in inputs else {})


def device_zeros(problem: Dense | Paged) -> Inputs:
    """Arguments whose arrays never exist on the host."""
    plan = {"plan": make_plan(problem)} if isinstance(problem, Paged) else {}
    arrays = {name: cp.zeros(shape, DTYPES[problem.dtype]) for name, shape in problem.shapes(**plan).items()}
    return arrays | on_device(problem.options() | plan)


def float_arrays(inputs: Inputs) -> Inputs:
    return {name: array for name, array in inputs.items() if hasattr(array, "dtype") and name != "key_range"}


def transformed(inputs, transform):
    arrays = float_arrays(inputs).items()
    return inputs | {name: transform(array.astype(np.float32)).astype(array.dtype) for name, array in arrays}


def forward(arrays: Inputs, **options: Any) -> Results:
    output, lse = getattr(wm, operation_of(arrays))(**arrays, **options)
    return {"output": output, "lse": lse}


def run(inputs: Inputs) -> Results:
    """From host arrays to host arrays."""
    return download(forward(on_device(inputs)))


def output_buffers(inputs: Inputs, layout: Layout = fenced) -> dict[str, Mirror]:
    """A poisoned buffer for each result."""
    rows, value = inputs["query"].shape[:-1], inputs[VALUE_OF[operation_of(inputs)]]
    return {
        "output": Mirror(layout(poison_array((*rows, value.shape[-1]), value.dtype))),
        "lse": Mirror(layout(poison_array(rows, np.dtype(np.float32)))),
    }


def run_into_buffers(inputs: Inputs, layout: Layout = fenced) -> Results:
    """Also catches a write to the poison around a result."""
    buffers = output_buffers(inputs, layout)
    forward(on_device(inputs), out=(buffers["output"].device, buffers["lse"].device))
    return {name: buffer.read_inside_poison() for name, buffer in buffers.items()}


def check_inputs(inputs: Inputs) -> None:
    assert_accurate(run(inputs), inputs)


def check_problem(problem: Dense | Paged) -> None:
    check_inputs(make_inputs(problem))


def check_layouts(problem: Dense | Paged, input_layout: Layout = fenced, output_layout: Layout = fenced) -> None:
    """Also catches a read of the poison around an input."""
    inputs = make_inputs(problem)
    assert_accurate(run_into_buffers(with_layout(inputs, input_layout), output_layout), inputs)


def check_failing_allocations(call: Callable[[Inputs], Results], inputs: Inputs) -> None:
    """Each allocation of the call fails in turn, and the next call works."""
    expected, arrays = download(call(on_device(inputs))), on_device(inputs)
    with metered_memory() as meter:
        call(arrays)
    assert meter.sizes

    for successes in range(len(meter.sizes)):
        arrays = on_device(inputs)  # with a plan that is yet to be uploaded
        with cp.cuda.using_allocator(failing_after(successes)), pytest.raises(cp.cuda.memory.OutOfMemoryError):
            call(arrays)
        assert_same_bits(download(call(arrays)), expected)


def check_each(check: Callable[[Any], None], cases: Mapping[Any, Any] | Iterable[Any]) -> None:
    """Runs every case, and reports all that fail. Cases that share a kernel variant then compile it in one worker."""
    labelled = list(cases.items()) if isinstance(cases, Mapping) else [(case, case) for case in cases]
    assert labelled, "there is no case to check"
    faults = []
    for label, case in labelled:
        try:
            check(case)
        except AssertionError as error:
            faults.append(f"{getattr(label, '__name__', label)}:\n{error}")
    assert not faults, "\n\n".join([f"{len(faults)} of {len(labelled)} cases failed", *faults])
