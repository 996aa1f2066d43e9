"""Cuts a problem whose scratch memory would be too large into pieces, which run in turn and reuse it."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, TypeVar

from warpmark.recurrent.finish import ArraySum, finish
from warpmark.recurrent.problem import Gradients, Problem
from warpmark.recurrent.variants import CHUNK, PANEL
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_HALVINGS_OF_ALL_HEADS, _HALVINGS_OF_ONE_HEAD = 5, 8  # of time
_HALVINGS_OF_LATENT = 4
_LATENT_AXES = {"query": 3, "key": 3, "state": 2, "final_state": 2}

Arrays = TypeVar("Arrays", Problem, Gradients)


class Cut(NamedTuple):
    """The size of the largest piece."""

    batch: int
    heads: int
    length: int
    latent: int

    def is_whole(self, problem: Problem) -> bool:
        return self == _whole(problem)


def _whole(problem: Problem) -> Cut:
    return Cut(problem.batch, problem.heads, round_up(problem.length, CHUNK), problem.latent)


def _halvings(size: int, grain: int = 1) -> Iterator[int]:
    while size > grain:
        size = round_up(divide_up(size, 2), grain)
        yield size


def _cuts(problem: Problem) -> Iterator[Cut]:
    """A few windows of time mostly do. Short sequences and large states need groups as well, and the largest slices."""
    whole = _whole(problem)
    lengths, head = list(_halvings(whole.length, CHUNK)), whole._replace(batch=1, heads=1)
    yield whole
    yield from (whole._replace(length=length) for length in lengths[:_HALVINGS_OF_ALL_HEADS])
    yield from (whole._replace(batch=batch) for batch in _halvings(whole.batch))
    yield from (whole._replace(batch=1, heads=heads) for heads in _halvings(whole.heads))
    yield from (head._replace(length=length) for length in lengths[:_HALVINGS_OF_ONE_HEAD])
    for latent in list(_halvings(whole.latent, PANEL))[:_HALVINGS_OF_LATENT]:
        yield from (head._replace(length=length, latent=latent) for length in (whole.length, *lengths[:2]))


def plan_within(allowance_bytes: int, problem: Problem, plan_for: Callable[[Cut], Plan]) -> Plan:
    """The first plan that fits, or failing that the smallest."""
    plans = []
    for plan in map(plan_for, _cuts(problem)):
        if plan.sizes.total() <= allowance_bytes:
            return plan
        plans.append(plan)
    return min(plans, key=lambda plan: plan.sizes.total())


class Group(NamedTuple):
    """A slice of L of some heads of some sequences, at full length. The fields count groups."""

    batch_index: int
    head_index: int
    latent_index: int
    cut: Cut

    def of(self, view: View, name: str = "") -> View:
        """A dimension of one element is shared by all groups. `name` is the array's in a Problem or Gradients."""
        axes = (0, 1, *([_LATENT_AXES[name]] if name in _LATENT_AXES else []))
        for axis, index, size in zip(axes, self[:3], (self.cut.batch, self.cut.heads, self.cut.latent), strict=False):
            if view.shape[axis] > size:
                view = view.sliced(axis, index * size, (index + 1) * size)
        return view

    def of_each(self, fields: Arrays) -> Arrays:
        views: dict[str, Any] = {
            name: self.of(field, name) for name, field in fields._asdict().items() if isinstance(field, View)
        }
        return fields._replace(**views)


def groups(plan: Plan, problem: Problem, cut: Cut) -> Iterator[tuple[Plan, Group]]:
    """Each group fills a plan of its own, which then joins `plan`. So all of them use the same memory."""
    sizes = (problem.batch, cut.batch), (problem.heads, cut.heads), (problem.latent, cut.latent)
    for indices in product(*(range(divide_up(*pair)) for pair in sizes)):
        group_plan = Plan(plan.gpu)
        yield group_plan, Group(indices[0], indices[1], indices[2], cut)
        plan.launches += group_plan.launches
        plan.sizes |= group_plan.sizes


class SharedResult:
    """A result that several groups add to. They write it in `count` parts of `heads` heads, summed at the end."""

    def __init__(self, plan: Plan, buffer: str, total: View | None, count: int, heads: int) -> None:
        self._plan, self._total, self._heads, self._parts = plan, total, heads, None
        if total and count * heads > total.shape[1]:
            # Unpadded, so that the value's parts are never larger than the context's gradient.
            self._parts = View.contiguous(buffer, total.dtype, (total.shape[0], count * heads, *total.shape[2:]))
            plan.reserve(buffer, self._parts.nbytes)

    def part(self, index: int) -> View | None:
        return self._parts.sliced(1, index * self._heads, (index + 1) * self._heads) if self._parts else self._total

    def finish(self) -> None:
        if self._parts and self._total:
            finish(self._plan, [ArraySum(self._parts, self._total)])
