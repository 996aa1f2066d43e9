"""Finds the parts of a plan that a call reads on its device, and uploads those that are missing."""

from collections import OrderedDict
from typing import Any

from warpmark.flash.append import AppendProblem
from warpmark.flash.index import PartKey, build_part
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.plan_buffer import PlanBuffer
from warpmark.flash.planning import PagedProblem, needed_parts
from warpmark.runtime.operation import Placed
from warpmark.runtime.upload import Queue, upload

_MOST_COPIES = 32  # of one part, for a plan that meets ever new streams


def place_plan(
    problem: PagedProblem | AppendProblem, plan: PagePlan | PlanBuffer, queue: Queue
) -> tuple[tuple[Any, ...], list[Placed]]:
    if isinstance(plan, PlanBuffer):
        choices, keys = needed_parts(problem, plan.plan, plan.limits)
        return choices, [plan._place(key, queue) for key in keys]
    if not isinstance(plan, PagePlan):
        raise TypeError(f"plan is a {type(plan).__name__}; expected a warpmark.PagePlan or PlanBuffer")
    choices, keys = needed_parts(problem, plan, None)
    return choices, place_parts(plan, keys, queue)


def place_parts(plan: PagePlan, keys: tuple[PartKey, ...], queue: Queue) -> list[Placed]:
    identity = queue.identity
    return [_place(plan, key, queue, identity) for key in keys]


def _place(plan: PagePlan, key: PartKey, queue: Queue, identity: object) -> Placed:
    """Each stream gets a copy of its own, so that its upload, its uses and its freeing need no events to order them."""
    part, copies = plan.derived.get(key) or plan.derived.setdefault(key, (build_part(plan, key), OrderedDict()))
    placed: Placed | None = copies.get(identity)
    if placed is None:
        placed = copies[identity] = Placed(part.buffer, part.layout, upload(part.values, part.room, queue))
        if len(copies) > _MOST_COPIES:
            copies.popitem(last=False)
    return placed
