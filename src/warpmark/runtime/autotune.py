"""Finds the fastest of a problem's plans by timing them, and remembers it in memory and on disk."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from cuda.bindings import driver

from warpmark.runtime import disk_cache
from warpmark.runtime.capture import OutsideCaptures
from warpmark.runtime.compiler import cache_key
from warpmark.runtime.driver import checked
from warpmark.runtime.plan import Plan

_ROUNDS = 5
_BUDGET_SECONDS = 1.0  # after which no further round starts
_LEAST_GAIN = 0.01  # over the planner's own choice

_choices: dict[bytes, int] = {}


class Candidates(NamedTuple):
    """What a planner returns in place of a Plan where several fit, the likeliest to win first.

    All must give the same bits and leave their inputs as they were. Problems with equal kernels and an equal
    `shape_class` share one tuning.
    """

    plans: Sequence[Plan]
    shape_class: tuple[int, ...]


def plans_of(planned: Plan | Candidates) -> Sequence[Plan]:
    return [planned] if isinstance(planned, Plan) else planned.plans


class Tuning:
    def __init__(self, candidates: Candidates, gpu_name: str) -> None:
        gpu = candidates.plans[0].gpu
        kernels = [[cache_key(launch.kernel, gpu) for launch in plan.launches] for plan in candidates.plans]
        self._key = hashlib.sha256(repr((gpu_name, gpu, kernels, candidates.shape_class)).encode()).digest()

    def known_choice(self) -> int | None:
        if os.environ.get("WARPMARK_AUTOTUNE") == "0":
            return 0
        if self._key not in _choices and (stored := disk_cache.read(self._key)):
            _choices[self._key] = int(stored)
        return _choices.get(self._key)

    def choose(self, runs: Sequence[Callable[[], object]], stream: int) -> int:
        """Each run queues one candidate's work on the stream. This waits for them."""
        times = time_runs(runs, stream)
        fastest = times.index(min(times))
        choice = _choices[self._key] = fastest if times[fastest] < times[0] * (1 - _LEAST_GAIN) else 0
        disk_cache.write(self._key, str(choice).encode())
        return choice


def time_runs(runs: Sequence[Callable[[], object]], stream: int) -> list[float]:
    """Each run's median time on the device. They take turns, so that a drifting clock affects all alike."""
    times: list[list[float]] = [[] for _ in runs]
    with OutsideCaptures(), ExitStack() as cleanup:
        start, stop = (checked(driver.cuEventCreate(0)) for _ in range(2))
        cleanup.callback(driver.cuEventDestroy, start)
        cleanup.callback(driver.cuEventDestroy, stop)
        deadline = time.monotonic() + _BUDGET_SECONDS
        for _ in range(_ROUNDS):
            for run, samples in zip(runs, times, strict=True):
                run()  # keeps the device busy while the host queues the timed run
                checked(driver.cuEventRecord(start, stream))
                run()
                checked(driver.cuEventRecord(stop, stream))
                checked(driver.cuEventSynchronize(stop))
                samples.append(checked(driver.cuEventElapsedTime(start, stop)))
            if time.monotonic() > deadline:
                break
    return [statistics.median(samples) for samples in times]
