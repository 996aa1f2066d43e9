"""The peers' times, which asv's runs lack: reports of `warpmark bench`, and TOML tables of times taken alone."""

import math
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from warpmark_bench.project import ProjectError
from warpmark_bench.report import Json
from warpmark_bench.saved_report import read_report

METRICS = ("device", "call")


class Point(NamedTuple):
    gpu: str
    family: str
    case: str
    pass_name: str
    metric: str


@dataclass(frozen=True)
class Source:
    file: str
    method: str
    timestamp: str = ""
    commit: str | None = None  # whose kernels ran beside the peers, if that is certain


@dataclass(frozen=True)
class PeerTime:
    peer: str
    microseconds: float
    source: Source
    ours_beside_it: float | None = None


@dataclass(frozen=True)
class Speedup:
    time: PeerTime
    our_microseconds: float
    is_from_one_run: bool

    @property
    def ratio(self) -> float:
        return self.time.microseconds / self.our_microseconds


def load(folder: Path) -> dict[Point, list[PeerTime]]:
    if not folder.is_dir():
        raise ProjectError(f"the configuration's peers_dir, {folder}, is not a folder")
    times = defaultdict(list)
    readers = {".json": _report_times, ".toml": _table_times}
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in readers):
        try:
            for point, time in readers[path.suffix.lower()](path, path.relative_to(folder.parent).as_posix()):
                times[point].append(time)
        except (OSError, ValueError, TypeError, AttributeError, LookupError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ProjectError(f"cannot read the peers' times in {path}: {cause}") from error
    return times


def speedups(times: list[PeerTime], commit: str, our_microseconds: float) -> list[Speedup]:
    """Over each peer, the fastest first.

    A report's own ratio holds only for its commit. For any other it would hide what has changed since.
    """
    found = {}
    for time in sorted(times, key=lambda time: (time.source.commit == commit, time.source.timestamp)):
        beside = time.ours_beside_it if time.source.commit == commit else None
        found[time.peer] = Speedup(time, beside or our_microseconds, is_from_one_run=bool(beside))
    return sorted(found.values(), key=lambda speedup: speedup.ratio)


def _report_times(path: Path, name: str) -> Iterator[tuple[Point, PeerTime]]:
    report = read_report(path)
    if not report["cases"]:
        raise ValueError("it times nothing")
    commit = None if report["git_dirty"] else report["git_hash"]
    card, rates = report["gpu"], report["calibration"]
    method = (
        f"warpmark bench on {report['timestamp'][:10]}, at {f'commit {commit[:8]}' if commit else 'no known commit'}. "
        f"That card, with driver {card['driver']}, copied {rates['copy_gb_per_second']:,.0f} GB/s "
        f"and multiplied {rates['product_tflops']:,.0f} TFLOP/s."
    )
    source = Source(name, method, report["timestamp"], commit)
    for case in report["cases"]:
        for pass_name, ours in case["passes"].items():
            for peer, theirs in ours["rivals"].items():
                for metric, microseconds in _times(theirs).items():
                    point = Point(card["name"], case["family"], case["case"], pass_name, metric)
                    yield point, PeerTime(peer, microseconds, source, _times(ours).get(metric))


def _table_times(path: Path, name: str) -> Iterator[tuple[Point, PeerTime]]:
    table = tomllib.loads(path.read_text("utf-8-sig"))
    source = Source(name, table["method"].strip())
    for family, cases in table["times"].items():
        for case, passes in cases.items():
            for pass_name, entry in passes.items():
                if not isinstance(entry, dict) or not (times := _times(entry)):
                    raise ValueError(f"{family}.{case}.{pass_name} is not like {{ peer = 'NAME', device_us = 12.5 }}")
                for metric, microseconds in times.items():
                    point = Point(table["gpu"].strip(), family, case, pass_name, metric)
                    yield point, PeerTime(entry["peer"].strip(), microseconds, source)


def _times(entry: Json) -> dict[str, float]:
    times = {metric: entry[f"{metric}_us"] for metric in METRICS if entry.get(f"{metric}_us") is not None}
    for value in times.values():
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"a time must be a number above 0, not {value!r}")
    return times
