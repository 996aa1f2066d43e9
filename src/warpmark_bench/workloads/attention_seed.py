"""The flash seed workload: wall times with the output read back to the host, beside the naive formula's."""

from statistics import fmean, median
from typing import Any

import cupy
import numpy as np

from warpmark_bench.arrays import Array, Arrays, array_module
from warpmark_bench.errors import compare, relative_error
from warpmark_bench.timing import call_times
from warpmark_bench.workload import Rival, Workload

WARMUP, REPETITIONS = 5, 10
IMPLEMENTATIONS = ("warpmark", "naive")
STATISTICS = ("best", "median", "mean")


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
    warmup, repetitions = max(warmup, WARMUP), max(repetitions, REPETITIONS)
    inputs = case.inputs()
    forward, exact = case.calls(inputs)["forward"], case.reference(inputs)
    failure = case.describe_failure(compare(forward(), exact), inputs, exact)
    report: dict[str, Any] = {"warmup": warmup, "repetitions": repetitions, "failure": failure}
    if failure:
        return report

    calls = {"warpmark": lambda: cupy.asnumpy(forward()["output"]), "naive": lambda: cupy.asnumpy(naive(inputs))}
    for name, seconds in call_times(calls, repetitions, warmup).items():
        summary = zip(STATISTICS, (min(seconds), median(seconds), fmean(seconds)), strict=True)
        report[name] = {f"{statistic}_ms": 1e3 * value for statistic, value in summary}
    return report | {"speedup": report["naive"]["best_ms"] / report["warpmark"]["best_ms"]}
