"""`warpmark bench`."""

from collections.abc import Collection
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from warpmark_bench import display, project, recorded, report, workloads
from warpmark_bench.calibration import calibrate
from warpmark_bench.commands.common import AsJson, RequireGpu, clear_errors, fail, find_gpu, note
from warpmark_bench.commands.kernels import TUNED_ARCHITECTURE, compile_kernels
from warpmark_bench.measure import measure
from warpmark_bench.profiles import PROFILES, RIVAL_KINDS, Profile, missing_packages, parse_rival_kinds
from warpmark_bench.report import Json
from warpmark_bench.sweep import problems, running
from warpmark_bench.warm_up import warm_up
from warpmark_bench.workload import Workload


class ProfileName(StrEnum):
    compact = "compact"
    full = "full"


def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[FAMILY or CASE]...", show_default=False)] = None,
    profile: Annotated[ProfileName, typer.Option(help="A few small cases, or every case.")] = ProfileName.compact,
    sweep: Annotated[
        int | None, typer.Option(metavar="SEED", min=0, help="Draw fresh problems instead, and list them worst first.")
    ] = None,
    count: Annotated[
        int, typer.Option("--problems", min=1, max=problems.MOST, help="How many a sweep draws for each family.")
    ] = problems.USUAL_COUNT,
    peers: Annotated[
        str | None,
        typer.Option(help=f"none, all, or some of {','.join(RIVAL_KINDS)}. Default: the profile's."),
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
    names = names or []
    is_sweep = sweep is not None or any(map(problems.is_name, names))
    profile_name = "sweep" if is_sweep else profile.value
    with clear_errors(ValueError, OSError):
        if is_sweep:
            cases = problems.select(names, sweep, count)
        else:
            cases = workloads.select(names, compact=profile is ProfileName.compact)
        settings = _adjusted(PROFILES[profile_name], peers, warmup, repetitions)
        if output_dir:
            output_dir.mkdir(parents=True, exist_ok=True)
    instead = "Listing the problems" if is_sweep else "Compiling the kernels"
    identity = find_gpu(require_gpu, f"{instead} instead; nothing is timed.")
    result = report.new_report(profile_name, identity)
    if is_sweep:
        result |= running.new_entries(sweep, cases)
        if identity:
            running.measure_problems(result, cases, _installed(settings), partial(_save, result, output_dir), note)
    elif identity:
        _measure_cases(result, cases, _installed(settings), output_dir)
    else:
        root = project.find_root()
        with clear_errors():
            result["recorded"] = recorded.newest_times(root) if root else []
        result["kernels"] = compile_kernels(TUNED_ARCHITECTURE)
    _save(result, output_dir)

    console = display.new_console()
    if as_json:
        print(report.to_json(result))
    elif is_sweep:
        display.print_sweep(console, result)
    elif identity:
        display.print_report(console, result)
    else:
        console.print(display.kernels_table(result["kernels"], TUNED_ARCHITECTURE))
        display.print_recorded(console, result["recorded"])
    if failures := report.failures(result):
        fail("\n".join(failures), status=1)


def _adjusted(profile: Profile, peers: str | None, warmup: int | None, repetitions: int | None) -> Profile:
    return replace(
        profile,
        rival_kinds=profile.rival_kinds if peers is None else parse_rival_kinds(peers),
        warmup=profile.warmup if warmup is None else warmup,
        repetitions=repetitions or profile.repetitions,
    )


def _installed(settings: Profile) -> Profile:
    missing = missing_packages(settings.rival_kinds)
    for kind, packages in missing.items():
        note(f"Leaving out the {kind} peers, which need {' and '.join(packages)} for CUDA.")
    if settings.through_torch and missing_packages(["torch"]):
        note("Leaving out the PyTorch interface, which needs torch for CUDA.")
        settings = replace(settings, through_torch=False)
    return replace(settings, rival_kinds=tuple(kind for kind in settings.rival_kinds if kind not in missing))


def _save(result: Json, output_dir: Path | None) -> None:
    if output_dir:
        report.save(result, output_dir)


def _measure_cases(result: Json, cases: Collection[Workload], settings: Profile, output_dir: Path | None) -> None:
    kinds = settings.rival_kinds
    with Progress(console=display.new_console(stderr=True), transient=True, auto_refresh=False) as progress:
        # Drawn only between cases: a drawing thread would take the GIL in the middle of timed calls.
        task = progress.add_task("compiling", total=len(cases) + 2)
        warm_up([case for case in cases if case.in_compact_profile], kinds)
        progress.update(task, description="calibrating", advance=1, refresh=True)
        calibration = calibrate()
        result["calibration"] = report.calibration_entry(calibration)
        for case in cases:
            progress.update(task, description=case.name, advance=1, refresh=True)
            if not case.is_implemented():
                note(f"Leaving out {case.name}, whose operation this warpmark lacks.")
                continue
            measured = measure(case, kinds, settings)
            seed_figures = case.seed_figures(settings.warmup, settings.repetitions) if "baseline" in kinds else None
            result["cases"].append(report.case_entry(measured, calibration, seed_figures))
            _save(result, output_dir)  # after every case, so that a crash keeps the finished ones
