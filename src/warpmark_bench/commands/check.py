"""`warpmark check`."""

from pathlib import Path
from typing import Annotated

import typer

import warpmark as wm
from warpmark_bench import gpu, project
from warpmark_bench.commands.common import Bench, Wheels, clear_errors, fail
from warpmark_bench.gate import wording
from warpmark_bench.gate.checking import Check, Outcome
from warpmark_bench.selection import check_patterns


def check(
    base: Annotated[
        str | None, typer.Argument(help="Default: the commit recorded before HEAD; with --measure, the merge base.")
    ] = None,
    head: Annotated[
        str | None, typer.Argument(help="Default: the newest recorded commit; with --measure, the checkout's.")
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Measure both in turns on this GPU. Records nothing.")
    ] = False,
    bench: Bench = None,
    wheels: Wheels = None,
    markdown: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the outcome there.")] = None,
    require_fresh: Annotated[
        bool, typer.Option("--require-fresh", help="Exit 2 if kernel sources have changed since HEAD.")
    ] = False,
) -> None:
    """The regression gate. Exits 0 if HEAD is no worse than BASE, 1 on a regression, and 2 if it cannot judge."""
    if (bench or wheels) and not measure:
        fail("--bench and --wheels go with --measure")
    if markdown:
        with clear_errors(OSError):  # before minutes of measuring
            markdown.parent.mkdir(parents=True, exist_ok=True)
            markdown.write_text("")
    root = Path.cwd()
    try:
        root = project.require_root()
        checking = Check(root)
        if measure:
            _measure(checking, base, head, bench or [], wheels)
        else:
            checking.compare_recorded(base, head)
        if require_fresh or not head:
            checking.mind_freshness(require_fresh)
        outcome = checking.outcome
    except (project.ProjectError, wm.NoDeviceError, OSError) as error:
        outcome = Outcome(obstacles=[str(error)])
    typer.echo(wording.as_text(root, outcome).encode())  # an encoding error would exit with 1, like a regression
    if markdown:
        markdown.write_text(wording.as_markdown(root, outcome), "utf-8")
    raise typer.Exit(outcome.status)


def _measure(checking: Check, base: str | None, head: str | None, patterns: list[str], wheels: Path | None) -> None:
    from warpmark_bench.runner import use_wheels

    check_patterns(patterns)
    if wheels:
        use_wheels(wheels)
    wm.require_device()
    checking.compare_measured(base, head, gpu.identity().name, patterns)
