"""A backward call that is refused, or runs out of memory, does no harm."""

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import differentiable, make_inputs, make_plan
from tests.gpu.calls import each, out_argument
from tests.gpu.flash.backward_calls import backward, for_backward, gradient_buffers, rounded_reference
from tests.gpu.flash.calls import check_failing_allocations, float_arrays, on_device
from tests.gpu.flash.schedules import MLA, PREFILL, each_operation
from tests.gpu.transfers import assert_untouched

pytestmark = pytest.mark.gpu

each_paged_operation = each("problem", {"paged": PREFILL, "mla": MLA})


class Refusals:
    """A right call into poisoned buffers, to be made with one thing wrong."""

    def __init__(self, problem):
        self.inputs = for_backward(make_inputs(problem), rounded_reference)
        self.arrays, self._buffers = on_device(self.inputs), gradient_buffers(self.inputs)
        self.out = out_argument(self._buffers, differentiable(self.inputs))

    def check(self, message, errors=(TypeError, ValueError), **changes):
        with pytest.raises(errors, match=message):
            backward(self.arrays | {"out": self.out} | changes)
        assert_untouched(self._buffers)


@each_operation
def test_host_arrays_other_types_and_other_shapes(problem):
    call = Refusals(problem)
    for name, host in float_arrays(call.inputs).items():
        wrong_arrays = [host, cp.zeros(host.shape, np.float64), cp.zeros(host.shape[1:], host.dtype)]
        if name not in differentiable(call.inputs):
            wrong_arrays += [cp.zeros(host.shape, np.float16), cp.zeros((*host.shape[:-1], 1), host.dtype)]
        for wrong in wrong_arrays + ([] if name == "grad_lse" else [None]):
            call.check(name, **{name: wrong})


@each_operation
def test_options_that_make_no_sense(problem):
    call = Refusals(problem)
    call.check("need", need=("query", "lse"))
    call.check("scale", scale=np.nan)
    call.check("out", out=(*call.out, None))


@each_operation
def test_a_gradient_buffer_that_does_not_fit_or_overlaps_an_input(problem):
    call = Refusals(problem)
    for index, name in enumerate(differentiable(call.inputs)):
        own = call.arrays[name]
        for wrong in (cp.empty((own.shape[0] + 1, *own.shape[1:]), own.dtype), cp.empty(own.shape, np.float32), own):
            call.check(f"out|{name}", out=(*call.out[:index], wrong, *call.out[index + 1 :]))


@each_paged_operation
def test_a_workspace_for_another_plan(problem):
    call = Refusals(problem)
    plan, query = call.inputs["plan"], call.arrays["query"]
    other_plans = [
        make_plan(problem, seed=1),
        make_plan(problem.but(shuffled_rows=True)),
        plan._replace(positions=plan.positions // 2),
        plan._replace(lengths=[plan.lengths[0] + 1, *plan.lengths[1:]]),
    ]
    for other in other_plans:
        workspace = wm.BackwardWorkspace(wm.PagePlan(*other), query)
        assert not workspace.matches(call.arrays["plan"], query)
        call.check("workspace", ValueError, workspace=workspace)
    call.check("workspace", workspace=call.arrays["plan"])


@each_paged_operation
def test_a_plan_buffer_is_no_plan_here(problem):
    call = Refusals(problem)
    plan = call.inputs["plan"]
    buffer = wm.PlanBuffer(*plan[:2], len(plan.positions), len(plan.lengths), max(plan.lengths))
    buffer.load(call.arrays["plan"])
    for wrong in (buffer, plan, None):
        call.check("plan", plan=wrong)


@each_operation
def test_each_allocation_may_fail_and_the_next_call_works(problem):
    check_failing_allocations(backward, for_backward(make_inputs(problem), rounded_reference))
