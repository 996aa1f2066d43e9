"""The schedule for one decoding step."""

from warpmark.recurrent.finish import ArraySum, finish, partial_target
from warpmark.recurrent.problem import Problem
from warpmark.recurrent.variants import plain_kernel
from warpmark.runtime.params import Divisor
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_THREADS, _IN_FLIGHT, _LANE_COLUMNS = 256, 4, 4
_BLOCKS_PER_MULTIPROCESSOR = 8
_FEWEST_ROUNDS = 2  # below which a second launch costs more than slicing the rows gains


def forward(plan: Plan, problem: Problem, context: View, final_state: View | None) -> None:
    lanes = min(16, max(2, 1 << (divide_up(problem.embedding, _LANE_COLUMNS) - 1).bit_length()))
    column_slices = divide_up(problem.embedding, lanes * _LANE_COLUMNS)
    blocks = problem.batch * problem.heads * column_slices
    round_rows = _THREADS // lanes * _IN_FLIGHT
    wanted_slices = divide_up(_BLOCKS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors, blocks)
    slice_rows = round_up(max(divide_up(problem.latent, wanted_slices), _FEWEST_ROUNDS * round_rows), round_rows)
    row_slices = divide_up(problem.latent, slice_rows)

    sums: list[ArraySum] = []
    target = partial_target(plan, sums, context, problem.heads * row_slices, "float32")
    plan.launch(
        plain_kernel("step", _THREADS, 4 * _THREADS * _LANE_COLUMNS, Element=problem.dtype, Output=target.dtype),
        blocks * row_slices,
        *(problem.query, problem.key, problem.value, problem.decay, problem.state, final_state, target),
        *map(Divisor, (problem.heads, row_slices, column_slices, lanes)),
        *(slice_rows, problem.include_current),
    )
    finish(plan, sums)
