"""A fixed copy, cuBLAS product and run of launches. They tell cards and hosts apart, and set the roofline."""

from dataclasses import dataclass
from statistics import median

import cupy

from warpmark_bench import gpu
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.timing import call_times, device_times, measuring_stream
from warpmark_bench.workload import Cost

COPY_BYTES = 1 << 30
PRODUCT_SIZE = 8192
LAUNCHES = 16
SAMPLES = 12


@dataclass(frozen=True)
class Calibration:
    seconds: dict[str, list[float]]  # samples of "copy", "product" and "launches"
    clocks: gpu.Clocks

    @property
    def bytes_per_second(self) -> float:
        """Read plus written."""
        return 2 * COPY_BYTES / median(self.seconds["copy"])

    @property
    def flops_per_second(self) -> float:
        return 2 * PRODUCT_SIZE**3 / median(self.seconds["product"])

    def roofline_seconds(self, cost: Cost) -> float:
        return max(cost.bytes_moved / self.bytes_per_second, cost.tensor_flops / self.flops_per_second)


def calibrate() -> Calibration:
    with measuring_stream():
        calibration = _time_copy_and_product()
        calibration.seconds.update(_time_launches())
        release_cached_memory()
    return calibration


def _time_copy_and_product() -> Calibration:
    # Random values, because a GPU draws less power on zeros and so runs faster.
    random = cupy.random.RandomState(0)
    source = random.standard_normal(COPY_BYTES // 4, dtype=cupy.float32)
    target = cupy.empty_like(source)
    a, b = (random.standard_normal((PRODUCT_SIZE,) * 2, dtype=cupy.float32).astype(cupy.float16) for _ in range(2))
    # Each is one launch, which the flush hides, so neither needs a graph.
    work = {"copy": lambda: cupy.copyto(target, source), "product": lambda: a.dot(b)}
    return Calibration(device_times(work, SAMPLES, warmup=2), gpu.clocks())


def _time_launches() -> dict[str, list[float]]:
    """The host's pace: the GPU finishes each of these before Python has queued the next."""
    one = cupy.ones(1, cupy.float32)
    return call_times({"launches": lambda: [one + one for _ in range(LAUNCHES)]}, 3 * SAMPLES, warmup=SAMPLES)
