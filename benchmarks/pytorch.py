"""The PyTorch interface, through autograd. It is skipped where PyTorch has no CUDA."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.pytorch import CASES, RESULTS
from warpmark_bench.workloads.recurrent import PASSES


def setup_cache():
    return Measurements(timed=CASES)


class Calls(series.CallTimes):
    version = "1"
    params = (names(CASES), PASSES)


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(CASES), RESULTS)
