"""Plans the launches of attention's backward pass: the preparation, the query pass and the key pass."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple, TypeGuard

import numpy as np

from warpmark.flash.backward_tiling import Pass, Widths, choose_pass, least_kept_scores, normalises
from warpmark.flash.shares import Shares, choose_shares
from warpmark.flash.tiling import PANEL
from warpmark.flash.work import Attention, computing_warps, new_stashes
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Divisor, Int64, Struct, by_rows, loaded
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES, Plan
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View, divide_up

_THREADS, _DELTA_LANES = 256, 8
_RUN_BYTES = 16 << 10  # about what one warp zeroes
_OTHER_SCRATCH_BYTES = 192 << 20  # beside kept scores: two passes' stashes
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


class KeptShape(NamedTuple):
    """Of KeptScores in kernels/kept_scores.cuh."""

    row_blocks: int
    keys: int

    def within(self, scores: range) -> "KeptShape | None":
        return self if self.row_blocks * PANEL * self.keys in scores else None


class _Visits(NamedTuple):
    """One pass's work. Tickets and shared tiles count each key head and slice."""

    params: Struct
    tickets: int
    shares: Shares


class _PassedOn(NamedTuple):
    """What one kernel leaves for later ones."""

    kept_scores: View | None
    deltas: View | None
    normalisers: View | None


class _Launch(NamedTuple):
    of: Pass
    results: tuple[View | None, View | None, View | None]
    visits: _Visits

    @property
    def warps(self) -> int:
        return computing_warps(self.of.threads)

    @property
    def counters(self) -> int:
        """The queue, and the arrivals at shared tiles."""
        return 1 + self.visits.shares.tiles * self.warps


def passes_of(gpu: Gpu, attention: Attention, keeps_scores: bool) -> tuple[Pass, Pass]:
    """The query pass and the key pass."""
    problem = gpu, attention.query.dtype, Widths(*attention.depths)
    return choose_pass(*problem, False, keeps_scores), choose_pass(*problem, True, keeps_scores)


