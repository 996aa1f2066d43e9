"""Real asv runs, in scratch repositories and with no package index."""

import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from virtualenv.seed.wheels.embed import BUNDLE_FOLDER

from tests.bench.repository import PLAIN_ASV, WARPMARK, Repository
from warpmark_bench.history import Shard
from warpmark_bench.runner import machine_name

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
HISTORY = [*WARPMARK, "history", "--wheels", str(BUNDLE_FOLDER)]  # it has setuptools
PROBE = """
import os, pathlib, subprocess, sys, time
import warpmark, warpmark_bench

def track_kernels():
    hold = pathlib.Path(os.environ["ASV_CONF_DIR"], f"hold-{warpmark.MARK}")
    if hold.exists():
        hold.with_name("held").touch()
        time.sleep(600)
    return warpmark.MARK

def track_yardstick():
    return warpmark_bench.MARK

def track_child_process():
    code = "import warpmark, warpmark_bench; print(100 * warpmark.MARK + warpmark_bench.MARK)"
    return int(subprocess.check_output([sys.executable, "-c", code]))
"""


def like_ours(path, *copied):
    for name in ("asv.conf.json", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, path)
    for name in copied:
        shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    return Repository(path)


def mark(repository, number):
    for package in ("warpmark", "warpmark_bench"):
        repository.write(f"src/{package}/__init__.py", f"MARK = {number}\n")


@pytest.fixture
def marked(tmp_path):
    """Both packages are marked 1 and 2 in two commits, and 7 in the checkout."""
    repository = like_ours(tmp_path)
    repository.write("benchmarks/__init__.py", "")
    repository.write("benchmarks/probe.py", PROBE)
    repository.commits = []
    for number in (1, 2):
        mark(repository, number)
        repository.commits.append(repository.commit())
    mark(repository, 7)
    return repository


def test_kernels_come_from_the_commit_and_the_yardstick_from_the_checkout(marked):
    marked.run(*HISTORY, "main")
    assert marked.series() == {
        commit: {
            "probe.track_kernels": {(): number},
            "probe.track_yardstick": {(): 7},
            "probe.track_child_process": {(): 100 * number + 7},
        }
        for number, commit in enumerate(marked.commits, 1)
    }


def test_ctrl_c_keeps_finished_commits_and_the_next_run_does_the_rest(marked):
    older, newer = marked.commits
    marked.write("hold-1", "")
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    with subprocess.Popen([*HISTORY, "main"], cwd=marked.path, preexec_fn=heed_ctrl_c) as process:
        while process.poll() is None and not (marked.path / "held").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode != 0
    assert list(marked.series()) == [newer]

    (marked.path / "hold-1").unlink()
    printed = marked.run(*HISTORY, "main")
    assert f"{newer[:8]} already recorded" in printed
    assert marked.series()[older]["probe.track_kernels"] == {(): 1}


def test_a_shard_records_its_own_commits_and_a_failed_series_exits_1(marked):
    marked.write("benchmarks/broken.py", "def track_it():\n    raise RuntimeError('planted')\n")
    older = marked.commits[0]
    assert f"some series failed at {older[:8]}" in marked.run(*HISTORY, "main", "--shard", "2/2", status=1)
    assert {commit: series["broken.track_it"] for commit, series in marked.series().items()} == {older: {(): None}}


def test_a_commit_that_does_not_build_is_skipped(marked):
    good = (marked.path / "pyproject.toml").read_text()
    marked.write("pyproject.toml", good.replace("setuptools.build_meta", "no_such_back_end"))
    broken = marked.commit()
    marked.write("pyproject.toml", good)
    assert f"{broken[:8]} skipped: it does not build" in marked.run(*HISTORY, "main~2..main")
    assert list(marked.series()) == [marked.commits[1]]
    assert "no commit of the range builds" in marked.run(*HISTORY, status=2)


def test_a_selection_is_widened_and_never_costs_recorded_series(marked):
    def recorded_after(*arguments):
        printed = marked.run(*HISTORY, *arguments)
        return "already recorded" not in printed, sorted(name[12:] for name in marked.series()[marked.commits[1]])

    assert recorded_after("--bench", "kernels") == (True, ["kernels"])
    assert recorded_after("--bench", "kernels") == (False, ["kernels"])
    assert recorded_after("--bench", "yardstick") == (True, ["kernels", "yardstick"])
    assert recorded_after() == (True, ["child_process", "kernels", "yardstick"])
    assert recorded_after("--bench", "kernels", "--redo") == (True, ["child_process", "kernels", "yardstick"])


def test_a_shallow_clone_is_refused(marked):
    marked.git("clone", "--depth=1", marked.path.as_uri(), "shallow")
    marked.path /= "shallow"
    assert "git fetch --unshallow" in marked.run(*HISTORY, status=2)


@pytest.mark.parametrize(("commit_range", "message"), [("nowhere..main", "nowhere"), ("main..main", "no commits")])
def test_a_bad_range_is_explained(marked, commit_range, message):
    printed = marked.run(*HISTORY, commit_range, status=2)
    assert message in printed
    assert "Traceback" not in printed


def test_plain_asv_runs_and_publishes_the_series_that_need_no_gpu(tmp_path):
    repository = like_ours(tmp_path, "src", "benchmarks")
    commit = repository.commit()
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(BUNDLE_FOLDER), "CUDA_VISIBLE_DEVICES": ""}
    for arguments in (
        ["machine", "--machine=test", "--os=any"],
        ["run", "--show-stderr", "--bench=^kernels|^calibration|seed64', 'forward'"],
        ["publish"],
    ):
        repository.run(sys.executable, "-c", PLAIN_ASV, *arguments, **offline)

    series = repository.series()[commit]
    assert 0 < series["kernels.Resources.track_registers"]["recurrent.sweep_forward", "bfloat16"] <= 255
    for skipped in ("recurrent.Passes.track_device_time", "recurrent.SeedCalls.time_call"):
        assert series[skipped] == {}
    site = json.loads((tmp_path / ".asv/html/index.json").read_text())
    assert commit in site["revision_to_hash"].values()


def test_shards_share_out_a_range():
    commits = list("abcde")
    assert [Shard.parse(f"{index}/3").pick(commits) for index in (1, 2, 3)] == [["a", "d"], ["b", "e"], ["c"]]


def test_the_machine_is_the_gpu_model():
    assert machine_name("NVIDIA H100 80GB HBM3") == "nvidia-h100-80gb-hbm3"
