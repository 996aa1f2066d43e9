"""Puts the site together. The old one stays until the new one is whole, and nothing else in its folder is touched."""

import re
import tempfile
from pathlib import Path
from typing import Any

from warpmark_bench.project import ProjectError
from warpmark_bench.site import asv_pages, offline, render
from warpmark_bench.site.figures import Card

FIRST_PAGE = "index.html"
ASV_FOLDER = "asv"
_GENERATED = re.compile(rb'<meta name="generator" content="warpmark">|<title>airspeed velocity</title>')


def build(root: Path, config: Any, cards: list[Card], folder: Path, is_offline: bool) -> Path:
    """Returns the first page."""
    page, pages = folder / FIRST_PAGE, folder / ASV_FOLDER
    if page.exists() and not _GENERATED.search(page.read_bytes()):
        raise _in_the_way(page)
    if pages.exists() and not (pages / "asv.js").exists():
        raise _in_the_way(pages)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve(), prefix=".") as name:
        new = Path(name)
        asv_pages.publish(root, config, new / ASV_FOLDER)
        if is_offline:
            offline.copy_scripts_in(new / ASV_FOLDER)
        (new / FIRST_PAGE).write_text(render.overview(config, cards, f"{ASV_FOLDER}/index.html"), "utf-8")
        if pages.exists():
            pages.rename(new / "replaced")
        (new / ASV_FOLDER).rename(pages)
        (new / FIRST_PAGE).replace(page)
    return page


def _in_the_way(path: Path) -> ProjectError:
    return ProjectError(f"{path} is not part of an earlier site, and would be lost: choose another --output-dir")
