"""The backend comparison: one function on warpmark, CuPy, PyTorch and NumPy, timed in runs of several calls."""

from collections.abc import Callable
from functools import partial
from statistics import fmean, median, variance
from typing import TYPE_CHECKING, Any

from warpmark_bench.errors import compare
from warpmark_bench.measure import RIVAL_ERROR_LIMIT
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.profiles import missing_packages
from warpmark_bench.timing import call_times, measuring_stream
from warpmark_bench.workload import Call

if TYPE_CHECKING:
    from warpmark_bench.workloads.array_function import ArrayFunctionCase

SAMPLES = 10
SHAPE = (32, 512, 1024)  # of all but the product
STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "mean_ms": fmean,
    "variance_ms2": variance,
    "median_ms": median,
    "min_ms": min,
    "max_ms": max,
}


def figures(case: "ArrayFunctionCase", warmup: int, repetitions: int) -> dict[str, Any]:
    """`repetitions` can raise the number of samples, and never lowers it."""
    with measuring_stream():
        report = _figures(case, max(warmup, 1), max(repetitions, SAMPLES))
        release_cached_memory()
    return report


def summary(samples_ms: list[float]) -> dict[str, Any]:
    return {"samples_ms": samples_ms} | {name: statistic(samples_ms) for name, statistic in STATISTICS.items()}


def _figures(case: "ArrayFunctionCase", warmup: int, samples: int) -> dict[str, Any]:
    inputs, count = case.inputs(), case.calls_per_sample
    reference, forward = case.reference(inputs), case.calls(inputs)["forward"]
    failure = case.describe_failure(compare(case.untimed_results(inputs) | forward(), reference), inputs, reference)
    report: dict[str, Any] = {"warmup": warmup, "repetitions": samples, "calls_per_sample": count, "failure": failure}
    if failure:
        return report

    installed = ["CuPy", "NumPy"] if missing_packages(["torch"]) else ["CuPy", "PyTorch", "NumPy"]
    with case.back_ends(inputs, reference, installed) as rivals:
        right = {rival.name: rival.calls["forward"] for rival in rivals if rival.error() <= RIVAL_ERROR_LIMIT}
        calls = {"warpmark": forward, **right}
        call_times(calls, 0, warmup)
        seconds = call_times({name: partial(_repeat, call, count) for name, call in calls.items()}, samples, warmup=0)
    return report | {"back_ends": {name: summary([1e3 * run / count for run in seconds[name]]) for name in calls}}


def _repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()
