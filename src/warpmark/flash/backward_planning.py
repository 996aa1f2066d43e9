"""Chooses a backward call's launches: a pure function of layouts, a page plan and a description of the GPU.

Views are keyed by the public functions' argument names, and `need` holds the names of the gradients to compute.
"""

from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from warpmark.flash.backward import Backward
from warpmark.flash.backward_problem import checked_dense_backward, checked_paged_backward
from warpmark.flash.backward_tiling import Pass, choose_passes, normalises
from warpmark.flash.backward_visits import BackwardIndex, dense_visits, paged_visits
from warpmark.flash.index import KEY_TILES, TABLES, WORK, KeyLayout, PartKey, WorkLayout, matrix_view, rounded_capacity
from warpmark.flash.kept_scores import KeptShape, keepable_scores
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.planning import Needs, on_host, require_fit
from warpmark.flash.problem import head_counts
from warpmark.flash.tiling import PANEL
from warpmark.flash.work_list import Geometry
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up

_NO_KEYS = KeyLayout()


def plan_dense_backward(
    gpu: Gpu, views: Mapping[str, View], causal: bool, scale: float | None, need: Collection[str]
) -> Plan:
    (attention, grads, results), key_range = checked_dense_backward(views, causal, scale, need)
    plan = Plan(gpu)
    plan.results = results
    if any(results):
        batch, _, keys, _ = attention.key.shape
        kept = KeptShape(batch * divide_up(attention.packed_rows, PANEL), keys)
        backward = Backward(plan, attention, grads, kept.within(keepable_scores(gpu, attention, grads)))
        backward.launch(partial(dense_visits, attention, key_range, gpu.multiprocessors))
    return plan


class PagedBackwardProblem:
    """The checked arrays of a paged backward call, which serve one page plan after another."""

    def __init__(
        self,
        gpu: Gpu,
        views: Mapping[str, View],
        causal: bool,
        scale: float | None,
        is_mla: bool,
        need: Collection[str],
        prune: bool,
    ) -> None:
        self._gpu = gpu
        self._arrays = attention, grads, _ = checked_paged_backward(views, causal, scale, is_mla, need)
        self.query = views["query"]
        self._prune, self._keepable_scores = prune, keepable_scores(gpu, attention, grads)
        self._parts = cache(self._choose_parts)

    def _choose_parts(self, keeps_scores: bool) -> dict[str, PartKey]:
        """Each pass's own part is built and uploaded only if that pass runs."""
        attention, grads, _ = self._arrays
        key_heads, group = head_counts(attention)

        def geometry(of: Pass) -> Geometry:
            sizes = of.tiling.rows, of.tiling.keys, group, key_heads * of.tile_slices
            return Geometry(*sizes, self._gpu.multiprocessors, attention.causal, of.share_costs, self._prune)

        query_pass, key_pass = choose_passes(self._gpu, attention, keeps_scores)
        parts: dict[str, PartKey] = {"work": (WORK, geometry(query_pass))}
        if grads.needs_queries or normalises(self.query.dtype):
            parts["tables"] = TABLES
        if grads.needs_keys or grads.value:
            parts["keys"] = KEY_TILES, geometry(key_pass)
        return parts

    def needed_parts(self, page_plan: PagePlan) -> Needs:
        attention, kept = self._arrays.attention, None
        require_fit(attention.query, attention.key, page_plan)
        if self._keepable_scores:
            row_blocks = attention.packed_rows // PANEL + len(page_plan.lengths)
            length = rounded_capacity(int(page_plan.lengths.max(initial=0)), PANEL)
            kept = KeptShape(row_blocks, length).within(self._keepable_scores)
        return (kept,), tuple(self._parts(bool(kept)).values())

    def plan(self, kept: KeptShape | None, *layouts: Any) -> Plan:
        attention, grads, results = self._arrays
        plan = Plan(self._gpu)
        plan.results = list(results)
        if any(results):
            index = _index(**dict(zip(self._parts(bool(kept)), layouts, strict=True)))
            Backward(plan, attention, grads, kept, index.covered).launch(partial(paged_visits, attention, index))
        return plan


def _index(work: WorkLayout, tables: tuple[int, int] | None = None, keys: KeyLayout = _NO_KEYS) -> BackwardIndex:
    rows, items, _ = work.views()
    tiles, visits, slots, positions, covered = keys.views()
    tables_view = tables and matrix_view(TABLES, tables)
    return BackwardIndex(tables_view, rows, items, tiles, visits, slots, positions, covered, work.shares, keys.shares)


def plan_paged_backward_on_host(
    gpu: Gpu,
    views: Mapping[str, View],
    page_plan: PagePlan,
    causal: bool,
    scale: float | None,
    need: Collection[str],
    prune: bool,
) -> tuple[Plan, dict[str, np.ndarray]]:
    """GQA, or MLA if there is a latent cache. Also returns the index arrays that the Plan reads, by buffer name."""
    problem = PagedBackwardProblem(gpu, views, causal, scale, "latent_cache" in views, need, prune)
    return on_host(problem.plan, problem.needed_parts(page_plan), page_plan)
