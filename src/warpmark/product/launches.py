"""Turns a schedule into launches. kernels/order.cuh has the structs that are packed here."""

from dataclasses import replace
from math import prod

from warpmark.product.packing import allocate_packed, launch_pack
from warpmark.product.problem import Operand, Problem
from warpmark.product.schedule import Direct, Light, Schedule, Tiles, piece_count
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.params import Divisor, Int64, Struct, count_type, loaded, stored
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, View, divide_up

_WARPGROUP_THREADS = 128
_SUMMING_THREADS = 256
_MOST_SUMMING_GROUPS = 32  # each still reads whole sectors
_BAND_ROWS = 2048
_SHALLOW_BAND_ROWS = 512
_SURELY_CACHED_BYTES = 4 << 20


def launch_product(plan: Plan, problem: Problem, schedule: Schedule) -> None:
    with plan.reusing_scratch():
        pieces = piece_count(problem, schedule)
        if pieces == 1:
            _launch_sums(plan, problem, schedule, problem.out)
        else:
            partial_sums = plan.allocate("float32", (problem.matrices, pieces, *problem.out.shape[2:]))
            _launch_sums(plan, replace(problem, steps=()), schedule, partial_sums)
            _launch_sum_pieces(plan, problem, partial_sums)


def _launch_sums(plan: Plan, problem: Problem, schedule: Schedule, target: View) -> None:
    if isinstance(schedule, Direct):
        _launch_direct(plan, problem, schedule, target)
    elif isinstance(schedule, Light):
        _launch_light(plan, problem, schedule, target)
    else:
        _launch_tiles(plan, problem, schedule, target)


def _launch_direct(plan: Plan, problem: Problem, direct: Direct, target: View) -> None:
    elements, order = _element_order(problem, piece_count(problem, direct))
    threads, log2_lanes = elements * direct.lanes, direct.lanes.bit_length() - 1
    config = _config(problem, writes_pieces=target != problem.out, count=count_type(threads))
    plan.launch(
        Kernel("product", "direct_product", _WARPGROUP_THREADS, 0, config),
        divide_up(threads, _WARPGROUP_THREADS),
        *(problem.a, problem.b, target, _addends(problem), order, log2_lanes, direct.piece_slabs),
    )


def _launch_sum_pieces(plan: Plan, problem: Problem, partial_sums: View) -> None:
    (elements, order), pieces = _element_order(problem, 1), partial_sums.shape[1]
    groups = 1
    while groups < _MOST_SUMMING_GROUPS and 8 * groups < pieces and groups * elements < 1024 * plan.gpu.multiprocessors:
        groups *= 2
    width = _SUMMING_THREADS // groups
    config = _config(problem, count=count_type(elements))
    plan.launch(
        Kernel("product", "sum_pieces", _SUMMING_THREADS, 4 * _SUMMING_THREADS, config),
        divide_up(elements, width),
        *(partial_sums, problem.out, _addends(problem), order, pieces, width.bit_length() - 1),
    )


def _launch_light(plan: Plan, problem: Problem, light: Light, target: View) -> None:
    a, b = problem.operands
    config = _config(
        problem,
        writes_pieces=target != problem.out,
        rows=light.rows,
        columns=light.columns,
        depth=light.depth(problem),
        transposed_a=a.is_transposed,
        transposed_b=b.is_transposed,
        load_width_a=a.load_width,
        load_width_b=b.load_width,
        result_has_vectors=target.has_vectors,
    )
    shared_bytes, resident = light.shared_bytes(problem), light.resident_blocks(plan.gpu, problem)
    kernel = Kernel("product", "light_product", _WARPGROUP_THREADS, shared_bytes, config, True, resident)
    items, order = _tile_order(problem, light.rows, light)
    blocks = _even_waves(items, resident * plan.gpu.multiprocessors)
    plan.launch(kernel, blocks, a.view, b.view, target, _addends(problem), order)


