"""`warpmark history`."""

from pathlib import Path
from typing import Annotated

import typer

from warpmark_bench import project
from warpmark_bench.commands.common import RequireGpu, clear_errors, fail, find_gpu


def history(
    commit_range: Annotated[str, typer.Argument(metavar="[RANGE]", help="As for git rev-list.")] = "HEAD^!",
    shard: Annotated[str, typer.Option(metavar="I/N", help="Measure every N-th commit, from the I-th.")] = "1/1",
    wheels: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Build from these wheels, with no network.")
    ] = None,
    redo: Annotated[bool, typer.Option("--redo", help="Also measure the commits that have results.")] = False,
    require_gpu: RequireGpu = False,
) -> None:
    """Run the asv suite on each commit that has no results for this GPU model. Exits 1 if a series fails."""
    from warpmark_bench import history as recording

    with clear_errors(ValueError):
        root, part = project.require_root(), recording.Shard.parse(shard)
        if wheels:
            recording.use_wheels(wheels)
        identity = find_gpu(require_gpu, "Recording only the series that need none.")
        failed = []
        gpu_name = identity.name if identity else recording.NO_GPU
        for commit, outcome in recording.record(root, commit_range, gpu_name, part, redo):
            print(f"{commit[:8]} {outcome}", flush=True)
            if outcome is recording.Outcome.FAILED:
                failed.append(commit[:8])
    if failed:
        fail(f"some series failed at {', '.join(failed)}", status=1)
