"""Judges the series of one run against the runs before it, on one GPU model. It knows nothing of git."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from warpmark_bench.gate.findings import Change, Event, Finding, Kind, Series, Verdict, rise
from warpmark_bench.gate.noise import Hardware, scatter, usual_noise
from warpmark_bench.gate.settings import REMOVED, Acceptance
from warpmark_bench.recorded import Benchmark, Key, Run
from warpmark_bench.selection import CALIBRATION

TIME_TOLERANCE = 0.03
DOUBLING = 1.0  # as a rise


@dataclass(frozen=True, eq=False)
class _Point:
    run: Run
    value: float
    expected: float  # on the head's hardware
    allowed: float  # and with the rises that were accepted since


class Comparison:
    """`runs` are in git order and end with the head. `accepted` has, for each commit, the entries added since."""

    def __init__(
        self,
        runs: Sequence[Run],
        base: int,
        benchmarks: Mapping[str, Benchmark],
        accepted: Mapping[str, Sequence[Acceptance]],
    ) -> None:
        self.base, self.head = runs[base], runs[-1]
        self._runs, self._base_index, self._benchmarks, self._accepted = runs, base, benchmarks, accepted
        self._entries = {entry for entries in accepted.values() for entry in entries}
        self._hardware = {id(run): Hardware.between(run, self.head) for run in runs}
        self.hardware = self._hardware[id(self.base)]
        self.compared: list[Series] = []
        self.changes: dict[Series, Change] = {}
        self.redefined: list[Series] = []  # their version changed
        self.findings = [finding for series in self.series() if (finding := self._judge(series))]

    def series(self) -> Iterator[Series]:
        """All that any run has, unless the head was limited to some."""
        runs = self._runs
        if self.head.selection:
            runs = [run for run in (self.base, self.head) if run.selection == self.head.selection]
        points: dict[str, dict[Key, float | None]] = {}
        for run in runs:
            for name, result in run.results.items():
                points.setdefault(name, {}).update(result.values)
        for name, keys in points.items():
            declared = self._benchmarks.get(name) or Benchmark("", (), (), None)
            has_cases = declared.param_names[:1] == ("case",)
            if not name.startswith(CALIBRATION):
                yield from (Series(name, key, declared.unit, key[0] if key and has_cases else None) for key in keys)

    def _judge(self, series: Series) -> Finding | None:
        if series.failed(self.head):
            return self._lost(series, Event.FAILED)
        if series.value(self.head) is None:
            return self._lost(series, Event.VANISHED)
        if series.value(self.base) is not None and not self._has_heads_version(series, self.base):
            self.redefined.append(series)
            return None
        if series.kind is Kind.OTHER or (series.is_time and not self.hardware.is_comparable):
            return None
        host_share = self._host_share(series)
        earlier = self._points(series, self._runs[: self._base_index + 1], host_share)
        if not earlier:
            return None
        self.compared.append(series)
        later = self._points(series, self._runs[self._base_index + 1 :], host_share)
        return self._judge_level(series, earlier, later, host_share) if later else None

    def _judge_level(
        self, series: Series, earlier: list[_Point], later: list[_Point], host_share: float
    ) -> Finding | None:
        spread = scatter([point.expected for point in earlier]) if series.is_time else 0.0
        base, head = earlier[-1], later[-1]
        step = self.changes[series] = self._change(series, base, head, host_share, spread)
        finding = None
        if step.rise > step.tolerance:
            verdict = Verdict.REGRESSION if step.rise > step.noise else Verdict.DOUBT
            if base.allowed > base.expected and rise(base.allowed, head.value) <= min(step.noise, step.tolerance):
                verdict = Verdict.ACCEPTED
            reason = "; ".join(entry.reason for entry in self._acceptances(series, base.run))
            finding = Finding(verdict, Event.ROSE, series, *_steepest([base, *later], "expected"), step, reason)
            if verdict is Verdict.REGRESSION:
                return finding

        # This card's own runs can show a drift that the doubt between cards would hide.
        own = [point for point in earlier if self._hardware[id(point.run)].is_same_card]
        for best in map(_best_sustained, filter(None, (own, earlier))):
            drift = self._change(series, best, head, host_share, spread)
            if rise(best.allowed, head.value) > max(drift.tolerance, drift.noise):
                since = [*earlier[earlier.index(best) :], *later]
                return Finding(
                    Verdict.REGRESSION, Event.DRIFTED, series, *_whole_or_steepest(since, drift.tolerance), drift
                )
        return finding

    def _lost(self, series: Series, event: Event) -> Finding | None:
        good = [at for at, run in enumerate(self._runs) if series.value(run) is not None and not series.failed(run)]
        if not good and event is Event.VANISHED:
            return None
        last = good[-1] if good else self._base_index
        bad = next((run for run in self._runs[last + 1 :] if series.failed(run) or not run.selection), self.head)
        finding = Finding(Verdict.REGRESSION, event, series, self._runs[last].commit, bad.commit)
        reasons = [entry.reason for entry in self._acceptances(series, self._runs[last]) if entry.size == REMOVED]
        if event is Event.FAILED or not reasons:
            return finding
        return replace(finding, verdict=Verdict.ACCEPTED, reason=reasons[0]) if last >= self._base_index else None

    def _points(self, series: Series, runs: Sequence[Run], host_share: float) -> list[_Point]:
        points, is_time = [], series.is_time
        entries = {entry for entry in self._entries if entry.names(str(series))}
        for run in runs:
            value, hardware = series.value(run), self._hardware[id(run)]
            if value is None or math.isinf(value) or not self._has_heads_version(series, run):
                continue
            if is_time and not (hardware.is_comparable and value > 0):
                continue
            allowed = expected = value * hardware.factor(host_share) if is_time else value
            for entry in self._accepted.get(run.commit, ()) if entries else ():
                allowed = entry.raised(allowed, series.unit) if entry in entries else allowed
            points.append(_Point(run, value, expected, allowed))
        return points

    def _change(self, series: Series, old: _Point, new: _Point, host_share: float, spread: float) -> Change:
        if not series.is_time:
            return Change(old.value, new.value, old.expected, DOUBLING if series.kind is Kind.ERROR else 0.0)
        margins = [point.run.results[series.benchmark].margins.get(series.key) for point in (old, new)]
        if None in margins and host_share == 1:  # one sample of a host's time says little
            return Change(old.value, new.value, old.expected, DOUBLING, math.inf)
        usual = usual_noise(old.value, host_share)
        sampling = ((margin or 0.0) / old.value for margin in margins)
        noise = max(spread, math.hypot(usual, self._hardware[id(old.run)].doubt(host_share), *sampling))
        return Change(old.value, new.value, old.expected, max(TIME_TOLERANCE, usual), noise)

    def _host_share(self, series: Series) -> float:
        """The part of a time that the GPU's work does not explain."""
        if series.kind is not Kind.HOST_TIME:
            return 0.0
        on_device = replace(series, benchmark=series.benchmark.replace("track_call_time", "track_device_time"))
        device, call = on_device.value(self.base), series.value(self.base)
        return max(0.0, 1 - device / call) if on_device != series and device and call else 1.0

    def _has_heads_version(self, series: Series, run: Run) -> bool:
        return run.results[series.benchmark].version == self.head.results[series.benchmark].version

    def _acceptances(self, series: Series, since: Run) -> list[Acceptance]:
        return [entry for entry in self._accepted.get(since.commit, ()) if entry.names(str(series))]


def _best_sustained(points: Sequence[_Point]) -> _Point:
    """The lowest level that two runs in a row have met, or that the series began with. The latest, in a tie."""
    held = [points[0], *(new if new.allowed >= old.allowed else old for old, new in pairwise(points))]
    return min(reversed(held), key=lambda point: point.allowed)


def _steepest(points: Sequence[_Point], level: str) -> tuple[str, str]:
    old, new = max(pairwise(points), key=lambda pair: getattr(pair[1], level) - getattr(pair[0], level))
    return old.run.commit, new.run.commit


def _whole_or_steepest(points: Sequence[_Point], tolerance: float) -> tuple[str, str]:
    """Drift belongs to one step if the others together are within the tolerance."""
    first, last = points[0], points[-1]
    steepest = max(new.allowed - old.allowed for old, new in pairwise(points))
    if last.allowed - first.allowed - steepest <= tolerance * first.allowed < steepest:
        return _steepest(points, "allowed")
    return first.run.commit, last.run.commit
