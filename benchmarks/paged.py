"""Paged attention and MLA. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.paged import CASES, KERNEL_CASES, PLANNING_CASES
from warpmark_bench.workloads.softmax_case import PASSES, RESULTS


def setup_cache():
    return Measurements(timed=CASES)


class Passes(series.Passes):
    version = "1"
    params = (names(KERNEL_CASES), PASSES)


class Planning(series.CallTimes):
    version = "1"
    params = (names(PLANNING_CASES), ("forward",))


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(KERNEL_CASES), RESULTS)
