"""The timers and the measuring, on a GPU."""

import json
from contextlib import nullcontext
from dataclasses import dataclass

import cupy
import pytest
from typer.testing import CliRunner

from warpmark_bench.cli import app
from warpmark_bench.errors import ELEMENTWISE_METRICS
from warpmark_bench.measure import measure
from warpmark_bench.timing import call_times
from warpmark_bench.workload import Cost, Rival, Workload

pytestmark = pytest.mark.gpu

SIZE = 1 << 16


@dataclass(frozen=True)
class Quadrupling(Workload):
    """Multiplies by 2, into scratch memory, and then by `factor`."""

    factor: float = 2.0
    shape = str(SIZE)

    def is_implemented(self):
        return True

    def inputs(self):
        return {"x": cupy.arange(SIZE, dtype=cupy.float32)}

    def calls(self, inputs):
        return {"forward": lambda: {"y": 2 * inputs["x"] * self.factor}}

    def reference(self, inputs):
        return {"y": 4 * inputs["x"].astype(cupy.float64)}

    def cost(self, pass_name):
        return Cost(8 * SIZE, 0)

    def rivals(self, inputs, reference, kinds):
        calls = {"forward": lambda: 4 * inputs["x"]}
        errors = {"right": lambda: 0.0, "wrong": lambda: 0.5, "crashing": lambda: 1 / 0}
        return nullcontext([Rival(name, calls, error) for name, error in errors.items()])


class Uncaptured(Quadrupling):
    """Right, but its work never reaches the graph."""

    def calls(self, inputs):
        results = {"y": 4 * inputs["x"]}

        def call():
            inputs["x"].copy()
            return results

        return {"forward": call}


def test_a_right_result_is_timed_beside_its_right_rivals():
    forward = measure(Quadrupling("toy", "toy", "float32", False)).passes["forward"]
    assert (len(forward.timing.device), len(forward.timing.call)) == (20, 30)
    assert forward.scratch_bytes == 4 * SIZE
    samples = {name: len(rival.timing.call) for name, rival in forward.rivals.items()}
    assert samples == {"right": 30, "wrong": 0, "crashing": 0}


@pytest.mark.parametrize(("kind", "factor"), [(Quadrupling, 2.0001), (Quadrupling, float("nan")), (Uncaptured, 2.0)])
def test_a_wrong_result_is_never_timed(kind, factor):
    timing = measure(kind("toy", "toy", "float32", False, factor)).passes["forward"].timing
    assert "wrong result" in timing.failure
    assert timing.device == timing.call == []


def test_calls_take_turns_to_go_first():
    order = []
    times = call_times({"a": lambda: order.append("a"), "b": lambda: order.append("b")}, samples=2, warmup=1)
    assert "".join(order) == "abbaab"
    assert [len(samples) for samples in times.values()] == [2, 2]


def test_a_lead_in_runs_a_call_untimed_only_after_another():
    order = []
    times = call_times({"a": lambda: order.append("a"), "b": lambda: order.append("b")}, 2, warmup=1, lead_in=True)
    assert "".join(order) == "abbbaaabb"
    assert [len(samples) for samples in times.values()] == [2, 2]


def test_bench_reports_the_read_back_and_the_planning_time(tmp_path):
    arguments = ["bench", "seed_f16", "plan", "--peers", "baseline", "--output-dir", str(tmp_path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    dense, planning = json.loads((tmp_path / "report.json").read_text())["cases"]
    seed, plan_step = dense["seed"], planning["passes"]["forward"]
    assert (seed["warmup"], seed["repetitions"]) == (5, 10)
    assert seed["warpmark"].keys() == seed["naive"].keys() == {"best_ms", "median_ms", "mean_ms"}
    assert seed["speedup"] == seed["naive"]["best_ms"] / seed["warpmark"]["best_ms"]
    assert dense["passes"]["forward"]["rivals"]["naive"]["failure"] is None
    assert (plan_step["device_us"] is None, plan_step["call_us"] is None) == (True, False)


def test_bench_reports_the_paged_seed_workload(tmp_path):
    arguments = ["bench", "seed_block_tail256", "--peers", "baseline", "--output-dir", str(tmp_path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    seed = case["seed"]
    assert (seed["warmup"], seed["repetitions"], case["differing_bits"]) == (4, 7, 0)
    assert seed["speedup"] == seed["unpruned"]["best_ms"] / seed["pruned"]["best_ms"]
    assert case["errors"].keys() == {"grad_key_cache", "grad_value_cache"}


def test_bench_reports_every_figure_of_the_seed_workload(tmp_path):
    result = CliRunner().invoke(app, ["bench", "recurrent", "--output-dir", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    seed = case["seed"]
    assert (case["case"], seed["warmup"], seed["repetitions"]) == ("seed64", 1, 3)
    assert seed["warpmark"].keys() == seed["step_loop"].keys() == {"forward_ms", "backward_ms", "tokens_per_second"}
    assert {"forward_speedup", "backward_speedup"} <= seed.keys()
    for against in ("step_loop", "float64"):
        metrics = {name: tuple(errors) for name, errors in seed["gradient_errors"][against].items()}
        assert metrics == dict.fromkeys(("query", "value", "state", "decay"), ELEMENTWISE_METRICS)
    for entry in case["passes"].values():
        assert {rival["failure"] for rival in entry["rivals"].values()} == {None}


@pytest.mark.parametrize(("name", "calls_per_sample"), [("seed_matmul", 3), ("to_device", 10)])
def test_bench_reports_the_backend_comparison(tmp_path, name, calls_per_sample):
    result = CliRunner().invoke(app, ["bench", name, "--output-dir", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (case,) = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert case["seed"]["calls_per_sample"] == calls_per_sample
    assert {"warpmark", "CuPy", "NumPy"} <= case["seed"]["back_ends"].keys()
    assert {len(times["samples_ms"]) for times in case["seed"]["back_ends"].values()} == {10}
    assert {rival["failure"] for rival in case["passes"]["forward"]["rivals"].values()} == {None}
