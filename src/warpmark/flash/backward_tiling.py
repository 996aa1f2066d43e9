"""Fits the backward pass's tiles into a GPU's registers and shared memory."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from warpmark.flash.shares import ShareCosts
from warpmark.flash.tiling import PANEL, fitted, operand_bytes
from warpmark.runtime.device import HOPPER_SHARED_BYTES, SMALL_BYTES, Gpu
from warpmark.runtime.views import divide_up, round_up

_LATENT = 512
_MOST_STAGES = 3  # the key pass keeps facts for each stage among the small things


class PassTiling(NamedTuple):
    """The template parameters of kernels/gradient.cuh for one pass."""

    rows: int  # of a tile
    keys: int  # the rows of a streamed block
    depth: int  # of both factors and of the results, or with `sliced` of a slice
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
        return SMALL_BYTES + facts + rows * 2 * round_up(self.depth, PANEL) * operand_bytes(dtype)


class Pass(NamedTuple):
    tiling: PassTiling
    is_key_pass: bool
    depth_slices: int
    first_rope_slice: int
    result_slices: int
    stashes: bool  # the sums of all result slices, so that one tile takes them all
    splits_results: bool  # the keys' and the values' gradients do not fit the registers together
    share_costs: ShareCosts

    @property
    def tile_slices(self) -> int:
        return 1 if self.stashes else self.result_slices


def normalises(dtype: str) -> bool:
    """Whether the key pass needs the query pass to add up each row's weights first."""
    return dtype == "float32"


def _choose_tiling(gpu: Gpu, dtype: str, depth: int, rope_depth: int, is_key_pass: bool) -> PassTiling:
    def fits(tiling: PassTiling) -> bool:
        return tiling.shared_bytes(dtype) <= gpu.shared_bytes

    is_tuned = gpu.is_hopper and dtype != "float32"
    if is_tuned and _LATENT // 2 < depth <= _LATENT and 0 < rope_depth <= PANEL:
        return PassTiling(64, 64, _LATENT, False, 1, 1, shares_columns=True)
    # Only Hopper can give two warpgroups the registers that wide results take.
    heights = (128, 64) if gpu.is_hopper or (depth <= PANEL and dtype != "float32") else (64,)
    candidates = []
    if not rope_depth and depth <= (128 if dtype == "float32" else 256):
        keys = 128 if is_tuned and depth <= (PANEL if is_key_pass else 128) else 64
        candidates += [PassTiling(rows, keys, depth, False, 1, stages) for stages, rows in product((2, 1), heights)]
    size = 128 if is_tuned and depth > PANEL else PANEL
    candidates += [PassTiling(rows, 64, size, True, stages, stages) for stages, rows in product((2, 1), heights)]

    tiling = next(filter(fits, candidates))
    for field, most in (("tile_stages", 2), ("stages", _MOST_STAGES - (dtype == "float32"))):
        grown = tiling._replace(**{field: min(getattr(tiling, field) + 1, most)})
        tiling = grown if fits(grown) else tiling
    return tiling


@lru_cache(maxsize=256)
def choose_pass(gpu: Gpu, dtype: str, depth: int, rope_depth: int, value_depth: int, is_key_pass: bool) -> Pass:
    tiling = _choose_tiling(gpu, dtype, fitted(max(depth, value_depth)), rope_depth, is_key_pass)
    first_rope_slice = divide_up(depth, tiling.depth)
    score_slices = first_rope_slice + divide_up(rope_depth, tiling.depth) * tiling.sliced
    depth_slices = max(score_slices, divide_up(value_depth, tiling.depth))
    is_float32 = dtype == "float32"
    splits_results = is_key_pass and not tiling.shares_columns and tiling.depth > (96 if is_float32 else 128)
    # On Hopper the query pass fills the key pass's gaps. float32's blocks take several times as long.
    company = 1.75 if gpu.is_hopper and is_key_pass and not normalises(dtype) else 1
    return Pass(
        *(tiling, is_key_pass, depth_slices, first_rope_slice if rope_depth else depth_slices),
        result_slices=depth_slices if is_key_pass else score_slices,
        stashes=tiling.sliced and is_float32,
        splits_results=splits_results,
        share_costs=ShareCosts(company * (1 + splits_results / 2), 0.4 if is_float32 else 1.2),
    )
