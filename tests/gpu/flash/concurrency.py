"""Checks of streams, graphs and threads that hold for any call on a dictionary of arrays."""

import gc
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cupy as cp

import warpmark as wm
from tests.attention_cases import Dense, Paged, make_inputs, make_paged_inputs, make_plan
from tests.gpu.allocators import MemoryMeter, metered_memory, poisoned
from tests.gpu.calls import assert_same_bits
from tests.gpu.flash.calls import device_zeros, forward, on_device
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.graphs import captured
from tests.gpu.layouts import POISON
from tests.gpu.transfers import download, overwrite
from warpmark.runtime.device import forget_gpus
from warpmark.runtime.launch import loaded_kernel_count

# Fills every multiprocessor for longer than Python takes to queue a small call.
BUSY_WORK = Dense(batch=4, heads=16, key_heads=16, rows=2048, length=2048)


def undisturbed(call, inputs):
    return download(call(on_device(inputs)))


def three_inputs_on_one_plan(problem):
    if isinstance(problem, Paged):
        return [make_paged_inputs(problem, make_plan(problem), seed) for seed in range(3)]
    return [make_inputs(problem, seed) for seed in range(3)]


def check_pending_inputs(call, inputs, stream):
    arrays = on_device(inputs)

    def call_with_a_new_plan():
        return call(arrays | ({"plan": wm.PagePlan(*inputs["plan"])} if "plan" in inputs else {}))

    results = call_while_inputs_are_pending(call_with_a_new_plan, arrays, stream)
    assert_same_bits(download(results), undisturbed(call, inputs))


def check_replays(call, all_inputs, stream):
    """Scratch or a plan that went back to the pool after the capture would belong to one of the later arrays."""
    arrays, meter = on_device(all_inputs[0]), MemoryMeter()
    with cp.cuda.using_allocator(meter.allocate):
        graph, results = captured(stream, lambda: call(arrays))
    arrays.pop("plan", None)
    gc.collect()
    with cp.cuda.using_allocator(poisoned(meter.pool.malloc)):
        later_arrays = [cp.empty(size, "uint8") for size in meter.sizes]
    for inputs in all_inputs[1:]:
        overwrite(arrays, inputs)
        graph.launch()
        assert_same_bits(download(results), undisturbed(call, inputs))
    assert [array.size for array in later_arrays if (array.get() != POISON).any()] == []


def check_threads(call, all_inputs, has_own_stream):
    expected = [undisturbed(call, inputs) for inputs in all_inputs]
    all_arrays, start = [on_device(inputs) for inputs in all_inputs], threading.Barrier(4)

    def work(_):
        start.wait()
        with cp.cuda.Stream(non_blocking=True) if has_own_stream else nullcontext():
            queued = [call(arrays) for arrays in 3 * all_arrays]
            return [download(results) for results in queued]

    forget_gpus()  # The threads also race to make the first call.
    with ThreadPoolExecutor(start.parties) as pool:
        for all_results in pool.map(work, range(start.parties)):
            for results, own_expected in zip(all_results, 3 * expected, strict=True):
                assert_same_bits(results, own_expected)


def check_fifty_runs_beside_a_busy_stream(call, inputs):
    expected, arrays, busy_stream = undisturbed(call, inputs), on_device(inputs), cp.cuda.Stream(non_blocking=True)
    runs = []
    with metered_memory():  # Gives the large arrays back to the device afterwards.
        with busy_stream:
            busy_arrays = device_zeros(BUSY_WORK)
        for _ in range(50):
            with busy_stream:
                forward(busy_arrays)
            runs.append(call(arrays))
        cp.cuda.runtime.deviceSynchronize()
    for results in runs:
        assert_same_bits(download(results), expected)


def digests(call, inputs_by_name):
    return {
        f"{case} {name}": hashlib.sha256(array.tobytes()).hexdigest()
        for case, inputs in inputs_by_name.items()
        for name, array in undisturbed(call, inputs).items()
    }


def kernels_loaded_by_a_hundred_sizes(call, kind):
    before = loaded_kernel_count()
    for index in range(100):
        length, batch = index + round(4000 ** (index / 99)), 1 + 7 * index % 40
        sizes = {"batch": batch, "length": length} if kind is Dense else {"lengths": (length,) * batch}
        call(device_zeros(kind(rows=1 + 37 * index % min(length, 200), **sizes)))
    return loaded_kernel_count() - before
