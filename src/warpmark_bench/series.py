"""The asv series that the families share. A family's subclass sets `version` and `params`.

Reach these as `series.NAME`: asv would take a class that a benchmark file imports by name for a benchmark.
"""

from typing import Any

from warpmark_bench.suite import Measurements
from warpmark_bench.timing import as_samples


class CallTimes:
    param_names = ("case", "pass")
    unit = "seconds"

    def setup(self, measured: Measurements, case: str, pass_name: str) -> None:
        self.result = measured.right_pass(case, pass_name)

    def track_call_time(self, measured: Measurements, case: str, pass_name: str) -> dict[str, Any]:
        return as_samples(self.result.timing.call)


class Passes(CallTimes):
    def track_device_time(self, measured: Measurements, case: str, pass_name: str) -> dict[str, Any]:
        return as_samples(self.result.timing.device)

    def track_scratch_memory(self, measured: Measurements, case: str, pass_name: str) -> int | None:
        return self.result.scratch_bytes

    track_scratch_memory.unit = "bytes"  # type: ignore[attr-defined]


class Accuracy:
    param_names = ("case", "result")
    unit = "relative L2 error"

    def setup(self, measured: Measurements, case: str, result: str) -> None:
        measured.require(case, result)

    def track_error(self, measured: Measurements, case: str, result: str) -> float:
        return measured.error(case, result, "relative")


class ReadBack:
    param_names = ("case", "implementation", "statistic")
    unit = "seconds"

    def setup(self, measured: Measurements, case: str, implementation: str, statistic: str) -> None:
        self.figures = measured.seed_figures(case)

    def track_wall_time(self, measured: Measurements, case: str, implementation: str, statistic: str) -> float:
        return float(self.figures[implementation][f"{statistic}_ms"]) / 1e3
