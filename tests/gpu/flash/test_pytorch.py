"""PyTorch tensors in and out, on PyTorch's stream and from its allocator.

These are few tests with many cases each, since every worker that runs one spends seconds importing PyTorch.
"""

import gc

import cupy as cp
import pytest

import warpmark as wm
from tests.attention_cases import assert_accurate, make_inputs
from tests.gpu.allocators import metered_memory
from tests.gpu.calls import assert_same_bits, on_both_paths
from tests.gpu.flash.appending import APPEND, append, append_inputs, appended
from tests.gpu.flash.calls import check_each, forward, on_device, run
from tests.gpu.flash.schedules import DECODE, DENSE, MAIN_SCHEDULES, PREFILL
from tests.gpu.foreign import as_tensors, download_tensors
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.layouts import time_major, with_layout
from tests.gpu.transfers import overwrite

pytestmark = on_both_paths


def test_tensors_give_tensors_from_their_own_allocator_and_stream(torch):
    def check(problem):
        inputs = make_inputs(problem)
        arrays, stream = on_device(inputs), cp.cuda.Stream(non_blocking=True)
        tensors = as_tensors(torch, arrays)
        with metered_memory() as cupy_meter:
            results = forward(tensors)
        assert all(type(result) is torch.Tensor and result.is_cuda for result in results.values())
        assert cupy_meter.sizes == []
        assert_same_bits(download_tensors(results), run(inputs))
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            results = call_while_inputs_are_pending(lambda: forward(tensors), arrays, stream)
        assert_same_bits(download_tensors(results), run(inputs))

    others = [DENSE.but(dtype="float32", key_range=((3, 200), (70, 131))), PREFILL.but(dtype="float16")]
    check_each(check, [*MAIN_SCHEDULES.values(), *others])


def test_tensor_views_buffers_and_host_tensors(torch):
    inputs = with_layout(make_inputs(DENSE), time_major)
    tensors = as_tensors(torch, on_device(inputs))
    tensors["query"].requires_grad_()
    buffers = {name: torch.full_like(result, float("nan")) for name, result in forward(tensors).items()}
    forward(tensors, out=tuple(buffers.values()))
    assert_accurate(download_tensors(buffers), inputs)
    with pytest.raises((TypeError, ValueError), match="value"):
        forward(tensors | {"value": tensors["value"].cpu()})

    inputs = append_inputs(APPEND)
    arrays = on_device(inputs)
    append(as_tensors(torch, arrays))
    assert_same_bits({"cache": arrays["cache"].get()}, {"cache": appended(**inputs)})


def test_pytorch_graph_with_a_plan_buffer(torch):
    first = make_inputs(DECODE)
    arrays = on_device(first)
    buffer = wm.PlanBuffer(*first["plan"][:2], len(DECODE.lengths), len(DECODE.lengths), max(DECODE.lengths))
    buffer.load(arrays["plan"])
    tensors, graph = as_tensors(torch, arrays) | {"plan": buffer}, torch.cuda.CUDAGraph()
    forward(tensors)  # The warm-up.
    gc.collect()  # Freeing an earlier test's device memory during the capture would invalidate it.
    with torch.cuda.graph(graph):
        results = forward(tensors)

    inputs = make_inputs(DECODE.but(lengths=DECODE.lengths[::-1]), seed=1)
    overwrite(arrays, inputs)
    buffer.load(wm.PagePlan(*inputs["plan"]))
    graph.replay()
    assert_accurate(download_tensors(results), inputs)
