"""The schedule for one decoding step."""

from warpmark.recurrent.finish import ArraySum, partial_target
from warpmark.recurrent.problem import Problem
from warpmark.recurrent.variants import plain_kernel
from warpmark.runtime.params import Divisor
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_MOST_THREADS, _FEWEST_THREADS = 256, 64
_IN_FLIGHT, _LANE_COLUMNS = 8, 4
_LINE_LANES, _SECTOR_LANES = 8, 2
_BLOCKS_PER_MULTIPROCESSOR = 6
_FEWEST_ROUNDS = 3  # up to which a second launch costs more than slicing the rows gains


def _lanes(plan: Plan, problem: Problem, threads: int) -> int:
    """How many threads share a row: as many as leave each one round of loads, or fewer for the sake of more blocks."""
    vectors, heads = divide_up(problem.embedding, _LANE_COLUMNS), problem.batch * problem.heads
    lanes = min(32, max(_SECTOR_LANES, 1 << (vectors - 1).bit_length()))
    while lanes > _SECTOR_LANES:
        has_rounds = problem.latent * lanes > threads * _IN_FLIGHT
        leaves_idle = heads * divide_up(vectors, lanes) < plan.gpu.multiprocessors
        is_sliced_anyway = problem.latent * _SECTOR_LANES > _FEWEST_ROUNDS * threads * _IN_FLIGHT
        if not ((has_rounds and lanes > _LINE_LANES) or (leaves_idle and not is_sliced_anyway)):
            break
        lanes //= 2
    return lanes


def forward(plan: Plan, problem: Problem, context: View, final_state: View | None) -> list[ArraySum]:
    is_small = problem.latent * problem.embedding <= _FEWEST_THREADS * _IN_FLIGHT * _LANE_COLUMNS
    threads = _FEWEST_THREADS if is_small else _MOST_THREADS
    lanes = _lanes(plan, problem, threads)
    column_slices = divide_up(problem.embedding, lanes * _LANE_COLUMNS)
    blocks, round_rows = problem.batch * problem.heads * column_slices, threads // lanes * _IN_FLIGHT
    wanted_slices = max(1, _BLOCKS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors // blocks)
    if problem.latent <= _FEWEST_ROUNDS * round_rows:
        wanted_slices = 1
    slice_rows = round_up(divide_up(problem.latent, wanted_slices), round_rows)
    row_slices = divide_up(problem.latent, slice_rows)

    sums: list[ArraySum] = []
    target = partial_target(plan, sums, context, problem.heads * row_slices, "float32")
    types = {"element": problem.dtype, "output": target.dtype}
    plan.launch(
        plain_kernel("step", threads, 4 * threads * _LANE_COLUMNS, **types, threads=threads, in_flight=_IN_FLIGHT),
        blocks * row_slices,
        *(problem.query, problem.key, problem.value, problem.decay, problem.state, final_state, target),
        *map(Divisor, (problem.heads, row_slices, column_slices, lanes)),
        *(slice_rows, problem.include_current),
    )
    return sums
