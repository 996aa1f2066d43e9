"""What the overview and the chart show, gathered from the recorded runs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from warpmark_bench import gpu, recorded, workloads
from warpmark_bench.calibration import Calibration
from warpmark_bench.project import ProjectError, git, require_history
from warpmark_bench.recorded import Benchmark, Recorded, Run
from warpmark_bench.site import peers
from warpmark_bench.site.peers import Source, Speedup
from warpmark_bench.workload import Workload

TREND_COMMITS = 50
_PARAMETERS = {
    "track_device_time": ("case", "pass"),
    "track_call_time": ("case", "pass"),
    "track_error": ("case", "result"),
}


@dataclass(frozen=True)
class Series:
    benchmark: str
    case: str
    part: str  # the pass, or the result
    run: Run  # the newest that measured it
    trend: list[float | None]  # oldest first; None has failed
    link: str  # its graph, as the fragment of asv's page

    @property
    def value(self) -> float | None:
        return self.trend[-1]

    @property
    def owner(self) -> str:
        return self.benchmark.rpartition(".")[0]

    @property
    def method(self) -> str:
        return self.benchmark.rpartition(".")[2]

    @property
    def is_gradient(self) -> bool:
        return self.part.startswith("grad")


@dataclass(frozen=True)
class Row:
    """One pass of one case."""

    device: Series | None
    call: Series | None
    time: Series  # the device time, where the case has one
    speedups: list[Speedup]  # over the fastest peer first
    roofline_share: float | None
    error: Series | None


@dataclass(frozen=True)
class Family:
    name: str
    rows: list[Row]
    errors: list[Series]

    @property
    def speedups(self) -> list[Speedup]:
        return [row.speedups[0] for row in self.rows if row.speedups]

    @property
    def roofline_shares(self) -> list[float]:
        return [row.roofline_share for row in self.rows if row.roofline_share]

    @property
    def worst_error(self) -> Series | None:
        return _worst([error for error in self.errors if error.is_gradient] or self.errors)

    @property
    def failures(self) -> list[Series]:
        times = [series for row in self.rows for series in (row.device, row.call) if series]
        return [series for series in times + self.errors if series.value is None]


@dataclass(frozen=True)
class Card:
    """One GPU model."""

    newest: Run
    subject: str
    commit_count: int
    families: list[Family]

    @property
    def speedups(self) -> list[Speedup]:
        return [speedup for family in self.families for speedup in family.speedups]

    @property
    def sources(self) -> list[Source]:
        rows = (row for family in self.families for row in family.rows)
        return list(dict.fromkeys(speedup.time.source for row in rows for speedup in row.speedups))


def gather(root: Path, config: Any, note: Callable[[str], None]) -> list[Card]:
    """The GPU models that have figures, the one with the most commits first."""
    history = recorded.load(root)
    if not history.machines or not history.benchmarks:
        raise ProjectError(f"{root / config.results_dir} lacks results or benchmarks.json: run `warpmark history`")
    for path in (root / config.results_dir / machine / "machine.json" for machine in history.machines):
        if not path.exists():
            raise ProjectError(f"{path} is missing, so asv would skip that GPU's results; restore it")
    published = _branch_commits(root, config)
    if strays := {run.commit[:8] for runs in history.machines.values() for run in runs if run.commit not in published}:
        note(f"Leaving out {len(strays)} commit(s) that are not on the published branch, such as {min(strays)}.")
    peer_times = peers.load(root / config.peers_dir) if hasattr(config, "peers_dir") else {}
    for name in sorted({point.gpu for point in peer_times} - {runs[-1].gpu for runs in history.machines.values()}):
        note(f"Leaving out the peers' times on {name!r}, for which there are no results.")
    # Another project's case may have the name of one of ours, but not its cost.
    own_cases = workloads.select([], compact=False) if config.project == "warpmark" else []
    cases = {(case.family, case.name): case for case in own_cases}

    cards = []
    for all_runs in history.machines.values():
        runs = [run for run in all_runs if run.commit in published]
        groups = _grouped(_series(history, runs))
        if families := [_family(name, series, peer_times, cases) for name, series in groups.items()]:
            cards.append(Card(runs[-1], history.subjects[runs[-1].commit], len(runs), families))
    return sorted(cards, key=lambda card: -card.commit_count)


def _branch_commits(root: Path, config: Any) -> set[str]:
    """Those that asv draws."""
    branch = config.branches[0] or "HEAD"
    require_history(root)
    if commits := git("rev-list", "--first-parent", "--ignore-missing", branch, "--", cwd=root).split():
        return set(commits)
    raise ProjectError(f"this clone has no branch {branch!r}: create it, or change `branches` in asv's configuration")


def _series(history: Recorded, runs: list[Run]) -> Iterator[Series]:
    for name, benchmark in sorted(history.benchmarks.items()):
        if _PARAMETERS.get(name.rpartition(".")[2]) != benchmark.param_names:
            continue
        results = ((run, run.results[name]) for run in runs if name in run.results)
        comparable = [(run, result.values) for run, result in results if result.version in (None, benchmark.version)]
        for key, quoted in zip(recorded.keys(benchmark.axes), itertools.product(*benchmark.axes), strict=True):
            # A whole run that lacks the point shows that it has vanished. A partial one shows nothing.
            tried = [(run, values) for run, values in comparable if key in values or not run.selection][-TREND_COMMITS:]
            if tried and key in tried[-1][1]:
                run, trend = tried[-1][0], [values[key] for _, values in tried if key in values]
                yield Series(name, key[0], key[1], run, trend, _link(name, benchmark, quoted, run.machine))


def _link(name: str, benchmark: Benchmark, quoted: Sequence[str], machine: str) -> str:
    selection = {f"p-{parameter}": value for parameter, value in zip(benchmark.param_names, quoted, strict=True)}
    return f"{quote(name)}?{urlencode({'machine': machine} | selection)}"


def _grouped(series: Iterator[Series]) -> dict[str, list[Series]]:
    """A family is a file of benchmarks, or a class that has both times and errors: that is a kernel of its own."""
    classes = defaultdict(list)
    for one in series:
        classes[one.owner].append(one)
    groups: dict[str, list[Series]] = defaultdict(list)
    for name, members in classes.items():
        stands_alone = len({one.method == "track_error" for one in members}) == 2
        groups[name if stands_alone else name.rpartition(".")[0] or name] += members
    return groups


def _family(
    name: str,
    series: list[Series],
    peer_times: dict[peers.Point, list[peers.PeerTime]],
    cases: dict[tuple[str, str], Workload],
) -> Family:
    errors = [one for one in series if one.method == "track_error"]
    passes: dict[tuple[str, str, str], dict[str, Series]] = defaultdict(dict)
    for one, metric in itertools.product(series, peers.METRICS):
        if one.method == f"track_{metric}_time":
            passes[one.owner, one.case, one.part][metric] = one

    rows = []
    for times in passes.values():
        metric = "device" if "device" in times else "call"
        time, speedups, share = times[metric], [], None
        if time.value:
            point = peers.Point(time.run.gpu, name, time.case, time.part, metric)
            speedups = peers.speedups(peer_times.get(point, []), time.run.commit, time.value * 1e6)
            if metric == "device" and (name, time.case) in cases and (calibration := _calibration(time.run)):
                share = calibration.roofline_seconds(cases[name, time.case].cost(time.part)) / time.value
        own_errors = [one for one in errors if one.case == time.case and one.is_gradient == ("backward" in time.part)]
        rows.append(Row(times.get("device"), times.get("call"), time, speedups, share, _worst(own_errors)))
    order = list(dict.fromkeys(row.time.case for row in rows))
    rows.sort(key=lambda row: (order.index(row.time.case), not row.time.part.startswith("forward")))
    return Family(name, rows, errors)


def _calibration(run: Run) -> Calibration | None:
    seconds = {}
    for work in ("copy", "product"):
        result = run.results.get(f"calibration.Card.track_{work}")
        if not result or not (value := result.values.get(())):
            return None
        seconds[work] = [value]
    return Calibration(seconds, gpu.Clocks(0, 0, []))


def _worst(errors: list[Series]) -> Series | None:
    return max(errors, key=lambda error: (error.value is None, error.value), default=None)
