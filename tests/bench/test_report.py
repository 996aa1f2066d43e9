import json
import math
from dataclasses import replace
from datetime import datetime

import pytest

from warpmark_bench import display, gpu, report
from warpmark_bench.calibration import Calibration
from warpmark_bench.measure import CaseResult, PassResult, RivalResult, Timing
from warpmark_bench.workloads import back_ends
from warpmark_bench.workloads.recurrent import CASES

CLOCKS = gpu.Clocks(1980, 2619, ["sw_power_cap"])
CALIBRATION = Calibration({"copy": [2**31 / 3e12], "product": [2 * 8192**3 / 8e14]}, CLOCKS)
TRAIN = CASES[2]


@pytest.fixture
def result():
    rivals = {
        "peer": RivalResult(False, 1e-3, Timing([400e-6], [900e-6])),
        "loop": RivalResult(True, 1e-7, Timing(call=[3000e-6])),
        "[red]broken": RivalResult(False, None, Timing(failure="OutOfMemoryError: [/x]")),
    }
    passes = {
        "forward": PassResult(1 << 20, Timing([90e-6, 100e-6, 500e-6], [150e-6]), rivals, CLOCKS),
        "forward_backward": PassResult(0, Timing(failure="wrong result")),
    }
    errors = {"context": {"relative": 2e-3}, "grad_query": {"relative": math.nan}}
    made = report.new_report("full", gpu.Identity("Card [bold]", "9.0", "580.1"))
    made["calibration"] = report.calibration_entry(CALIBRATION)
    made["cases"] = [report.case_entry(CaseResult(replace(TRAIN, name="[/case]"), errors, passes), CALIBRATION, None)]
    return made


def test_speedups_and_the_roofline_come_from_medians(result):
    forward = result["cases"][0]["passes"]["forward"]
    assert (forward["device_us"], forward["call_us"]) == (100, 150)
    assert forward["roofline_share"] == pytest.approx(TRAIN.cost("forward").bytes_moved / 3e12 / 100e-6)
    speedups = {name: (rival["device_speedup"], rival["call_speedup"]) for name, rival in forward["rivals"].items()}
    assert speedups == {"peer": (4, 6), "loop": (None, 20), "[red]broken": (None, None)}


def test_only_our_own_wrong_results_are_failures(result):
    assert report.failures(result) == ["[/case] forward_backward: wrong result"]


def test_the_saved_report_is_strict_json(result, tmp_path):
    report.save(result, tmp_path)
    (path,) = tmp_path.iterdir()
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert path.name == "report.json"
    assert (saved["format_version"], saved["profile"], saved["gpu"]["driver"]) == (1, "full", "580.1")
    assert datetime.fromisoformat(saved["timestamp"]).tzinfo
    assert saved["cases"][0]["errors"]["grad_query"]["relative"] is None


def test_outside_a_checkout_there_is_no_git_hash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report.new_report("compact", None)["git_hash"] is None


def test_the_tables_show_names_as_text(result, capsys):
    display.print_report(display.new_console(), result)
    printed = capsys.readouterr().out
    for text in ("Card [bold]", "[/case]", "[red]broken", "OutOfMemoryError: [/x]", "4.00×", "sw_power_cap", "nan"):
        assert text in printed


def test_the_backend_comparison_shows_its_statistics_with_the_time_and_commit(result, capsys):
    times = {"warpmark": back_ends.summary([1.0, 2.0, 6.0]), "NumPy": back_ends.summary([30.0, 30.0, 30.0])}
    result["cases"][0]["seed"] = {"calls_per_sample": 10, "failure": None, "back_ends": times}
    display.print_report(display.new_console(), json.loads(report.to_json(result | {"git_hash": "ab" * 20})))
    printed = " ".join(capsys.readouterr().out.split())
    assert f"{result['timestamp']}, commit abababab" in printed
    assert "samples mean variance median min max speed-up" in printed
    assert "warpmark 3 × 10 3.000 7.0e+00 2.000 1.000 6.000 1.00×" in printed
    assert "NumPy 3 × 10 30.000 0.0e+00 30.000 30.000 30.000 10.00×" in printed


def test_idling_is_not_throttling():
    assert gpu.throttle_reasons(0x1) == []
    assert gpu.throttle_reasons(0x1 | 0x4 | 0x40) == ["sw_power_cap", "hw_thermal_slowdown"]
