"""`warpmark site`."""

from pathlib import Path
from typing import Annotated

import typer

from warpmark_bench import project
from warpmark_bench.commands.common import clear_errors, note


def site(
    output_dir: Annotated[Path | None, typer.Option(file_okay=False, help="Default: asv's html_dir.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Copy asv's scripts in, through npm.")] = False,
) -> None:
    """Publish the recorded results as a static site: an overview, and asv's graphs. Needs no GPU."""
    from warpmark_bench.site import build, figures

    with clear_errors(OSError):
        root = project.require_root()
        config = project.load_config(root)
        cards = figures.gather(root, config, note)
        page = build.build(root, config, cards, output_dir or root / config.html_dir, offline)
    print(f"Wrote {page}")
