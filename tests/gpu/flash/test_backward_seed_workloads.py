"""The backward cases of the paged seed workload, against float64, independent figures and each other."""

import itertools

import pytest

from tests.attention_cases import assert_gradients_accurate, differentiable, reference_gradients
from tests.gpu.calls import assert_same_bits, on_both_paths
from tests.gpu.flash.backward_calls import run_backward, run_backward_into_buffers, split_inputs
from tests.gpu.flash.calls import check_each, run
from tests.gpu.known_values import known_values, least_error
from tests.recurrent_cases import DTYPES
from warpmark_bench.errors import allowed_error, relative_error
from warpmark_bench.workloads import paged_seed

pytestmark = on_both_paths


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("operation", paged_seed.OPERATIONS)
def test_paged_seed_workload(operation, dtype):
    def seed_inputs(order, rows, causal):
        inputs = paged_seed.inputs(operation, order, rows, causal, DTYPES[dtype])
        return inputs | run(inputs) | {"grad_output": paged_seed.grad_output(inputs), "grad_lse": None}

    def check_case(order, rows, causal, with_query):
        inputs = seed_inputs(order, rows, causal)
        need = tuple(name for name in differentiable(inputs) if with_query or name.endswith("cache"))
        grads, *repeats = (run_backward_into_buffers(inputs, need=need, prune=prune) for prune in 2 * (True, False))
        assert {name for name, grad in grads.items() if grad is not None} == set(need)
        assert_gradients_accurate(grads, *split_inputs(inputs))
        assert not any(grads[name][-2:].any() for name in need if name.endswith("cache"))
        for repeat in repeats:
            assert_same_bits(repeat, grads)

    def check_known_values(case):
        _, order, mask = case.split()
        inputs = seed_inputs(order, 193, mask == "causal")
        exact, plain = (reference_gradients(*split_inputs(inputs), plain=plain) for plain in (False, True))
        errors_and_limits = {
            name: (
                least_error(grad, **known[case][f"grad_{name}"]),
                allowed_error(dtype, relative_error(plain[name], exact[name])),
            )
            for name, grad in run_backward(inputs).items()
        }
        assert all(error <= limit for error, limit in errors_and_limits.values()), errors_and_limits

    known = known_values("paged")
    cases = itertools.product(paged_seed.ORDERS, paged_seed.ROW_COUNTS, (True, False), (True, False))
    check_each(lambda case: check_case(*case), cases)
    check_each(check_known_values, [case for case in known if case.split()[0] == operation])
