"""`warpmark history`."""

from typing import Annotated

import typer

from warpmark_bench import project
from warpmark_bench.commands.common import Bench, RequireGpu, Wheels, clear_errors, fail, find_gpu
from warpmark_bench.selection import check_patterns


def history(
    commit_range: Annotated[str, typer.Argument(metavar="[RANGE]", help="As for git rev-list.")] = "HEAD^!",
    bench: Bench = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Measure every N-th commit, from the I-th.")] = "1/1",
    wheels: Wheels = None,
    redo: Annotated[bool, typer.Option("--redo", help="Also measure the commits that have results.")] = False,
    require_gpu: RequireGpu = False,
) -> None:
    """Run the asv suite on each commit that has no results for this GPU model. Exits 1 if a series fails."""
    from warpmark_bench.history import Outcome, Shard, commits_in, record
    from warpmark_bench.runner import NO_GPU, use_wheels

    outcomes = {}
    with clear_errors(ValueError, OSError):
        root, part = project.require_root(), Shard.parse(shard)
        check_patterns(bench or [])
        if wheels:
            use_wheels(wheels)
        identity = find_gpu(require_gpu, "Recording only the series that need none.")
        commits = commits_in(root, commit_range)
        for commit, outcome in record(
            root, part.pick(commits), identity.name if identity else NO_GPU, bench or [], redo
        ):
            print(f"{commit[:8]} {outcome}", flush=True)
            outcomes[commit] = outcome
    if outcomes == dict.fromkeys(commits, Outcome.UNBUILT):
        fail("no commit of the range builds")
    if failed := [commit[:8] for commit, outcome in outcomes.items() if outcome is Outcome.FAILED]:
        fail(f"some series failed at {', '.join(failed)}", status=1)
