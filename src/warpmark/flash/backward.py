"""Plans the launches of attention's backward pass: the preparation, the query pass and the key pass."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple, TypeGuard

import numpy as np

from warpmark.flash.backward_tiling import Pass, choose_pass, normalises
from warpmark.flash.shares import Shares, choose_shares
from warpmark.flash.tiling import PANEL
from warpmark.flash.work import Attention, computing_warps, new_stashes
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, Int64, Struct, by_rows
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import VECTOR_BYTES, View, divide_up, round_up

_THREADS, _DELTA_LANES = 256, 8
_RUN_BYTES = 16 << 10  # about what one warp zeroes
_WEIGHT_SUM_COLUMNS, _LATENT_SUM_COLUMNS = 8, 320  # of a stash
_MOST_ROUNDS_SHARED = 64


class Gradients(NamedTuple):
    """The two gradients that come in, and the buffers of those that are wanted. MLA has no `value`."""

    output: View
    lse: View | None
    query: View | None
    query_rope: View | None
    key: View | None
    key_rope: View | None
    value: View | None


class BackwardIndex(NamedTuple):
    """What PagedWork and PagedKeyVisits read, and for each page how many of its first slots lie in tiles."""

    tables: View | None
    rows: View
    items: View
    tiles: View
    visits: View
    slots: View
    positions: View
    covered: View


class _Visits(NamedTuple):
    """One pass's work. Tickets and shared tiles count each key head and slice."""

    params: Struct
    tickets: int
    shares: Shares


class _Launch(NamedTuple):
    of: Pass
    results: tuple[View | None, View | None, View | None]
    visits: _Visits

    @property
    def warps(self) -> int:
        return computing_warps(self.of.tiling.threads)

    @property
    def counters(self) -> int:
        """The queue, and the arrivals at shared tiles."""
        return 1 + self.visits.shares.tiles * self.warps


def passes_of(gpu: Gpu, attention: Attention) -> tuple[Pass, Pass]:
    """The query pass and the key pass."""
    problem = gpu, attention.query.dtype, *attention.depths
    return choose_pass(*problem, False), choose_pass(*problem, True)


def dense(plan: Plan, attention: Attention, grads: Gradients, key_range: View | None) -> None:
    def visits(of: Pass) -> _Visits:
        tiles = divide_up(attention.key.shape[2] if of.is_key_pass else attention.packed_rows, of.tiling.rows)
        params, tickets = attention.dense_work(key_range, of.tile_slices, tiles)
        if not 0 < tickets <= _MOST_ROUNDS_SHARED * plan.gpu.multiprocessors:
            return _Visits(params, tickets, Shares())
        blocks = _dense_blocks(attention, of, tiles)[attention.tile_ranks(of.tile_slices, tiles)]
        return _Visits(params, tickets, choose_shares(blocks, 1, plan.gpu.multiprocessors, of.share_costs))

    _launch(plan, attention, grads, visits, None)


def _dense_blocks(attention: Attention, of: Pass, tiles: int) -> np.ndarray:
    """How many blocks stream past each of one head's tiles, the heaviest first."""
    rows, keys, group = attention.query.shape[2], attention.key.shape[2], attention.group
    passed = np.arange(tiles) * of.tiling.rows * attention.causal
    seeing_rows = np.minimum(keys - passed, rows) if attention.causal else rows - passed
    streamed = group * seeing_rows if of.is_key_pass else keys - passed // group
    return divide_up(np.maximum(streamed, 1), of.tiling.keys)


def paged(plan: Plan, attention: Attention, grads: Gradients, index: BackwardIndex, shares: tuple[Shares, ...]) -> None:
    """`shares` has the query pass's and the key pass's."""

    def visits(of: Pass) -> _Visits:
        params = attention.paged_work(of.tile_slices, index.tables, index.rows, index.items, None)
        if of.is_key_pass:
            params = params, index.tiles, index.visits, index.slots, index.positions
        copies, own = attention.key.shape[1] * of.tile_slices, shares[of.is_key_pass]
        tiles = (index.tiles if of.is_key_pass else index.items).shape[2]
        return _Visits(params, tiles * copies, Shares(own.tiles * copies, own.each))

    _launch(plan, attention, grads, visits, index.covered)


def _has_elements(view: View | None) -> TypeGuard[View]:
    return view is not None and view.nbytes > 0


def _one_for_each_row(plan: Plan, attention: Attention) -> View:
    *leading, length, _ = attention.lse.shape
    return plan.allocate("float32", (*leading, 1, length)).transposed().sliced(2, 0, length)


