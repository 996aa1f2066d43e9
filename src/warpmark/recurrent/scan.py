"""Plans the passes that carry a state through time without forming outputs. Their states are [E,L]."""

from typing import NamedTuple

from warpmark.recurrent.problem import Problem, Recurrence, by_value_rows
from warpmark.recurrent.variants import CHUNK, PARTS, plain_kernel, tensor_kernel, widest_accumulator
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, loaded, stored
from warpmark.runtime.plan import SCRATCH, Plan
from warpmark.runtime.views import View, divide_up, round_up

_ROWS = 128
_CARRY_THREADS = 256
_SHORTEST_SEGMENT_CHUNKS = 4
_TWO_LAUNCHES_IN_CHUNKS = 20  # of bfloat16
# With bfloat16 inputs the state stays in the tensor cores' accumulators, which lose about 3e-7 of it each chunk.
_LONGEST_SEGMENT = 2048 * CHUNK


class Timeline(NamedTuple):
    """The struct of that name in kernels/state.cuh."""

    decay: View | None
    heads: Divisor
    segments: Divisor
    length: int
    segment_length: int


def cut_time(gpu: Gpu, problem: Problem, blocks_per_head: int, grain: int, work_factor: float) -> Timeline:
    """Cuts time into segments where whole heads would leave most of the GPU idle.

    Segments are multiples of `grain`, and cost `work_factor` times the work, since a scan must come first.
    """
    chunks = divide_up(problem.length, CHUNK)
    room = gpu.multiprocessors // (problem.batch * problem.heads * blocks_per_head)
    segments = max(1, min(room, chunks // _SHORTEST_SEGMENT_CHUNKS))
    if work_factor * chunks / segments + _TWO_LAUNCHES_IN_CHUNKS / PARTS[problem.dtype] >= chunks:
        segments = 1
    segment_length = round_up(min(divide_up(problem.length, segments), _LONGEST_SEGMENT), grain)
    segments = divide_up(problem.length, segment_length)
    return Timeline(problem.decay, Divisor(problem.heads), Divisor(segments), problem.length, segment_length)


def _slices(gpu: Gpu, problem: Problem) -> tuple[int, int, int]:
    """The state's columns in a block, and the blocks along its columns and its rows."""
    depth = min(
        widest_accumulator(gpu, problem.dtype), 64 if problem.latent <= 64 else 128 if problem.latent <= 128 else 256
    )
    return depth, divide_up(problem.latent, depth), divide_up(problem.embedding, _ROWS)


def _launch_scan(
    plan: Plan,
    problem: Problem,
    recurrence: Recurrence,
    timeline: Timeline,
    ends: tuple[View | None, View | None],
    snapshots: View | None,
    block_length: int,
) -> None:
    depth, depth_slices, width_slices = _slices(plan.gpu, problem)
    plan.launch(
        tensor_kernel(
            plan.gpu,
            "state_scan",
            Element=problem.dtype,
            Stored=problem.stored_dtype,
            kDepth=depth,
            kRefined=problem.refines_states,
        ),
        problem.batch * problem.heads * timeline.segments * depth_slices * width_slices,
        *(loaded(recurrence.keys), loaded(recurrence.values), stored(snapshots), timeline, *ends),
        *map(Divisor, (depth_slices, width_slices, block_length // CHUNK)),
        *(divide_up(problem.length, block_length), recurrence.reverse),
    )


def segment_ends(
    plan: Plan, problem: Problem, recurrence: Recurrence, timeline: Timeline, buffer: str = SCRATCH
) -> tuple[View | None, View | None]:
    """Returns the states that enter the segments, and where a pass over them must leave the final one."""
    initial, final = by_value_rows(recurrence.initial), by_value_rows(recurrence.final)
    if timeline.segments == 1:
        return initial, final
    shape = problem.batch, problem.heads * timeline.segments, problem.embedding, problem.latent
    states = plan.allocate("float32", shape, buffer)
    _launch_scan(plan, problem, recurrence, timeline, (None, states), None, timeline.segment_length)
    blocks_per_head = divide_up(states.shape[2] * states.shape[3], _CARRY_THREADS)
    plan.launch(
        plain_kernel("segment_carry", _CARRY_THREADS, 0),
        problem.batch * problem.heads * blocks_per_head,
        *(timeline, states, initial, final, Divisor(blocks_per_head), Divisor(states.shape[3]), recurrence.reverse),
    )
    return states, None


def scan(
    plan: Plan, problem: Problem, recurrence: Recurrence, snapshots: View | None = None, block_length: int = CHUNK
) -> None:
    """Writes the final state, and to `snapshots` the state that enters each block of tokens."""
    _, depth_slices, width_slices = _slices(plan.gpu, problem)
    timeline = cut_time(plan.gpu, problem, depth_slices * width_slices, block_length, 2 if snapshots else 1)
    with plan.reusing_scratch():
        entering, leaving = segment_ends(plan, problem, recurrence, timeline)
        if snapshots or leaving:
            _launch_scan(plan, problem, recurrence, timeline, (entering, leaving), snapshots, block_length)
