"""The flash seed workload: wall times with the output read back to the host, beside the naive formula's."""

from typing import Any

import cupy
import numpy as np

from warpmark_bench.arrays import Array, Arrays, array_module
from warpmark_bench.errors import relative_error
from warpmark_bench.workload import Rival, Workload
from warpmark_bench.workloads import read_back

WARMUP, REPETITIONS = 5, 10
IMPLEMENTATIONS = ("warpmark", "naive")


def naive(inputs: Arrays) -> Array:
    """Matmul, softmax, matmul, with no mask. A head at a time, since CuPy's batched product widens float16."""
    query, key, value = inputs["query"], inputs["key"], inputs["value"]
    xp = array_module(query)
    output = xp.empty_like(query)
    for head in np.ndindex(query.shape[:2]):
        scores = (query[head] * query.shape[3] ** -0.5).dot(key[head].T)
        weights = xp.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, dtype=np.float32, keepdims=True).astype(query.dtype)
        output[head] = weights.dot(value[head])
    return output


def baseline(inputs: Arrays, reference: Arrays) -> Rival:
    return Rival(
        "naive",
        calls={"forward": lambda: naive(inputs)},
        error=lambda: relative_error(naive(inputs), reference["output"]),
        is_baseline=True,
    )


def figures(case: Workload, warmup: int, repetitions: int) -> dict[str, Any]:
    """The two counts can raise the protocol's own, and never lower them."""
    inputs = case.inputs()
    forward = case.calls(inputs)["forward"]
    calls = {"warpmark": lambda: cupy.asnumpy(forward()["output"]), "naive": lambda: cupy.asnumpy(naive(inputs))}
    return read_back.figures(case, inputs, calls, max(warmup, WARMUP), max(repetitions, REPETITIONS))
