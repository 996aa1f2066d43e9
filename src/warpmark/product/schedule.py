"""The ways to compute a product. Each cuts K into pieces of `piece_slabs` slabs."""

from typing import NamedTuple

from warpmark.product.problem import SLAB, Problem
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import divide_up

_WARP_SIDE = 32  # of the sums that a warp of `light_product` takes at most


class Tiles(NamedTuple):
    """One block on each multiprocessor, for operands that suit TMA or are packed to."""

    rows: int
    columns: int
    piece_slabs: int
    cluster_blocks: int = 1
    packs: bool = False  # float32 operands that it could read in place

    def packed_sides(self, problem: Problem) -> list[int]:
        """Which of the operands are packed first. In float32 that is both or neither."""
        unfit = [side for side, operand in enumerate(problem.operands) if not operand.has_boxes]
        return [0, 1] if self.packs or (unfit and problem.is_float32) else unfit


class Light(NamedTuple):
    """Several small blocks on each multiprocessor, for operands with a unit stride."""

    rows: int
    columns: int
    piece_slabs: int

    def depth(self, problem: Problem) -> int:
        """Of one step. Halving it needs enough vectors to go round a block's threads."""
        return SLAB // 2 if problem.sizes[2] <= SLAB // 2 and min(self.rows, self.columns) >= _WARP_SIDE else SLAB

    def shared_bytes(self, problem: Problem) -> int:
        """For the padded slabs, or for each warp's padded sums."""
        depth = self.depth(problem)
        numbers = sum(
            depth * (size + 8) if operand.is_transposed else size * (depth + 8)
            for size, operand in zip((self.rows, self.columns), problem.operands, strict=True)
        )
        sum_rows = 4 * min(self.rows, _WARP_SIDE) * min(self.columns, _WARP_SIDE) // self.columns
        return max(numbers * (6 if problem.is_float32 else 2), 4 * sum_rows * (self.columns + 8) + 16)

    def resident_blocks(self, gpu: Gpu, problem: Problem) -> int:
        by_registers = 3 if problem.is_float32 and min(self.rows, self.columns) >= _WARP_SIDE else 4
        return min(by_registers, gpu.shared_bytes // self.shared_bytes(problem))


class Direct(NamedTuple):
    """A few lanes for each element, without tensor cores."""

    lanes: int
    piece_slabs: int


Schedule = Tiles | Light | Direct


def piece_count(problem: Problem, schedule: Schedule) -> int:
    return max(1, divide_up(problem.slabs, schedule.piece_slabs))


def item_count(problem: Problem, schedule: Schedule) -> int:
    """Of pieces of tiles, or of single elements."""
    rows, columns, _ = problem.sizes
    height, width = (1, 1) if isinstance(schedule, Direct) else schedule[:2]
    return problem.matrices * piece_count(problem, schedule) * divide_up(rows, height) * divide_up(columns, width)
