"""The gate on recorded results, which asv writes here from made-up samples."""

import json
import math
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
from asv.results import Results
from asv.runner import BenchmarkResult
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from tests.bench.repository import Repository
from warpmark_bench.cli import app
from warpmark_bench.recorded import CARD_KEY

ROOT = Path(__file__).parents[2]
DEVICE, CALL = "family.Passes.track_device_time", "family.Passes.track_call_time"
SERIES = {  # by a short name: the benchmark, its unit and its usual value
    "device": (DEVICE, "seconds", 200e-6),
    "call": (CALL, "seconds", 220e-6),
    "first_call": ("family.FirstCall.track_first_call", "seconds", 2.0),
    "scratch": ("family.Passes.track_scratch_memory", "bytes", 1024),
    "error": ("family.Accuracy.track_error", "relative L2 error", 5e-8),
    "spills": ("kernels.Resources.track_spills", "bytes", 0),
    "registers": ("kernels.Resources.track_registers", "registers", 100),
    "copy": ("calibration.Card.track_copy", "seconds", 700e-6),
    "product": ("calibration.Card.track_product", "seconds", 1400e-6),
    "launches": ("calibration.Card.track_launches", "seconds", 100e-6),
    "host_copy": ("calibration.Card.track_host_copy", "seconds", 2e-3),
}


class Tracked(Repository):
    case = "train"

    def record(self, subject="Change", gpu="card", version="1", spread=0.002, card="one", **changes):
        """Commits and records. A change is a factor for a time, else a value; None fails and NaN is skipped."""
        commit, declared = self.commit(subject), {"version": 2}
        results = Results({"machine": gpu, "gpu": gpu}, {}, commit, 0, "3.12", "shared", {})
        for short, (name, unit, usual) in SERIES.items():
            is_time, params = unit == "seconds", [] if "Card" in name else [[repr(self.case)], ["'forward'"]]
            value = changes.get(short, 1 if is_time else usual)
            value = value * usual if is_time and value is not None else value
            samples = None
            if is_time and short != "first_call" and value is not None and not math.isnan(value):
                samples = [value * (1 + spread * (index - 10) / 5) for index in range(21)]
            declared[name] = {"name": name, "version": version, "params": params, "unit": unit}
            declared[name]["param_names"] = ["case", "pass"][: len(params)]
            result = BenchmarkResult([value], [samples], [samples and 1], 0, "", None)
            results.add_result(declared[name], result, record_samples=True)
        results.save(str(self.path / "results"))
        path = self.path / f"results/{gpu}/{commit[:8]}-shared.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {CARD_KEY: card}))
        self.write("results/benchmarks.json", json.dumps(declared))
        return commit

    def accept(self, series, size):
        with (self.path / "pyproject.toml").open("a") as file:
            file.write(f'[[tool.warpmark.accept]]\nseries = "{series}"\nsize = "{size}"\nreason = "more accurate"\n')


@pytest.fixture
def tracked(tmp_path, monkeypatch):
    """Has one recorded commit."""
    shutil.copy(ROOT / "asv.conf.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    repository = Tracked(tmp_path)
    repository.first = repository.record()
    return repository


def check(*arguments, status):
    result = CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"device": 1.029},
        {"device": 0.5, "call": 0.5, "scratch": 0},
        {"error": 1e-7},
        {"registers": 200},
        {"first_call": 1.9},
        {"device": 1.06, "call": 1.06, "copy": 1.06, "product": 1.06},
        {"call": 1.08, "launches": 1.8},
    ],
)
def test_what_is_no_regression(tracked, changes):
    tracked.record(**changes)
    assert "No regression" in check(status=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"device": 1.04}, "track_device_time(train, forward) rose by 4.0%, from 200.0 µs to 208.0 µs"),
        ({"device": 1.08, "copy": 1.01, "product": 1.01}, "rose by 6.9%"),
        ({"device": 1.02, "copy": 0.95, "product": 0.95}, "rose by 7.4%"),
        ({"call": 1.1}, "track_call_time(train, forward) rose by 10.0%"),
        ({"error": 1.1e-7}, "from 5.00e-08 to 1.10e-07"),
        ({"spills": 8}, "track_spills(train, forward) rose, from 0 bytes to 8 bytes"),
        ({"scratch": 1025}, "to 1,025 bytes"),
        ({"error": None}, "track_error(train, forward) failed"),
        ({"error": math.inf}, "track_error(train, forward) failed"),
        ({"registers": None}, "failed"),
        ({"device": math.nan}, "track_device_time(train, forward) vanished"),
        ({"spills": 8, "copy": 2}, "to 8 bytes"),
    ],
)
def test_what_is_a_regression(tracked, changes, words):
    commit = tracked.record("Planted", **changes)
    printed = check(status=1)
    assert f"Worse at {commit[:8]} Planted" in printed
    assert words in printed


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"device": 1.05, "spread": 0.08}, "within the noise"),
        ({"device": 1.09, "product": 1.1}, "within the noise"),
        ({"device": 1.05, "copy": None}, "within the noise"),
        ({"device": 1.04, "card": "another"}, "within the noise"),
        ({"device": 1.0395, "copy": 1.0065, "product": 0.998}, "within the noise"),  # decoding on two real H100s
        ({"call": 1.04, "host_copy": 1.6}, "within the noise"),
        ({"first_call": 3}, "one sample each"),
        ({"device": 2, "copy": 2, "product": 2}, "too far apart"),
        ({"device": 2, "version": "2"}, "changed their version"),
        ({"gpu": "other"}, "fewer than two commits"),
    ],
)
def test_what_cannot_be_judged(tracked, changes, words):
    tracked.record(**changes)
    assert words in check(status=2)


