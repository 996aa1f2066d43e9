"""Drawing, ranking, surviving crashes, and the command."""

import hashlib
import json
import os
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from warpmark_bench import gpu, report
from warpmark_bench.arrays import LAYOUTS
from warpmark_bench.calibration import Calibration
from warpmark_bench.cli import app
from warpmark_bench.measure import CaseResult, PassResult, RivalResult, Timing
from warpmark_bench.sweep import problems, ranking, running
from warpmark_bench.sweep.families import FAMILIES
from warpmark_bench.sweep.worker import CrashError, Worker

CALIBRATION = Calibration({"copy": [1e-3], "product": [1e-3]}, gpu.Clocks(1980, 2619, []))


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def entry(case, peers, failure=None):
    """warpmark takes 1 s through CuPy and 2 s through PyTorch."""
    rivals = {name: RivalResult(False, 0, Timing([seconds], [seconds])) for name, seconds in peers.items()}
    rivals["broken"] = RivalResult(False, None, Timing(failure="no kernel"))
    timed = PassResult(0, Timing([1], [1]), rivals, None, Timing([2], [2]))
    passes = {"forward": PassResult(0, Timing(failure=failure)) if failure else timed}
    return report.case_entry(CaseResult(case, {}, passes), CALIBRATION, None)


def test_a_seed_means_the_same_problems_everywhere():
    described = "\n".join(case.description for case in problems.select([], 1))
    assert hashlib.sha256(described.encode()).hexdigest()[:12] == "20d0d6bdbc6e"


def test_a_name_gives_its_problem_whatever_else_is_drawn():
    drawn = problems.select([], 7)
    assert len({case.name for case in drawn}) == 30 * len(FAMILIES)
    assert problems.select([drawn[100].name], None) == [drawn[100]]
    assert problems.select(["paged"], 7, 3) == [case for case in drawn if case.family == "paged"][:3]
    assert drawn[0].description != problems.select([], 8)[0].description


@pytest.mark.parametrize("seed", range(5))
def test_every_sweep_covers_the_hard_sizes(seed):
    recurrent, dense, paged, matmul = (problems.select([family], seed) for family in list(FAMILIES)[:4])
    assert {(16, 16), (32768, 256)} <= {(case.key_width, case.value_width) for case in recurrent}
    assert {40, 72, 80, 96, 192, 256, 512} <= {case.width for case in dense}
    assert {1, 256} <= {case.page_size for case in paged}
    assert any(min(case.rows) == 1 and max(case.rows) >= 16 for case in paged)
    assert any(case.key_ends for case in dense) and any(case.length % 8 for case in dense)
    assert any(case.shapes[0][-2] <= 64 and case.shapes[1][-1] >= 1024 for case in matmul)
    for cases in (recurrent, dense, paged, matmul):
        assert {case.layout for case in cases} == set(LAYOUTS)
        assert {case.dtype for case in cases} == {"float32", "float16", "bfloat16"}
        flops = [case.cost("forward").tensor_flops for case in cases]
        assert max(flops) > 1000 * min(flops)


def test_passes_are_ranked_against_their_fastest_peer_and_grouped():
    dense = problems.select(["attention"], 1)
    single = [case for case in dense if case.dtype == "float32"]
    half = [case for case in dense if case.dtype != "float32"]
    cases = [entry(single[0], {"a": 9, "b": 8}), entry(single[1], {"a": 2}), entry(single[2], {})]
    cases += [entry(half[0], {"a": 0.5, "a deterministic": 3}), entry(half[1], {}, "wrong result")]
    rows = ranking.ranking(cases)
    assert [(row["peer"], row["speedup"], row["torch_speedup"]) for row in rows] == [
        *(("a", 0.5, 0.25), ("a", 2, 1), ("a deterministic", 3, 1.5), ("b", 8, 4), (None, None, None))
    ]
    means = {mean["group"]: (mean["speedup"], mean["worst"], mean["without_peer"]) for mean in ranking.means(rows)}
    assert means == {
        "float32 attention": pytest.approx((4, 1, 1)),
        "deterministic backward": pytest.approx((3, 1.5, 0)),
        "the rest": pytest.approx((0.5, 0.25, 0)),
    }


@pytest.mark.parametrize(
    ("check_health", "work", "message", "is_replaced"),
    [
        (int, (int, "x"), "ValueError", False),
        (len, (int, "x"), "ValueError", True),
        (int, (os._exit, 3), "status 3", True),
        (int, (time.sleep, 60), "no result after", True),
    ],
)
def test_the_worker_goes_on_after_a_crash(check_health, work, message, is_replaced):
    with closing(Worker(check_health)) as worker:
        first = worker.run(60, os.getpid)
        with pytest.raises(CrashError, match=message):
            worker.run(2, *work)
        assert (worker.run(60, os.getpid) != first) == is_replaced


def test_crashes_and_wrong_results_cost_no_other_problem_its_figures(monkeypatch, tmp_path):
    saved_before = []

    def run(_worker, _seconds, function, *arguments):
        if function is running.calibrate:
            return CALIBRATION
        if function is running.warm_up or arguments[0].name == "matmul_5_1":
            raise CrashError("illegal address")
        saved_before.append((tmp_path / "report.json").exists())
        return entry(arguments[0], {"peer": 3}, "wrong result" if arguments[0].name == "matmul_5_2" else None)

    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr("warpmark_bench.commands.bench.find_gpu", lambda *_: gpu.Identity("Card", "9.0", "580"))
    result = bench("--sweep", 5, "matmul", "--problems", 4, "--output-dir", tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert result.exit_code == 1 and saved_before == [False, True, True]
    assert "matmul_5_1 crashed: illegal address" in result.stderr and "matmul_5_2 forward: wrong" in result.stderr
    assert [row["case"] for row in saved["sweep"]["ranking"]] == ["matmul_5_0", "matmul_5_3"]
    assert "3.00×" in result.stdout and "1.50×" in result.stdout and "Geometric means" in result.stdout


def test_without_a_gpu_the_problems_are_listed(monkeypatch):
    monkeypatch.setattr("warpmark_bench.commands.bench.find_gpu", lambda *_: None)
    assert problems.draw("paged", 3, 4).description in bench("paged_3_4").stdout


@pytest.mark.parametrize("arguments", [("--sweep", 1, "train"), ("paged_3_4", "matmul")])
def test_a_name_that_is_no_part_of_a_sweep_is_refused(arguments):
    result = bench(*arguments)
    assert result.exit_code == 2 and arguments[-1] in result.stderr


@pytest.mark.gpu
def test_a_small_sweep_is_right_and_timed(tmp_path):
    result = bench("--sweep", 1, "--problems", 1, "--peers", "baseline,torch,fallback", "--output-dir", tmp_path)
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "report.json").read_text())["sweep"]["ranking"]
    assert {row["family"] for row in rows if row["us"]} == set(FAMILIES)
