"""From `warpmark init` to a caught regression, with real asv runs. The commit itself says how long it takes."""

import json
import re
import shlex
import sys

import pytest
from typer.testing import CliRunner

import warpmark as wm
from tests.bench.repository import PLAIN_ASV, Repository
from warpmark_bench import gpu
from warpmark_bench.cli import app

pytestmark = pytest.mark.timeout(900)

BENCHMARK = """
import os, pathlib
import numpy as np
import toy
from warpmark_bench import Kernel, gpu, kernel


def timer(calls, samples):
    upset = pathlib.Path(os.environ["ASV_CONF_DIR"], "upset")
    factor = 2 if upset.exists() else 1
    upset.unlink(missing_ok=True)
    return {"": [factor * toy.SECONDS] * samples}


class Toy(Kernel):
    cases = {"small": 4, "large": 8}

    def inputs(self, size):
        with open(pathlib.Path(os.environ["ASV_CONF_DIR"], "measured"), "a") as log:
            log.write(f"{size} ")
        return {"x": np.ones(size, np.float32)}

    def function(self, x):
        return toy.FACTOR * x

    def reference(self, x):
        return 2 * x


gpu.is_present, kernel.synchronize, kernel.cupy = lambda: True, lambda: None, np
kernel.device_times = kernel.call_times = timer
"""
CALIBRATION = """
class Card:
    def track_copy(self):
        return 1.0

    def track_product(self):
        return 1.0
"""


def warpmark(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Repository(tmp_path)


@pytest.fixture
def toy(repository, monkeypatch):
    """A function that commits the toy kernel."""
    monkeypatch.setattr(wm, "require_device", lambda: None)
    monkeypatch.setattr(gpu, "identity", lambda: gpu.Identity("Toy Card", "9.0", "1"))
    monkeypatch.setenv("WARPMARK_CASES", "")
    warpmark("init")
    repository.write("benchmarks/example.py", BENCHMARK)
    repository.write("benchmarks/calibration.py", CALIBRATION)

    def commit(subject, seconds=1e-3, factor=2):
        repository.write("toy.py", f"SECONDS, FACTOR = {seconds}, float('{factor}')")
        return repository.commit(subject)[:8]

    return commit


def test_a_planted_slowdown_is_caught_and_the_printed_command_finds_it(repository, toy):
    commits = [toy("Start"), toy("Before"), toy("Slow", 1.04e-3), toy("After", 1.04e-3)]
    for commit in (commits[0], commits[-1]):
        warpmark("history", f"{commit}^!")
    printed = warpmark("check", status=1)
    assert f"in the 3 commits after {commits[0]}" in printed
    assert json.loads(warpmark("show", "--json"))[0]["device_us"] == 1040

    variable, _, *arguments = shlex.split(re.search("WARPMARK_CASES.*", printed)[0])
    repository.run(sys.executable, "-c", PLAIN_ASV, "machine", "--machine=test", "--os=any")
    found = repository.run(sys.executable, "-c", PLAIN_ASV, *arguments, **dict([variable.split("=")]))
    assert f"Greatest regression found: {commits[2]}" in found


def test_measuring_judges_the_branch_and_records_nothing(repository, toy):
    toy("Start")
    repository.git("switch", "--create", "work")
    slow = toy("Slow", 1.04e-3)
    assert f"Worse at {slow} Slow" in warpmark("check", "--measure", "--bench", "large", status=1)
    assert (repository.path / "measured").read_text() == "8 " * 6
    broken = toy("Broken", factor="nan")
    printed = warpmark("check", "--measure", slow, status=1)
    assert f"Worse at {broken} Broken" in printed
    assert "track_error(small, output) failed" in printed
    assert repository.git("status", "--porcelain") == "M measured"


def test_one_upset_round_raises_no_alarm(repository, toy):
    toy("Start")
    repository.write("upset", "")
    printed = warpmark("check", "--measure", "HEAD", "HEAD", "--bench", "device_time.*small")
    assert printed.count("Measuring") == 6


def test_a_pattern_that_matches_nothing_is_refused(toy):
    toy("Start")
    assert "no series in benchmarks/ matches 'lrage'" in warpmark("history", "--bench", "lrage", status=2)


def test_the_example_is_found_and_without_a_gpu_is_skipped(repository):
    warpmark("init")
    repository.commit()
    repository.run(sys.executable, "-m", "warpmark_bench", "history", CUDA_VISIBLE_DEVICES="")
    (series,) = repository.series().values()
    assert series["example.Softplus.track_device_time"] == series["calibration.Card.track_copy"] == {}


def test_init_overwrites_nothing_and_leaves_other_scripts_alone(repository):
    theirs = {"benchmarks/run.py": "exit(1)", "results/a.json": "{}", ".github/workflows/warpmark.yml": "mine"}
    for name, text in theirs.items():
        repository.write(name, text)
    repository.write("setup.py", "")
    assert "kept  .github/workflows/warpmark.yml" in warpmark("init")
    config = json.loads((repository.path / "asv.conf.json").read_text())
    assert (config["benchmark_dir"], config["results_dir"]) == ("asv_benchmarks", "asv_results")
    assert "pip wheel" in config["build_command"][0]

    repository.write("asv_benchmarks/example.py", "edited")
    repository.commit()
    assert "wrote" not in warpmark("init")
    assert repository.git("status", "--porcelain") == ""
    assert {name: (repository.path / name).read_text() for name in theirs} == theirs


def test_the_site_shows_the_kernel(repository, toy):
    toy("Start")
    warpmark("history")
    warpmark("site", "--output-dir", "site")
    assert "large" in (repository.path / "site/index.html").read_text()
