"""The backward functions, called with dictionaries that hold all their arguments."""

from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

import warpmark as wm
from tests.attention_cases import (
    Dense,
    Inputs,
    Paged,
    Results,
    assert_gradients_accurate,
    differentiable,
    make_gradients,
    make_inputs,
    operation_of,
    reference,
)
from tests.gpu.calls import assert_same_bits, out_argument
from tests.gpu.flash.calls import VALUE_OF, on_device, run
from tests.gpu.layouts import Layout, fenced, poison_array, with_layout
from tests.gpu.transfers import Mirror, download

INCOMING = ("grad_output", "grad_lse")
FORWARD_RESULTS = ("output", "lse")

Attend = Callable[[Inputs], Results]


def rounded_reference(inputs: Inputs) -> Results:
    """Stands in for the forward pass where that would compile a variant for one test alone."""
    exact = reference(inputs)
    return {"output": exact["output"].astype(inputs["query"].dtype), "lse": exact["lse"].astype(np.float32)}


def for_backward(inputs: Inputs, attend: Attend = run, with_lse: bool = True, seed: int = 0) -> Inputs:
    """Host inputs of the forward function, with its results and their gradients added."""
    return inputs | attend(inputs) | make_gradients(inputs, seed, with_lse)


def with_zero_results(arrays: Inputs) -> Inputs:
    """The same for device arrays of which only the shapes matter."""
    rows, value = arrays["query"].shape[:-1], arrays[VALUE_OF[operation_of(arrays)]]
    outputs = {name: cp.zeros((*rows, value.shape[-1]), value.dtype) for name in ("output", "grad_output")}
    return arrays | outputs | {"lse": cp.zeros(rows, np.float32)}


def backward(arrays: Inputs, **options: Any) -> Results:
    grads = getattr(wm, f"{operation_of(arrays)}_backward")(**arrays, **options)
    assert list(grads._fields) == differentiable(arrays)
    return grads._asdict()


def run_backward(inputs: Inputs, **options: Any) -> Results:
    """From host arrays to host arrays."""
    return download(backward(on_device(inputs), **options))


def gradient_buffers(inputs: Inputs, layout: Layout = fenced, need: Any = None) -> dict[str, Mirror]:
    """A poisoned buffer for each needed gradient that is not empty."""
    arrays = {name: inputs[name] for name in need or differentiable(inputs)}
    return {
        name: Mirror(layout(poison_array(array.shape, array.dtype))) for name, array in arrays.items() if array.size
    }


def run_backward_into_buffers(inputs: Inputs, layout: Layout = fenced, **options: Any) -> Results:
    """Also catches a write to the poison around a gradient."""
    buffers = gradient_buffers(inputs, layout, options.get("need"))
    grads = backward(on_device(inputs), out=out_argument(buffers, differentiable(inputs)), **options)
    allocated = download({name: grad for name, grad in grads.items() if name not in buffers})
    return allocated | {name: buffer.read_inside_poison() for name, buffer in buffers.items()}


def split_inputs(inputs: Inputs) -> tuple[Inputs, Inputs]:
    """Those of the forward function, and the incoming gradients."""
    own = {name: array for name, array in inputs.items() if name not in INCOMING + FORWARD_RESULTS}
    return own, {name: inputs[name] for name in INCOMING}


def assert_right(grads: Results, inputs: Inputs) -> None:
    missing = [name for name in differentiable(inputs) if grads[name] is None]
    assert not missing, f"there is no gradient for {', '.join(missing)}"
    assert_gradients_accurate(grads, *split_inputs(inputs))


def check_backward(inputs: Inputs, input_layout: Layout = fenced, output_layout: Layout = fenced) -> None:
    """With poison around every array, and if it is paged, pruned against unpruned as well."""
    laid_out = with_layout(inputs, input_layout)
    grads = run_backward_into_buffers(laid_out, output_layout)
    assert_right(grads, inputs)
    if "plan" in inputs:
        assert_same_bits(run_backward_into_buffers(laid_out, output_layout, prune=False), grads)


def check_after_forward(inputs: Inputs) -> None:
    check_backward(for_backward(inputs))


def check_both_passes(problem: Dense | Paged) -> None:
    check_after_forward(make_inputs(problem))


def check_backward_alone(problem: Dense | Paged) -> None:
    check_backward(for_backward(make_inputs(problem), rounded_reference))
