"""Plans a product: one plan, or candidates for the autotuner."""

from collections.abc import Mapping, Sequence

from warpmark.product.choice import choose_schedules
from warpmark.product.launches import launch_product
from warpmark.product.problem import Problem, check_product, four_dimensional
from warpmark.product.schedule import Direct, Schedule
from warpmark.runtime.autotune import Candidates
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View


def plan_product(gpu: Gpu, views: Mapping[str, View], steps: Sequence[str | None], precision: str) -> Plan | Candidates:
    problem = check_product(views, steps, precision)
    if not problem.out.nbytes:
        return plan_with(gpu, problem, Direct(1, 1), [])
    parts = list(four_dimensional(problem))
    least_aligned = min(parts, key=lambda part: sum(operand.has_boxes for operand in part.operands))
    plans = [plan_with(gpu, problem, schedule, parts) for schedule in choose_schedules(gpu, least_aligned)]
    shape_class = tuple(size.bit_length() for size in (parts[0].matrices, *parts[0].sizes))
    return Candidates(plans, shape_class) if len(plans) > 1 else plans[0]


def plan_with(gpu: Gpu, problem: Problem, schedule: Schedule, parts: Sequence[Problem]) -> Plan:
    plan = Plan(gpu)
    plan.results = [problem.out]
    for part in parts:
        launch_product(plan, part, schedule)
    return plan
