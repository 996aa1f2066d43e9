"""Checks a call's arrays and chooses its schedule: a pure function of layouts and a description of the GPU."""

from collections.abc import Callable, Collection, Mapping

from warpmark.recurrent import blocked, step, sweep
from warpmark.recurrent.finish import ArraySum, finish
from warpmark.recurrent.pieces import Cut, groups, plan_within
from warpmark.recurrent.problem import Gradients, Problem, window
from warpmark.recurrent.scan import scan
from warpmark.runtime.checks import gradient_outputs, gradient_results, require, required, result
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES, Plan
from warpmark.runtime.views import View, divide_up

FORWARD_OUTPUTS = "out[0] (context)", "out[1] (state)"
_GRADIENT_AXES = {"query": "B,H,T,L", "value": "B,1 or H,T,E", "state": "B,H,L,E", "decay": "H", "key": "B,H,T,L"}
BACKWARD_OUTPUTS = gradient_outputs(_GRADIENT_AXES)


def plan_forward(gpu: Gpu, views: Mapping[str, View], saves: bool, include_current: bool, return_state: bool) -> Plan:
    problem = Problem.checked(views, include_current)
    context_name, state_name = FORWARD_OUTPUTS
    context = result(views.get(context_name), context_name, problem.dtype, "B,H,T,E", problem.context_shape)
    final_state = None
    if return_state:
        final_state = result(views.get(state_name), state_name, "float32", "B,H,L,E", problem.state_shape)
        problem = problem._replace(may_update_in_place=state_name in views)
    elif state_name in views:
        raise ValueError(f"{state_name} was given without return_state=True; expected None")
    return _within_allowance(
        gpu,
        problem,
        views,
        [context, final_state],
        lambda plan, cut: _forward(plan, problem, context, final_state, saves, cut),
    )


def plan_backward(
    gpu: Gpu, views: Mapping[str, View], is_saved: bool, include_current: bool, need: Collection[str]
) -> Plan:
    problem = Problem.checked(views, include_current)
    grad_context, grad_final = required(views, "grad_context"), views.get("grad_state")
    require(grad_context, problem.dtype, "B,H,T,E", problem.context_shape)
    require(grad_final, "float32", "B,H,L,E", problem.state_shape)
    results = gradient_results(views, _GRADIENT_AXES, need)
    grads = Gradients(grad_context, grad_final, *results)
    if grads.decay:
        problem, grads = problem.for_decay_gradient(), grads._replace(decay=grads.decay.along_heads())
    return _within_allowance(
        gpu, problem, views, results, lambda plan, cut: _backward(plan, problem, grads, is_saved, cut)
    )


def _within_allowance(
    gpu: Gpu,
    problem: Problem,
    views: Mapping[str, View],
    results: list[View | None],
    build: Callable[[Plan, Cut], None],
) -> Plan:
    def plan_for(cut: Cut) -> Plan:
        plan = Plan(gpu)
        plan.results = results
        build(plan, cut)
        return plan

    array_bytes = sum(view.nbytes for view in {*views.values(), *filter(None, results)})
    return plan_within(SCRATCH_ALLOWANCE_BYTES + array_bytes, problem, plan_for)


def _is_empty(problem: Problem) -> bool:
    return 0 in (*problem.query.shape, problem.embedding)


def _forward(plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool, cut: Cut) -> None:
    if _is_empty(problem):
        finish(plan, [ArraySum(None, context)])
        finish(plan, [ArraySum(problem.state, final_state)] if final_state else [])
        return
    if problem.length == 1:
        step.forward(plan, problem, context, final_state)
        return
    saves = saves and cut.is_whole(problem)
    for group_plan, group in groups(plan, problem, cut):
        group_state = final_state and group.of(final_state)
        _forward_windows(group_plan, group.of_each(problem), group.of(context), group_state, saves, cut.length)


def _forward_windows(
    plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool, size: int
) -> None:
    carried = None if size >= problem.length else final_state or plan.allocate("float32", problem.state_shape)
    if carried:
        problem = problem._replace(may_update_in_place=True)
    for start in range(0, problem.length, size):
        part = problem.window(start, start + size, carried if start else problem.state)
        schedule = sweep if sweep.takes_forward(plan.gpu, part) else blocked
        is_read_later = saves and (schedule is sweep) == sweep.takes_backward(plan.gpu, part)
        leaving = carried if start + size < problem.length else final_state
        with plan.reusing_scratch():
            schedule.forward(plan, part, window(context, start, start + size), leaving, is_read_later)


def _backward(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool, cut: Cut) -> None:
    if _is_empty(problem):
        finish(plan, [ArraySum(None, total) for total in (grads.query, grads.value, grads.key) if total])
        finish(plan, [ArraySum(grads.final_state, grads.state)] if grads.state else [], grads.decay)
        return
    is_saved = is_saved and cut.is_whole(problem)
    # A gradient that several groups add to is written in parts, and summed at the end.
    value_parts = decay_parts = None
    if grads.value and grads.value.shape[1] == 1 and cut.heads < problem.heads:
        value_parts = _parts(plan, "value parts", problem.dtype, problem.context_shape)
    if grads.decay and cut.batch < problem.batch:
        count = divide_up(problem.batch, cut.batch)
        decay_parts = _parts(plan, "decay parts", "float32", (1, count * problem.heads, 1, 1))
    for group_plan, group in groups(plan, problem, cut):
        first = group.first_sequence // cut.batch * problem.heads
        decay = decay_parts.sliced(1, first, first + problem.heads) if decay_parts else grads.decay
        group_grads = group.of_each(grads._replace(value=value_parts or grads.value, decay=decay))
        _backward_windows(group_plan, group.of_each(problem), group_grads, is_saved, cut.length)
    for parts, total in ((value_parts, grads.value), (decay_parts, grads.decay)):
        if parts and total:
            finish(plan, [ArraySum(parts, total)])


def _parts(plan: Plan, buffer: str, dtype: str, shape: tuple[int, ...]) -> View:
    """Unpadded, so that the value's parts are never larger than the context's gradient."""
    parts = View.contiguous(buffer, dtype, shape)
    plan.reserve(buffer, parts.nbytes)
    return parts


def _backward_windows(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool, size: int) -> None:
    parts = [problem.window(0, size, problem.state)]
    for start in range(size, problem.length, size):
        before, state = parts[-1], plan.allocate("float32", problem.state_shape)
        scan(plan, before, before.recurrence(state))
        parts.append(problem.window(start, start + size, state))

    # Two buffers take turns, as a window's passes all read the gradient that one of them replaces.
    adjoints = [plan.allocate("float32", problem.state_shape) for _ in parts[1:3]]
    entering = grads.final_state
    for index, part in reversed(list(enumerate(parts))):
        leaving = adjoints[(index - 1) % 2] if index else grads.state
        context, query, value, key = (
            window(view, index * size, (index + 1) * size)
            for view in (grads.context, grads.query, grads.value, grads.key)
        )
        assert context is not None
        schedule = sweep if sweep.takes_backward(plan.gpu, part) else blocked
        with plan.reusing_scratch():
            part_grads = Gradients(context, entering, query, value, leaving, grads.decay, key)
            sums = schedule.backward(plan, part, part_grads, is_saved)
            finish(plan, sums, None if index else grads.decay)
        entering = leaving
