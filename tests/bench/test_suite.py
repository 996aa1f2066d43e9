"""What the asv classes make of right, wrong, crashed and missing measurements."""

import math
import pickle

import pytest

from benchmarks import kernels, paged, recurrent
from warpmark import catalog
from warpmark_bench import gpu, suite
from warpmark_bench.measure import CaseResult, PassResult, Timing
from warpmark_bench.workloads.recurrent import CASES


def planted_measure(workload):
    if workload.name == "seed128":
        raise MemoryError("no room")
    errors = {
        "context": {"relative": 1e-9, "max_abs": 1e-9, "reference_rms": 100.0},
        "grad_query": {"relative": 3e-3},
        "grad_value": {"relative": math.nan},
    }
    passes = {
        "forward": PassResult(0, Timing([1e-5, 2e-5])),
        "forward_backward": PassResult(0, Timing(failure="wrong")),
    }
    return CaseResult(workload, errors, passes)


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    monkeypatch.setattr(suite, "measure", planted_measure)
    return pickle.loads(pickle.dumps(suite.Measurements(CASES[:3])))


def track(benchmark_class, method, *arguments):
    benchmark = benchmark_class()
    benchmark.setup(*arguments)
    return getattr(benchmark, method)(*arguments)


def test_times_reach_asv_as_samples_also_after_a_case_that_crashed(measured):
    samples = track(recurrent.Passes, "track_device_time", measured, "train", "forward")
    assert samples == {"samples": [1e-5, 2e-5], "number": 1}


@pytest.mark.parametrize(
    ("case", "pass_name", "why"), [("seed64", "forward_backward", "wrong"), ("seed128", "forward", "no room")]
)
@pytest.mark.parametrize("benchmark_class", [recurrent.Passes, recurrent.SeedCalls])
def test_a_wrong_or_crashed_case_fails_and_is_not_skipped(measured, benchmark_class, case, pass_name, why):
    with pytest.raises(RuntimeError, match=why) as raised:
        benchmark_class().setup(measured, case, pass_name)
    assert not isinstance(raised.value, NotImplementedError)


def test_errors_are_recorded_above_a_floor_even_for_a_wrong_result(measured):
    assert track(recurrent.Accuracy, "track_error", measured, "seed64", "grad_query") == 3e-3
    assert track(recurrent.Accuracy, "track_error", measured, "seed64", "context") == pytest.approx(5e-8)
    assert track(recurrent.SeedAccuracy, "track_error", measured, "seed64", "context", "max_abs") == pytest.approx(5e-6)


def test_an_error_of_nan_fails(measured):
    with pytest.raises(RuntimeError, match="grad_value is not finite"):
        track(recurrent.Accuracy, "track_error", measured, "seed64", "grad_value")


def test_a_commit_without_the_operation_is_skipped(monkeypatch):
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    monkeypatch.delattr("warpmark.recurrent_attention_backward")
    with pytest.raises(NotImplementedError):
        recurrent.Passes().setup(recurrent.setup_cache(), "seed64", "forward")


def test_a_pass_or_a_count_that_a_commit_lacks_is_skipped(measured):
    with pytest.raises(NotImplementedError):
        paged.Pruning().setup(measured, "train", "backward")
    with pytest.raises(NotImplementedError):
        paged.PruningBits().setup(measured, "train")


def test_every_kernel_has_series_for_its_worst_variant():
    worst, (tracked, dtypes) = kernels.setup_cache(), kernels.Resources.params
    assert {kernel for kernel, _ in worst} == set(tracked)
    assert {dtype for _, dtype in worst} == set(dtypes)
    for kernel in catalog.kernel_resources("sm_90a"):
        assert worst[f"{kernel.family}.{kernel.name}", kernel.dtype]["registers"] >= kernel.registers