def test_a_model_with_nothing_to_compare_is_no_pass_and_no_obstacle(tracked):
    for _ in range(2):
        tracked.record(gpu="no-gpu", **dict.fromkeys(SERIES, math.nan))
    assert "0 series compared" in check(status=2)
    tracked.record()
    check(status=0)


def test_what_another_card_leaves_in_doubt_is_caught_back_on_the_first(tracked):
    for _ in range(2):
        tracked.record(card="another", device=0.999)
    planted = tracked.record(card="a third", device=1.04)
    check(status=2)
    tracked.record(device=1.04)
    assert f"Worse at {planted[:8]}" in check(status=1)


def test_creep_is_drift(tracked):
    for percent in (1, 2, 3):
        tracked.record(device=1 + percent / 100 - 1e-9)
        check(status=0)
    tracked.record(device=1.04)
    printed = check(status=1)
    assert "drifted by 4.0%, from its best sustained level of 200.0 µs" in printed
    assert f"in the 4 commits after {tracked.first[:8]}" in printed


def test_one_lucky_run_is_no_sustained_level_but_two_are(tracked):
    for factor in (0.95, 0.975, 1):
        tracked.record(device=factor)
    check(status=0)
    for factor in (0.95, 0.95, 0.975, 1):
        tracked.record(device=factor)
    check(status=1)


@pytest.mark.parametrize("changes", [{"device": 1.1}, {"error": None}, {"scratch": math.nan}])
def test_a_regression_stays_with_its_commit_until_it_is_fixed(tracked, changes):
    tracked.record()
    planted = tracked.record("Planted", **changes)
    tracked.record(**changes)
    for arguments in ([], [tracked.first], [tracked.first, "main"]):
        assert f"Worse at {planted[:8]} Planted" in check(*arguments, status=1)
    check(tracked.first, f"{planted}^", status=0)
    tracked.record()
    check(status=0)


def test_a_series_that_always_scatters_is_never_called_a_regression(tracked):
    noise = random.Random(0)
    for index in range(24):
        tracked.record(device=noise.gauss(1, 0.03))
        if index > 8:
            assert CliRunner().invoke(app, ["check"]).exit_code != 1
    tracked.record(device=1.5)
    check(status=1)


@pytest.mark.parametrize("is_added_afterwards", [False, True])
def test_an_accepted_regression_covers_one_step(tracked, is_added_afterwards):
    if is_added_afterwards:
        tracked.record(device=1.1, call=1.1)
    tracked.accept("family.Passes.track_*_time('train','forward')", "10%")
    if not is_added_afterwards:
        tracked.record(device=1.1, call=1.1)
    assert "more accurate" in check(status=0)
    tracked.record(device=1.21)
    check(status=1)
    for _ in range(3):
        tracked.record(device=1.1)
        check(status=0)
    tracked.record(device=1.15)
    check(status=1)


@pytest.mark.parametrize(
    ("series", "size", "changes"),
    [
        (DEVICE, "5%", {"device": 1.1}),
        (DEVICE, "9 bytes", {"device": 1.1}),
        (DEVICE, "removed", {"device": None}),
        (CALL, "10%", {"device": 1.1}),
        ("*spills", "8 bytes", {"spills": 12}),
    ],
)
def test_an_entry_covers_no_more_than_it_names(tracked, series, size, changes):
    tracked.accept(series, size)
    tracked.record(**changes)
    check(status=1)


