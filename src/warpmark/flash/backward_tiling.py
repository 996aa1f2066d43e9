"""Fits the backward pass's tiles into a GPU's registers and shared memory."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from warpmark.flash.tiling import PANEL, operand_bytes
from warpmark.runtime.device import HOPPER_SHARED_BYTES, SMALL_BYTES, Gpu

_LATENT = 512
_MOST_STAGES = 3  # the key pass keeps facts for each stage among the small things


class PassTiling(NamedTuple):
    """The template parameters of kernels/gradient.cuh for one pass."""

    rows: int  # of a tile
    keys: int  # the rows of a streamed block
    depth: int  # of both factors, or with `sliced` of a slice
    width: int  # of one slice of the results
    sliced: bool
    tile_stages: int
    stages: int
    shares_columns: bool = False  # between two warpgroups: kernels/latent_gradient.cuh

    @property
    def threads(self) -> int:
        return 384 if self.shares_columns else 128 + 2 * self.rows

    def shared_bytes(self, dtype: str) -> int:
        if self.shares_columns:
            return HOPPER_SHARED_BYTES
        rows = self.tile_stages * self.rows + self.stages * self.keys
        facts = 2048 * self.stages if self.keys > 64 else 0  # those of shorter blocks are among the small things
        return SMALL_BYTES + facts + rows * 2 * self.depth * operand_bytes(dtype)


class BackwardTiling(NamedTuple):
    query_pass: PassTiling
    key_pass: PassTiling

    @property
    def query_rows(self) -> int:
        return self.query_pass.rows

    @property
    def key_rows(self) -> int:
        return self.key_pass.rows


def _choose(gpu: Gpu, dtype: str, depth: int, has_rope: bool, is_key_pass: bool) -> PassTiling:
    def fits(tiling: PassTiling) -> bool:
        return tiling.shared_bytes(dtype) <= gpu.shared_bytes

    # The key pass has two results, and float32 needs a second accumulator for each.
    widest = PANEL if dtype == "float32" and is_key_pass else 128 if is_key_pass or dtype == "float32" else 256
    # Only Hopper can give two warpgroups the registers that wide results take.
    heights = (128, 64) if gpu.is_hopper or (depth == PANEL and dtype != "float32") else (64,)
    candidates = []
    if not has_rope and depth <= (128 if dtype == "float32" else 256):
        keys = 128 if gpu.is_hopper and dtype != "float32" and depth <= (PANEL if is_key_pass else 128) else 64
        shapes = product((2, 1), heights)
        candidates += [PassTiling(rows, keys, depth, min(depth, widest), False, 1, stages) for stages, rows in shapes]
    size = 128 if gpu.is_hopper and dtype != "float32" and depth > PANEL else PANEL
    candidates += [PassTiling(rows, 64, size, size, True, stages, stages) for stages, rows in product((2, 1), heights)]

    tiling = next(filter(fits, candidates))
    for field, most in (("tile_stages", 2), ("stages", _MOST_STAGES - (dtype == "float32"))):
        grown = tiling._replace(**{field: min(getattr(tiling, field) + 1, most)})
        tiling = grown if fits(grown) else tiling
    return tiling


@lru_cache(maxsize=256)
def choose_backward_tiling(gpu: Gpu, dtype: str, depth: int, rope_depth: int, value_depth: int) -> BackwardTiling:
    padded = 1 << (max(depth, value_depth, PANEL) - 1).bit_length()
    if gpu.is_hopper and dtype != "float32" and padded == _LATENT and 0 < rope_depth <= PANEL:
        return BackwardTiling(*[PassTiling(64, 64, _LATENT, _LATENT, False, 1, 1, shares_columns=True)] * 2)
    return BackwardTiling(*(_choose(gpu, dtype, padded, rope_depth > 0, is_key_pass) for is_key_pass in (False, True)))
