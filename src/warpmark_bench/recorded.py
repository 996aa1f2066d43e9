"""The one reader of `results/`. Unlike asv, which skips a bad file with a warning, it refuses the file by name."""

import ast
import contextlib
import functools
import itertools
import json
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from warpmark_bench.project import ProjectError, load_config, subjects

Key: TypeAlias = tuple[str, ...]  # one value of each parameter, as text without quotes
Axes: TypeAlias = tuple[tuple[str, ...], ...]  # each parameter's values, as asv writes them: strings have quotes

SELECTION_KEY, CARD_KEY = "warpmark_selection", "warpmark_card"  # our additions to asv's format
_QUOTED = re.compile(r"""(['"])(\\.|(?!\1)[^\\])*\1""")
_BENCHMARKS_FILE = "benchmarks.json"
_TIME_COLUMNS = {"track_device_time": "device_us", "track_call_time": "call_us"}


@dataclass(frozen=True)
class Benchmark:
    """An asv benchmark, as the suite last declared it."""

    unit: str
    param_names: tuple[str, ...]
    axes: Axes
    version: str | None


@dataclass(frozen=True)
class Result:
    """What one run found for one benchmark. Only values of one version can be compared."""

    version: str | None
    values: dict[Key, float | None]  # None has failed; what was skipped is absent
    samples: dict[Key, Sequence[float]]  # where the run kept any
    margins: dict[Key, float] = field(default_factory=dict)  # half of the median's 99% confidence interval


@dataclass(frozen=True)
class Run:
    """One commit on one GPU model."""

    machine: str
    gpu: str
    commit: str
    commit_date: int  # milliseconds, like `measured_at`
    measured_at: int
    results: dict[str, Result]  # by benchmark
    selection: tuple[str, ...] = ()  # the patterns that a partial run was limited to
    card: str = ""  # which card of the model, if the run says


@dataclass(frozen=True)
class Recorded:
    benchmarks: dict[str, Benchmark]
    machines: dict[str, list[Run]]  # one run a commit, parents first; commits that the clone lacks lead, by date
    subjects: dict[str, str]  # by commit, for those that the clone has


def load(root: Path, results_dir: Path | None = None) -> Recorded:
    """Reads the checkout's results, or another folder of them. Of two runs of a commit, the later one counts."""
    folder = results_dir or root / load_config(root).results_dir
    paths = [path for path in sorted(folder.rglob("*.json")) if path.name not in (_BENCHMARKS_FILE, "machine.json")]
    for path in folder.rglob("machine.json"):
        with _reading(path, version=1) as data:
            if not isinstance(data["machine"], str):
                raise ValueError("it names no machine")
    runs = {(run.machine, run.commit): run for run in sorted(map(load_run, paths), key=lambda run: run.measured_at)}
    known = {}
    with contextlib.suppress(ProjectError):  # an unpacked archive has results, but no git history
        known = subjects(root, {commit for _, commit in runs})
    position = {commit: index for index, commit in enumerate(known)}
    machines: dict[str, list[Run]] = {}
    for run in sorted(runs.values(), key=lambda run: (run.machine, position.get(run.commit, -1), run.commit_date)):
        machines.setdefault(run.machine, []).append(run)
    return Recorded(_load_benchmarks(folder / _BENCHMARKS_FILE), machines, known)


def load_run(path: Path) -> Run:
    with _reading(path) as data:
        if not re.fullmatch(r"[0-9a-f]{40,64}", data["commit_hash"]):
            raise ValueError("its commit is no hash")
        rows = {name: dict(zip(data["result_columns"], row, strict=False)) for name, row in data["results"].items()}
        return Run(
            machine=str(data["params"]["machine"]),
            gpu=str(data["params"].get("gpu", data["params"]["machine"])),
            commit=data["commit_hash"],
            commit_date=int(data["date"]),
            measured_at=max((int(row.get("started_at") or 0) for row in rows.values()), default=0),
            results={name: _result(row) for name, row in rows.items()},
            selection=tuple(map(str, data.get(SELECTION_KEY, ()))),
            card=str(data.get(CARD_KEY, "")),
        )


@functools.cache  # all runs share the keys
def keys(axes: Axes) -> list[Key]:
    """In asv's order."""
    labels = [[ast.literal_eval(text) if _QUOTED.fullmatch(text) else text for text in axis] for axis in axes]
    return list(itertools.product(*labels))


def newest_times(root: Path) -> list[dict[str, Any]]:
    """For each GPU model, the rows of the newest commit that has any time. Older ones never fill its gaps."""
    newest = []
    for runs in load(root).machines.values():
        timed = (rows for rows in map(_time_rows, reversed(runs)) if any(row["device_us"] for row in rows))
        newest += next(timed, [])
    return newest


@contextlib.contextmanager
def _reading(path: Path, version: int = 2) -> Iterator[Any]:
    try:
        data = json.loads(path.read_bytes())
        if data.pop("version") != version:
            raise ValueError(f"its format is not version {version}")
        yield data
    except (OSError, ValueError, TypeError, AttributeError, LookupError, SyntaxError, OverflowError) as error:
        raise ProjectError(f"{path} is truncated or is not an asv result; restore or remove it ({error})") from error


def _load_benchmarks(path: Path) -> dict[str, Benchmark]:
    if not path.exists():
        return {}
    with _reading(path) as data:
        return {
            name: Benchmark(str(entry["unit"]), tuple(entry["param_names"]), _axes(entry), entry.get("version"))
            for name, entry in data.items()
        }


def _axes(entry: dict[str, Any]) -> Axes:
    return tuple(map(tuple, entry.get("params") or ()))


def _result(row: dict[str, Any]) -> Result:
    points = keys(_axes(row))

    def column(name: str) -> dict[Key, Any]:
        return dict(zip(points, row[name], strict=True)) if row.get(name) else {}

    values, lows = column("result") or dict.fromkeys(points), column("stats_ci_99_a")
    widths = {key: high - lows[key] for key, high in column("stats_ci_99_b").items() if high is not None}
    return Result(
        row.get("version"),
        {key: value for key, value in values.items() if value is None or not math.isnan(value)},
        {key: array("d", seconds) for key, seconds in column("samples").items() if seconds},
        {key: width / 2 for key, width in widths.items() if math.isfinite(width)},
    )


def _time_rows(run: Run) -> list[dict[str, Any]]:
    times: dict[tuple[str, str, str], dict[str, float | None]] = {}
    for name, result in run.results.items():
        family, _, method = name.partition(".")
        if column := _TIME_COLUMNS.get(method.rpartition(".")[2]):
            for key, seconds in result.values.items():
                point = (family, ", ".join(key[:-1]), "".join(key[-1:]))
                row = times.setdefault(point, dict.fromkeys(_TIME_COLUMNS.values()))
                row[column] = None if seconds is None else round(seconds * 1e6, 3)
    return [
        {"family": family, "case": case, "pass": pass_name, **row, "gpu": run.gpu, "commit": run.commit}
        for (family, case, pass_name), row in times.items()
    ]
