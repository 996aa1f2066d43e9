"""The `warpmark` command. asv is imported only where it is used, so that measuring works on a node without it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.progress import Progress

import warpmark as wm
from warpmark import catalog
from warpmark_bench import display, gpu, project, report, workloads
from warpmark_bench.calibration import calibrate
from warpmark_bench.measure import measure
from warpmark_bench.profiles import PROFILES, Profile, missing_packages, parse_rival_kinds
from warpmark_bench.report import Json
from warpmark_bench.workload import Workload

TUNED_ARCHITECTURE = "sm_90a"

app = typer.Typer(
    help="Measure warpmark's CUDA kernels, and track their speed and gradient error for every commit.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Fail if there is no usable GPU.")]


class ProfileName(StrEnum):
    compact = "compact"
    full = "full"


@app.command()
def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[FAMILY or CASE]...", show_default=False)] = None,
    profile: Annotated[ProfileName, typer.Option(help="A few small cases, or every case.")] = ProfileName.compact,
    peers: Annotated[
        str | None,
        typer.Option(help="none, all, or some of baseline,torch,compiled,fla,flashinfer. Default: the profile's."),
    ] = None,
    warmup: Annotated[int | None, typer.Option(min=0, help="Untimed calls first. Default: the profile's.")] = None,
    repetitions: Annotated[
        int | None, typer.Option(min=1, help="Timed calls of a seed workload, and the least for any other time.")
    ] = None,
    as_json: AsJson = False,
    output_dir: Annotated[Path | None, typer.Option(file_okay=False, help="Write report.json there.")] = None,
    require_gpu: RequireGpu = False,
) -> None:
    """Measure on this GPU: times, speed-ups, share of the roofline and errors. Exits 1 on a wrong result."""
    with _clear_errors(ValueError, OSError):
        cases = workloads.select(names or [], compact=profile is ProfileName.compact)
        settings = _adjusted(PROFILES[profile], peers, warmup, repetitions)
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
    identity = _find_gpu(require_gpu, "Compiling the kernels instead; nothing is timed.")
    result = report.new_report(profile.value, identity)
    if identity:
        _measure_cases(result, cases, settings, output_dir)
    else:
        root = project.find_root()
        result["recorded"] = _newest_times(root) if root else []
        result["kernels"] = _compile_kernels(TUNED_ARCHITECTURE)
        if output_dir:
            report.save(result, output_dir)

    console = display.new_console()
    if as_json:
        print(report.to_json(result))
    elif identity:
        display.print_report(console, result)
    else:
        console.print(display.kernels_table(result["kernels"], TUNED_ARCHITECTURE))
        display.print_recorded(console, result["recorded"])
    if failures := report.failures(result):
        _fail("\n".join(failures), status=1)


@app.command()
def kernels(
    arch: Annotated[str, typer.Option(help=f"One of {', '.join(catalog.ARCHITECTURES)}.")] = TUNED_ARCHITECTURE,
    as_json: AsJson = False,
) -> None:
    """Compile every kernel and list its registers, spills, shared memory and compile time. Needs no GPU."""
    if arch not in catalog.ARCHITECTURES:
        _fail(f"--arch is {arch!r}, but must be one of {', '.join(catalog.ARCHITECTURES)}")
    resources = _compile_kernels(arch)
    if as_json:
        print(report.to_json(resources))
    else:
        display.new_console().print(display.kernels_table(resources, arch))


@app.command("history")
def record_history(
    commit_range: Annotated[str, typer.Argument(metavar="[RANGE]", help="As for git rev-list.")] = "HEAD^!",
    shard: Annotated[str, typer.Option(metavar="I/N", help="Measure every N-th commit, from the I-th.")] = "1/1",
    wheels: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Build from these wheels, with no network.")
    ] = None,
    redo: Annotated[bool, typer.Option("--redo", help="Also measure the commits that have results.")] = False,
    require_gpu: RequireGpu = False,
) -> None:
    """Run the asv suite on each commit that has no results for this GPU model. Exits 1 if a series fails."""
    from warpmark_bench import history

    with _clear_errors(ValueError):
        root, part = project.require_root(), history.Shard.parse(shard)
        if wheels:
            history.use_wheels(wheels)
        identity = _find_gpu(require_gpu, "Recording only the series that need none.")
        failed = []
        gpu_name = identity.name if identity else history.NO_GPU
        for commit, outcome in history.record(root, commit_range, gpu_name, part, redo):
            print(f"{commit[:8]} {outcome}", flush=True)
            if outcome is history.Outcome.FAILED:
                failed.append(commit[:8])
    if failed:
        _fail(f"some series failed at {', '.join(failed)}", status=1)


@app.command()
def show(as_json: AsJson = False) -> None:
    """Print the newest recorded times for each GPU model. Needs no GPU."""
    with _clear_errors():
        rows = _newest_times(project.require_root())
    if as_json:
        print(report.to_json(rows))
    else:
        display.print_recorded(display.new_console(), rows)


def _adjusted(profile: Profile, peers: str | None, warmup: int | None, repetitions: int | None) -> Profile:
    return replace(
        profile,
        rival_kinds=profile.rival_kinds if peers is None else parse_rival_kinds(peers),
        warmup=profile.warmup if warmup is None else warmup,
        repetitions=repetitions or profile.repetitions,
    )


def _find_gpu(required: bool, instead: str) -> gpu.Identity | None:
    try:
        wm.require_device()
    except wm.NoDeviceError as error:
        if required:
            _fail(str(error))
        _note(f"{error}\n{instead}")
        return None
    return gpu.identity()


def _measure_cases(result: Json, cases: Collection[Workload], settings: Profile, output_dir: Path | None) -> None:
    missing = missing_packages(settings.rival_kinds)
    for kind, packages in missing.items():
        _note(f"Leaving out the {kind} peers, which need {' and '.join(packages)}.")
    kinds = [kind for kind in settings.rival_kinds if kind not in missing]
    with Progress(console=display.new_console(stderr=True), transient=True, auto_refresh=False) as progress:
        # Drawn only between cases: a drawing thread would take the GIL in the middle of timed calls.
        task = progress.add_task("calibrating", total=len(cases) + 1)
        calibration = calibrate()
        result["calibration"] = report.calibration_entry(calibration)
        for case in cases:
            progress.update(task, description=case.name, advance=1, refresh=True)
            if not case.is_implemented():
                _note(f"Leaving out {case.name}, whose operation this warpmark lacks.")
                continue
            measured = measure(case, kinds, settings.warmup, settings.repetitions)
            seed_figures = case.seed_figures(settings.warmup, settings.repetitions) if "baseline" in kinds else None
            result["cases"].append(report.case_entry(measured, calibration, seed_figures))
            if output_dir:  # after every case, so that a crash keeps the finished ones
                report.save(result, output_dir)


def _newest_times(root: Path) -> list[Json]:
    from warpmark_bench import recorded

    with _clear_errors():
        return recorded.newest_times(root)


def _compile_kernels(arch: str) -> list[Json]:
    with display.new_console(stderr=True).status(f"Compiling for {arch}"):
        return [asdict(kernel) for kernel in catalog.kernel_resources(arch)]


@contextmanager
def _clear_errors(*others: type[Exception]) -> Iterator[None]:
    """Ends the command with the message, and no traceback, for errors that the user can put right."""
    expected: tuple[type[Exception], ...] = (project.ProjectError, *others)
    try:
        yield
    except expected as error:
        _fail(str(error))


def _note(message: str) -> None:
    typer.echo(message, err=True)


def _fail(message: str, status: int = 2) -> NoReturn:
    _note(f"Error: {message}")
    raise typer.Exit(status)
