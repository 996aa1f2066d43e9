"""What the asv classes share. A family is measured once, in its `setup_cache`, and each `track_*` looks its value up.

A series that cannot exist, with no GPU or at a commit that lacks the operation, is skipped. One whose case crashed or
gave a wrong result fails.
"""

import functools
import math
import subprocess
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from warpmark_bench import gpu
from warpmark_bench.errors import error_floor
from warpmark_bench.first_call import first_call_seconds
from warpmark_bench.measure import CaseResult, PassResult, check, measure
from warpmark_bench.selection import is_selected
from warpmark_bench.workload import Call, Workload


class Measurements:
    def __init__(self, timed: Iterable[Workload], checked: Iterable[Workload] = ()) -> None:
        self._results: dict[str, CaseResult] = {}
        self._tracebacks: dict[str, str] = {}
        self._first_calls: dict[tuple[str, str], dict[str, float] | str] = {}  # the times, or why there are none
        self._seed_figures: dict[str, dict[str, Any] | None] = {}
        if gpu.is_present():
            self._record(check, checked)
            self._record(measure, timed)

    def run_first_call(self, case: str, pass_name: str) -> None:
        if case in self._results:
            try:
                self._first_calls[case, pass_name] = first_call_seconds(self._results[case].workload, pass_name)
            except subprocess.CalledProcessError as error:
                self._first_calls[case, pass_name] = error.stderr.decode(errors="replace")

    def run_seed_workload(self, case: str, warmup: int, repetitions: int) -> None:
        if case in self._results:
            try:
                self._seed_figures[case] = self._results[case].workload.seed_figures(warmup, repetitions)
            except Exception:  # the case's other series stand
                self._seed_figures[case] = {"failure": traceback.format_exc()}

    def require(self, case: str, result: str | None = None) -> None:
        """For `setup`: skips or fails the series unless the case was measured and has that result."""
        if case in self._tracebacks:
            raise RuntimeError(f"{case} crashed:\n{self._tracebacks[case]}")
        if case not in self._results:
            raise NotImplementedError(f"{case} needs a GPU, and a commit that has the operation")
        if result and result not in self._results[case].errors:
            raise NotImplementedError(f"{case} has no {result}")

    def right_pass(self, case: str, pass_name: str) -> PassResult:
        self.require(case)
        result = self._results[case].passes.get(pass_name)
        if result is None:
            raise NotImplementedError(f"this commit has no {pass_name} for {case}")
        if result.timing.failure:
            raise RuntimeError(f"{case} {pass_name}: {result.timing.failure}")
        return result

    def warm_call(self, case: str, pass_name: str) -> Call:
        self.right_pass(case, pass_name)
        return _warm_call(self._results[case].workload, pass_name)

    def first_call(self, case: str, pass_name: str) -> dict[str, float]:
        self.right_pass(case, pass_name)
        seconds = self._first_calls[case, pass_name]
        if isinstance(seconds, str):
            raise RuntimeError(f"the first call of {case} crashed:\n{seconds}")
        return seconds

    def seed_figures(self, case: str) -> dict[str, Any]:
        self.require(case)
        figures = self._seed_figures[case]
        if figures is None:
            raise NotImplementedError(f"{case} is no seed case")
        if figures["failure"]:
            raise RuntimeError(f"the seed workload of {case}: {figures['failure']}")
        return figures

    def differing_bits(self, case: str) -> int:
        self.require(case)
        count = self._results[case].differing_bits
        if count is None:
            raise NotImplementedError(f"this commit has nothing to compare for {case}")
        return count

    def error(self, case: str, result: str, metric: str) -> float:
        errors = self._results[case].errors[result]
        if not math.isfinite(errors[metric]):  # asv would take NaN for a skipped series
            raise RuntimeError(f"{case}: {result} is not finite")
        scale = 1.0 if metric in ("relative", "max_rel") else errors["reference_rms"]
        return max(errors[metric], error_floor(self._results[case].workload.dtype) * scale)

    def _record(self, method: Callable[[Workload], CaseResult], workloads: Iterable[Workload]) -> None:
        for workload in workloads:
            try:
                if is_selected(workload.name) and workload.is_implemented():
                    self._results[workload.name] = method(workload)
            except Exception:  # one broken case must not cost the others their results
                self._tracebacks[workload.name] = traceback.format_exc()


def names(workloads: Iterable[Workload]) -> list[str]:
    return [workload.name for workload in workloads]


@functools.cache  # asv runs `setup` again before every timed call
def _warm_call(workload: Workload, pass_name: str) -> Call:
    call = workload.calls(workload.inputs())[pass_name]
    call()
    return call
