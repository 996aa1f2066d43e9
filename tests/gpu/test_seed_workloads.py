"""The seed workloads against figures that were computed independently of this project's reference."""

import pytest

from tests.gpu.calls import backward, forward, on_both_paths
from tests.gpu.known_values import known_values, least_error
from tests.gpu.transfers import download, upload
from tests.recurrent_cases import Problem, assert_accurate
from warpmark_bench.errors import ERROR_BOUNDS
from warpmark_bench.workloads.recurrent_seed import ramp

pytestmark = on_both_paths


@pytest.mark.parametrize("length", [64, 128])
def test_seed_workload(length: int) -> None:
    problem = Problem(2, 8, 1, length, 64, 128, "float32", has_grad_state=False)
    inputs = {
        name: ramp(name, shape) if problem.is_given(name) else None for name, shape in problem.input_shapes().items()
    } | {"include_current": False}
    arrays = upload(inputs)
    results = download(forward(arrays, return_state=True) | backward(arrays))
    assert_accurate(results, inputs)

    known = known_values("recurrent")[f"seed{length}"]
    errors = {name: least_error(results[name], **figures) for name, figures in known.items()}
    assert max(errors.values()) < ERROR_BOUNDS["float32"], errors
