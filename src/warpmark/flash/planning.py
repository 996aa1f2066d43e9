"""Chooses a call's launches: a pure function of layouts, a page plan and a description of the GPU.

Views are keyed by the public functions' argument names. `plan_dense` returns a Plan. `plan_paged_on_host` and
`plan_append_on_host` also return the index arrays that the Plan reads, by buffer name, so it can run without a GPU.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from warpmark.flash import forward
from warpmark.flash.append import AppendProblem
from warpmark.flash.index import TABLES, TARGETS, WORK, Limits, PartKey, WorkLayout, build_part, matrix_view
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.problem import checked_dense, checked_paged, head_counts, require_packable
from warpmark.flash.targets import require_appendable
from warpmark.flash.tiling import Tiling, choose_tiling
from warpmark.flash.work_list import Geometry
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up

# The first arguments of a problem's `plan`, and the parts whose layouts are its others.
Needs = tuple[tuple[Any, ...], tuple[PartKey, ...]]


def plan_dense(gpu: Gpu, views: Mapping[str, View], causal: bool, scale: float | None) -> Plan:
    attention, key_range, results = checked_dense(views, causal, scale)
    plan = Plan(gpu)
    plan.results = list(results)
    forward.dense(plan, attention, key_range)
    return plan


class PagedProblem:
    """The checked arrays of a paged call, which serve one page plan after another."""

    def __init__(self, gpu: Gpu, views: Mapping[str, View], causal: bool, scale: float | None, is_mla: bool) -> None:
        self._gpu = gpu
        self._attention, self._results = checked_paged(views, causal, scale, is_mla)
        self.rows, self.cache = self._attention.query, self._attention.key
        self._key_heads, self._group = head_counts(self._attention)
        self._schedule = lru_cache(maxsize=256)(self._choose_schedule)

    def schedule(self, page_plan: PagePlan, limits: Limits | None) -> tuple[Tiling, Geometry]:
        if limits is None:
            return self._schedule(page_plan.most_sequence_rows)
        require_packable("the PlanBuffer", limits.max_rows, self._group)
        return self._schedule(divide_up(limits.max_rows, max(limits.max_sequences, 1)))

    def _choose_schedule(self, sequence_rows: int) -> tuple[Tiling, Geometry]:
        packed_rows = max(sequence_rows, 1) * self._group
        tiling = choose_tiling(self._gpu, self.rows.dtype, self._attention.widths, packed_rows)
        copies, multiprocessors = self._key_heads * tiling.value_slices, self._gpu.multiprocessors
        return tiling, Geometry(tiling.rows, tiling.keys, self._group, copies, multiprocessors, self._attention.causal)

    def plan(self, tiling: Tiling, tables_shape: tuple[int, int], work: WorkLayout) -> Plan:
        plan = Plan(self._gpu)
        plan.results = list(self._results)
        index = forward.PagedIndex(matrix_view(TABLES, tables_shape), *work.views(), work.slots, work.may_queue)
        forward.paged(plan, self._attention, tiling, index)
        return plan


def require_fit(rows: View, cache: View, page_plan: PagePlan, limits: Limits | None = None) -> None:
    """Checks the arrays against the page plan, which is in a PlanBuffer if there are limits."""
    (page_count, _, page_size, _), row_count = cache.shape, rows.shape[2]
    if page_count != page_plan.page_count or page_size != page_plan.page_size:
        raise ValueError(
            f"{cache.buffer} has {page_count} pages of {page_size} tokens; "
            f"expected {page_plan.page_count} pages of {page_plan.page_size}, like the plan"
        )
    least = page_plan.row_count
    if not least <= row_count <= (limits.max_rows if limits else least):
        expected = f"the loaded plan's {least} up to max_rows = {limits.max_rows}" if limits else f"the plan's {least}"
        raise ValueError(f"{rows.buffer} has N = {row_count} rows; expected {expected}")


def needed_parts(problem: PagedProblem | AppendProblem, page_plan: PagePlan, limits: Limits | None) -> Needs:
    require_fit(problem.rows, problem.cache, page_plan, limits)
    if isinstance(problem, AppendProblem):
        require_appendable(page_plan)
        return (), (TARGETS,)
    tiling, geometry = problem.schedule(page_plan, limits)
    return (tiling,), (TABLES, (WORK, geometry))


def on_host(
    make_plan: Callable[..., Plan], needs: Needs, page_plan: PagePlan, limits: Limits | None = None
) -> tuple[Plan, dict[str, np.ndarray]]:
    choices, keys = needs
    parts = [build_part(page_plan, key, limits) for key in keys]
    return make_plan(*choices, *(part.layout for part in parts)), {part.buffer: part.padded() for part in parts}


def plan_paged_on_host(
    gpu: Gpu,
    views: Mapping[str, View],
    page_plan: PagePlan,
    causal: bool,
    scale: float | None,
    limits: Limits | None = None,
) -> tuple[Plan, dict[str, np.ndarray]]:
    """GQA, or MLA if there is a latent cache. With `limits`, the index is that of a PlanBuffer."""
    problem = PagedProblem(gpu, views, causal, scale, "latent_cache" in views)
    return on_host(problem.plan, needed_parts(problem, page_plan, limits), page_plan, limits)


def plan_append_on_host(
    gpu: Gpu, views: Mapping[str, View], page_plan: PagePlan, limits: Limits | None = None
) -> tuple[Plan, dict[str, np.ndarray]]:
    problem = AppendProblem(gpu, views)
    return on_host(problem.plan, needed_parts(problem, page_plan, limits), page_plan, limits)
