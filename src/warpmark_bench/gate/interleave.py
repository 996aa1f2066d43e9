"""Measures two commits in turns on this GPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from warpmark_bench import recorded
from warpmark_bench.gate.findings import Series
from warpmark_bench.gate.rules import Comparison
from warpmark_bench.recorded import Benchmark, Run
from warpmark_bench.runner import open_runner
from warpmark_bench.selection import CALIBRATION, pattern_for


def measure_pair(
    root: Path, base: str, head: str, gpu_name: str, patterns: Sequence[str]
) -> tuple[Run, Run, Mapping[str, Benchmark]]:
    """One round of everything, and two more of the times that rose by half their tolerance. The middle round counts."""
    with open_runner(root, gpu_name) as runner:

        def run(slot: str, patterns: Sequence[str], calibrate: bool = False) -> Run:
            commit = base if slot == "base" else head
            print(f"Measuring {commit[:8]}", flush=True)
            return recorded.load_run(runner.run(commit, patterns, calibrate, slot))

        new = run("head", patterns, calibrate=True)  # first, since the suite is sure to import there
        benchmarks = recorded.load(root, runner.results_dir).benchmarks
        old = run("base", patterns)
        old.results.update({name: result for name, result in new.results.items() if name.startswith(CALIBRATION)})
        changes = Comparison([old, new], 0, benchmarks, {}).changes
        suspects = [
            series for series, change in changes.items() if series.is_time and change.rise > change.tolerance / 2
        ]
        if suspects:
            again = [pattern_for(series.benchmark, series.key) for series in suspects]
            second_old, second_new, third_new, third_old = (
                run(slot, again) for slot in ("base", "head", "head", "base")
            )
            for series in suspects:
                _keep_middle_round(series, [(old, new), (second_old, second_new), (third_old, third_new)])
    return old, new, benchmarks


def _keep_middle_round(series: Series, rounds: Sequence[tuple[Run, Run]]) -> None:
    """Writes it into the first round. A round in which the series failed counts as the worst."""

    def ratio(pair: tuple[Run, Run]) -> float:
        before, after = map(series.value, pair)
        return after / before if before and after else float("inf")

    for kept, middle in zip(rounds[0], sorted(rounds, key=ratio)[1], strict=True):
        target, source = kept.results[series.benchmark], middle.results[series.benchmark]
        target.values[series.key] = source.values.get(series.key)
        if series.key in source.margins:
            target.margins[series.key] = source.margins[series.key]