@pytest.mark.parametrize("changes", [{"device": 1.075}, {"spills": 8}, {"error": 1e-6}, {"scratch": math.nan}])
def test_the_suggested_entry_works_once_it_has_a_reason(tracked, changes):
    tracked.record(**changes)
    entry = re.search(r'\[\[tool.*reason = ""', check(status=1), re.DOTALL)[0]
    tracked.write("pyproject.toml", entry)
    assert "must have text for its reason" in check(status=2)
    tracked.write("pyproject.toml", "\ufeff" + entry.replace('""', '"why"').replace("\n", "\r\n"))
    assert "Accepted" in check(status=0)
    tracked.record(**changes)
    assert "Accepted" not in check(status=0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.warpmark", "not valid TOML"),
        ("[tool.warpmark.accept]\nseries = 'a'", "double brackets"),
        ("[[tool.warpmark.accepted]]", "takes `sources` and `accept`"),
        ("[[tool.warpmark.accept]]\nseries = 'a'\nsize = 0.08\nreason = 'b'", 'a size such as "8%"'),
        ("[[tool.warpmark.accept]]\nseries = 'a'\nsize = '8%'", "must have `series`, `size` and `reason`"),
        ("[tool.warpmark]\nsources = 'src'", "a list of paths"),
    ],
)
def test_bad_settings_are_explained(tracked, text, words):
    tracked.record()
    tracked.write("pyproject.toml", text)
    assert words in check(status=2)


def test_a_mistyped_entry_is_pointed_out(tracked):
    tracked.record()
    tracked.accept("famly.*", "5%")
    assert "famly.* names no series" in check(status=0)


def test_changed_sources_are_a_note_unless_fresh_results_are_required(tracked):
    tracked.record()
    tracked.write("README.md", "words")
    check("--require-fresh", status=0)
    tracked.write("kernel.cu", "code")
    assert "kernel.cu" in check(status=0)
    tracked.commit()
    assert "kernel sources have changed" in check("--require-fresh", status=2)
    tracked.write("pyproject.toml", '[tool.warpmark]\nsources = ["src"]')
    check("--require-fresh", status=0)


def test_another_branch_does_not_count_and_every_gpu_model_does(tracked):
    tracked.record()
    tracked.commit()
    tracked.git("switch", "--create", "side")
    side = tracked.record(device=2)
    tracked.git("switch", "main")
    check(status=0)
    check("main~", side, status=1)
    tracked.record(gpu="other")
    check(status=0)
    tracked.record(gpu="other", spills=4)
    check(status=1)


def test_a_shallow_clone_or_an_unknown_commit_cannot_be_judged(tracked, monkeypatch):
    tracked.record(device=2)
    tracked.commit()
    assert "no commit 'nowhere'" in check("nowhere", status=2)
    assert "has no results for" in check(tracked.first, "main", status=2)
    tracked.git("clone", "--depth=2", tracked.path.as_uri(), "shallow")
    monkeypatch.chdir("shallow")
    assert "shallow" in check(status=2)


@pytest.mark.parametrize("name", ["card/stray.json", "card/machine.json", "benchmarks.json"])
def test_a_damaged_file_is_named(tracked, name):
    tracked.record()
    tracked.write(f"results/{name}", '{"version": 2, "a": {')
    assert f"results/{name} is truncated" in check("--markdown", "out/gate.md", status=2)
    assert name in Path("out/gate.md").read_text()


def test_subjects_and_cases_stay_text(tracked):
    subject, tracked.case = "<img src=x> ``*a*`` [b](c) @d \x1b[2J`", "it's <b>|`$(x)` [1]"
    shutil.rmtree("results")
    tracked.record()
    tracked.record(subject, device=1.1)
    printed = check("--markdown", "gate.md", status=1)
    assert "\x1b" not in printed
    html = MarkdownIt().render(Path("gate.md").read_text())
    assert set(re.findall(r"<(\w+)", html)) == {"h2", "h3", "p", "ul", "li", "code", "pre"}
    assert "<code>&lt;img src=x&gt; ``*a*`` [b](c) @d" in html
    words = shlex.split(re.search(r"WARPMARK_CASES=.*", printed)[0])
    assert words[0] == f"WARPMARK_CASES={tracked.case}"
    assert re.search(words[-1], f"{DEVICE}({tracked.case!r}, 'forward')")
