"""The commands that need no GPU."""

import json
import math
import shutil
from pathlib import Path

import pytest
from asv.results import Results
from asv.runner import BenchmarkResult
from typer.testing import CliRunner

import warpmark as wm
from warpmark_bench.cli import app
from warpmark_bench.runner import machine_name

ROOT = Path(__file__).parents[2]


def warpmark(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def record(gpu, commit, date, seconds):
    """Has asv write one commit's times for the cases "a" and "b"."""
    results = Results({"machine": machine_name(gpu), "gpu": gpu}, {}, commit * 40, date, "3.12", "shared", {})
    for method, factor in (("track_device_time", 1), ("track_call_time", 2)):
        benchmark = {"name": f"family.Passes.{method}", "version": "1", "params": [["'a'", "'[b]'"], ["'forward'"]]}
        values = [value and value * factor for value in seconds]
        results.add_result(benchmark, BenchmarkResult(values, [None] * 2, [None] * 2, 0, "", None))
    results.save("results")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copy(ROOT / "asv.conf.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise wm.NoDeviceError("no usable GPU: the driver is missing")

    monkeypatch.setattr(wm, "require_device", refuse)


def test_show_gives_each_gpus_newest_timed_commit(checkout):
    record("Card One", "f", 1000, [9e-6, 9e-6])
    record("Card One", "a", 2000, [5e-6, None])
    record("Card One", "b", 3000, [math.nan, math.nan])
    record("Card Two", "f", 1000, [7e-6, 8e-6])
    rows = json.loads(warpmark("show", "--json").stdout)
    common = {"family": "family", "pass": "forward", "gpu": "Card One", "commit": "a" * 40}
    assert rows[:2] == [
        common | {"case": "a", "device_us": 5, "call_us": 10},
        common | {"case": "[b]", "device_us": None, "call_us": None},
    ]
    assert [(row["gpu"], row["device_us"]) for row in rows[2:]] == [("Card Two", 7), ("Card Two", 8)]


def test_show_works_from_a_subfolder_and_keeps_names_as_text(checkout, monkeypatch):
    record("Card [red]", "a", 1000, [5e-6, 6e-6])
    monkeypatch.chdir("results")
    printed = warpmark("show").stdout
    assert "Recorded on Card [red] at commit aaaaaaaa" in printed
    assert "[b]" in printed


def test_show_with_nothing_recorded(checkout):
    assert json.loads(warpmark("show", "--json").stdout) == []
    assert "No times are recorded" in warpmark("show").stdout


@pytest.mark.parametrize("content", [b'{"commit_hash": "ab', b"", b"[1]", b"7", b'{"version": 2}', b"\xff\xfe"])
def test_a_truncated_or_foreign_result_is_named(checkout, content):
    record("Card", "a", 1000, [5e-6, 6e-6])
    Path("results/card/stray.json").write_bytes(content)
    result = warpmark("show")
    assert result.exit_code == 2
    assert "results/card/stray.json is truncated or is not an asv result" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["bench", "[seed65]"],
            "no family or case is called '[seed65]'; choose from recurrent, attention, paged, matmul",
        ),
        (["bench", "--peers", "jax"], "baseline, torch, fallback, compiled, fla, flashinfer, not 'jax'"),
        (["bench", "--repetitions", "0"], "--repetitions"),
        (["bench", "--require-gpu"], "no usable GPU: the driver is missing"),
        (["bench", "--output-dir", "asv.conf.json/report"], "asv.conf.json/report"),
        (["kernels", "--arch", "sm_75"], "'sm_75', but must be one of sm_80"),
        (["history", "--shard", "0/2"], "I from 1 to N"),
        (["history", "--wheels", "."], "holds no wheels"),
        (["history", "--require-gpu"], "no usable GPU"),
        (["history", "--bench", "("], "'(' is no regular expression"),
        (["check", "--bench", "a"], "go with --measure"),
        (["init"], "not a git repository"),
        (["history"], "not a git repository"),
    ],
)
def test_bad_input_is_explained(checkout, no_gpu, arguments, message):
    result = warpmark(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_outside_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "there is no asv.conf.json" in warpmark("show").stderr


def test_kernels_lists_resources():
    kernels = json.loads(warpmark("kernels", "--json").stdout)
    assert "wgmma" in {kernel["tensor_instruction"] for kernel in kernels}
    assert all(0 < kernel["registers"] <= 255 for kernel in kernels)


def test_bench_without_a_gpu_says_so_first_and_times_nothing(checkout, no_gpu):
    record("Card", "a", 1000, [5e-6, 6e-6])
    result = warpmark("bench", "--output-dir", "out")
    assert result.exit_code == 0
    assert result.output.startswith("no usable GPU: the driver is missing")
    assert "Kernels compiled for sm_90a" in result.stdout
    assert "Recorded on Card" in result.stdout
    saved = json.loads(Path("out/report.json").read_text())
    assert (saved["gpu"], saved["cases"], len(saved["recorded"])) == (None, [], 2)
