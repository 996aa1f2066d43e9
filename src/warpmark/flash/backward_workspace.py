"""Keeps the backward pass's index of a plan for all the plans that equal it."""

from typing import Any, NamedTuple

from warpmark.flash.backward_planning import PagedBackwardProblem
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.placement import place_parts
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import require, require_float, require_rank
from warpmark.runtime.operation import Placed, view_and_device
from warpmark.runtime.upload import Queue
from warpmark.runtime.views import View


class _QueryKind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device: int

    @classmethod
    def of(cls, query: View, device: int) -> "_QueryKind":
        return cls(query.dtype, query.shape, device)

    def __str__(self) -> str:
        return f"a {self.dtype} query of shape {self.shape} on GPU {self.device}"


def _require_page_plan(plan: object) -> None:
    if not isinstance(plan, PagePlan):
        raise TypeError(f"plan is a {type(plan).__name__}; expected a warpmark.PagePlan")


class BackwardWorkspace:
    """Holds the index of the paged backward functions, so that equal plans build and upload it once.

    The first call that is given the workspace builds the index, which depends on the caches' heads too. Threads and
    streams may share a workspace.

    Args:
        plan: it serves this plan and any equal one.
        query: [N,H,D]. It serves queries of this shape, type and device, and keeps no reference to the array.
    """

    def __init__(self, plan: PagePlan, query: Array) -> None:
        _require_page_plan(plan)
        view, device = view_and_device("query", query)
        require_float(view)
        require_rank(view, "N,H,D")
        require(view, view.dtype, "N,H,D", (plan.row_count, *view.shape[1:]))
        self._plan, self._query = plan, _QueryKind.of(view, device)

    def matches(self, plan: PagePlan, query: Array) -> bool:
        """Whether a backward call with this plan and query accepts the workspace."""
        return plan == self._plan and _QueryKind.of(*view_and_device("query", query)) == self._query

    def _indexed_plan(self, plan: PagePlan, query: _QueryKind) -> PagePlan:
        if plan != self._plan:
            raise ValueError(f"workspace was made for another plan, {self._plan}; expected one equal to {plan}")
        if query != self._query:
            raise ValueError(f"workspace was made for {self._query}; expected one for {query}")
        return self._plan


def place_backward_index(
    problem: PagedBackwardProblem, source: tuple[PagePlan, BackwardWorkspace | None], queue: Queue
) -> tuple[tuple[Any, ...], list[Placed]]:
    plan, workspace = source
    _require_page_plan(plan)
    choices, keys = problem.needed_parts(plan)
    if workspace is not None:
        if not isinstance(workspace, BackwardWorkspace):
            raise TypeError(f"workspace is a {type(workspace).__name__}; expected a warpmark.BackwardWorkspace")
        plan = workspace._indexed_plan(plan, _QueryKind.of(problem.query, queue.device))
    return choices, place_parts(plan, keys, queue)