def _groups(
    gpu: Gpu, attention: Attention, grads: Gradients, visits: Callable[[Pass], _Visits]
) -> Iterator[list[_Launch]]:
    """The launches of one group run side by side."""
    query_pass, key_pass = passes_of(gpu, attention)
    finds_normalisers = normalises(attention.query.dtype)

    def launches(of: Pass, *results: tuple[View | None, View | None, View | None]) -> list[_Launch]:
        wanted = [own for own in results if any(map(_has_elements, own)) or (finds_normalisers and of is query_pass)]
        return [_Launch(of, own, work) for own in wanted] if wanted and (work := visits(of)).tickets else []

    queries = launches(query_pass, (grads.query, grads.query_rope, None))
    if key_pass.splits_results:
        keys = launches(key_pass, (grads.key, None, None), (None, None, grads.value))
    else:
        keys = launches(key_pass, (grads.key, grads.key_rope, grads.value))
    yield from (queries, keys) if finds_normalisers else (keys + queries,)


def _launch(
    plan: Plan, attention: Attention, grads: Gradients, visits: Callable[[Pass], _Visits], covered: View | None
) -> None:
    groups = list(_groups(plan.gpu, attention, grads, visits))
    counters = plan.allocate("int32", (1, 1, 1, sum(launch.counters for group in groups for launch in group)))
    deltas = _prepare(plan, attention, grads, covered, counters)
    rows = attention.lse, deltas, _one_for_each_row(plan, attention) if normalises(attention.query.dtype) else None
    for group in groups:
        with plan.reusing_scratch():
            for launch in group:
                _launch_pass(plan, attention, grads.output, launch, rows, counters, launch is group[0], bool(covered))
                counters = counters.sliced(3, launch.counters, counters.shape[3])


def _prepare(plan: Plan, attention: Attention, grads: Gradients, covered: View | None, counters: View) -> View | None:
    """Returns the deltas, if a gradient needs them."""
    needs_deltas = any((grads.query, grads.query_rope, grads.key, grads.key_rope))
    deltas = _one_for_each_row(plan, attention) if needs_deltas else None
    rows = prod(deltas.shape) if deltas else 0
    delta_blocks = divide_up(rows * _DELTA_LANES, _THREADS)

    caches = list(filter(_has_elements, (grads.key, grads.key_rope, grads.value))) if covered else []
    pages, heads, page_size, _ = attention.key.shape
    run_slots = divide_up(_RUN_BYTES, max(1, heads * sum(cache.row_vectors for cache in caches) * VECTOR_BYTES))
    page_runs = divide_up(page_size, run_slots) if caches else 0
    zeroed: list[Struct] = [(cache, Divisor(cache.row_vectors), heads * cache.row_vectors) for cache in caches]
    zeroed += [(None, Divisor(1), 0)] * (2 - len(caches))
    config = template_config(element=attention.output.dtype)
    plan.launch(
        Kernel("flash", "prepare_gradients", _THREADS, 0, config, resident_blocks=4),
        max(delta_blocks + divide_up(pages * page_runs * 32, _THREADS), counters.nbytes > 0),
        (attention.output, grads.output, grads.lse, deltas, Int64(rows), attention.lse.shape[1]),
        (*zeroed, covered if caches else None, Divisor(max(page_runs, 1)), run_slots),
        *(counters, delta_blocks),
    )
    return deltas


def _launch_pass(
    plan: Plan,
    attention: Attention,
    grad_output: View,
    launch: _Launch,
    rows: tuple[View | None, ...],
    counters: View,
    leads_group: bool,
    is_paged: bool,
) -> None:
    of, (scoring, rope, values), (visits, tickets, shares) = launch
    dtype, sums_both = attention.query.dtype, of.is_key_pass and attention.query_rope is not None
    forms_scoring, forms_values = bool(scoring or rope), bool(values) or sums_both
    slots = shares.tiles * shares.each
    tickets += slots - shares.tiles
    blocks = min(tickets, plan.gpu.multiprocessors)

    columns = (
        (forms_scoring + forms_values) * round_up(of.tiling.depth, PANEL) * (of.result_slices if of.stashes else 1)
    )
    columns = _LATENT_SUM_COLUMNS if of.tiling.shares_columns else _WEIGHT_SUM_COLUMNS + columns
    stashes = new_stashes(plan, slots + of.stashes * blocks, of.tiling.threads, columns)
    arrivals = View.contiguous(counters.buffer, "int32", (1, 1, shares.tiles, launch.warps), counters.offset_bytes + 4)

    config = template_config(
        element=dtype,
        paged=is_paged,
        key_pass=of.is_key_pass,
        forms_scoring=forms_scoring,
        forms_values=forms_values,
        value_is_key=sums_both,
        **of.tiling._asdict(),
    )
    name = "latent_gradient" if of.tiling.shares_columns else "gradient"
    queries = attention.query, attention.query_rope, grad_output
    keys = attention.key, attention.key_rope, attention.value
    sides = (keys, queries) if of.is_key_pass else (queries, keys)
    plan.launch(
        Kernel("flash", name, of.tiling.threads, of.tiling.shared_bytes(dtype), config, uses_tensor_cores=True),
        blocks,
        *(tuple(map(by_rows, side)) for side in (*sides, launch.results)),
        *(*rows, visits, (stashes, arrivals, Divisor(shares.each), slots), counters if tickets > blocks else None),
        *(float(attention.scale), of.depth_slices, of.first_rope_slice, of.result_slices, leads_group),
    )
