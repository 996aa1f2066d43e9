"""The elementwise operations. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.elementwise import CASES


def setup_cache():
    return Measurements(timed=CASES)


class Passes(series.Passes):
    version = "1"
    params = (names(CASES), ("forward",))


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(CASES), ("result",))
