"""The state of the card during this run. No commit changes these, so a step here explains a step elsewhere."""

from warpmark_bench import gpu
from warpmark_bench.calibration import calibrate
from warpmark_bench.suite import as_samples


def setup_cache():
    return gpu.is_present() and calibrate()


class Card:
    version = "1"
    unit = "seconds"

    def setup(self, calibration):
        if not calibration:
            raise NotImplementedError("needs a GPU")

    def track_copy(self, calibration):
        return as_samples(calibration.seconds["copy"])

    def track_product(self, calibration):
        return as_samples(calibration.seconds["product"])

    # Periods rather than frequencies, because to asv every rise is for the worse.
    def track_sm_clock_period(self, calibration):
        return 1e-6 / calibration.clocks.sm_mhz

    def track_memory_clock_period(self, calibration):
        return 1e-6 / calibration.clocks.memory_mhz

    def track_throttling(self, calibration):
        return len(calibration.clocks.throttled_by)

    track_throttling.unit = "reasons"
