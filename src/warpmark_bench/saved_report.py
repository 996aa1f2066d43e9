"""Reads a `report.json` back."""

import json
from pathlib import Path

from warpmark_bench.report import FORMAT_VERSION, Json


def read_report(path: Path) -> Json:
    """Raises `ValueError`, naming the file, if it is no report that this release knows."""
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON ({error})") from error
    if not isinstance(report, dict) or "format_version" not in report or not isinstance(report.get("cases"), list):
        raise ValueError(f"{path} is not a report of `warpmark bench --output-dir`")
    if report["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {report['format_version']!r}, but this warpmark reads {FORMAT_VERSION}")
    return report
