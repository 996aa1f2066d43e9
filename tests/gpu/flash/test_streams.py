"""Streams, graph capture, threads, processes and repeatability, with CuPy arrays."""

import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, make_inputs
from tests.gpu.calls import assert_same_bits, on_both_paths
from tests.gpu.flash.calls import forward, on_device, run
from tests.gpu.flash.concurrency import (
    check_fifty_runs_beside_a_busy_stream,
    check_pending_inputs,
    check_replays,
    check_threads,
    digests,
    kernels_loaded_by_a_hundred_sizes,
    three_inputs_on_one_plan,
)
from tests.gpu.flash.schedules import DENSE, MAIN_SCHEDULES, PREFILL, each_main_schedule, each_schedule, tall_tiles
from tests.gpu.graphs import captured
from tests.gpu.processes import in_fork, in_new_process
from tests.gpu.transfers import download, overwrite

pytestmark = on_both_paths

# Both tile heights, with the kernels that reset the queue and merge split keys.
MOST_VARIANTS = 6


@each_main_schedule
def test_side_stream_whose_inputs_are_still_being_written(problem, stream):
    check_pending_inputs(forward, make_inputs(problem), stream)


@each_schedule
def test_graph_replayed_on_new_data_spares_later_arrays(problem, stream):
    check_replays(forward, three_inputs_on_one_plan(problem), stream)


def test_graph_reads_the_key_range_at_each_replay(stream):
    arrays = on_device(make_inputs(DENSE.but(key_range=((0, 1), (0, 1)))))
    graph, results = captured(stream, lambda: forward(arrays))
    inputs = make_inputs(DENSE.but(key_range=((3, 200), (70, 131))))
    overwrite(arrays, inputs)
    graph.launch()
    assert_same_bits(download(results), run(inputs))


@pytest.mark.parametrize("has_own_stream", [False, True], ids=["default_stream", "own_streams"])
def test_threads_that_share_their_arrays_and_plans(has_own_stream):
    check_threads(forward, [make_inputs(problem) for problem in MAIN_SCHEDULES.values()], has_own_stream)


@each_schedule
def test_fifty_runs_beside_a_busy_stream_give_the_same_bits(problem, stream):
    inputs = make_inputs(problem.but(dtype="float32"))  # Narrower results would round a changed order away.
    check_fifty_runs_beside_a_busy_stream(forward, inputs)


@tall_tiles()
def result_digests():
    return digests(forward, {name: make_inputs(problem) for name, problem in MAIN_SCHEDULES.items()})


def digests_from_a_fork():
    wm.PagePlan(*make_inputs(PREFILL)["plan"])  # Neither this nor the import may start CUDA.
    return in_fork(result_digests)


def test_fork_of_a_new_process_gives_the_same_bits():
    assert result_digests() == in_new_process(digests_from_a_fork)


@pytest.mark.parametrize("kind", [Dense, Paged])
def test_a_hundred_lengths_and_batch_sizes_need_few_kernels(kind):
    assert kernels_loaded_by_a_hundred_sizes(forward, kind) <= MOST_VARIANTS
