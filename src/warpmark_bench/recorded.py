"""Reads asv's configuration and results. Unlike asv, which skips a bad file with a warning, this refuses it by name."""

import ast
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv.config import Config
from asv.results import Results
from asv.util import UserError

from warpmark_bench.project import CONFIG_NAME, ProjectError

_INDEX_FILES = ("benchmarks.json", "machine.json")
_TIME_COLUMNS = {"track_device_time": "device_us", "track_call_time": "call_us"}


@dataclass(frozen=True)
class Run:
    """One commit on one GPU model."""

    gpu: str
    commit: str
    commit_date: int  # milliseconds, like `measured_at`
    measured_at: int
    series: dict[str, dict[tuple[Any, ...], float | None]]  # by parameters; None has failed and NaN was skipped


def load_config(root: Path) -> Any:
    try:
        return Config.load(str(root / CONFIG_NAME))
    except (UserError, ValueError) as error:
        raise ProjectError(f"{root / CONFIG_NAME} is not a valid asv configuration: {error}") from error


def load_run(path: Path) -> Run:
    try:
        results = Results.load(str(path))
        return Run(
            gpu=results.params.get("gpu", results.params["machine"]),
            commit=results.commit_hash,
            commit_date=int(results.date),
            measured_at=max(filter(None, results.started_at.values()), default=0),
            series={name: _points(results, name) for name in results.get_all_result_keys()},
        )
    except (UserError, OSError, ValueError, TypeError, AttributeError, LookupError, SyntaxError) as error:
        raise ProjectError(f"{path} is truncated or is not an asv result; restore or remove it ({error})") from error


def load_runs(results_dir: Path) -> list[Run]:
    """Oldest commit first."""
    paths = [path for path in sorted(results_dir.rglob("*.json")) if path.name not in _INDEX_FILES]
    return sorted(map(load_run, paths), key=lambda run: (run.commit_date, run.measured_at))


def newest_times(root: Path) -> list[dict[str, Any]]:
    """For each GPU model, the rows of the newest commit that has any time. Older ones never fill its gaps."""
    newest = {}
    for run in load_runs(root / load_config(root).results_dir):
        rows = _time_rows(run)
        if any(row["device_us"] is not None for row in rows):
            newest[run.gpu] = rows
    return [row for gpu in sorted(newest) for row in newest[gpu]]


def _points(results: Any, name: str) -> dict[tuple[Any, ...], float | None]:
    params = results.get_result_params(name)
    keys = itertools.product(*([ast.literal_eval(text) for text in axis] for axis in params))
    values = results.get_result_value(name, params)
    return {key: None if value is None else float(value) for key, value in zip(keys, values, strict=True)}


def _time_rows(run: Run) -> list[dict[str, Any]]:
    times: dict[tuple[str, str, str], dict[str, float | None]] = {}
    for name, points in run.series.items():
        family, *_, method = name.split(".")
        if method not in _TIME_COLUMNS:
            continue
        for (case, pass_name), seconds in points.items():
            row = times.setdefault((family, case, pass_name), dict.fromkeys(_TIME_COLUMNS.values()))
            if seconds is not None and math.isfinite(seconds):
                row[_TIME_COLUMNS[method]] = round(seconds * 1e6, 3)
    return [
        {"family": family, "case": case, "pass": pass_name, **row, "gpu": run.gpu, "commit": run.commit}
        for (family, case, pass_name), row in times.items()
    ]
