"""PyTorch tensors in and out, on PyTorch's stream and from its allocator."""

import gc
from types import ModuleType

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu.allocators import metered_memory
from tests.gpu.calls import (
    BLOCKED,
    SLICED,
    assert_same_bits,
    both_passes,
    each_dtype,
    each_schedule,
    forward,
    on_both_paths,
    run,
)
from tests.gpu.foreign import as_tensors, download_tensors
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.layouts import POISON, Layout, every_other, offset_by_one, time_major, with_layout
from tests.gpu.transfers import map_arrays, overwrite, upload
from tests.recurrent_cases import Problem, assert_accurate, make_inputs

pytestmark = on_both_paths


@each_dtype
@each_schedule
def test_tensors_give_tensors_from_their_own_allocator(torch: ModuleType, problem: Problem, dtype: str) -> None:
    inputs = make_inputs(problem.but(dtype=dtype))
    tensors = as_tensors(torch, upload(inputs))
    with metered_memory() as cupy_meter:
        results = both_passes(tensors, saved=wm.Saved())
    assert all(result is None or (type(result) is torch.Tensor and result.is_cuda) for result in results.values())
    assert cupy_meter.sizes == []
    assert_same_bits(download_tensors(results), run(inputs, saved=wm.Saved()))


@pytest.mark.parametrize("layout", [offset_by_one, time_major, every_other])
def test_tensor_views(torch: ModuleType, layout: Layout) -> None:
    inputs = with_layout(make_inputs(SLICED.as_retnet()), layout)
    assert_accurate(download_tensors(both_passes(as_tensors(torch, upload(inputs)))), inputs)


def test_tensors_that_require_grad_with_the_gradient_of_a_sum(torch: ModuleType) -> None:
    inputs = make_inputs(SLICED)
    inputs["grad_context"] = np.broadcast_to(inputs["grad_context"][:1, :1, :1, :1], inputs["grad_context"].shape)
    tensors = map_arrays(lambda tensor: tensor.requires_grad_(), as_tensors(torch, upload(inputs)))
    results = map_arrays(lambda tensor: tensor.detach(), both_passes(tensors))
    assert_accurate(download_tensors(results), inputs)


def test_tensor_out_buffer_and_state_in_place(torch: ModuleType) -> None:
    inputs = make_inputs(SLICED)
    tensors = as_tensors(torch, upload(inputs))
    context = torch.full_like(tensors["grad_context"], float("nan"))
    results = forward(tensors, out=(context, tensors["state"]))
    assert results["context"].data_ptr() == context.data_ptr()
    assert_accurate(download_tensors({"context": context, "state": tensors["state"]}), inputs)


def test_work_runs_on_the_current_pytorch_stream(torch: ModuleType) -> None:
    inputs = make_inputs(BLOCKED)
    arrays, stream = upload(inputs), cp.cuda.Stream(non_blocking=True)
    tensors = as_tensors(torch, arrays)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        results = call_while_inputs_are_pending(lambda: both_passes(tensors), arrays, stream)
    assert_same_bits(download_tensors(results), run(inputs))


@each_schedule
def test_graph_replayed_on_new_data_spares_later_tensors(torch: ModuleType, problem: Problem) -> None:
    arrays = upload(make_inputs(problem))
    tensors, graph = as_tensors(torch, arrays), torch.cuda.CUDAGraph()
    both_passes(tensors, saved=wm.Saved())  # The warm-up.
    gc.collect()  # Freeing an earlier test's device memory during the capture would invalidate it.
    with torch.cuda.graph(graph):
        results = both_passes(tensors, saved=wm.Saved())
    later_tensors = [torch.full((1 << bits,), POISON, dtype=torch.uint8, device="cuda") for bits in range(9, 23)]

    inputs = make_inputs(problem, seed=1)
    overwrite(arrays, inputs)
    graph.replay()
    assert_same_bits(download_tensors(results), run(inputs, saved=wm.Saved()))
    assert all((tensor.cpu() == POISON).all() for tensor in later_tensors)


def test_failed_allocation_raises_pytorchs_error(torch: ModuleType) -> None:
    inputs = make_inputs(SLICED)
    tensors = as_tensors(torch, upload(inputs))
    query, value = (tensors[name][:1, :1, :1].expand(8192, 16, 65536, -1) for name in ("query", "value"))
    with pytest.raises(torch.OutOfMemoryError):
        wm.recurrent_attention(query, value)  # A context of over a terabyte.
    assert_accurate(download_tensors(both_passes(tensors)), inputs)


def test_host_tensor_is_refused(torch: ModuleType) -> None:
    tensors = as_tensors(torch, upload(make_inputs(SLICED)))
    with pytest.raises((TypeError, ValueError), match="value"):
        forward(tensors | {"value": tensors["value"].cpu()})


def test_lazily_negated_tensor_is_refused(torch: ModuleType) -> None:
    query = torch.ones(1, 1, 4, 8, dtype=torch.complex64, device="cuda").conj().imag
    with pytest.raises(ValueError, match="query is lazily negated"):
        wm.recurrent_attention(query, query.resolve_neg())
    with pytest.raises(ValueError, match="value is lazily negated"):
        wm.recurrent_attention(cp.empty(query.shape, "float32"), query)
