"""The seed workloads against figures that were computed independently of this project's reference."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.gpu.calls import backward, forward, on_both_paths
from tests.gpu.transfers import download, upload
from tests.recurrent_cases import Problem, assert_accurate
from warpmark_bench.errors import ERROR_BOUNDS
from warpmark_bench.workloads.recurrent_seed import ramp

pytestmark = on_both_paths

KNOWN_VALUES = Path(__file__).parents[1] / "bench" / "recurrent_known_values.json"


def least_error(array: np.ndarray, norm: float, probe: float) -> float:
    """A lower bound on the relative error against any array with this norm and this Σ x[i]·cos(i)."""
    values, cosines = array.astype(np.float64).ravel(), np.cos(np.arange(array.size))
    return max(abs(np.linalg.norm(values) - norm), abs(values @ cosines - probe) / np.linalg.norm(cosines)) / norm


@pytest.mark.parametrize("length", [64, 128])
def test_seed_workload(length: int) -> None:
    problem = Problem(2, 8, 1, length, 64, 128, "float32", has_grad_state=False)
    inputs = {
        name: ramp(name, shape) if problem.is_given(name) else None for name, shape in problem.input_shapes().items()
    } | {"include_current": False}
    arrays = upload(inputs)
    results = download(forward(arrays, return_state=True) | backward(arrays))
    assert_accurate(results, inputs)

    known = json.loads(KNOWN_VALUES.read_text())[f"seed{length}"]
    errors = {name: least_error(results[name], **figures) for name, figures in known.items()}
    assert max(errors.values()) < ERROR_BOUNDS["float32"], errors
