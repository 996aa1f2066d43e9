"""Cuts a problem whose scratch memory would be too large into pieces, which run in turn and reuse it."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, TypeVar

from warpmark.recurrent.problem import Gradients, Problem
from warpmark.recurrent.variants import CHUNK
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_HALVINGS_OF_ALL_HEADS, _HALVINGS_OF_ONE_HEAD = 5, 8  # of time

Arrays = TypeVar("Arrays", Problem, Gradients)


class Cut(NamedTuple):
    """The size of the largest piece."""

    batch: int
    heads: int
    length: int

    def is_whole(self, problem: Problem) -> bool:
        return self == _whole(problem)


def _whole(problem: Problem) -> Cut:
    return Cut(problem.batch, problem.heads, round_up(problem.length, CHUNK))


def _halvings(size: int, grain: int = 1) -> Iterator[int]:
    while size > grain:
        size = round_up(divide_up(size, 2), grain)
        yield size


def _cuts(problem: Problem) -> Iterator[Cut]:
    """A few windows of time mostly do. Short sequences and large states need groups as well."""
    whole = _whole(problem)
    lengths = list(_halvings(whole.length, CHUNK))
    yield whole
    yield from (whole._replace(length=length) for length in lengths[:_HALVINGS_OF_ALL_HEADS])
    yield from (whole._replace(batch=batch) for batch in _halvings(whole.batch))
    yield from (Cut(1, heads, whole.length) for heads in _halvings(whole.heads))
    yield from (Cut(1, 1, length) for length in lengths[:_HALVINGS_OF_ONE_HEAD])


def plan_within(allowance_bytes: int, problem: Problem, plan_for: Callable[[Cut], Plan]) -> Plan:
    """The first plan that fits, or failing that the smallest."""
    plans = []
    for plan in map(plan_for, _cuts(problem)):
        if plan.sizes.total() <= allowance_bytes:
            return plan
        plans.append(plan)
    return min(plans, key=lambda plan: plan.sizes.total())


class Group(NamedTuple):
    """Some heads of some sequences, at full length."""

    first_sequence: int
    first_head: int
    cut: Cut

    def of(self, view: View) -> View:
        """A dimension of one element is shared by all groups."""
        for axis, first, size in ((0, self.first_sequence, self.cut.batch), (1, self.first_head, self.cut.heads)):
            if view.shape[axis] > size:
                view = view.sliced(axis, first, first + size)
        return view

    def of_each(self, fields: Arrays) -> Arrays:
        views: dict[str, Any] = {
            name: self.of(field) for name, field in fields._asdict().items() if isinstance(field, View)
        }
        return fields._replace(**views)


def groups(plan: Plan, problem: Problem, cut: Cut) -> Iterator[tuple[Plan, Group]]:
    """Each group fills a plan of its own, which then joins `plan`. So all of them use the same memory."""
    for firsts in product(range(0, problem.batch, cut.batch), range(0, problem.heads, cut.heads)):
        group_plan = Plan(plan.gpu)
        yield group_plan, Group(*firsts, cut)
        plan.launches += group_plan.launches
        plan.sizes |= group_plan.sizes
