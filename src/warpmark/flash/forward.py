"""Plans the launches of attention's forward pass, dense or paged."""

from math import e, log2
from typing import NamedTuple

from warpmark.flash.balance import ITEM_COST, MERGE_COST
from warpmark.flash.tiling import Tiling, choose_tiling
from warpmark.runtime.compiler import Kernel
from warpmark.runtime.params import Divisor, Struct, by_rows, loaded
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View, divide_up

_MERGE_THREADS, _MERGE_RESIDENTS = 128, 4
_SMALLEST_NORMAL = 2.0**-126
_SECTION_BYTES = 10 << 20  # of keys and values, that stay in L2 together
_MOST_PIECES = 64


class Attention(NamedTuple):
    """A cache's batch dimension counts pages. In MLA the value is the key."""

    query: View
    query_rope: View | None
    key: View
    key_rope: View | None
    value: View
    output: View
    lse: View
    causal: bool
    scale: float

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]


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


def _heads(attention: Attention, tiling: Tiling) -> Struct:
    return tuple(map(Divisor, (attention.group, attention.key.shape[1], tiling.value_slices)))


def _scale(scale: float) -> Struct:
    """Scale in kernels/softmax.cuh."""
    sign, magnitude = (scale / abs(scale), abs(scale)) if abs(scale) >= _SMALLEST_NORMAL else (0, 1)
    return float(sign), float(magnitude), magnitude * log2(e)


def _pieces(tiles: int, blocks: int, multiprocessors: int) -> int:
    """Into how many pieces to cut the last `tiles` tiles, of `blocks` blocks each, which do not fill the GPU."""

    def time(pieces: int) -> float:
        rounds = divide_up(tiles * pieces, multiprocessors)
        return rounds * (divide_up(blocks, pieces) + ITEM_COST) + (pieces > 1) * MERGE_COST

    return min(range(1, min(_MOST_PIECES, 4 * multiprocessors // tiles) + 1), key=time) if tiles else 1


def dense(plan: Plan, attention: Attention, key_range: View | None) -> None:
    if not attention.lse.nbytes:
        return
    (batch, _, query_length, depth), (_, key_heads, key_length, value_depth) = (
        attention.query.shape,
        attention.value.shape,
    )
    packed_rows, dtype, multiprocessors = (
        query_length * attention.group,
        attention.query.dtype,
        plan.gpu.multiprocessors,
    )
    tiling = choose_tiling(plan.gpu, dtype, depth, 0, value_depth, packed_rows)
    units, tiles = batch * key_heads * tiling.value_slices, divide_up(packed_rows, tiling.rows)
    if max(packed_rows, units * tiles) >= 1 << 30:
        raise ValueError(
            f"query has shape {attention.query.shape}; expected fewer than 2**30 rows for one key head, and tiles"
        )

    # A causal launch that fills the GPU already ends on its lightest tiles.
    ends_light = attention.causal and 2 * query_length > key_length and units * tiles > multiprocessors
    split_tiles = 0 if ends_light else units * tiles % multiprocessors
    pieces = _pieces(split_tiles, divide_up(key_length, tiling.keys), multiprocessors)
    split_tiles *= pieces > 1
    whole = units * tiles - split_tiles
    tickets = whole + split_tiles * pieces

    unit_bytes = key_length * (depth + value_depth) * ITEM_BYTES[dtype]
    section = min(units, max(1, _SECTION_BYTES // max(unit_bytes, 1))) if attention.causal else 1
    divisors = map(Divisor, (units % section, section, tiles, pieces))
    params = _heads(attention, tiling), key_range, *divisors, whole, tickets, query_length, key_length, attention.causal
    _launch(
        plan, attention, tiling, _Work(params, False, tickets, tickets > multiprocessors, tickets - whole, split_tiles)
    )


def paged(plan: Plan, attention: Attention, tiling: Tiling, index: PagedIndex) -> None:
    if not attention.lse.nbytes:
        return
    units = attention.key.shape[1] * tiling.value_slices
    page_size, rows = Divisor(attention.key.shape[2]), attention.query.shape[2]
    params = _heads(attention, tiling), *index[:4], page_size, rows, attention.causal
    split_tiles = index.merges.shape[2] * units if index.merges else 0
    work = _Work(params, True, index.items.shape[2] * units, index.may_queue, index.slots * units, split_tiles)
    _launch(plan, attention, tiling, work)


def _attend_kernel(dtype: str, tiling: Tiling, is_paged: bool) -> Kernel:
    fields = {f"k{name.title().replace('_', '')}": value for name, value in tiling._asdict().items()}
    del fields["kValueSlices"]
    config = {"Element": dtype, "kPaged": is_paged, **fields}
    return Kernel(
        "flash", "attend", tiling.threads, tiling.shared_bytes(dtype), tuple(config.items()), uses_tensor_cores=True
    )


def _launch(plan: Plan, attention: Attention, tiling: Tiling, work: _Work) -> None:
    dtype, scale = attention.query.dtype, _scale(attention.scale)
    partial_outputs = partial_totals = queue = None
    if work.split_tiles:
        partial_outputs = plan.allocate("float32", (work.slots, 1, tiling.rows, tiling.value_columns))
        partial_totals = plan.allocate("float32", (work.slots, 1, tiling.rows, 2))
    results = by_rows(attention.output), by_rows(partial_outputs), attention.lse, partial_totals
    if work.may_queue:
        queue = plan.allocate("int32", (1, 1, 1, 1))
        plan.launch(Kernel("flash", "reset_queue", 32, 0, ()), 1, queue)

    uses_boxes = not work.is_paged and dtype != "float32" and attention.key.nbytes and attention.value.nbytes
    key, value = map(loaded if uses_boxes else by_rows, (attention.key, attention.value))
    first_rope_slice = max(1, divide_up(attention.query.shape[3], tiling.depth))
    rope_slices = divide_up(attention.query_rope.shape[3], tiling.depth) if attention.query_rope else 0
    plan.launch(
        _attend_kernel(dtype, tiling, work.is_paged),
        min(work.tickets, plan.gpu.multiprocessors),
        *(by_rows(attention.query), by_rows(attention.query_rope), key, by_rows(attention.key_rope), value),
        *(results, work.params, queue, scale, first_rope_slice + rope_slices, first_rope_slice),
    )

    row_vectors = tiling.value_columns * ITEM_BYTES[dtype] // VECTOR_BYTES
    rows = min(tiling.rows, attention.query.shape[2] * attention.group)
    # A tile may have far fewer rows than it could, so there is one wave of blocks, and each takes what is left.
    room = _MERGE_RESIDENTS * plan.gpu.multiprocessors // max(work.split_tiles, 1)
    blocks_per_tile = max(1, min(room, divide_up(rows * row_vectors, _MERGE_THREADS)))
    config: dict[str, str | int] = {
        "Element": dtype,
        "kPaged": work.is_paged,
        "kRows": tiling.rows,
        "kKeys": tiling.keys,
    }
    plan.launch(
        Kernel("flash", "merge", _MERGE_THREADS, 0, tuple(config.items()), resident_blocks=_MERGE_RESIDENTS),
        work.split_tiles * blocks_per_tile,
        *(results, work.params, scale, Divisor(blocks_per_tile), Divisor(row_vectors)),
    )
