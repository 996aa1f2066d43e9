"""Copies between host and device. They have no error series: a copy that is not exact fails its time."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.transfer import CASES


def setup_cache():
    return Measurements(timed=CASES)


class Calls(series.CallTimes):
    version = "1"
    params = (names(CASES), ("forward",))
