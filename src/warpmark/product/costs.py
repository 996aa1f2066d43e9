"""Estimates a schedule's time in nanoseconds. The constants are fitted to timings on an H100, with a cold L2."""

from typing import NamedTuple

from warpmark.product.problem import SLAB, Problem
from warpmark.product.schedule import Direct, Light, Schedule, Tiles, item_count, piece_count
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import ITEM_BYTES, View, divide_up, round_up

_BYTES_PER_NANOSECOND = 23  # of memory, for each multiprocessor
_ROUND_TRIP = 600  # to memory
_LINE_BYTES, _SECTOR_BYTES = 128, 32


class _TileCosts(NamedTuple):
    start: float
    slab: dict[tuple[int, int], float]  # by the tile's rows and columns
    item: float
    result: float  # for each element that TMA stores
    tf32_share: float  # of a slab's time
    awkward_row: float


class _LightCosts(NamedTuple):
    start: float
    loads: tuple[float, float, float]  # for each element that comes alone, in a pair or in a vector
    term: float
    item: float
    results: tuple[float, float]  # for each that goes alone, or in a vector
    alone: float  # a block's time for its own work, over that of a full multiprocessor


_NATIVE = _TileCosts(
    5800,
    {(64, 64): 200, (64, 128): 220, (128, 64): 210, (128, 128): 350, (128, 192): 420, (128, 256): 490},
    120,
    0.032,
    1,
    0.47,
)
_SPLIT = _TileCosts(7200, {(64, 64): 870, (64, 128): 1100, (128, 64): 1100, (128, 128): 1600}, 300, 0.035, 0.72, 0.14)
_PACKED = _TileCosts(6300, {(64, 64): 520, (64, 128): 830, (128, 64): 780, (128, 128): 1200}, 210, 0.053, 0.45, 0)
_LIGHT_16_BIT = _LightCosts(4800, (0.051, 0.028, 0.021), 0.00007, 210, (0.079, 0.014), 1.2)
_LIGHT_FLOAT32 = _LightCosts(4900, (0.1, 0.099, 0.085), 0.0011, 160, (0.091, 0.03), 0.88)


def estimate(gpu: Gpu, problem: Problem, schedule: Schedule) -> float:
    if isinstance(schedule, Tiles):
        time = _tiles(gpu, problem, schedule)
    elif isinstance(schedule, Light):
        time = _light(gpu, problem, schedule)
    else:
        time = _direct(gpu, problem, schedule)
    return time + _summing(gpu, problem, piece_count(problem, schedule))


def _tiles(gpu: Gpu, problem: Problem, tiles: Tiles) -> float:
    sides = tiles.packed_sides(problem)
    costs = _NATIVE if not problem.is_float32 else _PACKED if sides else _SPLIT
    slab = costs.slab[tiles.rows, tiles.columns] * (costs.tf32_share if problem.parts == 1 else 1)
    loaded = tiles.rows, tiles.columns // tiles.cluster_blocks
    slab += costs.awkward_row * sum(_awkward_rows(problem, side, loaded[side]) for side in (0, 1) if side not in sides)
    result = costs.result * (1 if _writes_vectors(problem, tiles) else 2.3)  # else it goes by elements
    item = min(problem.slabs, tiles.piece_slabs) * slab + costs.item + tiles.rows * tiles.columns * result
    waves = divide_up(item_count(problem, tiles), gpu.multiprocessors)
    work = _packing(gpu, problem, sides) + _overlapped(waves * item, _memory(gpu, problem, 1.5))
    # Mostly empty 16-bit tiles vary more than this model can tell, so light tiles get the benefit of the doubt.
    is_doubtful = not problem.is_float32 and min(problem.sizes) <= SLAB // 2
    return costs.start + work * (1.15 if is_doubtful else 1)


