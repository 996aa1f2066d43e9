"""Fits attention's tiles into a GPU's registers and shared memory."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from warpmark.flash.work import Widths
from warpmark.runtime.device import SMALL_BYTES, Gpu
from warpmark.runtime.views import divide_up, round_up

PANEL = 64  # columns of a swizzled panel, and rows of a warpgroup
_MOST_STAGES = 4


def operand_bytes(dtype: str) -> int:
    """float32 is held as three bfloat16 parts."""
    return 6 if dtype == "float32" else 2


def fitted(size: int) -> int:
    """The depth or width of the products for a head size. Wide heads take coarser steps, to spare variants."""
    return max(32, round_up(size, 16 if size <= 128 else 32))


class Tiling(NamedTuple):
    """The template parameters of kernels/attender.cuh."""

    rows: int
    keys: int
    depth: int
    rope_depth: int
    width: int  # of one warpgroup's output
    column_groups: int
    value_slices: int
    sliced: bool
    value_is_key: bool
    query_stages: int = 1
    key_stages: int = 1
    value_stages: int = 1
    stashed_slices: int = 1  # of the values, that one item takes
    holds_queries: bool = False  # in registers, which spares shared memory's bandwidth and a stage
    reads_keys_once: bool = False

    @property
    def threads(self) -> int:
        return 128 * (1 + self.rows // PANEL * self.column_groups)

    @property
    def value_columns(self) -> int:
        """Of one item."""
        return self.width * self.column_groups * self.stashed_slices

    def shared_bytes(self, dtype: str) -> int:
        depth, width = round_up(self.depth, PANEL) + self.rope_depth, round_up(self.width, PANEL)
        numbers = (self.query_stages * self.rows + self.key_stages * self.keys) * depth
        numbers += (not self.value_is_key) * self.value_stages * self.keys * width
        numbers += (self.column_groups > 1) * self.rows * (self.keys + self.query_stages * width)
        return SMALL_BYTES + numbers * operand_bytes(dtype)


def _candidates(gpu: Gpu, dtype: str, depth: int, rope_depth: int, value_depth: int, tall: bool) -> Iterator[Tiling]:
    """Fastest first. The last one fits every GPU."""
    is_tuned = gpu.is_hopper and dtype != "float32"
    widest = 256 if is_tuned else 128
    slices = divide_up(value_depth, widest)
    width = round_up(divide_up(value_depth, slices), PANEL) if slices > 1 else value_depth
    # Splitting bounds a wide float32 head, and beside one warpgroup the loader has the registers to fetch ahead.
    heights = (128, 64) if tall and (dtype != "float32" or depth <= 128) else (64,)
    if is_tuned and rope_depth and widest < depth <= 2 * widest:
        width = round_up(depth // 2, PANEL)
        yield Tiling(64, 64, width, rope_depth, width, 2, 1, False, False, key_stages=2, value_stages=2)
    if is_tuned and tall and not rope_depth and max(depth, width) <= PANEL:
        heights = (192,)  # the softmax takes as long as the products, so a third warpgroup fills the gaps
    if depth + rope_depth <= 512 and (dtype != "float32" or depth + rope_depth <= 128):
        lengths = (128, 64) if is_tuned and width <= 128 else (64,)
        for rows, stages, keys in product(heights, (2, 1), lengths):
            value_is_key = rope_depth > 0 and slices == 1
            yield Tiling(rows, keys, depth, rope_depth, width, 1, slices, False, value_is_key, 1, stages, stages)
    # Longer sums would lose float32's accuracy in the tensor cores.
    slice_depth = 128 if is_tuned else PANEL
    for rows, stages, columns in product(heights, (2, 1), (width, min(width, PANEL))):
        slices = divide_up(value_depth, columns)
        yield Tiling(rows, 64, slice_depth, 0, columns, 1, slices, True, False, stages, stages)


@lru_cache(maxsize=256)
def _choose(gpu: Gpu, dtype: str, depth: int, rope_depth: int, value_depth: int, tall: bool) -> Tiling:
    def fits(tiling: Tiling) -> bool:
        return tiling.shared_bytes(dtype) <= gpu.shared_bytes

    tiling = next(filter(fits, _candidates(gpu, dtype, depth, rope_depth, value_depth, tall)))
    if dtype == "float32":  # forming the scores again for each slice would cost more than stashing the sums
        tiling = tiling._replace(value_slices=1, stashed_slices=tiling.value_slices)
    elif gpu.is_hopper and not (tall or rope_depth):
        tiling = tiling._replace(reads_keys_once=tiling.value_slices == 1)
    # Tall tiles gain most from having the next item's queries ready, and short ones from more keys in flight.
    growth = ["key_stages", *["value_stages"] * (not tiling.value_is_key)] * _MOST_STAGES
    has_registers = tiling.rows <= 128 and max(depth, value_depth) <= (PANEL if dtype == "float32" else 128)
    if gpu.is_hopper and has_registers and not rope_depth:
        tiling = tiling._replace(holds_queries=True)
    else:
        growth.insert(0 if tall and tiling.key_stages > 1 else 2, "query_stages")
    for field in growth:
        grown = tiling._replace(**{field: min(getattr(tiling, field) + 1, _MOST_STAGES)})
        tiling = grown if fits(grown) else tiling
    return tiling


def choose_tiling(gpu: Gpu, dtype: str, widths: Widths, sequence_rows: int) -> Tiling:
    """`sequence_rows` is the most packed rows of one sequence. Any value gives right results."""
    depth, rope_depth, value_depth = (round_up(size, PANEL) for size in widths)
    if not rope_depth:  # a rope part must begin with a panel
        depth, value_depth = fitted(widths.scores), fitted(widths.values)
    return _choose(gpu, dtype, depth, rope_depth, value_depth, sequence_rows > PANEL)
