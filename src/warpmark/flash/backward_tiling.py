"""Fits the backward pass's tiles into a GPU's registers and shared memory."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from warpmark.flash.shares import ShareCosts
from warpmark.flash.tiling import PANEL, fitted, operand_bytes
from warpmark.flash.work import Attention, Widths
from warpmark.runtime.device import HOPPER_SHARED_BYTES, SMALL_BYTES, Gpu
from warpmark.runtime.views import divide_up, round_up

_LATENT = 512
_MOST_STAGES = 3  # the key pass keeps facts for each stage among the small things
_WEIGHT_SUM_COLUMNS = 8


class PassTiling(NamedTuple):
    """The template parameters of one pass's kernel."""

    rows: int  # of a tile
    keys: int  # the rows of a streamed block
    depth: int  # of both factors and of the results, or with `sliced` of a slice
    sliced: bool
    tile_stages: int
    stages: int
    product_panels: int = 0  # of kept_gradient's results

    def shared_bytes(self, dtype: str) -> int:
        rows = self.tile_stages * self.rows + self.stages * self.keys
        facts = 2048 * self.stages if self.keys > 64 else 0  # those of shorter blocks are among the small things
        return SMALL_BYTES + facts + rows * 2 * round_up(self.depth, PANEL) * operand_bytes(dtype)


class Pass(NamedTuple):
    kernel: str
    tiling: PassTiling
    is_key_pass: bool
    result_slices: int
    sum_columns: int  # that a warp's stash needs
    share_costs: ShareCosts
    threads: int = 384
    shared_bytes: int = HOPPER_SHARED_BYTES
    stashes: bool = False  # the sums of all result slices, so that one tile takes them all
    splits_results: bool = False  # the keys' and the values' gradients do not fit the registers together

    @property
    def tile_slices(self) -> int:
        return 1 if self.stashes else self.result_slices


def normalises(dtype: str) -> bool:
    """Whether the key pass needs the query pass to add up each row's weights first."""
    return dtype == "float32"


def _choose_tiling(gpu: Gpu, dtype: str, depth: int, has_rope: bool, is_key_pass: bool) -> PassTiling:
    def fits(tiling: PassTiling) -> bool:
        return tiling.shared_bytes(dtype) <= gpu.shared_bytes

    is_tuned = gpu.is_hopper and dtype != "float32"
    # Only Hopper can give two warpgroups the registers that wide results take.
    heights = (128, 64) if gpu.is_hopper or (depth <= PANEL and dtype != "float32") else (64,)
    candidates = []
    if not has_rope and depth <= (128 if dtype == "float32" else 256):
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
def _choose_pass(gpu: Gpu, dtype: str, widths: Widths, is_key_pass: bool, keeps_scores: bool) -> Pass:
    depth, is_float32 = fitted(max(widths.scores, widths.values)), dtype == "float32"
    # On Hopper the query pass fills the key pass's gaps, unless one waits for the other.
    has_company = gpu.is_hopper and is_key_pass and not normalises(dtype) and not keeps_scores
    costs = ShareCosts(1.75 if has_company else 1, 0.4 if is_float32 else 1.2)
    if keeps_scores and not is_key_pass:
        all_panels = widths.slices(PANEL).scores
        panels = min((3, 2), key=lambda count: round_up(all_panels, count))
        tiling = PassTiling(256, 64, PANEL, True, 0, 4, panels)
        return Pass("kept_gradient", tiling, False, divide_up(all_panels, panels), 2 * panels * PANEL, costs)
    if gpu.is_hopper and not is_float32 and _LATENT // 2 < depth <= _LATENT and 0 < widths.rope <= PANEL:
        tiling = PassTiling(64, 64, _LATENT, False, 1, 1)
        return Pass("latent_gradient", tiling, is_key_pass, 1, _LATENT // 2 + PANEL, costs._replace(stash=0.5))

    tiling = _choose_tiling(gpu, dtype, depth, widths.rope > 0, is_key_pass)
    counts, stashes = widths.slices(tiling.depth), tiling.sliced and is_float32
    slices = counts.both if is_key_pass else counts.scores
    splits_results = is_key_pass and tiling.depth > (96 if is_float32 else 128)
    columns = (1 + (is_key_pass and not splits_results)) * round_up(tiling.depth, PANEL) * (slices if stashes else 1)
    costs = ShareCosts(costs.company + splits_results * gpu.is_hopper * 0.75, costs.stash / min(counts.both, 3))
    sizes = _WEIGHT_SUM_COLUMNS + columns, costs, 128 + 2 * tiling.rows, tiling.shared_bytes(dtype)
    return Pass("gradient", tiling, is_key_pass, slices, *sizes, stashes, splits_results)


def choose_passes(gpu: Gpu, attention: Attention, keeps_scores: bool) -> tuple[Pass, Pass]:
    """The query pass and the key pass."""
    problem = gpu, attention.query.dtype, attention.widths
    return _choose_pass(*problem, False, keeps_scores), _choose_pass(*problem, True, keeps_scores)
