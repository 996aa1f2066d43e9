"""The files that `warpmark site` writes, keeps and refuses."""

import json
import shutil
from pathlib import Path

import pytest

from tests.site.projects import MACHINE, warpmark
from warpmark_bench.site import asv_pages

DEVICE = "ops.Passes.track_device_time"


@pytest.fixture
def project(new_project):
    project = new_project()
    project.record(project.commits[0], {DEVICE: {("a", "forward"): 5e-6}})
    return project


def refusal(*options):
    result = warpmark("site", *options)
    assert result.exit_code == 2
    return result.stderr


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_a_new_site_replaces_the_old_one_and_keeps_other_files(project, monkeypatch):
    kept = project.write("html/CNAME", "name")
    assert warpmark("site").exit_code == 0
    stale = project.write("html/asv/stale.json", "")
    project.record(project.commits[1], {DEVICE: {("a", "forward"): 7e-6}})
    monkeypatch.chdir("results")
    assert warpmark("site", "--output-dir", "../html").exit_code == 0
    assert sorted(path.name for path in kept.parent.iterdir()) == ["CNAME", "asv", "index.html"]
    assert not stale.exists()
    assert "7.0 µs" in (kept.parent / "index.html").read_text()


@pytest.mark.parametrize("name", ["index.html", "asv/notes.txt"])
def test_nobodys_files_are_overwritten(project, name):
    project.write(f"docs/{name}", "mine")
    before = contents("docs")
    assert "would be lost" in refusal("--output-dir", "docs")
    assert contents("docs") == before


def test_a_failure_leaves_the_old_site(project, monkeypatch, tmp_path):
    warpmark("site")
    before = contents("html")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "npm, which is not installed" in refusal("--offline")
    project.write("bin/npm", "#!/bin/sh\necho no registry >&2; exit 1").chmod(0o755)
    assert "no registry" in refusal("--offline")
    assert contents("html") == before


@pytest.mark.parametrize("text", ['{"version": 2, "resul', '{"name": "foreign"}'])
@pytest.mark.parametrize("name", ["benchmarks.json", f"{MACHINE}/machine.json", f"{MACHINE}/other.json"])
def test_a_truncated_or_foreign_file_is_named(project, name, text):
    path = project.write(f"results/{name}", text)
    assert str(path) in refusal()


def test_results_that_asv_would_skip_are_refused(project):
    path = project.results / MACHINE / "machine.json"
    path.unlink()
    assert str(path) in refusal()
    shutil.rmtree(project.results)
    assert "warpmark history" in refusal()


def test_a_clone_that_lacks_history_is_refused(project):
    project.git("branch", "--move", "trunk")
    assert "no branch 'main'" in refusal()
    project.write(".git/shallow", f"{project.commits[-1]}\n")
    assert "shallow" in refusal()


def test_a_commit_that_is_not_on_the_branch_is_left_out_with_a_note(project):
    project.record("f" * 40, {DEVICE: {("a", "forward"): 7e-6}})
    assert "ffffffff" in warpmark("site").stderr
    assert "5.0 µs" in Path("html/index.html").read_text()


def test_a_long_history_keeps_every_point_and_its_old_and_new_regressions(new_project, monkeypatch):
    monkeypatch.setattr(asv_pages, "NEWEST_POINTS", 10)
    monkeypatch.setattr(asv_pages, "SAMPLED_POINTS", 15)
    project = new_project(70)
    for index, commit in enumerate(project.commits):
        project.record(commit, {DEVICE: {("a", "forward"): 1.0 + (index >= 22) + (index >= 65)}})
    assert warpmark("site").exit_code == 0
    [(_, graph, *_, jumps)] = json.loads(Path("html/asv/regressions.json").read_text())["regressions"]
    assert [jump[:2] for jump in jumps] == [[20, 24], [None, 65]]
    assert len(json.loads(Path("html/asv", graph).read_text())) == 70
