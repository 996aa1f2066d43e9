"""Fixed work for the GPU and for the host. It tells cards and hosts apart, and sets the roofline."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import cupy
import numpy as np

from warpmark_bench import gpu
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.timing import call_times, device_times, measuring_stream
from warpmark_bench.workload import Cost

COPY_BYTES = 1 << 30
PRODUCT_SIZE = 8192
LAUNCHES = 16
HOST_COPY_THREADS, HOST_COPY_THREAD_BYTES = 8, 8 << 20
SAMPLES = 12


@dataclass(frozen=True)
class Calibration:
    seconds: dict[str, list[float]]  # samples of "copy", "product", "launches" and "host_copy"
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
        calibration.seconds.update(_time_launches() | _time_host_copy())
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


def _time_host_copy() -> dict[str, list[float]]:
    """The host's memory and cores, which set the time of a large transfer."""
    sources, targets = np.ones((2, HOST_COPY_THREADS, HOST_COPY_THREAD_BYTES), np.uint8)
    with ThreadPoolExecutor(HOST_COPY_THREADS) as pool:
        return call_times({"host_copy": lambda: list(pool.map(np.copyto, targets, sources))}, SAMPLES, warmup=2)
