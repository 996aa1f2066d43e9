"""What all schedules' estimates of their time share. Times are microseconds, fitted on an H100."""

from warpmark.runtime.device import Gpu

BLOCK_START_US = 2.0  # from a block's start to its first product, and from its last to its end
STATE_NUMBERS_PER_US = 7200  # that a block reads or writes
_LAUNCH_US = 1.1
_BYTES_PER_US = 21_000  # of each multiprocessor
_PRODUCTS_PER_US = 3.6e6  # multiply-adds of one multiprocessor
_PRODUCTS = {"bfloat16": 1, "float16": 1, "float32": 6}


def products_us(dtype: str, count: float) -> float:
    return _PRODUCTS[dtype] * count / _PRODUCTS_PER_US


def launch_us(gpu: Gpu, busy_us: float, nbytes: float) -> float:
    """`busy_us` is the busiest multiprocessor's time. It and the memory's time hide each other, but not wholly."""
    memory_us = nbytes / (_BYTES_PER_US * gpu.multiprocessors)
    return _LAUNCH_US + float((busy_us**4 + memory_us**4) ** 0.25)


def summing_us(gpu: Gpu, total_bytes: int, parts: int) -> float:
    """For `finish`, which a single part does not need."""
    return launch_us(gpu, 1 + parts / 8 * 0.6, (parts + 1) * total_bytes) if parts > 1 else 0
