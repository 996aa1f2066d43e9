"""How far a time may move with no change in the code. All figures are shares of the time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from warpmark_bench.recorded import Run
from warpmark_bench.selection import CALIBRATION

# Between two processes on one host, however tight the samples of each.
DEVICE_NOISE = 0.01
DEVICE_NOISE_SECONDS = 0.6e-6
HOST_NOISE = 0.25

# A kernel that streams from memory can differ by 4% between two cards whose calibrations agree within 1%.
OTHER_CARD_DOUBT = 0.05
SAME_CARD_DIFFERENCE = 0.005  # the most by which one card's calibration moves
UNCALIBRATED_CARD_DOUBT = 0.1
UNCALIBRATED_HOST_DOUBT = 0.5
# Past this, one of the cards was shared or held back, and its kernels need not have slowed alike.
LARGEST_CARD_DIFFERENCE = 0.15

_PROBES = "copy", "product", "launches", "host_copy"

RUNS_FOR_SCATTER = range(8, 41)
_FOUR_SIGMAS_IN_MEDIAN_DEVIATIONS = 6


@dataclass(frozen=True)
class Hardware:
    """How much longer the same work takes in one run than in an earlier one, and how doubtful that is."""

    card: float
    card_doubt: float
    host: float
    host_doubt: float
    is_comparable: bool = True
    is_same_card: bool = False

    @classmethod
    def between(cls, old: Run, new: Run) -> "Hardware":
        copy, product, launches, host_copy = (_ratio(old, new, probe) for probe in _PROBES)
        host = 1.0, UNCALIBRATED_HOST_DOUBT
        if launches:  # a call may follow the launches, the host's copy or neither
            host = launches, max(launches, 1 / launches, (host_copy or 1) / launches) - 1
        if not (copy and product):
            return cls(1.0, UNCALIBRATED_CARD_DOUBT, *host)
        # A kernel may follow the copy, the product or, if latency binds it, neither.
        card = math.sqrt(copy * product)
        difference = max(copy, 1 / copy, product, 1 / product) - 1
        is_same_card = old.card == new.card and difference <= SAME_CARD_DIFFERENCE
        doubt = max(max(copy, product, 1) / card - 1, 0.0 if is_same_card else OTHER_CARD_DOUBT)
        return cls(card, doubt, *host, difference <= LARGEST_CARD_DIFFERENCE, is_same_card)

    def factor(self, host_share: float) -> float:
        return (1 - host_share) * self.card + host_share * self.host

    def doubt(self, host_share: float) -> float:
        return (1 - host_share) * self.card_doubt + host_share * self.host_doubt


def usual_noise(seconds: float, host_share: float) -> float:
    return DEVICE_NOISE + DEVICE_NOISE_SECONDS / seconds + HOST_NOISE * host_share


def scatter(levels: Sequence[float]) -> float:
    """The noise that a series' own recent steps show. Medians keep real changes and steady creep out of it."""
    if len(levels) < RUNS_FOR_SCATTER[0]:
        return 0.0
    steps = [new / old - 1 for old, new in pairwise(levels[-RUNS_FOR_SCATTER[-1] :])]
    typical = median(steps)
    return _FOUR_SIGMAS_IN_MEDIAN_DEVIATIONS * median(abs(step - typical) for step in steps)


def _ratio(old: Run, new: Run, probe: str) -> float | None:
    before, after = (run.results.get(f"{CALIBRATION}track_{probe}") for run in (old, new))
    if not (before and after and before.version == after.version):
        return None
    first, second = before.values.get(()), after.values.get(())
    return second / first if first and second else None
