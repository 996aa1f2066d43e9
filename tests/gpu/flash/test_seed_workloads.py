"""The forward cases of the paged seed workload, against float64 and against independent figures."""

import itertools

import pytest

from tests.attention_cases import assert_accurate
from tests.gpu.calls import assert_same_bits, on_both_paths
from tests.gpu.flash.calls import check_each, run, run_into_buffers
from tests.gpu.known_values import known_values, least_error
from tests.recurrent_cases import DTYPES
from warpmark_bench.errors import ERROR_BOUNDS
from warpmark_bench.workloads import paged_seed

pytestmark = on_both_paths


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("operation", paged_seed.OPERATIONS)
def test_paged_seed_workload(operation, dtype):
    def check_case(case):
        inputs = paged_seed.inputs(operation, *case, DTYPES[dtype])
        results = run(inputs)
        assert_accurate(results, inputs)
        if inputs["query"].size:
            assert_same_bits(run_into_buffers(inputs), results)

    def check_known_values(name):
        _, order, mask = name.split()
        results = run(paged_seed.inputs(operation, order, 193, mask == "causal", DTYPES[dtype]))
        errors = {result: least_error(array, **known[name][result]) for result, array in results.items()}
        assert all(error < ERROR_BOUNDS[dtype] for error in errors.values()), errors

    known = known_values("paged")
    check_each(check_case, itertools.product(paged_seed.ORDERS, paged_seed.ROW_COUNTS, (True, False)))
    check_each(check_known_values, [name for name in known if name.split()[0] == operation])
