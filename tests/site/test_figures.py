"""What the overview and the chart say."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.site.projects import warpmark
from warpmark_bench import workloads
from warpmark_bench.calibration import COPY_BYTES, PRODUCT_SIZE
from warpmark_bench.project import load_config
from warpmark_bench.recorded import SELECTION_KEY
from warpmark_bench.site import figures, peers

DEVICE, CALL, ERROR = "ops.Passes.track_device_time", "ops.Passes.track_call_time", "ops.Accuracy.track_error"
A, B = ("a", "forward"), ("b", "forward")


def families(project):
    [card] = figures.gather(project.root, load_config(project.root), print)
    return {family.name: family for family in card.families}


def speedups(project):
    [row] = families(project)["ops"].rows
    return [(speedup.time.peer, round(speedup.ratio, 6), speedup.is_from_one_run) for speedup in row.speedups]


@pytest.fixture
def with_peers(new_project):
    project = new_project(peers_dir="peers")
    project.record(project.commits[1], {DEVICE: {A: 100e-6}, CALL: {A: 500e-6}})
    return project


def test_a_report_of_the_newest_commit_gives_ratios_from_one_run(with_peers):
    with_peers.write_report(with_peers.commits[1], "ops", "a", 80, {"slow": 400, "fast": 160, "crashed": None})
    assert speedups(with_peers) == [("fast", 2, True), ("slow", 5, True)]


def test_an_old_report_does_not_hide_a_regression(with_peers):
    with_peers.write_report(with_peers.commits[1], "ops", "a", 80, {"peer": 160})
    with_peers.record(with_peers.commits[2], {DEVICE: {A: 320e-6}})
    assert speedups(with_peers) == [("peer", 0.5, False)]


def test_a_report_of_changed_files_is_of_no_commit(with_peers):
    with_peers.write_report(with_peers.commits[1], "ops", "a", 80, {"peer": 160}, is_dirty=True)
    assert speedups(with_peers) == [("peer", 1.6, False)]


@pytest.mark.parametrize(
    ("entry", "gpu", "expected"),
    [
        ("peer = 'other', device_us = 90", None, [("other", 0.9, False), ("peer", 2, True)]),
        ("peer = 'peer', device_us = 90", None, [("peer", 2, True)]),
        ("peer = 'other', call_us = 90", None, [("peer", 2, True)]),
        ("peer = 'other', device_us = 90", "Card Two", [("peer", 2, True)]),
    ],
)
def test_a_table_adds_other_peers_of_the_same_gpu_and_metric(with_peers, entry, gpu, expected):
    with_peers.write_report(with_peers.commits[1], "ops", "a", 80, {"peer": 160})
    with_peers.write_table(f"ops.a.forward = {{ {entry} }}", gpu)
    assert speedups(with_peers) == expected


def test_a_mistyped_gpu_is_noted(with_peers):
    with_peers.write_table("ops.a.forward = { peer = 'peer', device_us = 1 }", "Card 1")
    assert "'Card 1', for which there are no results" in warpmark("site").stderr


def test_call_times_are_compared_where_there_is_no_device_time(new_project):
    project = new_project(peers_dir="peers")
    project.record(project.commits[0], {CALL: {A: 500e-6}})
    project.write_table("ops.a.forward = { peer = 'peer', device_us = 1, call_us = 1500 }")
    assert speedups(project) == [("peer", 3, False)]
    warpmark("chart", "speed.svg")
    text = "".join(ElementTree.parse("speed.svg").getroot().itertext())
    assert "ops*" in text
    assert "* in call time" in text


@pytest.mark.parametrize(
    "line",
    [
        "ops.a.forward = { peer = 'peer', device_us = '12,5' }",
        "ops.a.forward = { peer = 'peer', device_us = 0 }",
        "ops.a.forward = { peer = 'peer', device_ms = 1 }",
        "ops.a.forward = { device_us = 1 }",
        "ops.a = { peer = 'peer', device_us = 1 }",
        "ops.a.forward = { peer",
    ],
)
def test_a_bad_table_is_named(with_peers, line):
    path = with_peers.write_table(line)
    result = warpmark("site")
    assert result.exit_code == 2
    assert str(path) in result.stderr


def test_the_committed_peers_belong_to_real_cases():
    points = peers.load(Path(__file__).parents[2] / "peers")
    cases = {(case.family, case.name) for case in workloads.select([], compact=False)}
    assert points
    assert {(point.family, point.case) for point in points} <= cases


@pytest.mark.parametrize("name", ["warpmark", "theirs"])
def test_the_roofline_takes_our_costs_and_the_same_runs_calibration(new_project, name):
    project = new_project(project=name)
    [case] = workloads.select(["train"], compact=False)
    for commit, bytes_per_second in zip(project.commits, (1e12, 2e12), strict=False):
        values = {
            "recurrent.Passes.track_device_time": {("train", "forward"): case.cost("forward").bytes_moved / 0.5e12},
            "calibration.Card.track_copy": {(): 2 * COPY_BYTES / bytes_per_second},
            "calibration.Card.track_product": {(): 2 * PRODUCT_SIZE**3 / 1e18},
        }
        project.record(commit, values)
    assert families(project)["recurrent"].roofline_shares == ([pytest.approx(0.25)] if name == "warpmark" else [])


def test_a_pass_shows_its_own_worst_error_and_a_failure_is_the_worst(new_project):
    project = new_project()
    times = {(case, name): 1e-6 for case in "ab" for name in ("forward", "forward_backward")}
    errors = {("a", "output"): 9e-3, ("a", "grad_x"): 1e-3, ("a", "grad_y"): 2e-3}
    project.record(project.commits[0], {DEVICE: times, ERROR: errors | {("b", "grad_x"): None, ("b", "grad_y"): 1.0}})
    family = families(project)["ops"]
    shown = [row.error and (row.error.part, row.error.value) for row in family.rows]
    assert shown == [("output", 9e-3), ("grad_y", 2e-3), None, ("grad_x", None)]
    assert family.failures == [family.worst_error]


def test_a_trend_keeps_failures_and_drops_other_versions_and_vanished_cases(new_project):
    project = new_project(4)
    project.record(project.commits[0], {DEVICE: {A: 1.0, B: 1.0}}, version="0")
    for commit, (a, b) in zip(project.commits[1:], [(2.0, 1.0), (3.0, 1.0), (None, math.nan)], strict=True):
        project.record(commit, {DEVICE: {A: a, B: b}})
    assert [row.time.trend for row in families(project)["ops"].rows] == [[2.0, 3.0, None]]


def test_a_partial_run_keeps_the_other_cases_and_names_their_commit(new_project):
    project = new_project()
    project.record(project.commits[0], {DEVICE: {A: 1.0, B: 2.0}})
    project.record(project.commits[1], {DEVICE: {A: 3.0, B: math.nan}})
    [path] = project.results.glob(f"*/{project.commits[1][:8]}*")
    project.write(path, json.loads(path.read_text()) | {SELECTION_KEY: ["'a'"]})
    assert [row.time.trend for row in families(project)["ops"].rows] == [[1.0, 3.0], [2.0]]
    warpmark("site")
    assert Path("html/index.html").read_text().count(f"forward, at {project.commits[0][:8]}") == 1


def test_a_class_with_times_and_errors_is_a_family_of_its_own(new_project):
    project = new_project()
    values = {}
    for name, error in (("Softmax", 1e-7), ("Norm", 1e-3)):
        values |= {f"ops.{name}.track_device_time": {A: 1.0}, f"ops.{name}.track_error": {("a", "output"): error}}
    project.record(project.commits[0], values)
    errors = {name: family.rows[0].error.value for name, family in families(project).items()}
    assert errors == {"ops.Softmax": 1e-7, "ops.Norm": 1e-3}


def test_the_chart_has_a_dot_for_each_case_on_its_side_of_the_line(new_project):
    project = new_project(peers_dir="peers", gpu="<Card> & co")
    project.record(project.commits[0], {DEVICE: {A: 100e-6, B: 100e-6}})
    project.write_report(project.commits[0], "ops", "a", 100, {"peer": 400})
    project.write_table("ops.b.forward = { peer = 'peer', device_us = 25 }")
    assert warpmark("chart", "speed.svg").exit_code == 0
    chart = ElementTree.parse("speed.svg").getroot()
    labels = {"".join(text.itertext()): text.get("x") for text in chart.findall("{*}text")}
    dots = [(dot.get("cx"), float(dot.get("fill-opacity")) > 0) for dot in chart.findall("{*}circle")]
    assert dots == [(labels["4×"], True), (labels["0.25×"], False)]
    assert {"ops", "0.25–4.00×", f"<Card> & co, commit {project.commits[0][:8]}"} <= set(labels)


def test_there_is_no_chart_without_peers(new_project):
    project = new_project()
    project.record(project.commits[0], {DEVICE: {A: 1.0}})
    result = warpmark("chart", "speed.svg")
    assert (result.exit_code, Path("speed.svg").exists()) == (2, False)
    assert "peers_dir" in result.stderr
