import numpy as np
import pytest

from warpmark_bench import workloads
from warpmark_bench.errors import relative_error
from warpmark_bench.profiles import RIVAL_KINDS, parse_rival_kinds
from warpmark_bench.workload import Cost
from warpmark_bench.workloads.paged_seed_case import SEED_CASES
from warpmark_bench.workloads.recurrent import CASES
from warpmark_bench.workloads.recurrent_reference import reference

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.parametrize(
    ("names", "compact", "expected"),
    [
        (
            [],
            True,
            ["seed64", "seed_f16", "seed_f32", "decode_long", *(case.name for case in SEED_CASES), "seed_fused_4096"],
        ),
        (["backends"], True, ["seed_matmul", "tanh", "add", "multiply", "to_device", "to_host"]),
        (["transfer"], True, ["to_device", "to_host", "to_device_small", "to_host_small"]),
        (["recurrent"], False, list(BY_NAME)),
        (["bdh", "train"], True, ["train", "bdh"]),
        (["long"], False, ["long"]),
        (["recurrent", "long"], True, ["seed64", "long"]),
    ],
)
def test_selection(names, compact, expected):
    assert [case.name for case in workloads.select(names, compact)] == expected


def test_the_cost_of_a_narrow_state():
    tokens, states = 8 * 4096, 8 * 16 * 64 * 128 * 4 + 16 * 4
    inputs, context = 2 * tokens * (16 * 64 + 128) + states, 2 * tokens * 16 * 128
    flops = tokens * 16 * 4 * 64 * 128
    assert BY_NAME["train"].cost("forward") == Cost(inputs + context, flops)
    assert BY_NAME["train"].cost("forward_backward") == Cost(3 * inputs + 2 * context, 3 * flops)


def test_a_wide_case_without_state_costs_the_lower_triangle():
    assert BY_NAME["bdh"].cost("forward").tensor_flops == 32 * 4 * 512**2 * (8192 + 256)


@pytest.mark.parametrize(("text", "kinds"), [("none", ()), ("all", (*RIVAL_KINDS,)), ("fla,torch", ("fla", "torch"))])
def test_rival_kinds(text, kinds):
    assert parse_rival_kinds(text) == kinds


@pytest.mark.parametrize("has_state_and_decay", [False, True])
def test_the_quadratic_peer_computes_the_same_function(has_state_and_decay):
    torch = pytest.importorskip("torch")
    from warpmark_bench.workloads.recurrent_peers import quadratic_form

    normal = np.random.default_rng(0).standard_normal
    arrays = [normal((2, 3, 9, 4)), normal((2, 1, 9, 5))]
    arrays += [normal((2, 3, 4, 5)), np.array([0.5, 0.9, 1.0])] if has_state_and_decay else [None, None]
    context = quadratic_form(*(None if array is None else torch.from_numpy(array) for array in arrays))
    assert relative_error(context.numpy(), reference(*arrays)["context"]) < 1e-12


def test_the_cost_of_a_fused_product():
    (case,) = workloads.select(["fused_1024_f32"], compact=True)
    assert case.cost("forward") == Cost(4 * (3 * 256 * 1024**2 + 1024), 3 * 2 * 256 * 1024**3)


def test_a_transfer_must_be_exact():
    (case,) = workloads.select(["to_host"], compact=True)
    assert case.describe_failure({"result": {"relative": 0.0}}, {}, {}) is None
    assert "wrong result" in case.describe_failure({"result": {"relative": 1e-12}}, {}, {})
