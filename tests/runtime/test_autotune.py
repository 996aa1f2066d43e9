"""The autotuner behind a real call, with a mock driver and made-up times."""

import numpy as np
import pytest

import warpmark as wm
from tests.flash.mock_gpu import MockGpu
from warpmark.runtime import autotune, operation
from warpmark.runtime.device import forget_gpus


class Tuner:
    def __init__(self, monkeypatch):
        self.gpu, self.timings, self.second_costs = MockGpu(), 0, 0.5
        self.gpu.install(monkeypatch)
        monkeypatch.setattr(operation, "Launcher", lambda plan, device: LaunchesItsKernel(plan))
        monkeypatch.setattr(operation, "load_kernels", lambda kernels, device: None)
        monkeypatch.setattr(autotune, "time_runs", self.time_runs)
        monkeypatch.setattr(autotune, "_choices", {})

    def time_runs(self, runs, stream):
        self.timings += 1
        return [self.second_costs if at == 1 else 1.0 for at in range(len(runs))]

    def chooses_second(self, rows=4096):
        """The first candidate runs in clusters, and the second does not."""
        wm.matmul(np.empty((rows, 4096), np.float16), np.empty((4096, 4096), np.float16))
        return self.gpu.launches[-1].cluster_blocks == 1

    def restart(self):
        autotune._choices.clear()
        forget_gpus()


class LaunchesItsKernel:
    def __init__(self, plan):
        self.bind = lambda addresses, stream: plan.launches[0].kernel


@pytest.fixture
def tuner(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPMARK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("WARPMARK_AUTOTUNE", raising=False)
    forget_gpus()
    yield Tuner(monkeypatch)
    forget_gpus()


def test_a_class_of_shapes_is_timed_once_even_across_processes(tuner):
    assert tuner.chooses_second() and tuner.chooses_second(rows=8000)
    tuner.restart()
    assert tuner.chooses_second()
    assert tuner.timings == 1
    tuner.chooses_second(rows=40_000)
    assert tuner.timings == 2


def test_a_gain_within_the_noise_keeps_the_heuristic(tuner):
    tuner.second_costs = 0.995
    assert not tuner.chooses_second()


def test_switched_off(tuner, monkeypatch):
    tuner.chooses_second()
    tuner.restart()
    monkeypatch.setenv("WARPMARK_AUTOTUNE", "0")
    assert not tuner.chooses_second()
    assert tuner.timings == 1


def test_a_capture_takes_the_heuristic_and_leaves_tuning_for_later(tuner):
    tuner.gpu.capturing.add(tuner.gpu.library.stream)
    assert not tuner.chooses_second() and tuner.timings == 0
    tuner.gpu.capturing.clear()
    assert tuner.chooses_second()


@pytest.mark.parametrize("damage", [b"", b"7", bytes(32) + b"7"])
def test_a_damaged_entry_costs_another_timing(tuner, tmp_path, damage):
    tuner.chooses_second()
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size)
    entry.write_bytes(damage)
    tuner.restart()
    assert tuner.chooses_second() and tuner.timings == 2


def test_an_unusable_folder_costs_a_timing_in_each_process(tuner, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert tuner.chooses_second() and tuner.chooses_second(rows=8000)
    tuner.restart()
    assert tuner.chooses_second() and tuner.timings == 2
