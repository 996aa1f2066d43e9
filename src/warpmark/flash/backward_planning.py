"""Chooses a backward call's launches: a pure function of layouts, a page plan and a description of the GPU.

Views are keyed by the public functions' argument names, and `need` holds the names of the gradients to compute.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from warpmark.flash import backward
from warpmark.flash.backward_problem import checked_dense_backward, checked_paged_backward
from warpmark.flash.backward_tiling import Pass, normalises
from warpmark.flash.index import KEY_TILES, TABLES, WORK, KeyLayout, PartKey, WorkLayout, matrix_view
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.planning import Needs, on_host, require_fit
from warpmark.flash.problem import head_counts
from warpmark.flash.shares import Shares
from warpmark.flash.work_list import Geometry
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View


def plan_dense_backward(
    gpu: Gpu, views: Mapping[str, View], causal: bool, scale: float | None, need: Collection[str]
) -> Plan:
    (attention, grads, results), key_range = checked_dense_backward(views, causal, scale, need)
    plan = Plan(gpu)
    plan.results = results
    if any(results):
        backward.dense(plan, attention, grads, key_range)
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
        query_pass, key_pass = backward.passes_of(gpu, attention)
        self._key_rows = key_pass.tiling.rows
        key_heads, group = head_counts(attention)

        def geometry(of: Pass) -> Geometry:
            sizes = of.tiling.rows, of.tiling.keys, group, key_heads * of.tile_slices
            return Geometry(*sizes, gpu.multiprocessors, causal, of.share_costs, prune)

        # Each pass's own part is built and uploaded only if that pass runs.
        parts: dict[str, PartKey] = {"work": (WORK, geometry(query_pass))}
        if grads.query or grads.query_rope or normalises(self.query.dtype):
            parts["tables"] = TABLES
        if grads.key or grads.key_rope or grads.value:
            parts["keys"] = KEY_TILES, geometry(key_pass)
        self._part_names, self._part_keys = tuple(parts), tuple(parts.values())

    def needed_parts(self, page_plan: PagePlan) -> Needs:
        require_fit(self._arrays.attention.query, self._arrays.attention.key, page_plan)
        return (), self._part_keys

    def plan(self, *layouts: Any) -> Plan:
        attention, grads, results = self._arrays
        plan = Plan(self._gpu)
        plan.results = list(results)
        if any(results):
            backward.paged(plan, attention, grads, *self._index(**dict(zip(self._part_names, layouts, strict=True))))
        return plan

    def _index(
        self, work: WorkLayout, tables: tuple[int, int] | None = None, keys: KeyLayout | None = None
    ) -> tuple[backward.BackwardIndex, tuple[Shares, Shares]]:
        (rows, items, _), keys = work.views(), keys or KeyLayout(self._key_rows)
        index = backward.BackwardIndex(tables and matrix_view(TABLES, tables), rows, items, *keys.views())
        return index, (work.shares, keys.shares)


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
