"""asv's own pages: published faster for long histories, and with names kept as text."""

import contextlib
import functools
import math
import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv import graph, util
from asv.commands.publish import Publish
from asv.plugins.git import Git

from warpmark_bench.project import ProjectError

# asv looks for steps in every one of a series' newest points, and in a sample of the older ones.
NEWEST_POINTS = 100
SAMPLED_POINTS = 200

# Where asv's scripts paste text into HTML, with braces round the text.
_UNESCAPED = {
    "asv_ui.js": ["+ {heading} +"],
    "graphdisplay.js": [
        "+ {parts[j]} +",
        "href=\"#' + {bm_name} + '\">' + {name} +",
        "title: {bm.code}",
        "title: {contents}",
        "push({key + ': ' + val})",
        "+ {tag} +",
    ],
    "summarygrid.js": [
        "href=\"#' + {bm.name}",
        "summarygrid-' + {bm.name}",
        "+ {display_name} +",
        "title: {bm.name}",
        "title: {bm.code}",
        "+ {group} +",
    ],
    "summarylist.js": ["push({key + ': ' + val})"],
}
_ESCAPE = """
function as_text(value) {
    return String(value ?? '').replace(/[&<>"']/g, character => '&#' + character.charCodeAt(0) + ';');
}
"""
_FIRST_TAB = '<li id="nav-li-" '
_find_steps = graph._compute_graph_steps


def publish(root: Path, config: Any, folder: Path) -> None:
    config.html_dir = str(folder)
    with (
        contextlib.chdir(root),  # asv reads its paths from the current folder
        patch.object(graph, "_compute_graph_steps", _find_steps_in_sample),
        patch.object(graph.Graph, "get_data", functools.cache(graph.Graph.get_data)),
        patch.object(Git, "get_hashes_from_range", functools.cache(Git.get_hashes_from_range)),
    ):
        try:
            Publish.run(config, pull=False)
        except (util.UserError, util.ProcessError) as error:
            raise ProjectError(f"asv could not publish: {error}") from error
    for script, places in _UNESCAPED.items():
        for place in places:
            _edit(folder / script, re.sub("{(.*?)}", r"\1", place), re.sub("{(.*?)}", r"as_text(\1)", place))
    with (folder / "asv.js").open("a") as file:
        file.write(_ESCAPE)
    _edit(folder / "index.html", _FIRST_TAB, f'<li><a href="../index.html">Overview</a></li>{_FIRST_TAB}')


def unknown_release(path: Path) -> ProjectError:
    return ProjectError(f"this release of asv has a {path.name} that warpmark does not know; install asv 0.6.6")


def _edit(path: Path, old: str, new: str) -> None:
    text = path.read_text("utf-8")
    if old not in text:
        raise unknown_release(path)
    path.write_text(text.replace(old, new), "utf-8")


def _find_steps_in_sample(points: list[tuple[int, float | None, float | None]], reraise: bool = True) -> Any:
    """asv names the range of commits for a step that lies between two points of the sample."""
    measured = [point for point in points if not util.is_na(point[1])]
    older, newest = measured[:-NEWEST_POINTS], measured[-NEWEST_POINTS:]
    return _find_steps(older[:: math.ceil(len(older) / SAMPLED_POINTS) or 1] + newest, reraise)
