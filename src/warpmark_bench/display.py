"""Tables for the terminal. Every cell is plain text, never Rich markup."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from warpmark_bench.errors import ELEMENTWISE_METRICS
from warpmark_bench.report import Json
from warpmark_bench.sweep.ranking import SPEEDUPS
from warpmark_bench.workloads import back_ends
from warpmark_bench.workloads.read_back import STATISTICS

# A file or a pipe has no width to fit, and figures must not be folded there.
_UNLIMITED_WIDTH = 250


def new_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def print_report(console: Console, report: Json) -> None:
    cases = report["cases"]
    console.print(_card(report))
    passes = [(case["case"], name, entry) for case in cases for name, entry in case["passes"].items()]
    rivals = [(case, name, *rival) for case, name, entry in passes for rival in entry["rivals"].items()]
    console.print(_times_table(passes))
    if rivals:
        console.print(_rivals_table(rivals))
    for family in dict.fromkeys(case["family"] for case in cases):
        console.print(_errors_table([case for case in cases if case["family"] == family]))
    compared = [case for case in cases if "back_ends" in (case["seed"] or {})]
    for case in cases:
        if case["seed"] and case not in compared:
            seed_tables = _recurrent_seed_tables if case["family"] == "recurrent" else _read_back_tables
            console.print(*seed_tables(case["case"], case["seed"]))
    if compared:
        console.print(_back_ends_table(compared, report))
    for case, name, entry in passes:
        if entry["clocks"] and entry["clocks"]["throttled_by"]:
            console.print(f"{case} {name} ran throttled: {', '.join(entry['clocks']['throttled_by'])}", style="yellow")
    for case, name, rival, entry in rivals:
        if entry["failure"]:
            console.print(f"{rival} was not timed on {case} {name}: {entry['failure'].splitlines()[0]}", style="yellow")


def print_sweep(console: Console, report: Json) -> None:
    sweep = report["sweep"]
    about = sweep["problems"]
    if not report["calibration"]:
        console.print(_table("Drawn problems", ["problem", "sizes"], [], about.items()))
        return
    console.print(_card(report))
    rows = (
        [row["case"], about[row["case"]], row["pass"], row["group"], row["peer"] or "–", *_sweep_figures(row)]
        for row in sweep["ranking"]
    )
    speedups = ["CuPy", "PyTorch", "CuPy call", "PyTorch call"]
    title = "Speed-up over the fastest peer, worst first: in device time, and in call time (transfers have only that)"
    console.print(_table(title, ["problem", "sizes", "pass", "group", "peer"], ["µs", "of roofline", *speedups], rows))
    means = (
        [mean["group"], mean["family"], mean["passes"], mean["without_peer"], _speedup(mean["worst"])]
        + [_speedup(mean[key]) for key in SPEEDUPS]
        for mean in sweep["means"]
    )
    console.print(_table("Geometric means", ["group", "family"], ["passes", "no peer", "worst", *speedups], means))
    refusals = Counter(
        name
        for case in report["cases"]
        for entry in case["passes"].values()
        for name, rival in entry["rivals"].items()
        if rival["failure"]
    )
    for name, count in refusals.items():
        console.print(f"{name} was not timed on {count} passes; the JSON report has the reasons", style="yellow")


def kernels_table(kernels: list[Json], arch: str) -> Table:
    labels = {"kernel": "name", "type": "dtype", "variant": "variant", "tensor cores": "tensor_instruction"}
    counts = {"registers": "registers", "spilled B": "spill_bytes", "shared B": "shared_bytes"}
    rows = (
        [kernel["family"], *(kernel[key] for key in labels.values())]
        + [f"{kernel[key]:,}" for key in counts.values()]
        + [f"{kernel['compile_seconds']:.1f}"]
        for kernel in kernels
    )
    return _table(f"Kernels compiled for {arch}", ["family", *labels], [*counts, "compile s"], rows)


def print_recorded(console: Console, rows: list[Json]) -> None:
    if not rows:
        console.print("No times are recorded. `warpmark history` records them on a GPU.")
    for gpu, commit in dict.fromkeys((row["gpu"], row["commit"]) for row in rows):
        cells = ([row["family"], row["case"], row["pass"], *_times(row)] for row in rows if row["gpu"] == gpu)
        title = f"Recorded on {gpu} at commit {commit[:8]}"
        console.print(_table(title, ["family", "case", "pass"], ["device µs", "call µs"], cells))


def _card(report: Json) -> str:
    gpu, calibration = report["gpu"], report["calibration"]
    return (
        f"{gpu['name']}, driver {gpu['driver']}, SM clock {calibration['clocks']['sm_mhz']} MHz: "
        f"copies {calibration['copy_gb_per_second']:,.0f} GB/s, multiplies {calibration['product_tflops']:,.0f} TFLOP/s"
    )


def _sweep_figures(row: Json) -> list[str]:
    return [
        _number(row["us"], ",.1f"),
        _number(row["roofline_share"], ".0%"),
        *(_speedup(row[key]) for key in SPEEDUPS),
    ]


def _times_table(passes: list[tuple[str, str, Json]]) -> Table:
    rows = (
        [case, name, *_times(entry), _number(entry["roofline_share"], ".0%"), _mebibytes(entry["scratch_bytes"])]
        for case, name, entry in passes
    )
    return _table("Median times", ["case", "pass"], ["device µs", "call µs", "of roofline", "scratch MiB"], rows)


def _rivals_table(rivals: list[tuple[str, str, str, Json]]) -> Table:
    rows = (
        [case, name, rival, *_times(entry), _speedup(entry["device_speedup"]), _speedup(entry["call_speedup"])]
        for case, name, rival, entry in rivals
    )
    title = "The baseline and the peers, and warpmark's speed-up over each"
    return _table(title, ["case", "pass", "rival"], ["device µs", "call µs", "device", "call"], rows)


def _errors_table(cases: list[Json]) -> Table:
    results = sorted({name for case in cases for name in case["errors"]}, key=lambda name: ("grad_" in name, name))
    rows = (
        [case["case"], *(_number(case["errors"].get(name, {}).get("relative"), ".1e") for name in results)]
        for case in cases
    )
    return _table("Relative error against float64", ["case"], results, rows)


def _recurrent_seed_tables(case: str, seed: Json) -> list[Table]:
    error_rows = (
        [name, against.replace("_", " "), *(f"{errors[metric]:.2e}" for metric in ELEMENTWISE_METRICS)]
        for against, gradients in seed["gradient_errors"].items()
        for name, errors in gradients.items()
    )
    errors = _table(f"{case} on ramp inputs: gradient errors", ["gradient", "against"], ELEMENTWISE_METRICS, error_rows)
    if seed["failure"]:
        return [errors]
    time_rows = [
        [label, f"{times['forward_ms']:.3f}", f"{times['backward_ms']:.3f}", f"{times['tokens_per_second']:,.0f}"]
        for label, times in (("warpmark", seed["warpmark"]), ("step loop", seed["step_loop"]))
    ]
    time_rows.append(["speed-up", _speedup(seed["forward_speedup"]), _speedup(seed["backward_speedup"]), ""])
    title = f"{case} on ramp inputs: means of {seed['repetitions']} calls"
    return [_table(title, [""], ["forward ms", "backward ms", "tokens/s"], time_rows), errors]


def _read_back_tables(case: str, seed: Json) -> list[Table]:
    if seed["failure"]:
        return []
    timed = [name for name, entry in seed.items() if isinstance(entry, dict)]
    rows = [[name, *(f"{seed[name][f'{statistic}_ms']:.3f}" for statistic in STATISTICS)] for name in timed]
    rows.append(["speed-up", _speedup(seed["speedup"]), "", ""])
    title = f"{case} with read-back: {seed['repetitions']} calls"
    return [_table(title, [""], [f"{statistic} ms" for statistic in STATISTICS], rows)]


def _back_ends_table(cases: list[Json], report: Json) -> Table:
    rows = (
        [case["case"], name, f"{len(times['samples_ms'])} × {case['seed']['calls_per_sample']}"]
        + [format(times[key], ".1e" if "variance" in key else ",.3f") for key in back_ends.STATISTICS]
        + [_speedup(times["mean_ms"] / case["seed"]["back_ends"]["warpmark"]["mean_ms"])]
        for case in cases
        for name, times in case["seed"]["back_ends"].items()
    )
    commit = f", commit {report['git_hash'][:8]}" if report["git_hash"] else ""
    title = f"Backend comparison, ms a call: {report['timestamp']}{commit}"
    statistics = [key.partition("_")[0] for key in back_ends.STATISTICS]
    return _table(title, ["case", "back end"], ["samples", *statistics, "speed-up"], rows)


def _table(title: str, labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    columns = [Column(Text(name), overflow="fold") for name in labels]
    columns += [Column(Text(name), justify="right", overflow="fold") for name in figures]
    table = Table(*columns, title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def _times(entry: Json) -> list[str]:
    return [_number(entry["device_us"], ",.1f"), _number(entry["call_us"], ",.1f")]


def _speedup(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:,.2f}×"


def _mebibytes(nbytes: int | None) -> str:
    return _number(nbytes and nbytes / 2**20, ",.1f")


def _number(value: float | None, format_spec: str) -> str:
    return "–" if value is None else format(value, format_spec)
