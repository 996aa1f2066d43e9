"""The calibration, as asv series."""

from typing import Any

from warpmark_bench import gpu
from warpmark_bench.calibration import Calibration, calibrate
from warpmark_bench.timing import as_samples


class Card:
    """The state of the card and its host in this run. No commit changes these, so a step here explains one elsewhere.

    `check` looks for them as `calibration.Card`, so import this class in a benchmark file called `calibration.py`.
    """

    version = "1"
    unit = "seconds"

    def setup_cache(self) -> Calibration | bool:
        return gpu.is_present() and calibrate()

    def setup(self, calibration: Calibration | bool) -> None:
        if not calibration:
            raise NotImplementedError("needs a GPU")

    def track_copy(self, calibration: Calibration) -> dict[str, Any]:
        return as_samples(calibration.seconds["copy"])

    def track_product(self, calibration: Calibration) -> dict[str, Any]:
        return as_samples(calibration.seconds["product"])

    def track_launches(self, calibration: Calibration) -> dict[str, Any]:
        return as_samples(calibration.seconds["launches"])

    def track_host_copy(self, calibration: Calibration) -> dict[str, Any]:
        return as_samples(calibration.seconds["host_copy"])

    # Periods rather than frequencies, because to asv every rise is for the worse.
    def track_sm_clock_period(self, calibration: Calibration) -> float:
        return 1e-6 / calibration.clocks.sm_mhz

    def track_memory_clock_period(self, calibration: Calibration) -> float:
        return 1e-6 / calibration.clocks.memory_mhz

    def track_throttling(self, calibration: Calibration) -> int:
        return len(calibration.clocks.throttled_by)

    track_throttling.unit = "reasons"  # type: ignore[attr-defined]
