"""Chooses how to compute a product, from a rough model of an H100's cycles."""

from typing import NamedTuple

from warpmark.product.problem import Problem
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES
from warpmark.runtime.views import ITEM_BYTES, divide_up

SLAB = 64  # the depth of one step along K

# Tensor cores truncate as they accumulate. Over more than this many slabs the drift would near float16's bound.
_LONGEST_PIECE = 1024
_PIECE_COUNTS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128)
# What one slab costs a multiprocessor, by the bytes of an element and the tile's rows and columns.
_SLAB_CYCLES = {
    2: {(64, 64): 340, (64, 128): 430, (128, 64): 500, (128, 128): 620, (128, 256): 1060},
    4: {(64, 64): 1500, (64, 128): 2100, (128, 64): 2100, (128, 128): 3000},
}
_WIDEST_PORTABLE_TILE = {2: 128, 4: 64}  # for want of registers and shared memory
_UNALIGNED_CYCLES = 20  # for each row or column of a slab that is loaded by elements
_TILE_CYCLES_PER_COLUMN = 8
_LAUNCH_CYCLES = 3000
_MEMORY_BYTES_PER_CYCLE = 13  # for each multiprocessor
_LONGEST_DIRECT_SUM = 1024  # terms for one lane
_WORTH_TUNING_CYCLES = 25_000
_MOST_CANDIDATES = 4
_WORTH_TIMING = 1.15  # times the best estimate


class Tiles(NamedTuple):
    """Only `piece_slabs` affects the order of a sum."""

    rows: int
    columns: int
    piece_slabs: int
    cluster_blocks: int = 1


class Direct(NamedTuple):
    lanes: int  # that share one element's sum


def choose_schedules(gpu: Gpu, problem: Problem) -> list[Tiles] | list[Direct]:
    """Those that are worth timing, the likeliest first. All give the same bits."""
    rows, _, depth = problem.sizes
    direct = _direct_schedule(gpu, problem)
    if depth == 0:
        return [direct]
    cycles = {tiles: _tile_cycles(gpu, problem, tiles) for tiles in _tile_schedules(gpu, problem)}
    best = min(cycles, key=cycles.__getitem__)
    if depth <= _LONGEST_DIRECT_SUM * direct.lanes and _direct_cycles(gpu, problem, direct) < cycles[best]:
        return [direct]
    if cycles[best] < _WORTH_TUNING_CYCLES:
        return [best]
    alike = [tiles for tiles in cycles if tiles.piece_slabs == best.piece_slabs]
    near = [tiles for tiles in alike if cycles[tiles] < _WORTH_TIMING * cycles[best]]
    # Clusters spare L2, which float32 does not wait for.
    may_share_loads = gpu.is_hopper and problem.is_aligned and problem.a.dtype != "float32"
    schedules = []
    for tiles in sorted(near, key=cycles.__getitem__):
        row_tiles = divide_up(rows, tiles.rows)
        pairs_waste_little = row_tiles % 2 == 0 or row_tiles > 16
        if may_share_loads and pairs_waste_little and min(tiles.rows, tiles.columns) > 64:
            schedules.append(tiles._replace(cluster_blocks=2))
        schedules.append(tiles)
    return schedules[:_MOST_CANDIDATES]


def piece_count(problem: Problem, tiles: Tiles) -> int:
    return divide_up(problem.sizes[2], tiles.piece_slabs * SLAB)


def _tile_schedules(gpu: Gpu, problem: Problem) -> list[Tiles]:
    rows, columns, depth = problem.sizes
    slabs, item_bytes = divide_up(depth, SLAB), ITEM_BYTES[problem.a.dtype]
    fewest = divide_up(slabs, _LONGEST_PIECE)
    most = SCRATCH_ALLOWANCE_BYTES // (4 * problem.matrices * rows * (columns + 7))
    counts = [fewest, *(count for count in _PIECE_COUNTS if fewest < count <= min(most, slabs))]
    shapes = list(_SLAB_CYCLES[item_bytes])
    if not gpu.is_hopper:
        shapes = [shape for shape in shapes if shape[1] <= _WIDEST_PORTABLE_TILE[item_bytes]]
    return [Tiles(*shape, divide_up(slabs, count)) for count in counts for shape in shapes]


def _tile_cycles(gpu: Gpu, problem: Problem, tiles: Tiles) -> float:
    rows, columns, depth = problem.sizes
    item_bytes, pieces = ITEM_BYTES[problem.a.dtype], piece_count(problem, tiles)
    items = problem.matrices * pieces * divide_up(rows, tiles.rows) * divide_up(columns, tiles.columns)
    scattered = sum(size for size, (tiled, _) in zip(tiles[:2], problem.operands, strict=True) if not tiled.has_boxes)
    slab_cycles = _SLAB_CYCLES[item_bytes][tiles.rows, tiles.columns] + _UNALIGNED_CYCLES * scattered
    item_cycles = tiles.piece_slabs * slab_cycles + _TILE_CYCLES_PER_COLUMN * tiles.columns
    bytes_per_cycle = _MEMORY_BYTES_PER_CYCLE * gpu.multiprocessors
    shorter, longer = sorted(
        (
            divide_up(items, gpu.multiprocessors) * item_cycles,
            problem.matrices * item_bytes * ((rows + columns) * depth + rows * columns) / bytes_per_cycle,
        )
    )
    summing = _LAUNCH_CYCLES + problem.matrices * rows * columns * (8 * pieces + 16) / bytes_per_cycle
    return _LAUNCH_CYCLES + longer + shorter / 4 + (summing if pieces > 1 else 0)


def _direct_schedule(gpu: Gpu, problem: Problem) -> Direct:
    """Lanes go along K where too few columns would leave reads scattered, or too few elements the GPU idle."""
    rows, columns, depth = problem.sizes
    lanes = 1
    while lanes < 32 and 8 * lanes < depth:
        if lanes * columns >= 16 and lanes * problem.matrices * rows * columns >= 512 * gpu.multiprocessors:
            break
        lanes *= 2
    return Direct(lanes)


def _direct_cycles(gpu: Gpu, problem: Problem, direct: Direct) -> float:
    rows, columns, depth = problem.sizes
    rounds = divide_up(depth, 8 * direct.lanes)  # of eight loads from each operand
    warps = problem.matrices * rows * columns * direct.lanes / 32 / gpu.multiprocessors
    # A warp's load takes a cycle for each line that it touches.
    lines = sum(direct.lanes if abs(stride) > 8 else 1 for stride in (problem.a.strides[3], problem.b.strides[2]))
    return _LAUNCH_CYCLES + 800 * rounds + warps * ((34 + 8 * lines) * rounds + 20)
