"""The forward schedule for short float32 sequences, whose time is mostly latency."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from warpmark.recurrent.estimates import launch_us
from warpmark.recurrent.problem import Problem, Sizes
from warpmark.recurrent.variants import CHUNK, PANEL, blocks_sharing
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, by_rows
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_THREADS, _ROWS, _TEAMS, _PADDING = 256, 16, 4, 4
_START_US, _PRODUCT_US, _TERM_US = 1.6, 0.32, 0.0082  # of a block


class Direct(NamedTuple):
    us: float
    kernel: Kernel


def _kernel(sizes: Sizes) -> Kernel:
    tokens, depth = round_up(sizes.length, CHUNK), round_up(sizes.latent, PANEL)
    padded = (_ROWS + tokens) * (depth + _PADDING) + (_ROWS + 1) * (tokens + _PADDING)
    shared_bytes = sizes.item_bytes * (padded + (depth + tokens + _TEAMS * _ROWS) * PANEL)
    config = template_config(tokens=tokens, depth=depth)
    return Kernel("recurrent", "direct_forward", _THREADS, shared_bytes, config, resident_blocks=3)


def forward_options(gpu: Gpu, sizes: Sizes) -> Iterator[Direct]:
    kernel, depth = _kernel(sizes), round_up(sizes.latent, _ROWS)
    if sizes.dtype != "float32" or kernel.shared_bytes > gpu.shared_bytes:
        return
    times = [
        (divide_up(end, CHUNK) + 1) * _PRODUCT_US + ((divide_up(end, CHUNK) + sizes.has_state) * depth + end) * _TERM_US
        for end in range(_ROWS, sizes.length + _ROWS, _ROWS)
    ]
    copies = sizes.batch * sizes.heads * divide_up(sizes.embedding, PANEL)
    turns = divide_up(copies * len(times), gpu.multiprocessors)
    waves = divide_up(turns, min(kernel.resident_blocks, blocks_sharing(gpu, kernel.shared_bytes)))
    busy_us = waves * _START_US + times[-1] + (turns - 1) * sum(times) / len(times)
    nbytes = sizes.tokens * sizes.input_token_bytes + sizes.context_bytes + sizes.has_state * sizes.state_bytes
    yield Direct(launch_us(gpu, busy_us, nbytes), kernel)


def forward(plan: Plan, problem: Problem, schedule: Direct, context: View, final_state: View | None) -> None:
    counts = divide_up(problem.embedding, PANEL), problem.heads, problem.batch
    context_tiles, state_tiles = divide_up(problem.length, _ROWS), divide_up(problem.latent, _ROWS) * bool(final_state)
    # The context's blocks read all of the state, so none may replace it beside them.
    apart = problem.may_update_in_place
    for tiles in ((context_tiles, 0), (0, state_tiles)) if apart else ((context_tiles, state_tiles),):
        plan.launch(
            schedule.kernel,
            prod(counts) * sum(tiles),
            *map(by_rows, problem[:4]),
            *(problem.decay, context, final_state, *map(Divisor, counts), tiles[0], problem.include_current),
        )
