"""Streams, graph capture, threads and repeatability, with CuPy arrays."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cupy as cp
import pytest

import warpmark as wm
from tests.gpu.allocators import MemoryMeter, metered_memory, poisoned
from tests.gpu.calls import (
    SCHEDULES,
    STEP_SCHEDULES,
    WHOLE_HEADS,
    assert_same_bits,
    backward,
    both_passes,
    each,
    each_schedule,
    forward,
    on_both_paths,
    run,
)
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.graphs import captured
from tests.gpu.layouts import POISON, Layout, every_other, fenced, with_layout
from tests.gpu.transfers import device_zeros, download, overwrite, upload
from tests.recurrent_cases import Inputs, Problem, Results, make_inputs
from warpmark.runtime.device import forget_gpus

pytestmark = on_both_paths

# Fills every multiprocessor for longer than Python takes to queue a small call.
BUSY_WORK = WHOLE_HEADS.but(batch=32, heads=8, length=8192)


@each_schedule
def test_side_stream_whose_inputs_are_still_being_written(problem: Problem, stream: cp.cuda.Stream) -> None:
    inputs = make_inputs(problem)
    arrays = upload(inputs)
    results = call_while_inputs_are_pending(lambda: both_passes(arrays), arrays, stream)
    assert_same_bits(download(results), run(inputs))


@pytest.mark.parametrize("has_saved", [False, True], ids=["recomputed", "saved"])
@each_schedule
def test_graph_replayed_on_new_data(problem: Problem, has_saved: bool, stream: cp.cuda.Stream) -> None:
    arrays, saved = upload(make_inputs(problem)), wm.Saved() if has_saved else None
    with cp.cuda.using_allocator(cp.get_default_memory_pool().malloc):
        graph, results = captured(stream, lambda: both_passes(arrays, saved=saved))
    for seed in (1, 2):
        inputs = make_inputs(problem, seed)
        overwrite(arrays, inputs)
        graph.launch()
        assert_same_bits(download(results), run(inputs, saved=wm.Saved() if has_saved else None))


@pytest.mark.parametrize("layout", [fenced, every_other])
@each_schedule
def test_replay_spares_arrays_allocated_after_capture(problem: Problem, layout: Layout, stream: cp.cuda.Stream) -> None:
    """Scratch that went back to the pool at the end of the captured call would now belong to one of them."""
    inputs = with_layout(make_inputs(problem), layout)
    arrays, meter = upload(inputs), MemoryMeter()
    with cp.cuda.using_allocator(meter.allocate):
        graph, results = captured(stream, lambda: both_passes(arrays))
    with cp.cuda.using_allocator(poisoned(meter.pool.malloc)):
        later_arrays = [cp.empty(size, "uint8") for size in meter.sizes]
    graph.launch()
    assert [array.size for array in later_arrays if (array.get() != POISON).any()] == []
    assert_same_bits(download(results), run(inputs))


def test_graph_memory_owns_the_scratch_of_a_capture(stream: cp.cuda.Stream) -> None:
    inputs = make_inputs(WHOLE_HEADS)
    arrays, meter = upload(inputs), MemoryMeter()
    with cp.cuda.using_allocator(meter.allocate), wm.GraphMemory() as memory:
        graph, results = captured(stream, lambda: both_passes(arrays))
    graph.launch()
    assert_same_bits(download(results), run(inputs))
    held_bytes = meter.pool.used_bytes()
    del memory
    assert meter.pool.used_bytes() < held_bytes


@each("problem", STEP_SCHEDULES)
def test_captured_decode_step_advances_the_state(problem: Problem, stream: cp.cuda.Stream) -> None:
    inputs = make_inputs(problem)
    replayed, eager = upload(inputs), upload(inputs)
    graph, results = captured(stream, lambda: forward(replayed, out=(None, replayed["state"])))
    overwrite(replayed, inputs)  # The warm-up took a step.
    for _ in range(3):
        graph.launch()
        expected = forward(eager, out=(None, eager["state"]))
    assert_same_bits(download(results), download(expected))


@pytest.mark.parametrize("has_own_stream", [False, True], ids=["default_stream", "own_streams"])
def test_calls_from_several_threads(has_own_stream: bool) -> None:
    problems = list(SCHEDULES.values())
    inputs_by_thread = [[make_inputs(problem, seed) for problem in problems] for seed in range(4)]
    start = threading.Barrier(len(inputs_by_thread))

    def work(all_inputs: list[Inputs]) -> list[Results]:
        start.wait()
        with cp.cuda.Stream(non_blocking=True) if has_own_stream else nullcontext():
            all_arrays = [upload(inputs) for inputs in all_inputs]
            queued = [both_passes(arrays) for _ in range(3) for arrays in all_arrays]
            return [download(results) for results in queued]

    forget_gpus()  # The threads also race to make the first call.
    with ThreadPoolExecutor(len(inputs_by_thread)) as pool:
        results_by_thread = list(pool.map(work, inputs_by_thread))
    for all_inputs, all_results in zip(inputs_by_thread, results_by_thread, strict=True):
        for results, expected in zip(all_results, 3 * [run(inputs) for inputs in all_inputs], strict=True):
            assert_same_bits(results, expected)


@each_schedule
def test_fifty_runs_beside_a_busy_stream_give_the_same_bits(problem: Problem) -> None:
    inputs = make_inputs(problem.but(dtype="float32"))  # Narrower results would round a changed order away.
    expected = run(inputs)
    arrays, stream, busy_stream = upload(inputs), cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)

    def beside_busy_work(call: Callable[[Inputs], Results]) -> Results:
        with busy_stream:
            forward(busy_arrays)
        with stream:
            return call(arrays)

    with metered_memory():  # Gives the large arrays back to the device afterwards.
        with busy_stream:
            busy_arrays = device_zeros(BUSY_WORK)
        runs = [beside_busy_work(forward) | beside_busy_work(backward) for _ in range(50)]
        cp.cuda.runtime.deviceSynchronize()
    for results in runs:
        assert_same_bits(download(results), expected)
