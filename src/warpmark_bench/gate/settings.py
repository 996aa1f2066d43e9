"""`[tool.warpmark]` in pyproject.toml: the kernels' sources, and the accepted regressions."""

import contextlib
import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpmark_bench.project import ProjectError, git, read_pyproject

REMOVED = "removed"
_SIZE = re.compile(rf"\+?(?P<amount>\d+(\.\d+)?) ?(?P<unit>%|bytes)|{REMOVED}")


@dataclass(frozen=True)
class Acceptance:
    """Lets the series rise once by `size`: from the commits that lack this entry to those that have it."""

    series: str
    size: str
    reason: str

    def names(self, series: str) -> bool:
        return bool(_wildcards(self.series).fullmatch(_bare(series)))

    def raised(self, value: float, unit: str) -> float:
        size = _SIZE.fullmatch(self.size)
        if size and size["unit"] == "%":
            return value * (1 + float(size["amount"]) / 100)
        return value + float(size["amount"]) if size and size["unit"] == unit else value


@dataclass(frozen=True)
class Settings:
    sources: Sequence[str]
    accepted: Sequence[Acceptance]


def load_settings(root: Path) -> Settings:
    return _parse(read_pyproject(root))


def accepted_since(root: Path, accepted: Sequence[Acceptance], commits: Sequence[str]) -> dict[str, list[Acceptance]]:
    """For each commit, those of today's entries that its own pyproject.toml lacks."""
    names = "".join(f"{commit}:./pyproject.toml\n" for commit in commits)
    blobs = git("cat-file", "--batch-check=%(objectname)", cwd=root, stdin=names).splitlines()
    lacking = {blob: list(accepted) for blob in set(blobs)}
    for blob in lacking if accepted else ():
        with contextlib.suppress(ProjectError, ValueError):  # a file that is missing or broken accepted nothing
            had = _parse(tomllib.loads(git("cat-file", "blob", blob, cwd=root).removeprefix("\ufeff"))).accepted
            lacking[blob] = [entry for entry in accepted if entry not in had]
    return {commit: lacking[blob] for commit, blob in zip(commits, blobs, strict=True)}


def _parse(pyproject: dict[str, Any]) -> Settings:
    table = pyproject.get("tool", {}).get("warpmark", {})
    if not isinstance(table, dict) or set(table) - {"sources", "accept"}:
        raise ProjectError(f"pyproject.toml: [tool.warpmark] takes `sources` and `accept`, but is {table}")
    sources, entries = table.get("sources", []), table.get("accept", [])
    if not isinstance(sources, list) or not all(isinstance(path, str) for path in sources):
        raise ProjectError('pyproject.toml: tool.warpmark.sources must be a list of paths, such as ["src"]')
    if not isinstance(entries, list):
        raise ProjectError("pyproject.toml: write [[tool.warpmark.accept]], with double brackets, above each entry")
    return Settings(sources, list(dict.fromkeys(map(_acceptance, entries))))


def _acceptance(entry: Any) -> Acceptance:
    where = f"pyproject.toml: the accepted regression {entry}"
    if not isinstance(entry, dict) or set(entry) != {"series", "size", "reason"}:
        raise ProjectError(f"{where} must have `series`, `size` and `reason`, and nothing else")
    if not isinstance(entry["size"], str) or not _SIZE.fullmatch(entry["size"]):
        raise ProjectError(f'{where} must have a size such as "8%", "4096 bytes" or "{REMOVED}"')
    for field in ("series", "reason"):
        if not isinstance(entry[field], str) or not entry[field].strip():
            raise ProjectError(f"{where} must have text for its {field}")
    return Acceptance(**entry)


def _bare(series: str) -> str:
    """asv writes a series with quotes, and people with or without spaces."""
    return re.sub(r"""['"\s]""", "", series)


@functools.cache
def _wildcards(series: str) -> re.Pattern[str]:
    """A benchmark's name alone stands for all its parameters."""
    return re.compile(".*".join(map(re.escape, _bare(series).split("*"))) + r"(\(.*\))?")
