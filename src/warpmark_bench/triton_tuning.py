"""Steers Triton's autotuner, which would compile and time FLA's 160 candidates for a problem one after another.

Import this only where Triton is installed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

from warpmark_bench.timing import wall_time

_STEADY_SECONDS = 1e-3  # a kernel this long needs no more samples
_WARMUP_MS, _SAMPLING_MS = 0.5, 2


def compiling_only() -> AbstractContextManager[object]:
    """Tuned kernels compile every candidate, and run none: tuning beside other work would keep a poor choice."""

    def compile_candidates(tuner: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        tuner.warmup(*arguments, **options)

    return patch.object(Autotuner, "run", compile_candidates)


@contextmanager
def tuning_afresh() -> Iterator[None]:
    """Kernels forget what they chose before, which FLA would reuse for any length and batch. Nothing goes to disk."""
    run, reset = Autotuner.run, set()

    def reset_and_run(tuner: Any, *arguments: Any, **options: Any) -> Any:
        if tuner not in reset:
            reset.add(tuner)
            tuner.cache, tuner.cache_results = {}, False
        return run(tuner, *arguments, **options)

    with (
        patch.object(Autotuner, "run", reset_and_run),
        patch.object(driver.active, "get_benchmarker", lambda: _time_briefly),
    ):
        yield


def _time_briefly(call: Callable[[], None], quantiles: Sequence[float]) -> Any:
    """In milliseconds, as Triton's own timer, which takes 125 of them for each candidate."""
    call()
    if (seconds := wall_time(call)) > _STEADY_SECONDS:
        return [1e3 * seconds] * len(quantiles)
    return do_bench(call, _WARMUP_MS, _SAMPLING_MS, quantiles=quantiles)
