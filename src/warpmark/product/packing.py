"""Copies operands into scratch that suits TMA, with each vector along K as one row. See kernels/pack.cuh."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from warpmark.product.problem import SLAB, Problem
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import SQUARE_BYTES, Gpu
from warpmark.runtime.params import Divisor, Struct
from warpmark.runtime.plan import SCRATCH, Plan
from warpmark.runtime.views import View, divide_up, round_up

_THREADS = 256


class Packed(NamedTuple):
    vectors: View  # the source
    numbers: View
    scales: View | None  # of float32 values


def packed_bytes(gpu: Gpu, problem: Problem, sides: Sequence[int]) -> int:
    plan = Plan(gpu)
    for side in sides:
        allocate_packed(plan, problem, side)
    return plan.sizes[SCRATCH]


def allocate_packed(plan: Plan, problem: Problem, side: int) -> Packed:
    """A matrix that the batch repeats is packed once."""
    vectors = problem.vectors[side]
    *batch, count, depth = vectors.shape
    batch = [size if step else 1 for size, step in zip(batch, vectors.steps, strict=False)]
    if not problem.is_float32:
        width = round_up(depth, SLAB) if depth > SLAB else depth  # TMA is faster on rows that begin with a cache line
        return Packed(vectors, plan.allocate(vectors.dtype, (*batch, count, width)), None)
    numbers = plan.allocate("float16", (*batch, count, problem.parts * round_up(depth, SLAB)))
    return Packed(vectors, numbers, plan.allocate("bfloat16", (*batch, _run_count(problem), count)))


def launch_pack(plan: Plan, problem: Problem, operands: Sequence[Packed]) -> None:
    """Fills none, one or two."""
    jobs: list[Struct] = []
    blocks = []
    for packed in operands:
        batches, heads, count, _ = packed.numbers.shape
        extents = _run_count(problem), divide_up(count, SLAB), heads
        jobs.append((*packed, *map(Divisor, extents)))
        blocks.append(batches * prod(extents))
    if jobs:
        config = template_config(element=problem.a.dtype, parts=problem.parts, run_slabs=problem.run_slabs)
        kernel = Kernel("product", "pack", _THREADS, problem.run_slabs * SQUARE_BYTES, config)
        plan.launch(kernel, sum(blocks), jobs[0], jobs[-1], blocks[0])


def _run_count(problem: Problem) -> int:
    return divide_up(problem.slabs, problem.run_slabs)
