"""Dense attention. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.attention import CASES, SEED_CASES
from warpmark_bench.workloads.attention_seed import IMPLEMENTATIONS, REPETITIONS, WARMUP
from warpmark_bench.workloads.read_back import STATISTICS
from warpmark_bench.workloads.softmax_case import with_pass


def setup_cache():
    measured = Measurements(timed=CASES)
    for case in names(SEED_CASES):
        measured.run_seed_workload(case, WARMUP, REPETITIONS)
    return measured


class Passes(series.Passes):
    version = "2"
    params = (names(CASES), ("forward",))


class Training(series.Passes):
    version = "2"
    params = (names(with_pass("forward_backward", CASES)), ("forward_backward",))


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(CASES), ("output", "lse", "grad_query", "grad_key", "grad_value"))


class SeedReadBack(series.ReadBack):
    """No commit changes the naive time. It is here so that the speed-up is a ratio from one run."""

    version = "1"
    params = (names(SEED_CASES), IMPLEMENTATIONS, STATISTICS)
