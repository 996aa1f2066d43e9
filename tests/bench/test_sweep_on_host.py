"""Drawn problems against the library's own checks and planning, and small ones through `measure` on the emulator."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from warpmark.runtime.device import forget_gpus
from warpmark_bench import report
from warpmark_bench.calibration import Calibration
from warpmark_bench.measure import measure
from warpmark_bench.profiles import PROFILES
from warpmark_bench.sweep import problems, ranking
from warpmark_bench.warm_up import _compile_own_kernels
from warpmark_bench.workloads import matmul_candidates, pytorch

torch = pytest.importorskip("torch")

SWEEP = PROFILES["sweep"]
CALIBRATION = Calibration({"copy": [1e-3], "product": [1e-3]}, None)
TRAINING = ("forward", "forward_backward")


def small(family, dtype, layout, **sizes):
    return replace(problems.draw(family, 0, 0), dtype=dtype, layout=layout, **sizes)


def recurrent(dtype, layout, **sizes):
    usual = {"batch": 2, "heads": 2, "value_heads": 1, "length": 19, "key_width": 16, "value_width": 16}
    return small("recurrent", dtype, layout, **usual | {"has_state_and_decay": True, "passes": TRAINING} | sizes)


def dense(dtype, layout, **sizes):
    usual = {"batch": 2, "heads": 4, "key_heads": 2, "width": 40, "length": 21, "rows": 21, "key_ends": ()}
    return small("attention", dtype, layout, **usual | {"causal": True, "passes": TRAINING} | sizes)


def paged(dtype, layout, **sizes):
    usual = {"heads": 4, "key_heads": 2, "width": 40, "rope_width": 0, "lengths": (21, 9), "rows": (5, 1)}
    return small("paged", dtype, layout, **usual | {"page_size": 4, "passes": TRAINING} | sizes)


SMALL = [
    recurrent("bfloat16", "transposed"),
    recurrent("float32", "sliced", length=1, passes=("forward",)),
    dense("bfloat16", "transposed", key_ends=(21, 7)),
    dense("bfloat16", "sliced", rows=5),
    dense("bfloat16", "contiguous", rows=30, causal=False),
    paged("bfloat16", "transposed"),
    paged("bfloat16", "sliced", lengths=(9, 9), rows=(2, 2)),
    paged("bfloat16", "contiguous", key_heads=1, rope_width=8),
    small("matmul", "float32", "transposed", shapes=((2, 9, 24), (2, 24, 16)), has_backward=True, laid_out=("b",)),
    small("matmul", "bfloat16", "sliced", shapes=((9, 24), (24, 16), (16,)), has_backward=False),
    small("elementwise", "float16", "transposed", operation="add", shapes=((9, 24), (9, 1))),
]


@pytest.fixture
def install(monkeypatch):
    from tests.bench import host_gpu

    def install(name):
        gpu = getattr(host_gpu, name)()
        gpu.install(monkeypatch)
        return gpu

    forget_gpus()
    yield install
    forget_gpus()


@pytest.fixture
def emulator(install, monkeypatch):
    from warpmark_bench.workloads import attention_peers, uneven_peers

    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    choose = attention_peers.sdpa_kernel
    for module in (attention_peers, uneven_peers):
        monkeypatch.setattr(module, "sdpa_kernel", lambda _: choose(attention_peers.SDPBackend.MATH))
    return install("HostGpu")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["recurrent", "attention", "paged", "matmul", "elementwise"])
def test_every_problem_is_planned_and_the_warm_up_has_its_kernels(install, monkeypatch, family, seed):
    gpu, compiled = install("PlanningGpu"), set()
    monkeypatch.setattr(matmul_candidates, "compile_kernels", lambda kernels, _: compiled.update(kernels))
    for case in problems.select([family], seed):
        gpu.launches.clear()
        _compile_own_kernels(case)
        compiled.update(gpu.launches)
        gpu.launches.clear()
        for call in case.calls(case.inputs()).values():
            call()
        assert gpu.launches and compiled.issuperset(gpu.launches), case


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.description)
def test_both_interfaces_and_the_peers_are_right(emulator, case):
    entry = report.case_entry(measure(case, ["baseline", "torch", "fallback"], SWEEP), CALIBRATION, None)
    assert report.failures({"cases": [entry]}) == []
    for measured in entry["passes"].values():
        failures = {name: rival["failure"] for name, rival in measured["rivals"].items() if "pack +" not in name}
        assert set(failures.values()) == {None}, failures
    assert all(row[key] for row in ranking.ranking([entry]) for key in ranking.SPEEDUPS)


@pytest.mark.parametrize("operation", ["to_device", "to_host"])
def test_a_transfer_is_ranked_by_its_call_time(emulator, monkeypatch, operation):
    from warpmark_bench.workloads.transfer import TransferCase

    monkeypatch.setattr(f"warpmark.{operation}", np.asarray)
    monkeypatch.setattr(
        TransferCase,
        "arguments",
        lambda _, library, inputs: [
            torch.from_numpy(inputs["a"]) if (library, operation) == ("torch", "to_host") else inputs["a"]
        ],
    )
    case = small("transfer", "float16", "contiguous", operation=operation, shapes=((99,),))
    (row,) = ranking.ranking([report.case_entry(measure(case, ["torch"], SWEEP), CALIBRATION, None)])
    assert (row["group"], row["peer"], row["speedup"]) == ("transfer", "PyTorch", row["call_speedup"])
    assert bool(row["torch_speedup"]) == (operation == "to_host")


def test_the_autograd_cases_share_the_pytorch_calls(emulator, monkeypatch):
    monkeypatch.setattr(pytorch, "synchronize", int)
    result = measure(replace(pytorch.CASES[0], batch=1, heads=2, length=9))
    assert tuple(result.errors) == pytorch.RESULTS
    assert all(measured.timing.call for measured in result.passes.values())


def test_a_wrong_result_through_pytorch_alone_is_a_failure(emulator, monkeypatch):
    monkeypatch.setattr("warpmark.torch.matmul", lambda a, b, precision: 2 * a @ b)
    entry = report.case_entry(measure(SMALL[8], [], SWEEP), CALIBRATION, None)
    assert ["through PyTorch: wrong result" in failure for failure in report.failures({"cases": [entry]})] == [True] * 2
    forward = entry["passes"]["forward"]
    assert forward["device_us"] and not forward["through_torch"]["device_us"]


def test_the_packed_peer_calls_flash_attention_as_pytorch_declares_it():
    from warpmark_bench.workloads.uneven_peers import PackedBatch

    case = paged("bfloat16", "contiguous")
    tensors = [torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in case.input_shapes.values()]
    output = PackedBatch(case.options()["plan"], 0.1, "meta").attend(*(x.requires_grad_() for x in tensors))
    assert output.shape == tensors[0].shape and output.grad_fn
