"""Recurrent attention. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.errors import ELEMENTWISE_METRICS
from warpmark_bench.first_call import CACHE_STATES
from warpmark_bench.suite import Measurements, names
from warpmark_bench.timing import synchronize
from warpmark_bench.workloads.recurrent import CASES, PASSES, RAMP_CASES, RESULTS, SEED_CASES


def setup_cache():
    measured = Measurements(timed=CASES, checked=RAMP_CASES)
    measured.run_first_call("seed64", "forward_backward")
    return measured


class Passes(series.Passes):
    version = "2"
    params = (names(CASES), PASSES)


class SeedCalls:
    """Only the seed cases, since each point here starts CUDA in a process of its own."""

    version = "1"
    params = (names(SEED_CASES), PASSES)
    param_names = ("case", "pass")
    rounds, repeat, number, warmup_time = 1, 50, 1, 0.05

    def setup(self, measured, case, pass_name):
        self.call = measured.warm_call(case, pass_name)
        synchronize()

    def time_call(self, measured, case, pass_name):
        self.call()
        synchronize()


class FirstCall:
    """seed64, forward and backward, in a new process."""

    version = "1"
    params = (CACHE_STATES,)
    param_names = ("kernel cache",)
    unit = "seconds"

    def setup(self, measured, cache_state):
        self.seconds = measured.first_call("seed64", "forward_backward")

    def track_first_call(self, measured, cache_state):
        return self.seconds[cache_state]


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(CASES + RAMP_CASES), RESULTS)


class SeedAccuracy:
    version = "1"
    params = (names(SEED_CASES + RAMP_CASES), RESULTS, ELEMENTWISE_METRICS)
    param_names = ("case", "result", "metric")
    unit = "error"

    def setup(self, measured, case, result, metric):
        measured.require(case, result)

    def track_error(self, measured, case, result, metric):
        return measured.error(case, result, metric)
