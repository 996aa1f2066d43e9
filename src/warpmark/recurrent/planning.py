"""Checks a call's arrays and chooses its schedule: a pure function of layouts and a description of the GPU."""

from collections.abc import Callable, Collection, Mapping

from warpmark.recurrent import blocked, choice, direct, step, sweep
from warpmark.recurrent.blocked_schedule import Blocking
from warpmark.recurrent.finish import ArraySum, finish
from warpmark.recurrent.pieces import Cut, SharedResult, groups, plan_within
from warpmark.recurrent.problem import TOKEN_AXIS, Gradients, Problem, window
from warpmark.recurrent.scan import scan_to_final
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
        problem = problem._replace(refines_states=problem.sizes.refines_for_decay)
        grads = grads._replace(decay=grads.decay.along_heads())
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
        finish(plan, step.forward(plan, problem, context, final_state))
        return
    saves = saves and cut.is_whole(problem) and choice.can_reuse(plan.gpu, problem.sizes, problem.decay is not None)
    contexts = SharedResult(plan, "context parts", context, divide_up(problem.latent, cut.latent), problem.heads)
    for group_plan, group in groups(plan, problem, cut):
        part, group_state = contexts.part(group.latent_index), final_state and group.of(final_state, "state")
        assert part is not None
        _forward_windows(group_plan, group.of_each(problem), group.of(part), group_state, saves, cut.length)
    contexts.finish()


def _forward_windows(
    plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool, size: int
) -> None:
    carried = None if size >= problem.length else final_state or plan.allocate("float32", problem.state_shape)
    if carried:
        problem = problem._replace(may_update_in_place=True)
    for start in range(0, problem.length, size):
        part = problem.window(start, start + size, carried if start else problem.state)
        schedule = choice.forward(plan.gpu, part.sizes)
        leaving = carried if start + size < problem.length else final_state
        results = context.sliced(TOKEN_AXIS, start, start + size), leaving
        with plan.reusing_scratch():
            if isinstance(schedule, direct.Direct):
                direct.forward(plan, part, schedule, *results)
            elif isinstance(schedule, Blocking):
                finish(plan, blocked.forward(plan, part, schedule, *results, saves))
            else:
                finish(plan, sweep.forward(plan, part, schedule, *results, saves))


def _backward(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool, cut: Cut) -> None:
    if _is_empty(problem):
        finish(plan, [ArraySum(None, total) for total in (grads.query, grads.value, grads.key) if total])
        finish(plan, [ArraySum(grads.final_state, grads.state)] if grads.state else [], grads.decay)
        return
    is_saved = is_saved and cut.is_whole(problem) and choice.can_reuse(plan.gpu, problem.sizes, grads.decay is not None)
    slices = divide_up(problem.latent, cut.latent)
    value_heads = problem.heads if cut.heads < problem.heads else problem.value.shape[1]
    values = SharedResult(plan, "value parts", grads.value, slices, value_heads)
    decays = SharedResult(plan, "decay parts", grads.decay, divide_up(problem.batch, cut.batch) * slices, problem.heads)
    for group_plan, group in groups(plan, problem, cut):
        decay = decays.part(group.batch_index * slices + group.latent_index)
        group_grads = group.of_each(grads._replace(value=values.part(group.latent_index), decay=decay))
        _backward_windows(group_plan, group.of_each(problem), group_grads, is_saved, cut.length)
    values.finish()
    decays.finish()


def _backward_windows(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool, size: int) -> None:
    parts = [problem.window(0, size, problem.state)]
    for start in range(size, problem.length, size):
        before, state = parts[-1], plan.allocate("float32", problem.state_shape)
        scan_to_final(plan, before, before.recurrence(state))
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
        schedule = choice.backward(plan.gpu, part.sizes, grads.decay is not None)
        with plan.reusing_scratch():
            part_grads = Gradients(context, entering, query, value, leaving, grads.decay, key)
            if isinstance(schedule, Blocking):
                sums = _blocked_backward(plan, part, schedule, part_grads, is_saved)
            else:
                sums = sweep.backward(plan, part, schedule, part_grads, is_saved)
            finish(plan, sums, None if index else grads.decay)
        entering = leaving


def _blocked_backward(
    plan: Plan, problem: Problem, blocking: Blocking, grads: Gradients, is_saved: bool
) -> list[ArraySum]:
    if grads.decay and (beside := choice.decay_sweep(plan.gpu, problem.sizes, blocking)):
        with plan.reusing_scratch():
            sweep.backward(plan, problem, beside, grads._replace(query=None, value=None, state=None, key=None), False)
        problem, grads = problem._replace(refines_states=False), grads._replace(decay=None)
    return blocked.backward(plan, problem, blocking, grads, is_saved)
