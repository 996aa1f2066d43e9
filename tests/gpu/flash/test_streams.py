"""Streams, graph capture, threads, processes and repeatability, with CuPy arrays."""

import gc
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cupy as cp
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, make_inputs, make_paged_inputs
from tests.gpu.allocators import MemoryMeter, metered_memory, poisoned
from tests.gpu.calls import assert_same_bits, on_both_paths
from tests.gpu.flash.calls import device_zeros, forward, on_device, run
from tests.gpu.flash.schedules import DENSE, MAIN_SCHEDULES, PREFILL, each_main_schedule, each_schedule
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.graphs import captured
from tests.gpu.layouts import POISON
from tests.gpu.processes import in_fork, in_new_process
from tests.gpu.transfers import download, overwrite
from warpmark.runtime.device import forget_gpus
from warpmark.runtime.launch import loaded_kernel_count

pytestmark = on_both_paths

# Fills every multiprocessor for longer than Python takes to queue a small call.
BUSY_WORK = Dense(batch=4, heads=16, key_heads=16, rows=2048, length=2048)
# Both tile heights, with the kernels that reset the queue and merge split keys.
MOST_VARIANTS = 6


@each_main_schedule
def test_side_stream_whose_inputs_are_still_being_written(problem, stream):
    inputs = make_inputs(problem)
    arrays = on_device(inputs)

    def call_with_a_new_plan():
        return forward(arrays | ({"plan": wm.PagePlan(*inputs["plan"])} if "plan" in inputs else {}))

    assert_same_bits(download(call_while_inputs_are_pending(call_with_a_new_plan, arrays, stream)), run(inputs))


@each_schedule
def test_graph_replayed_on_new_data_spares_later_arrays(problem, stream):
    """Scratch or a plan that went back to the pool after the capture would now belong to one of them."""
    first, meter = make_inputs(problem), MemoryMeter()
    arrays = on_device(first)
    with cp.cuda.using_allocator(meter.allocate):
        graph, results = captured(stream, lambda: forward(arrays))
    arrays.pop("plan", None)
    gc.collect()
    with cp.cuda.using_allocator(poisoned(meter.pool.malloc)):
        later_arrays = [cp.empty(size, "uint8") for size in meter.sizes]
    for seed in (1, 2):
        inputs = make_paged_inputs(problem, first["plan"], seed) if "plan" in first else make_inputs(problem, seed)
        overwrite(arrays, inputs)
        graph.launch()
        assert_same_bits(download(results), run(inputs))
    assert [array.size for array in later_arrays if (array.get() != POISON).any()] == []


def test_graph_reads_the_key_range_at_each_replay(stream):
    arrays = on_device(make_inputs(DENSE.but(key_range=((0, 1), (0, 1)))))
    graph, results = captured(stream, lambda: forward(arrays))
    inputs = make_inputs(DENSE.but(key_range=((3, 200), (70, 131))))
    overwrite(arrays, inputs)
    graph.launch()
    assert_same_bits(download(results), run(inputs))


@pytest.mark.parametrize("has_own_stream", [False, True], ids=["default_stream", "own_streams"])
def test_threads_that_share_their_arrays_and_plans(has_own_stream):
    all_inputs = [make_inputs(problem) for problem in MAIN_SCHEDULES.values()]
    expected = [run(inputs) for inputs in all_inputs]
    all_arrays, start = [on_device(inputs) for inputs in all_inputs], threading.Barrier(4)

    def work(_):
        start.wait()
        with cp.cuda.Stream(non_blocking=True) if has_own_stream else nullcontext():
            queued = [forward(arrays) for arrays in 3 * all_arrays]
            return [download(results) for results in queued]

    forget_gpus()  # The threads also race to make the first call.
    with ThreadPoolExecutor(start.parties) as pool:
        for all_results in pool.map(work, range(start.parties)):
            for results, own_expected in zip(all_results, 3 * expected, strict=True):
                assert_same_bits(results, own_expected)


@each_schedule
def test_fifty_runs_beside_a_busy_stream_give_the_same_bits(problem, stream):
    inputs = make_inputs(problem.but(dtype="float32"))  # Narrower results would round a changed order away.
    expected, arrays, busy_stream = run(inputs), on_device(inputs), cp.cuda.Stream(non_blocking=True)
    runs = []
    with metered_memory():  # Gives the large arrays back to the device afterwards.
        with busy_stream:
            busy_arrays = device_zeros(BUSY_WORK)
        for _ in range(50):
            with busy_stream:
                forward(busy_arrays)
            runs.append(forward(arrays))
        cp.cuda.runtime.deviceSynchronize()
    for results in runs:
        assert_same_bits(download(results), expected)


def result_digests():
    return {
        f"{schedule} {name}": hashlib.sha256(array.tobytes()).hexdigest()
        for schedule, problem in MAIN_SCHEDULES.items()
        for name, array in run(make_inputs(problem)).items()
    }


def digests_from_a_fork():
    wm.PagePlan(*make_inputs(PREFILL)["plan"])  # Neither this nor the import may start CUDA.
    return in_fork(result_digests)


def test_fork_of_a_new_process_gives_the_same_bits():
    assert result_digests() == in_new_process(digests_from_a_fork)


@pytest.mark.parametrize("kind", [Dense, Paged])
def test_a_hundred_lengths_and_batch_sizes_need_few_kernels(kind):
    before = loaded_kernel_count()
    for index in range(100):
        length, batch = index + round(4000 ** (index / 99)), 1 + 7 * index % 40
        sizes = {"batch": batch, "length": length} if kind is Dense else {"lengths": (length,) * batch}
        forward(device_zeros(kind(rows=1 + 37 * index % min(length, 200), **sizes)))
    assert loaded_kernel_count() - before <= MOST_VARIANTS
