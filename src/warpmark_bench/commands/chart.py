"""`warpmark chart`."""

from pathlib import Path
from typing import Annotated

import typer

from warpmark_bench import project
from warpmark_bench.commands.common import clear_errors, fail, note


def chart(file: Annotated[Path, typer.Argument(metavar="FILE.svg", dir_okay=False)]) -> None:
    """Draw the newest recorded speed-ups over peers, for a README. Needs no GPU."""
    from warpmark_bench.site import figures, render

    if file.suffix.lower() != ".svg":
        fail(f"the chart is an SVG file, so {file} must end in .svg")
    with clear_errors(OSError):
        root = project.require_root()
        cards = [card for card in figures.gather(root, project.load_config(root), note) if card.speedups]
        if not cards:
            fail("no recorded time has a peer's time to compare it with; see peers_dir in the manual of the site")
        file.write_text(render.chart(cards[0]), "utf-8")
    print(f"Wrote {file}")
