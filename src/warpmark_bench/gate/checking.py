"""Chooses the runs to compare, and gathers what stands in the way of a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warpmark_bench import project, recorded
from warpmark_bench.gate.findings import Verdict
from warpmark_bench.gate.rules import Comparison
from warpmark_bench.gate.settings import accepted_since, load_settings
from warpmark_bench.project import ProjectError, git
from warpmark_bench.recorded import Benchmark, Run

CLEAN, REGRESSION, CANNOT_JUDGE = 0, 1, 2
_NO_SOURCES = ("*.md", "docs", "tests", ".github", ".asv", "*.pyc", "pyproject.toml", project.CONFIG_NAME)


@dataclass
class Outcome:
    comparisons: list[Comparison] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        verdicts = {finding.verdict for comparison in self.comparisons for finding in comparison.findings}
        if Verdict.REGRESSION in verdicts:
            return REGRESSION
        is_empty = not any(comparison.compared for comparison in self.comparisons)
        return CANNOT_JUDGE if self.obstacles or is_empty or Verdict.DOUBT in verdicts else CLEAN


class Check:
    def __init__(self, root: Path) -> None:
        self.outcome = Outcome()
        self._root, self._config, self._settings = root, project.load_config(root), load_settings(root)
        self._recorded = recorded.load(root)

    def compare_recorded(self, base: str | None, head: str | None) -> None:
        """On each GPU model that has both. They default to its two newest commits that lead to the checkout's."""
        base, head = (name and project.resolve(self._root, name) for name in (base, head))
        ancestors = project.subjects(self._root, [head or project.resolve(self._root, "HEAD")])
        lacking = []
        for all_runs in self._recorded.machines.values():
            runs = [run for run in all_runs if run.commit in ancestors]
            self._mind_unknown_commits(all_runs, runs)
            by_commit = {run.commit: run for run in all_runs}
            if absent := [commit[:8] for commit in (base, head) if commit and commit not in by_commit]:
                lacking.append(f"{all_runs[0].gpu} has no results for {' or '.join(absent)}")
            elif base and runs:
                before = project.subjects(self._root, [base])
                earlier = [run for run in all_runs if run.commit in before]
                between = [run for run in runs[:-1] if run.commit not in before]
                self._compare([*earlier, *between, runs[-1]], len(earlier) - 1, self._recorded.benchmarks)
            elif len(runs) > 1:
                self._compare(runs, len(runs) - 2, self._recorded.benchmarks)
            else:
                lacking.append(f"{all_runs[0].gpu} has results for fewer than two commits of this branch")
        if self.outcome.comparisons:
            self.outcome.notes += lacking
        else:
            advice = "`warpmark history` records commits, and `warpmark check --measure` measures two now"
            self.outcome.obstacles.append(f"{'; '.join(lacking) or 'nothing is recorded'}: {advice}")

    def compare_measured(self, base: str | None, head: str | None, gpu_name: str, patterns: Sequence[str]) -> None:
        from warpmark_bench.gate.interleave import measure_pair

        project.require_history(self._root)
        head = project.resolve(self._root, head or "HEAD")
        base = project.resolve(self._root, base or self._branch_point(head))
        old, new, benchmarks = measure_pair(self._root, base, head, gpu_name, patterns)
        before = project.subjects(self._root, [base]).keys() - {base}
        earlier = [run for run in self._recorded.machines.get(old.machine, []) if run.commit in before]
        self._compare([*earlier, old, new], len(earlier), benchmarks)

    def mind_freshness(self, required: bool) -> None:
        excluded = (*_NO_SOURCES, self._config.results_dir, self._config.benchmark_dir)
        paths = self._settings.sources or [".", *(f":(exclude){path}" for path in excluded)]
        for commit in dict.fromkeys(comparison.head.commit for comparison in self.outcome.comparisons):
            changed = git("diff", "--name-only", commit, "--", *paths, cwd=self._root).splitlines()
            changed += git("ls-files", "--others", "--exclude-standard", "--", *paths, cwd=self._root).splitlines()
            if changed:
                files = changed[0] + (f" and {len(changed) - 1} more" if changed[1:] else "")
                message = f"kernel sources have changed since {commit[:8]}, the last measured commit: {files}"
                (self.outcome.obstacles if required else self.outcome.notes).append(message)

    def _compare(self, runs: Sequence[Run], base: int, benchmarks: Mapping[str, Benchmark]) -> None:
        accepted = accepted_since(self._root, self._settings.accepted, [run.commit for run in runs[:-1]])
        comparison = Comparison(runs, base, benchmarks, accepted)
        self.outcome.comparisons.append(comparison)
        gpu, obstacles = comparison.head.gpu, self.outcome.obstacles
        if not comparison.hardware.is_comparable:
            obstacles.append(f"the two runs' calibrations of {gpu} are too far apart to compare their times")
        if redefined := comparison.redefined:
            obstacles.append(f"{len(redefined)} series on {gpu} changed their version, such as {redefined[0]}")
        if selection := comparison.head.selection:
            self.outcome.notes.append(f"only the series that match {' or '.join(selection)} were measured")
        names = [str(series) for series in comparison.series()]
        for entry in accepted[comparison.base.commit]:
            if not any(map(entry.names, names)):
                self.outcome.notes.append(f"the accepted regression {entry.series} names no series on {gpu}")

    def _mind_unknown_commits(self, all_runs: Sequence[Run], on_branch: Sequence[Run]) -> None:
        unknown = [run for run in all_runs if run.commit not in self._recorded.subjects]
        if not unknown:
            return
        message = f"{len(unknown)} of the commits recorded on {unknown[0].gpu}, such as {unknown[-1].commit[:8]}, are"
        if project.is_shallow(self._root):
            self.outcome.obstacles.append(f"{message} missing; {project.SHALLOW}")
        else:
            is_newest = not on_branch or unknown[-1].commit_date > on_branch[-1].commit_date
            (self.outcome.obstacles if is_newest else self.outcome.notes).append(f"{message} not in this clone")

    def _branch_point(self, head: str) -> str:
        """Where `head` left asv's first branch, or its parent if it is on that branch."""
        branch = self._config.branches[0] or "HEAD"
        try:
            point = git("merge-base", branch, head, cwd=self._root)
        except ProjectError as error:
            raise ProjectError(f"name a BASE: {head[:8]} has no merge base with {branch} ({error})") from error
        return f"{head}^" if point == head else point
