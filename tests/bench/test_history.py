"""Real asv runs, in scratch repositories and with no package index."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from virtualenv.seed.wheels.embed import BUNDLE_FOLDER

from warpmark_bench import recorded
from warpmark_bench.history import Shard, machine_name

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[2]
HISTORY = [sys.executable, "-m", "warpmark_bench", "history", "--wheels", str(BUNDLE_FOLDER)]  # it has setuptools
# asv would write its list of machines to the home folder. Moving HOME would also move the warm kernel cache.
PLAIN_ASV = """
import asv.machine, asv.main
asv.machine.MachineCollection.get_machine_file_path = lambda: "machines.json"
asv.main.main()
"""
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


class Repository:
    def __init__(self, path, *copied):
        self.path = path
        for name in ("asv.conf.json", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, path)
        for name in copied:
            shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def mark(self, number):
        for package in ("warpmark", "warpmark_bench"):
            self.write(f"src/{package}/__init__.py", f"MARK = {number}\n")

    def commit(self):
        self.git("add", ".")
        self.git("commit", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def run(self, *command, status=0, **variables):
        done = subprocess.run(command, cwd=self.path, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def series(self):
        runs = [run for runs in recorded.load(self.path).machines.values() for run in runs]
        return {run.commit: {name: result.values for name, result in run.results.items()} for run in runs}


@pytest.fixture
def marked(tmp_path):
    """Both packages are marked 1 and 2 in two commits, and 7 in the checkout."""
    repository = Repository(tmp_path)
    repository.write("benchmarks/__init__.py", "")
    repository.write("benchmarks/probe.py", PROBE)
    repository.commits = []
    for number in (1, 2):
        repository.mark(number)
        repository.commits.append(repository.commit())
    repository.mark(7)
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


@pytest.mark.parametrize(("commit_range", "message"), [("nowhere..main", "nowhere"), ("main..main", "no commits")])
def test_a_bad_range_is_explained(marked, commit_range, message):
    printed = marked.run(*HISTORY, commit_range, status=2)
    assert message in printed
    assert "Traceback" not in printed


def test_plain_asv_runs_and_publishes_the_series_that_need_no_gpu(tmp_path):
    repository = Repository(tmp_path, "src", "benchmarks")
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
