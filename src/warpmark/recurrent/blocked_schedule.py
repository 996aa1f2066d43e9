"""Chooses how the blocked schedule cuts time and L, and estimates its time."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

from warpmark.recurrent.estimates import BLOCK_START_US, launch_us, products_us, summing_us
from warpmark.recurrent.problem import Sizes
from warpmark.recurrent.scan import Scan
from warpmark.recurrent.variants import PANEL, resident_blocks, widest_accumulator
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import divide_up, round_up

TILE_ROWS = 128

# Multiply-adds in the time that writing and reading one number takes.
_PRODUCTS_PER_STORED_NUMBER = {"bfloat16": 440, "float16": 440, "float32": 147}
# Tensor cores truncate their sums, which in a deeper one would cost float16's accuracy.
_DEEPEST_FLOAT16_SUM = 16384
_TILE_US = 0.8  # beside its products
_PRODUCTS_SLOWDOWN = {"bfloat16": 1.25, "float16": 1.85, "float32": 1.12}
_LEFT_FACTOR_COLUMNS = 20  # whose products take as long as that factor's loads
_MOST_WAVES, _MOST_BLOCKS_JOINED = 4, 4


class Blocking(NamedTuple):
    us: float
    length: int  # of a block of tokens
    slice_depth: int  # the part of L that a tile of scores or of an E-wide output covers


def tile_bands(gpu: Gpu, sizes: Sizes) -> int:
    """Of 64 rows each. float32 is too slow to multiply padding, so its shortest sequences get smaller tiles."""
    return 1 if sizes.length <= PANEL and sizes.dtype == "float32" and gpu.is_hopper else 2


def mix_columns(gpu: Gpu, sizes: Sizes, width: int) -> int:
    """Of a tile of outputs."""
    has_few_registers = sizes.dtype == "float32" and (not gpu.is_hopper or tile_bands(gpu, sizes) == 1)
    if width <= PANEL or has_few_registers:
        return PANEL
    return widest_accumulator(gpu, sizes.dtype) if width > 2 * PANEL else 2 * PANEL


def _block_lengths(sizes: Sizes) -> set[int]:
    """One that balances the scores, which grow with it, against the snapshots. A few blocks may do better as one."""
    harmonic = sizes.latent * sizes.embedding / (sizes.latent + sizes.embedding)
    balanced = max(sqrt(2 * _PRODUCTS_PER_STORED_NUMBER[sizes.dtype] * harmonic), harmonic)
    whole, length = round_up(sizes.length, TILE_ROWS), max(1, round(balanced / TILE_ROWS)) * TILE_ROWS
    return {min(whole, length), whole} if sizes.length <= _MOST_BLOCKS_JOINED * balanced else {length}


class _Estimate:
    def __init__(self, gpu: Gpu, sizes: Sizes, length: int) -> None:
        self.gpu, self.sizes, self.length = gpu, sizes, length
        self.heads, self.blocks = sizes.batch * sizes.heads, divide_up(sizes.length, length)
        self.bands = tile_bands(gpu, sizes)
        self.room = gpu.multiprocessors * resident_blocks(gpu, self.bands)
        self.row_tiles = self.heads * divide_up(sizes.length, TILE_ROWS)
        whole, last = length // TILE_ROWS, divide_up(sizes.length - (self.blocks - 1) * length, TILE_ROWS)
        self.score_tiles = self.heads * ((self.blocks - 1) * whole * (whole + 1) + last * (last + 1)) // 2
        self.score_bytes = self.score_tiles * min(TILE_ROWS, sizes.length) ** 2 * sizes.item_bytes

    def _tiles_us(self, tiles: int, columns: int, depth: float, nbytes: float) -> float:
        """Tiles of one band run two at a time, each as long as a tile of two bands."""
        dtype, paid_columns = self.sizes.dtype, columns + _LEFT_FACTOR_COLUMNS
        tile_us = _TILE_US + _PRODUCTS_SLOWDOWN[dtype] * products_us(dtype, TILE_ROWS * paid_columns * depth)
        return launch_us(self.gpu, BLOCK_START_US + divide_up(tiles, self.room) * tile_us, nbytes)

    def scores_us(self, depth: int, slices: int, results: int) -> float:
        """For rows and columns that are `depth` deep in all."""
        nbytes = self.sizes.tokens * depth * self.sizes.item_bytes + slices * results * self.score_bytes
        slice_depth = round_up(divide_up(depth, slices), PANEL)
        return self._tiles_us(self.score_tiles * slices, self.bands * PANEL, slice_depth, nbytes)

    def mix_us(self, depth: int, width: int, slices: int, has_initial: bool, streams: int = 2) -> float:
        """`streams` counts the arrays of the output's width that it reads or writes."""
        sizes, columns = self.sizes, mix_columns(self.gpu, self.sizes, width)
        state_share = 1 if has_initial else max(0, 1 - self.length / sizes.length)
        tokens = self.bands * PANEL * self.score_tiles / self.row_tiles
        numbers = state_share * depth * (sizes.tokens + self.heads * self.blocks * width)
        numbers += (streams + slices - 1) * sizes.tokens * width
        nbytes = numbers * sizes.item_bytes + slices * self.score_bytes
        tiles = self.row_tiles * divide_up(width, columns) * slices
        return self._tiles_us(tiles, columns, tokens + state_share * round_up(divide_up(depth, slices), PANEL), nbytes)

    def snapshots_us(self, has_initial: bool, has_final: bool) -> float:
        is_needed = self.blocks > 1 or has_final or (has_initial and self.sizes.dtype != "float32")
        return (
            Scan.for_blocks(self.gpu, self.sizes).best_cut(self.length, has_initial, has_final)[0] if is_needed else 0
        )


