"""Dense attention. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.attention import CASES, SEED_CASES
from warpmark_bench.workloads.attention_seed import IMPLEMENTATIONS, REPETITIONS, STATISTICS, WARMUP
from warpmark_bench.workloads.softmax_case import PASSES, RESULTS


def setup_cache():
    measured = Measurements(timed=CASES)
    for case in names(SEED_CASES):
        measured.run_seed_workload(case, WARMUP, REPETITIONS)
    return measured


class Passes(series.Passes):
    version = "1"
    params = (names(CASES), PASSES)


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(CASES), RESULTS)


class SeedReadBack:
    """No commit changes the naive time. It is here so that the speed-up is a ratio from one run."""

    version = "1"
    params = (names(SEED_CASES), IMPLEMENTATIONS, STATISTICS)
    param_names = ("case", "implementation", "statistic")
    unit = "seconds"

    def setup(self, measured, case, implementation, statistic):
        self.figures = measured.seed_figures(case)

    def track_wall_time(self, measured, case, implementation, statistic):
        return self.figures[implementation][f"{statistic}_ms"] / 1e3
