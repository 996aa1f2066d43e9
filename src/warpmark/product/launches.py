"""Turns a schedule into launches. kernels/order.cuh has the structs that are packed here."""

from math import prod

from warpmark.product.problem import Problem
from warpmark.product.schedule import SLAB, Direct, Tiles, piece_count
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.params import Divisor, Int64, Struct, count_type, stored
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up

_ELEMENT_THREADS = 128
_BAND_ROWS = 2048


def _epilogue(problem: Problem) -> tuple[str, Struct]:
    """Its type and its value."""
    names, addends = [problem.a.dtype], 0
    for step in problem.steps:
        if isinstance(step, str):
            names.append(step.title())
        else:
            names.append(f"{'AddMatrix' if step.steps[2] else 'AddBias'}<{addends}>")
            addends += 1
    return f"Epilogue<{', '.join(names)}>", tuple(problem.addends or [None])


def _launch_by_elements(plan: Plan, name: str, problem: Problem, lanes: int, inputs: Struct, last: int) -> None:
    out, (steps, epilogue) = problem.out, _epilogue(problem)
    elements = prod(out.shape)
    config = template_config(element=out.dtype, steps=steps, count=count_type(elements * lanes))
    order = (Int64(elements), *map(Divisor, out.shape[:0:-1]))
    blocks = divide_up(elements * lanes, _ELEMENT_THREADS)
    plan.launch(Kernel("product", name, _ELEMENT_THREADS, 0, config), blocks, *inputs, out, epilogue, order, last)


def launch_direct(plan: Plan, problem: Problem, direct: Direct) -> None:
    log2_lanes = direct.lanes.bit_length() - 1
    _launch_by_elements(plan, "direct_product", problem, direct.lanes, (problem.a, problem.b), log2_lanes)


def launch_tiles(plan: Plan, problem: Problem, tiles: Tiles) -> None:
    pieces = piece_count(problem, tiles)
    if pieces == 1:
        _launch_tile_kernel(plan, problem, tiles, problem.out)
        return
    with plan.reusing_scratch():
        partial_sums = plan.allocate("float32", (problem.matrices, pieces, *problem.out.shape[2:]))
        _launch_tile_kernel(plan, problem._replace(steps=()), tiles, partial_sums)
        _launch_by_elements(plan, "sum_pieces", problem, 1, (partial_sums,), pieces)


def _launch_tile_kernel(plan: Plan, problem: Problem, tiles: Tiles, target: View) -> None:
    gpu, dtype = plan.gpu, problem.a.dtype
    (a, transposed_a), (b, transposed_b) = problem.operands
    steps, epilogue = _epilogue(problem)
    config = template_config(
        element=dtype,
        steps=steps,
        rows=tiles.rows,
        columns=tiles.columns,
        cluster_blocks=tiles.cluster_blocks,
        transposed_a=transposed_a,
        transposed_b=transposed_b,
        writes_pieces=target != problem.out,
    )
    if dtype == "float32":
        name, other_warpgroups = "split_product", 2
        config += template_config(parts=1 if problem.precision == "tf32" else 2)
    else:
        name, other_warpgroups = "native_product", 1
    threads = 128 * (other_warpgroups + tiles.rows // 64)
    kernel = Kernel("product", name, threads, gpu.shared_bytes, config, True, cluster_blocks=tiles.cluster_blocks)
    items, order = _tile_order(problem, tiles)
    # No more blocks than give the same number of waves: the rest would only draw power.
    waves = divide_up(items, gpu.multiprocessors // tiles.cluster_blocks)
    blocks = divide_up(items, waves) * tiles.cluster_blocks
    plan.launch(kernel, blocks, a, b, stored(target), epilogue, order)


def _tile_order(problem: Problem, tiles: Tiles) -> tuple[int, Struct]:
    rows, columns, depth = problem.sizes
    height, pieces = tiles.rows * tiles.cluster_blocks, piece_count(problem, tiles)
    down, across, band_rows = divide_up(rows, height), divide_up(columns, tiles.columns), _BAND_ROWS // height
    items = problem.matrices * pieces * down * across
    if items >= 1 << 31:
        raise ValueError(f"the result needs {items:,} tiles; expected fewer than 2**31")
    last_band = (down - 1) // band_rows
    extents = down * across, pieces, problem.out.shape[1], band_rows * across, band_rows, down - last_band * band_rows
    return items, (items, *map(Divisor, extents), last_band, tiles.piece_slabs, divide_up(depth, SLAB))
