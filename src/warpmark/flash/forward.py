"""Plans the launches of attention's forward pass, dense or paged."""

from math import e, log2
from typing import NamedTuple

from warpmark.flash.balance import ITEM_COST, MERGE_COST
from warpmark.flash.tiling import PANEL, Tiling, choose_tiling
from warpmark.flash.work import Attention, new_stashes
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, Struct, by_rows, loaded
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View, divide_up

_MERGE_THREADS, _MERGE_RESIDENTS, _MERGE_IN_FLIGHT = 128, 4, 8
_SMALLEST_NORMAL = 2.0**-126
_MOST_PIECES = 64
_MOST_BRIEF_BLOCKS = 10


class PagedIndex(NamedTuple):
    """What PagedWork in kernels/work.cuh reads. Without `may_queue`, no block gets a second item."""

    tables: View
    rows: View
    items: View
    merges: View | None
    slots: int
    may_queue: bool


class _Work(NamedTuple):
    params: Struct
    is_paged: bool
    tickets: int
    may_queue: bool
    slots: int
    split_tiles: int


def _scale(scale: float) -> Struct:
    """Scale in kernels/softmax.cuh."""
    sign, magnitude = (scale / abs(scale), abs(scale)) if abs(scale) >= _SMALLEST_NORMAL else (0, 1)
    return float(sign), float(magnitude), magnitude * log2(e)


def _pieces(tiles: int, blocks: int, block_cost: int, multiprocessors: int) -> int:
    """Into how many pieces to cut the last `tiles` tiles, of `blocks` blocks each, which do not fill the GPU."""

    def time(pieces: int) -> float:
        rounds = divide_up(tiles * pieces, multiprocessors)
        return rounds * (divide_up(blocks, pieces) * block_cost + ITEM_COST) + (pieces > 1) * MERGE_COST

    return min(range(1, min(_MOST_PIECES, 4 * multiprocessors // tiles) + 1), key=time) if tiles else 1


def _dense_tiling(gpu: Gpu, attention: Attention) -> Tiling:
    """A brief call waits for its slowest tile, so it takes low ones if each gets a multiprocessor."""
    batch, key_heads, key_length, _ = attention.value.shape
    low = choose_tiling(gpu, attention.query.dtype, attention.widths, PANEL)
    tiles = batch * key_heads * low.value_slices * divide_up(attention.packed_rows, PANEL)
    if tiles <= gpu.multiprocessors and key_length <= _MOST_BRIEF_BLOCKS * low.keys:
        return low
    return choose_tiling(gpu, attention.query.dtype, attention.widths, attention.packed_rows)


def dense(plan: Plan, attention: Attention, key_range: View | None) -> None:
    if not attention.lse.nbytes:
        return
    (batch, key_heads, key_length, _), query_length = attention.value.shape, attention.query.shape[2]
    multiprocessors = plan.gpu.multiprocessors
    tiling = _dense_tiling(plan.gpu, attention)
    tiles = divide_up(attention.packed_rows, tiling.rows)
    all_tiles = batch * key_heads * tiling.value_slices * tiles

    # A causal launch that fills the GPU already ends on its lightest tiles.
    ends_light = attention.causal and 2 * query_length > key_length and all_tiles > multiprocessors
    split_tiles = 0 if ends_light else all_tiles % multiprocessors
    block_cost = attention.widths.slices(tiling.depth).scores
    pieces = _pieces(split_tiles, divide_up(key_length, tiling.keys), block_cost, multiprocessors)
    split_tiles *= pieces > 1
    params, tickets = attention.dense_work(key_range, tiling.value_slices, tiles, split_tiles, pieces)
    _launch(
        plan,
        attention,
        tiling,
        _Work(params, False, tickets, tickets > multiprocessors, split_tiles * pieces, split_tiles),
    )


def paged(plan: Plan, attention: Attention, tiling: Tiling, index: PagedIndex) -> None:
    if not attention.lse.nbytes:
        return
    units = attention.key.shape[1] * tiling.value_slices
    params = attention.paged_work(tiling.value_slices, *index[:4])
    split_tiles = index.merges.shape[2] * units if index.merges else 0
    work = _Work(params, True, index.items.shape[2] * units, index.may_queue, index.slots * units, split_tiles)
    _launch(plan, attention, tiling, work)


def _attend_kernel(dtype: str, tiling: Tiling, is_paged: bool) -> Kernel:
    fields = {name: value for name, value in tiling._asdict().items() if not name.endswith("slices")}
    config = template_config(element=dtype, paged=is_paged, stashes=tiling.stashed_slices > 1, **fields)
    name = "latent_attend" if tiling.column_groups > 1 else "attend"
    return Kernel("flash", name, tiling.threads, tiling.shared_bytes(dtype), config, uses_tensor_cores=True)


def _launch(plan: Plan, attention: Attention, tiling: Tiling, work: _Work) -> None:
    dtype, scale = attention.query.dtype, _scale(attention.scale)
    partial_outputs = partial_totals = None
    if work.split_tiles:
        partial_outputs = plan.allocate("float32", (work.slots, 1, tiling.rows, tiling.value_columns))
        partial_totals = plan.allocate("float32", (work.slots, 1, tiling.rows, 2))
    results = by_rows(attention.output), by_rows(partial_outputs), attention.lse, partial_totals
    queue = plan.allocate("int32", (1, 1, 1, 1)) if work.may_queue else None
    plan.launch(Kernel("flash", "reset_queue", 32, 0, ()), int(work.may_queue), queue)

    uses_boxes = not work.is_paged and dtype != "float32" and attention.key.nbytes and attention.value.nbytes
    key, value = map(loaded if uses_boxes else by_rows, (attention.key, attention.value))
    slices = attention.widths.slices(tiling.depth)
    blocks = min(work.tickets, plan.gpu.multiprocessors)
    stashes = new_stashes(plan, blocks * (tiling.stashed_slices > 1), tiling.threads, tiling.value_columns)
    plan.launch(
        _attend_kernel(dtype, tiling, work.is_paged),
        blocks,
        *(by_rows(attention.query), by_rows(attention.query_rope), key, by_rows(attention.key_rope), value),
        *(results, work.params, queue, stashes, scale, slices.scores, slices.first_rope, tiling.stashed_slices),
    )

    row_vectors = tiling.value_columns * ITEM_BYTES[dtype] // VECTOR_BYTES
    rows = min(tiling.rows, attention.packed_rows)
    # A tile may have far fewer rows than it could, so there is one wave of blocks, and each takes what is left.
    room = _MERGE_RESIDENTS * plan.gpu.multiprocessors // max(work.split_tiles, 1)
    team = 1 << (max(work.slots - 1, 0) // (max(work.split_tiles, 1) * _MERGE_IN_FLIGHT)).bit_length()
    blocks_per_tile = max(1, min(room, divide_up(rows * row_vectors * team, _MERGE_THREADS)))
    config = template_config(element=dtype, paged=work.is_paged, rows=tiling.rows, keys=tiling.keys)
    plan.launch(
        Kernel("flash", "merge", _MERGE_THREADS, 0, config, resident_blocks=_MERGE_RESIDENTS),
        work.split_tiles * blocks_per_tile,
        *(results, work.params, scale, Divisor(blocks_per_tile), Divisor(row_vectors)),
    )