def _with_length(gpu: Gpu, sizes: Sizes, length: int) -> Iterator[Blocking]:
    """Slices of L give work to multiprocessors that the tiles alone would leave idle."""
    estimate, latent = _Estimate(gpu, sizes, length), sizes.latent
    scan_us = estimate.snapshots_us(sizes.has_state, False)
    fewest = divide_up(latent, _DEEPEST_FLOAT16_SUM) if sizes.dtype == "float16" else 1
    counts = {1} | {
        waves * estimate.room // tiles
        for waves in range(1, _MOST_WAVES + 1)
        for tiles in (estimate.score_tiles, estimate.row_tiles * divide_up(sizes.embedding, TILE_ROWS))
    }
    for depth in {round_up(divide_up(latent, max(fewest, count)), TILE_ROWS) for count in counts}:
        slices = divide_up(latent, depth)
        us = estimate.scores_us(latent, slices, 1) + estimate.mix_us(latent, sizes.embedding, slices, sizes.has_state)
        yield Blocking(scan_us + us + summing_us(gpu, sizes.context_bytes, slices), estimate.length, depth)


def forward_options(gpu: Gpu, sizes: Sizes) -> Iterator[Blocking]:
    for length in _block_lengths(sizes):
        yield from _with_length(gpu, sizes, length)


def backward_us(gpu: Gpu, sizes: Sizes, blocking: Blocking, grad_decay: bool, is_kept: bool) -> float:
    """`is_kept` says that the forward pass is blocked too."""
    estimate, latent, embedding = _Estimate(gpu, sizes, blocking.length), sizes.latent, sizes.embedding
    slices = divide_up(latent, blocking.slice_depth)
    us = estimate.snapshots_us(False, sizes.has_state) + estimate.scores_us(embedding, 1, 1 + grad_decay)
    if not is_kept or (grad_decay and sizes.refines_for_decay):
        us += estimate.snapshots_us(sizes.has_state, False)
    if not is_kept:
        us += estimate.scores_us(latent, slices, 1 + grad_decay)
    if grad_decay and estimate.blocks > 1:
        us += launch_us(gpu, BLOCK_START_US, estimate.blocks * sizes.state_bytes * sizes.item_bytes / 2)
    us += estimate.mix_us(embedding, latent, 1, sizes.has_state)
    if estimate.blocks > 1 or sizes.has_key:
        us += estimate.mix_us(embedding, latent, 1, False, 3 - sizes.has_key)
    else:
        us += estimate.scores_us(embedding, 1, 1)
    us += estimate.mix_us(latent, embedding, slices, False)
    return us + summing_us(gpu, sizes.value_bytes, slices * sizes.heads // sizes.value_heads)
