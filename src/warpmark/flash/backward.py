"""Plans the launches of attention's backward pass: the rows' deltas, the query pass and the key pass."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, TypeGuard

from warpmark.flash.backward_tiling import BackwardTiling, PassTiling, choose_backward_tiling
from warpmark.flash.work import Attention, new_queue
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.params import Divisor, Int64, Struct, by_rows
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up

_THREADS = 256
_DELTA_LANES, _PAGE_LANES = 8, 32

# Gives a pass's visits and tickets, from its tiling, the slices of its results and whether it is the key pass.
_Visits = Callable[[PassTiling, int, bool], tuple[Struct, int]]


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


def dense(plan: Plan, attention: Attention, grads: Gradients, key_range: View | None) -> None:
    def visits(tiling: PassTiling, slices: int, is_key_pass: bool) -> tuple[Struct, int]:
        rows = attention.key.shape[2] if is_key_pass else attention.packed_rows
        return attention.dense_work(key_range, slices, divide_up(rows, tiling.rows))

    depths = attention.key.shape[3], 0, attention.value.shape[3]
    _launch(plan, attention, grads, choose_backward_tiling(plan.gpu, attention.key.dtype, *depths), visits, False)


def paged(plan: Plan, attention: Attention, grads: Gradients, tiling: BackwardTiling, index: BackwardIndex) -> None:
    def visits(_: PassTiling, slices: int, is_key_pass: bool) -> tuple[Struct, int]:
        work = attention.paged_work(slices, index.tables, index.rows, index.items, None)
        copies = attention.key.shape[1] * slices
        if is_key_pass:
            return (work, index.tiles, index.visits, index.slots, index.positions), index.tiles.shape[2] * copies
        return work, index.items.shape[2] * copies

    for gradient in filter(_has_elements, (grads.key, grads.key_rope, grads.value)):
        pages, heads = gradient.shape[:2]
        plan.launch(
            Kernel("flash", "zero_unseen", _THREADS, 0, template_config(element=gradient.dtype)),
            divide_up(pages * _PAGE_LANES, _THREADS),
            *(gradient, index.covered, Divisor(gradient.row_vectors), heads * gradient.row_vectors, pages),
        )
    _launch(plan, attention, grads, tiling, visits, True)


def _has_elements(view: View | None) -> TypeGuard[View]:
    return view is not None and view.nbytes > 0


def normalises(dtype: str) -> bool:
    """Whether the key pass needs the query pass to add up each row's weights first."""
    return dtype == "float32"


def _one_for_each_row(plan: Plan, attention: Attention) -> View:
    *leading, length, _ = attention.lse.shape
    return plan.allocate("float32", (*leading, 1, length)).transposed().sliced(2, 0, length)


def _row_deltas(plan: Plan, attention: Attention, grads: Gradients) -> View:
    deltas = _one_for_each_row(plan, attention)
    rows = prod(deltas.shape)
    plan.launch(
        Kernel("flash", "row_deltas", _THREADS, 0, template_config(element=attention.output.dtype), resident_blocks=4),
        divide_up(rows * _DELTA_LANES, _THREADS),
        *(attention.output, grads.output, grads.lse, deltas, Int64(rows), deltas.shape[1]),
    )
    return deltas


def _launch(
    plan: Plan, attention: Attention, grads: Gradients, tilings: BackwardTiling, visits: _Visits, is_paged: bool
) -> None:
    dtype, is_mla = attention.query.dtype, attention.query_rope is not None
    queries = attention.query, attention.query_rope, grads.output
    keys = attention.key, attention.key_rope, attention.value
    needs_deltas = any((grads.query, grads.query_rope, grads.key, grads.key_rope))
    deltas = _row_deltas(plan, attention, grads) if needs_deltas else None
    normalisers = _one_for_each_row(plan, attention) if normalises(dtype) else None
    passes = (
        (False, tilings.query_pass, queries, keys, (grads.query, grads.query_rope, None)),
        (True, tilings.key_pass, keys, queries, (grads.key, grads.key_rope, grads.value)),
    )
    for is_key_pass, tiling, resident, streamed, results in passes:
        if not any(map(_has_elements, results)) and (is_key_pass or not normalisers):
            continue
        scoring, rope, values = results
        score_slices, first_rope_slice = attention.depth_slices(tiling.depth)
        widths = [view.shape[3] for view in (scoring, values) if view]
        slices = score_slices if rope and tiling.sliced else divide_up(max([1, *widths]), tiling.width)
        work, tickets = visits(tiling, slices, is_key_pass)
        if not tickets:
            continue
        depth_slices = max(score_slices, divide_up(attention.value.shape[3], tiling.depth))
        sums_both = is_key_pass and is_mla
        config = template_config(
            element=dtype,
            paged=is_paged,
            key_pass=is_key_pass,
            forms_scoring=bool(scoring or rope),
            forms_values=bool(values) or sums_both,
            value_is_key=sums_both,
            **tiling._asdict(),
        )
        queue = new_queue(plan)
        plan.launch(
            Kernel(
                "flash",
                "latent_gradient" if tiling.shares_columns else "gradient",
                tiling.threads,
                tiling.shared_bytes(dtype),
                config,
                uses_tensor_cores=True,
            ),
            min(tickets, plan.gpu.multiprocessors),
            *(tuple(map(by_rows, side)) for side in (resident, streamed, results)),
            *(attention.lse, deltas, normalisers, work, queue, float(attention.scale), depth_slices),
            first_rope_slice if is_mla else depth_slices,
        )
