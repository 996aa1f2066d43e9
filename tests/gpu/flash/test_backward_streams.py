"""The backward pass with streams, graph capture, threads, processes and PyTorch."""

from functools import partial

import cupy as cp
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, make_inputs
from tests.gpu.allocators import metered_memory
from tests.gpu.calls import assert_same_bits, each, on_both_paths
from tests.gpu.flash.backward_calls import backward, for_backward, rounded_reference, run_backward, with_zero_results
from tests.gpu.flash.calls import check_each, on_device
from tests.gpu.flash.concurrency import (
    check_fifty_runs_beside_a_busy_stream,
    check_pending_inputs,
    check_replays,
    check_threads,
    digests,
    kernels_loaded_by_a_hundred_sizes,
    three_inputs_on_one_plan,
)
from tests.gpu.flash.schedules import MLA, MLA_512, PREFILL, QUEUED, RANGED, tall_tiles
from tests.gpu.foreign import as_tensors, download_tensors
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.processes import in_new_process
from tests.gpu.transfers import download

pytestmark = on_both_paths

# float32, since narrower results would round a changed order away.
PROBLEMS = {
    "dense": RANGED.but(dtype="float32"),
    "paged": PREFILL.but(dtype="float32", shared_pages=4, shuffled_rows=True),
    "mla": MLA.but(dtype="float32", shared_pages=4),
}
# Many blocks add to each gradient.
CONTENDED = {
    "dense_square": Dense(heads=8, key_heads=2, rows=700, length=700, dtype="float32"),
    "dense_many_keys": Dense(rows=70, length=19000, dtype="float32"),
    "dense_bfloat16": QUEUED["dense_queued"].but(batch=20, length=300),
    "dense_few_keys_bfloat16": Dense(heads=8, rows=700, length=70, causal=False),
    "mla_512": MLA_512.but(lengths=(600, 3), rows=(90, 1)),
    "shared_prefix": Paged(heads=4, key_heads=2, lengths=(600,) * 32, rows=20, shared_pages=32, dtype="float32"),
}
# A few choices of tile, with the kernel that prepares.
MOST_VARIANTS = 6

each_problem = each("problem", PROBLEMS)


def all_inputs():
    return {name: for_backward(make_inputs(problem), rounded_reference) for name, problem in PROBLEMS.items()}


@each_problem
def test_side_stream_whose_inputs_are_still_being_written(problem, stream):
    check_pending_inputs(backward, for_backward(make_inputs(problem)), stream)


@each_problem
def test_graph_replayed_on_new_data_spares_later_arrays(problem, stream):
    inputs = [for_backward(own, seed=seed) for seed, own in enumerate(three_inputs_on_one_plan(problem))]
    check_replays(backward, inputs, stream)
    if isinstance(problem, Paged):
        arrays = on_device(inputs[0])
        workspace = wm.BackwardWorkspace(arrays["plan"], arrays["query"])
        check_replays(partial(backward, workspace=workspace), inputs, stream)


def test_graph_reads_the_key_range_at_each_replay(stream):
    problems = PROBLEMS["dense"].but(key_range=((0, 1), (0, 1))), PROBLEMS["dense"]
    check_replays(backward, [for_backward(make_inputs(problem)) for problem in problems], stream)


@pytest.mark.parametrize("has_own_stream", [False, True], ids=["default_stream", "own_streams"])
def test_threads_that_share_their_arrays_and_plans(has_own_stream):
    check_threads(backward, list(all_inputs().values()), has_own_stream)


@each("problem", PROBLEMS | CONTENDED)
def test_fifty_runs_beside_a_busy_stream_give_the_same_bits(problem, stream):
    check_fifty_runs_beside_a_busy_stream(backward, for_backward(make_inputs(problem)))


def test_passes_that_run_side_by_side_see_their_own_call_and_end_before_the_next():
    """The calls share their scratch, and each gradient is copied as soon as the stream allows."""
    problem = Dense(heads=8, rows=900, length=300)
    inputs = [for_backward(make_inputs(problem, seed), seed=seed) for seed in range(2)]
    expected, arrays = [run_backward(own) for own in inputs], [on_device(own) for own in inputs]
    with cp.cuda.using_allocator(cp.get_default_memory_pool().malloc):  # no poisoning between the calls
        runs = [{name: wm.relu(grad) for name, grad in backward(arrays[turn % 2]).items()} for turn in range(40)]
    for turn, grads in enumerate(runs):
        assert_same_bits(
            download(grads), {name: grad.clip(0).astype(grad.dtype) for name, grad in expected[turn % 2].items()}
        )


@tall_tiles()
def gradient_digests():
    return digests(backward, all_inputs())


def test_a_new_process_gives_the_same_bits():
    assert gradient_digests() == in_new_process(gradient_digests)


@pytest.mark.parametrize("kind", [Dense, Paged])
def test_a_hundred_lengths_and_batch_sizes_need_few_kernels(kind):
    assert kernels_loaded_by_a_hundred_sizes(lambda arrays: backward(with_zero_results(arrays)), kind) <= MOST_VARIANTS


def test_tensors_give_tensors_from_their_own_allocator_and_stream(torch):
    def check(inputs):
        arrays, stream = on_device(inputs), cp.cuda.Stream(non_blocking=True)
        tensors = as_tensors(torch, arrays)
        with metered_memory() as cupy_meter:
            backward(tensors)
        assert cupy_meter.sizes == []
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            grads = call_while_inputs_are_pending(lambda: backward(tensors), arrays, stream)
        assert {type(grad) for grad in grads.values()} == {torch.Tensor}
        assert_same_bits(download_tensors(grads), run_backward(inputs))

    check_each(check, all_inputs())