def _launch_tiles(plan: Plan, problem: Problem, tiles: Tiles, target: View) -> None:
    operands = list(problem.operands)
    packed = {side: allocate_packed(plan, problem, side) for side in tiles.packed_sides(problem)}
    launch_pack(plan, problem, list(packed.values()))
    for side, operand in packed.items():
        operands[side] = Operand(operand.numbers, False, True)
    (a, transposed_a, _), (b, transposed_b, _) = operands
    result = stored(target)
    config = _config(
        problem,
        writes_pieces=target != problem.out,
        rows=tiles.rows,
        columns=tiles.columns,
        cluster_blocks=tiles.cluster_blocks,
        transposed_a=transposed_a,
        transposed_b=transposed_b,
        result_has_boxes=result.has_boxes,
        parts=problem.parts,
    )
    items, order = _tile_order(problem, tiles.rows * tiles.cluster_blocks, tiles)
    params: Struct = loaded(a), loaded(b), result if result.has_boxes else target, _addends(problem), order
    if not problem.is_float32:
        name, other_warpgroups = "native_product", 1
    elif packed:
        name, other_warpgroups = "packed_product", 1
        params = params, *((operand.vectors, operand.scales) for operand in packed.values())
    else:
        name, other_warpgroups = "split_product", 2
    gpu, threads = plan.gpu, _WARPGROUP_THREADS * (other_warpgroups + tiles.rows // 64)
    kernel = Kernel("product", name, threads, gpu.shared_bytes, config, True, cluster_blocks=tiles.cluster_blocks)
    plan.launch(kernel, _even_waves(items, gpu.multiprocessors // tiles.cluster_blocks) * tiles.cluster_blocks, *params)


def _even_waves(items: int, most_blocks: int) -> int:
    """No more blocks than give the same number of waves: the rest would only draw power."""
    return divide_up(items, divide_up(items, most_blocks))


def _config(problem: Problem, **fields: str | int) -> tuple[tuple[str, str | int], ...]:
    names, addends = [problem.a.dtype], 0
    for step in problem.steps:
        if isinstance(step, str):
            names.append(step.title())
        else:
            names.append(f"{'AddMatrix' if step.steps[2] else 'AddBias'}<{addends}>")
            addends += 1
    return template_config(element=problem.a.dtype, steps=f"Epilogue<{', '.join(names)}>", **fields)


def _addends(problem: Problem) -> Struct:
    return tuple(problem.addends or [None])


def _element_order(problem: Problem, pieces: int) -> tuple[int, Struct]:
    _, heads, rows, columns = problem.out.shape
    elements = prod(problem.out.shape) * pieces
    return elements, (Int64(elements), *map(Divisor, (columns, rows, pieces, heads)))


def _band_rows(problem: Problem, tiles: Tiles | Light) -> int:
    """Tall bands share `b` in L2. Low ones suit a shallow product, whose time goes into writing: neighbouring tiles are
    then written together, and L2 joins the sectors that they share."""
    _, columns, depth = problem.sizes
    if problem.slabs > 2 or columns * depth * ITEM_BYTES[problem.b.dtype] > _SURELY_CACHED_BYTES:
        return _BAND_ROWS
    return tiles.rows if isinstance(tiles, Light) else _SHALLOW_BAND_ROWS


def _tile_order(problem: Problem, height: int, tiles: Tiles | Light) -> tuple[int, Struct]:
    rows, columns, _ = problem.sizes
    down, across = divide_up(rows, height), divide_up(columns, tiles.columns)
    pieces, band_rows = piece_count(problem, tiles), _band_rows(problem, tiles) // height
    items = problem.matrices * pieces * down * across
    if items >= 1 << 31:
        raise ValueError(f"the result needs {items:,} tiles; expected fewer than 2**31")
    last_band = (down - 1) // band_rows
    extents = down * across, pieces, problem.out.shape[1], band_rows * across, band_rows, down - last_band * band_rows
    return items, (items, *map(Divisor, extents), last_band, tiles.piece_slabs, problem.slabs)