def keepable_scores(gpu: Gpu, attention: Attention, grads: Gradients) -> range:
    """How many scores of one key head are worth keeping and fit. None unless both passes form their gradient."""
    is_formed_twice = (grads.query or grads.query_rope) and (grads.key or grads.key_rope)
    least = least_kept_scores(gpu, attention.query.dtype, Widths(*attention.depths))
    if not is_formed_twice or least is None or not (key_heads := attention.key.shape[1]):
        return range(0)
    arrays = {view.buffer: view.nbytes for view in (*attention, *grads) if isinstance(view, View)}
    room = SCRATCH_ALLOWANCE_BYTES - _OTHER_SCRATCH_BYTES + sum(arrays.values()) - 2 * attention.lse.nbytes
    return range(divide_up(least, key_heads), room // (ITEM_BYTES[attention.query.dtype] * key_heads))


def dense(plan: Plan, attention: Attention, grads: Gradients, key_range: View | None) -> None:
    def visits(of: Pass) -> _Visits:
        tiles = divide_up(attention.key.shape[2] if of.is_key_pass else attention.packed_rows, of.tiling.rows)
        params, tickets = attention.dense_work(key_range, of.tile_slices, tiles)
        if not 0 < tickets <= _MOST_ROUNDS_SHARED * plan.gpu.multiprocessors:
            return _Visits(params, tickets, Shares())
        blocks = _dense_blocks(attention, of, tiles)[attention.tile_ranks(of.tile_slices, tiles)]
        return _Visits(params, tickets, choose_shares(blocks, 1, plan.gpu.multiprocessors, of.share_costs))

    kept = KeptShape(attention.key.shape[0] * divide_up(attention.packed_rows, PANEL), attention.key.shape[2])
    _launch(plan, attention, grads, visits, None, kept.within(keepable_scores(plan.gpu, attention, grads)))


def _dense_blocks(attention: Attention, of: Pass, tiles: int) -> np.ndarray:
    """How many blocks stream past each of one head's tiles, the heaviest first."""
    rows, keys, group = attention.query.shape[2], attention.key.shape[2], attention.group
    passed = np.arange(tiles) * of.tiling.rows * attention.causal
    seeing_rows = np.minimum(keys - passed, rows) if attention.causal else rows - passed
    streamed = group * seeing_rows if of.is_key_pass else keys - passed // group
    return divide_up(np.maximum(streamed, 1), of.tiling.keys)


def paged(
    plan: Plan,
    attention: Attention,
    grads: Gradients,
    kept: KeptShape | None,
    index: BackwardIndex,
    shares: tuple[Shares, ...],
) -> None:
    """`shares` has the query pass's and the key pass's."""

    def visits(of: Pass) -> _Visits:
        params = attention.paged_work(of.tile_slices, index.tables, index.rows, index.items, None)
        if of.is_key_pass:
            params = params, index.tiles, index.visits, index.slots, index.positions
        copies, own = attention.key.shape[1] * of.tile_slices, shares[of.is_key_pass]
        tiles = (index.tiles if of.is_key_pass else index.items).shape[2]
        return _Visits(params, tiles * copies, Shares(own.first * copies, own.tiles * copies, own.each))

    _launch(plan, attention, grads, visits, index.covered, kept)


def _has_elements(view: View | None) -> TypeGuard[View]:
    return view is not None and view.nbytes > 0


def _one_for_each_row(plan: Plan, attention: Attention) -> View:
    *leading, length, _ = attention.lse.shape
    return plan.allocate("float32", (*leading, 1, length)).transposed().sliced(2, 0, length)


def _groups(
    gpu: Gpu, attention: Attention, grads: Gradients, visits: Callable[[Pass], _Visits], keeps_scores: bool
) -> Iterator[list[_Launch]]:
    """The launches of one group run side by side."""
    query_pass, key_pass = passes_of(gpu, attention, keeps_scores)
    finds_normalisers = normalises(attention.query.dtype)

    def launches(of: Pass, *results: tuple[View | None, View | None, View | None]) -> list[_Launch]:
        wanted = [own for own in results if any(map(_has_elements, own)) or (finds_normalisers and of is query_pass)]
        return [_Launch(of, own, work) for own in wanted] if wanted and (work := visits(of)).tickets else []

    queries = launches(query_pass, (grads.query, grads.query_rope, None))
    if key_pass.splits_results:
        keys = launches(key_pass, (grads.key, None, None), (None, None, grads.value))
    else:
        keys = launches(key_pass, (grads.key, grads.key_rope, grads.value))
    yield from (queries, keys) if finds_normalisers else (keys, queries) if keeps_scores else (keys + queries,)


def _launch(
    plan: Plan,
    attention: Attention,
    grads: Gradients,
    visits: Callable[[Pass], _Visits],
    covered: View | None,
    kept: KeptShape | None,
) -> None:
    groups = list(_groups(plan.gpu, attention, grads, visits, bool(kept)))
    counters = plan.allocate("int32", (1, 1, 1, sum(launch.counters for group in groups for launch in group)))
    deltas = _prepare(plan, attention, grads, covered, counters)
    dtype = attention.query.dtype
    passed_on = _PassedOn(
        plan.allocate(dtype, (kept.row_blocks, attention.key.shape[1], kept.keys, PANEL)) if kept else None,
        deltas,
        _one_for_each_row(plan, attention) if normalises(dtype) else None,
    )
    for group in groups:
        with plan.reusing_scratch():
            for launch in group:
                _launch_pass(
                    plan, attention, grads.output, launch, passed_on, counters, launch is group[0], bool(covered)
                )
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
    passed_on: _PassedOn,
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

    stashes = new_stashes(plan, slots + of.stashes * blocks, of.threads, of.sum_columns)
    arrivals = View.contiguous(counters.buffer, "int32", (1, 1, shares.tiles, launch.warps), counters.offset_bytes + 4)

    config = template_config(
        element=dtype,
        paged=is_paged,
        key_pass=of.is_key_pass,
        forms_scoring=forms_scoring,
        forms_values=forms_values,
        value_is_key=sums_both,
        keeps_scores=bool(passed_on.kept_scores) and of.is_key_pass and forms_scoring,
        **of.tiling._asdict(),
    )
    widths, depth = Widths(*attention.depths), of.tiling.depth
    depth_slices = widths.slices(depth)[1]
    first_rope_slice = divide_up(widths.scores, depth) if widths.rope else 1 << 20
    # latent_gradient keeps the scores' gradient with the scale in it.
    is_scaled = of.kernel == "kept_gradient" and passes_of(plan.gpu, attention, True)[1].kernel == "latent_gradient"
    queries = attention.query, attention.query_rope, grad_output
    keys = attention.key, attention.key_rope, attention.value
    sides = (keys, queries) if of.is_key_pass else (queries, keys)
    plan.launch(
        Kernel("flash", of.kernel, of.threads, of.shared_bytes, config, uses_tensor_cores=True),
        blocks,
        *(tuple(map(by_rows, side)) for side in (*sides, launch.results)),
        *(loaded(passed_on.kept_scores), attention.lse, passed_on.deltas, passed_on.normalisers, visits),
        *((stashes, arrivals, Divisor(shares.each), shares.first, slots), counters if tickets > blocks else None),
        *(1.0 if is_scaled else float(attention.scale), depth_slices, first_rope_slice, of.result_slices, leads_group),
    )
