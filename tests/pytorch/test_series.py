"""The benchmark cases of the PyTorch interface."""

import pytest

from warpmark_bench.measure import measure
from warpmark_bench.workloads.pytorch import CASES, RESULTS


@pytest.mark.gpu
def test_seed_case_is_checked_and_timed(cuda):
    result = measure(CASES[0])
    assert CASES[0].is_implemented() and tuple(result.errors) == RESULTS
    assert all(measured.timing.failure is None and measured.timing.call for measured in result.passes.values())
