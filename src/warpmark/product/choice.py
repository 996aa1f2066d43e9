"""Lists the schedules that fit a product, and chooses among them by their estimated times."""

from collections.abc import Iterator
from typing import NamedTuple

from warpmark.product.costs import estimate
from warpmark.product.packing import packed_bytes
from warpmark.product.problem import SLAB, Problem
from warpmark.product.schedule import Direct, Light, Schedule, Tiles, item_count, piece_count
from warpmark.runtime.checks import MAX_EXTENT
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES
from warpmark.runtime.views import divide_up, round_up

_TILE_SHAPES = ((64, 64), (64, 128), (128, 64), (128, 128), (128, 192), (128, 256))
_LIGHT_SIDES = (16, 32, 64)
_LANES = (1, 4, 8, 32)
# In slabs. Tensor cores truncate as they accumulate, and over more the drift would near float16's bound.
_LONGEST_PIECE = 1024
_LONGEST_LIGHT_FLOAT32_PIECE = 128  # which is rounded after every 16 terms
_LONGEST_PIECE_OF_LANE = 16
_WORTH_TUNING_NANOSECONDS = 16_000
_MOST_CANDIDATES = 4
_WORTH_TIMING = 1.15  # times the best estimate


def choose_schedules(gpu: Gpu, problem: Problem) -> list[Schedule]:
    """Those that are worth timing, the likeliest first. All give the same bits."""
    if problem.slabs == 0:
        return [Direct(1, 1)]
    times = {schedule: estimate(gpu, problem, schedule) for schedule in fitting_schedules(gpu, problem)}
    best = min(times, key=times.__getitem__)
    if not isinstance(best, Tiles) or times[best] < _WORTH_TUNING_NANOSECONDS:
        return [best]
    alike = [tiles for tiles in times if isinstance(tiles, Tiles) and _gives_same_bits(problem, tiles, best)]
    paired = [tiles._replace(cluster_blocks=2) for tiles in alike if _suits_clusters(gpu, problem, tiles)]
    times |= {tiles: estimate(gpu, problem, tiles) for tiles in paired}
    ranked = sorted([*paired, *alike], key=times.__getitem__)  # a pair goes first among equals
    return [tiles for tiles in ranked[:_MOST_CANDIDATES] if times[tiles] < _WORTH_TIMING * times[ranked[0]]]


def _gives_same_bits(problem: Problem, tiles: Tiles, other: Tiles) -> bool:
    """float32 sums that fail their check are formed again across a tile's width."""
    same_width = tiles.columns == other.columns or not problem.is_float32
    return same_width and (tiles.piece_slabs, tiles.packs) == (other.piece_slabs, other.packs)


def _suits_clusters(gpu: Gpu, problem: Problem, tiles: Tiles) -> bool:
    """They spare L2, which float32 does not wait for."""
    row_tiles = divide_up(problem.sizes[0], tiles.rows)
    pairs_waste_little = row_tiles % 2 == 0 or row_tiles > 16
    shares_evenly = tiles.rows > 64 and tiles.columns % 128 == 0  # each block of a pair loads half of the panels
    return gpu.is_hopper and not problem.is_float32 and pairs_waste_little and shares_evenly


class _Uncut(NamedTuple):
    """A schedule whose pieces are still to be chosen."""

    schedule: Schedule
    filling_items: int  # that keep the GPU busy
    longest_piece: int
    scratch_bytes: int = 0


def fitting_schedules(gpu: Gpu, problem: Problem) -> Iterator[Schedule]:
    """Within the bound on scratch memory. The last one needs none."""
    rows, columns, _ = problem.sizes
    most_bytes = SCRATCH_ALLOWANCE_BYTES + problem.argument_bytes
    piece_bytes = 4 * problem.matrices * rows * (columns + 7)
    for uncut in (*_tiles(gpu, problem), *_light_tiles(gpu, problem), *_direct(gpu, problem)):
        fewest, items = divide_up(problem.slabs, uncut.longest_piece), item_count(problem, uncut.schedule)
        # Enough pieces to fill a part of the GPU, or to even out a few waves.
        counts = (uncut.filling_items * quarters // (4 * items) for quarters in (0, 1, 2, 3, 4, 8, 16))
        lengths = (round_up(divide_up(problem.slabs, max(count, fewest)), problem.run_slabs) for count in counts)
        for piece_slabs in dict.fromkeys(lengths):
            schedule = uncut.schedule._replace(piece_slabs=piece_slabs)
            pieces = piece_count(problem, schedule)
            if uncut.scratch_bytes + (pieces > 1) * pieces * piece_bytes <= most_bytes:
                yield schedule
    yield Direct(1, problem.slabs)


def _tiles(gpu: Gpu, problem: Problem) -> Iterator[_Uncut]:
    rows, columns, depth = problem.sizes
    widest = (256 if gpu.is_hopper else 128) // (1 + problem.is_float32)  # for want of registers and shared memory
    shapes = [
        (height, width)
        for height, width in _TILE_SHAPES
        if width <= widest and (height == 64 or height < 2 * rows) and (width == 64 or width < 2 * columns)
    ]
    has_choice = problem.is_float32 and all(operand.has_boxes for operand in problem.operands)
    for packs in (False, True)[: 1 + has_choice]:
        options = [Tiles(*shape, problem.slabs, packs=packs) for shape in shapes]
        scratch_bytes = packed_bytes(gpu, problem, options[0].packed_sides(problem))
        if not scratch_bytes or 2 * round_up(depth, SLAB) <= MAX_EXTENT:
            yield from (_Uncut(tiles, gpu.multiprocessors, _LONGEST_PIECE, scratch_bytes) for tiles in options)


def _light_tiles(gpu: Gpu, problem: Problem) -> Iterator[_Uncut]:
    if not all(operand.has_unit_stride for operand in problem.operands):
        return
    longest = _LONGEST_LIGHT_FLOAT32_PIECE if problem.is_float32 else _LONGEST_PIECE
    height, width = (next((side for side in _LIGHT_SIDES if side >= size), 64) for size in problem.sizes[:2])
    for light in dict.fromkeys(Light(min(height, most), min(width, most), problem.slabs) for most in _LIGHT_SIDES):
        yield _Uncut(light, gpu.multiprocessors * light.resident_blocks(gpu, problem), longest)


def _direct(gpu: Gpu, problem: Problem) -> Iterator[_Uncut]:
    """A sum takes more lanes before it is cut to fill the GPU."""
    for lanes in _LANES:
        if lanes == 1 or 4 * lanes <= problem.sizes[2]:
            filling_items = 32 * gpu.multiprocessors if lanes == _LANES[-1] else 0
            yield _Uncut(Direct(lanes, problem.slabs), filling_items, lanes * _LONGEST_PIECE_OF_LANE)