def _awkward_rows(problem: Problem, side: int, tile_size: int) -> float:
    """TMA is slower on a slab's rows that begin inside a cache line, and the more so the more of them share one."""
    view, is_transposed, _ = problem.operands[side]
    if _row_bytes(view) % _LINE_BYTES == 0:
        return 0
    vectors = min(tile_size, problem.sizes[side])
    rows = divide_up(vectors, SLAB) * min(SLAB, problem.sizes[2]) if is_transposed else vectors
    return rows * (1 + 0.78 * (_LINE_BYTES // _row_bytes(view)))


def _light(gpu: Gpu, problem: Problem, light: Light) -> float:
    costs = _LIGHT_FLOAT32 if problem.is_float32 else _LIGHT_16_BIT
    depth, items, area = light.depth(problem), item_count(problem, light), light.rows * light.columns
    steps = divide_up(min(problem.sizes[2], light.piece_slabs * SLAB), depth)
    widths = (operand.load_width for operand in problem.operands)
    loads = sum(size * costs.loads[min(width, 3) - 1] for size, width in zip(light[:2], widths, strict=True))
    ending = costs.item + area * costs.results[_writes_vectors(problem, light)]
    work = steps * depth * (loads + area * costs.term) + ending
    waves = divide_up(items, gpu.multiprocessors * light.resident_blocks(gpu, problem))
    latency = waves * (steps * _ROUND_TRIP + work * costs.alone)
    return costs.start + _overlapped(latency, divide_up(items, gpu.multiprocessors) * work, _memory(gpu, problem, 1.2))


def _direct(gpu: Gpu, problem: Problem, direct: Direct) -> float:
    _, columns, depth = problem.sizes
    rounds = divide_up(min(depth, direct.piece_slabs * SLAB), 8 * direct.lanes)  # of eight loads from each operand
    warps = item_count(problem, direct) * direct.lanes / 32 / gpu.multiprocessors
    # A warp's load takes a cycle for each line that it touches.
    elements, lines = 32 // direct.lanes, 0
    for vectors, count in zip(problem.vectors, (divide_up(elements, columns), min(elements, columns)), strict=True):
        across, along = (abs(stride) > 8 for stride in vectors.strides[2:])
        lines += (count if across else 1) * (direct.lanes if along else 1)
    latency = 510 * rounds * (1 + warps // 32)
    return 4700 + _overlapped(latency, warps * ((12 + 1.6 * lines) * rounds + 31), 1.4 * _memory(gpu, problem, 1))


def _packing(gpu: Gpu, problem: Problem, sides: list[int]) -> float:
    values = problem.matrices * sum(round_up(problem.sizes[side], SLAB) for side in sides) * problem.slabs * SLAB
    value_bytes = ITEM_BYTES[problem.a.dtype] + 2 * problem.parts
    return 750 + 0.74 * _moving(gpu, values * value_bytes) if sides else 0  # a part of them stays in L2


def _summing(gpu: Gpu, problem: Problem, pieces: int) -> float:
    elements = problem.matrices * problem.sizes[0] * problem.sizes[1]
    return 1500 + 2 * pieces + _moving(gpu, elements * (4.8 * pieces + 14)) if pieces > 1 else 0


def _memory(gpu: Gpu, problem: Problem, for_shared_sectors: float) -> float:
    """Writing takes longer by the factor where the result's rows begin inside a sector."""
    rows, columns, depth = problem.sizes
    written = rows * columns * (for_shared_sectors if _row_bytes(problem.out) % _SECTOR_BYTES else 1)
    return _moving(gpu, problem.matrices * ITEM_BYTES[problem.a.dtype] * ((rows + columns) * depth + written))


def _moving(gpu: Gpu, nbytes: float) -> float:
    return nbytes / (_BYTES_PER_NANOSECOND * gpu.multiprocessors)


def _overlapped(*times: float) -> float:
    """A little over the longest."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _row_bytes(view: View) -> int:
    return view.steps[2] * ITEM_BYTES[view.dtype]


def _writes_vectors(problem: Problem, schedule: Schedule) -> bool:
    return piece_count(problem, schedule) > 1 or problem.out.has_vectors
