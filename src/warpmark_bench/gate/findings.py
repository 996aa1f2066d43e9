"""What the gate judges, and what it can find."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from warpmark_bench.recorded import Key, Run


class Kind(Enum):
    DEVICE_TIME = auto()
    HOST_TIME = auto()
    ERROR = auto()
    COUNT = auto()  # must not rise at all
    OTHER = auto()  # must only keep its value coming


class Verdict(Enum):
    REGRESSION = auto()
    DOUBT = auto()
    ACCEPTED = auto()


class Event(Enum):
    ROSE = auto()
    DRIFTED = auto()
    FAILED = auto()
    VANISHED = auto()


@dataclass(frozen=True)
class Series:
    benchmark: str
    key: Key
    unit: str
    case: str | None  # its first parameter, if that is a case

    def __str__(self) -> str:
        return f"{self.benchmark}({', '.join(self.key)})" if self.key else self.benchmark

    @property
    def kind(self) -> Kind:
        method = self.benchmark.rpartition(".")[2]
        if method == "track_device_time":
            return Kind.DEVICE_TIME
        if self.unit == "seconds" or method == "track_call_time":
            return Kind.HOST_TIME
        if method == "track_error":
            return Kind.ERROR
        return Kind.COUNT if method in ("track_spills", "track_scratch_memory", "track_differing_bits") else Kind.OTHER

    @property
    def is_time(self) -> bool:
        return self.kind in (Kind.DEVICE_TIME, Kind.HOST_TIME)

    def value(self, run: Run) -> float | None:
        return run.results[self.benchmark].values.get(self.key) if self.benchmark in run.results else None

    def failed(self, run: Run) -> bool:
        value = run.results[self.benchmark].values.get(self.key, 0) if self.benchmark in run.results else 0
        return value is None or math.isinf(value)


@dataclass(frozen=True)
class Change:
    before: float  # as measured
    after: float
    expected: float  # `before`, on the hardware of `after`
    tolerance: float
    noise: float = 0.0

    @property
    def rise(self) -> float:
        return rise(self.expected, self.after)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    event: Event
    series: Series
    good: str  # it happened after this commit,
    bad: str  # and no later than this one
    change: Change | None = None
    reason: str = ""  # of an acceptance


def rise(before: float, after: float) -> float:
    return after / before - 1 if before else math.inf if after > 0 else 0.0
