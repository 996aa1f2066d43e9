"""Runs the asv suite over a range of commits, so that an interruption loses at most the commit in hand."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warpmark_bench.project import ProjectError, git, load_config, require_history
from warpmark_bench.recorded import Run, load_run
from warpmark_bench.runner import BuildError, Runner, machine_name, open_runner


class Outcome(StrEnum):
    RECORDED = "recorded"
    FAILED = "recorded, with failed series"
    KEPT = "already recorded"
    UNBUILT = "skipped: it does not build"


@dataclass(frozen=True)
class Shard:
    """Every `count`-th commit of a range, from the `index`-th, counted from 1."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def pick(self, commits: list[str]) -> list[str]:
        return commits[self.index - 1 :: self.count]


def commits_in(root: Path, commit_range: str) -> list[str]:
    """Newest first."""
    require_history(root)
    commits = git("rev-list", "--first-parent", *shlex.split(commit_range), "--", cwd=root).split()
    if not commits:
        raise ProjectError(f"the range {commit_range!r} holds no commits")
    return commits


def record(
    root: Path, commits: Sequence[str], gpu_name: str, patterns: Sequence[str], redo: bool
) -> Iterator[tuple[str, Outcome]]:
    results_dir = root / load_config(root).results_dir
    with open_runner(root, gpu_name) as runner:
        for commit in commits:
            runs = map(load_run, (results_dir / machine_name(gpu_name)).glob(f"{commit[:8]}-*.json"))
            earlier = max((run for run in runs if run.commit == commit), key=lambda run: run.measured_at, default=None)
            selection = _widened(patterns, earlier)
            if earlier and earlier.selection == selection and not redo:
                yield commit, Outcome.KEPT
            else:
                yield commit, _record_commit(runner, commit, selection, results_dir)


def _widened(patterns: Sequence[str], earlier: Run | None) -> tuple[str, ...]:
    """A new run replaces the earlier one, calibration and all, so it must measure that one's series too."""
    selections = [patterns, earlier.selection] if earlier else [patterns]
    return tuple(sorted(set().union(*selections))) if all(selections) else ()


def _record_commit(runner: Runner, commit: str, patterns: Sequence[str], results_dir: Path) -> Outcome:
    try:
        staged = runner.run(commit, patterns)
    except BuildError:
        return Outcome.UNBUILT
    failed = any(None in result.values.values() for result in load_run(staged).results.values())
    (results_dir / staged.parent.name).mkdir(parents=True, exist_ok=True)
    for path in (runner.results_dir / "benchmarks.json", staged.with_name("machine.json"), staged):
        path.replace(results_dir / path.relative_to(runner.results_dir))  # each arrives whole
    return Outcome.FAILED if failed else Outcome.RECORDED
