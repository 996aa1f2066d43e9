"""The timing of the seed workloads that copy their results to the host."""

from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

from warpmark_bench.arrays import Arrays
from warpmark_bench.errors import compare
from warpmark_bench.timing import call_times
from warpmark_bench.workload import Call, Workload

STATISTICS = ("best", "median", "mean")


def figures(case: Workload, inputs: Arrays, calls: Mapping[str, Call], warmup: int, repetitions: int) -> dict[str, Any]:
    """The wall times of two calls and the first one's speed-up, if every pass of the case is right."""
    exact = case.reference(inputs)
    failures = (case.describe_failure(compare(call(), exact), inputs, exact) for call in case.calls(inputs).values())
    report: dict[str, Any] = {
        "warmup": warmup,
        "repetitions": repetitions,
        "failure": next(filter(None, failures), None),
    }
    if report["failure"]:
        return report

    for name, seconds in call_times(calls, repetitions, warmup).items():
        summary = zip(STATISTICS, (min(seconds), median(seconds), fmean(seconds)), strict=True)
        report[name] = {f"{statistic}_ms": 1e3 * value for statistic, value in summary}
    first, second = (report[name]["best_ms"] for name in calls)
    return report | {"speedup": second / first}
