"""Paged attention and MLA. All the classes share the one `setup_cache`."""

from warpmark_bench import series
from warpmark_bench.suite import Measurements, names
from warpmark_bench.workloads.paged import CASES, KERNEL_CASES, PLANNING_CASES
from warpmark_bench.workloads.paged_seed_case import IMPLEMENTATIONS, REPETITIONS, SEED_CASES, WARMUP
from warpmark_bench.workloads.read_back import STATISTICS
from warpmark_bench.workloads.softmax_case import PRUNING_PASSES, with_pass

DIFFERENTIABLE = ("query", "key_cache", "value_cache", "query_rope", "latent_cache", "rope_cache")


def setup_cache():
    measured = Measurements(timed=CASES)
    for case in names(SEED_CASES):
        measured.run_seed_workload(case, WARMUP, REPETITIONS)
    return measured


class Passes(series.Passes):
    version = "2"
    params = (names(with_pass("forward", KERNEL_CASES)), ("forward",))


class Training(series.Passes):
    version = "2"
    params = (names(with_pass("forward_backward", CASES)), ("forward_backward",))


class Pruning(series.Passes):
    version = "2"
    params = (names(with_pass("backward_unpruned", CASES)), PRUNING_PASSES)


class PruningBits:
    """Between the gradients of `prune=True` and `prune=False`. It must stay 0."""

    version = "1"
    params = (names(case for case in CASES if case.has_backward),)
    param_names = ("case",)
    unit = "bits"

    def setup(self, measured, case):
        self.count = measured.differing_bits(case)

    def track_differing_bits(self, measured, case):
        return self.count


class Planning(series.CallTimes):
    version = "1"
    params = (names(PLANNING_CASES), ("forward",))


class Accuracy(series.Accuracy):
    version = "1"
    params = (names(KERNEL_CASES + SEED_CASES), ("output", "lse", *(f"grad_{name}" for name in DIFFERENTIABLE)))


class SeedReadBack(series.ReadBack):
    version = "1"
    params = (names(SEED_CASES), IMPLEMENTATIONS, STATISTICS)
