"""The dense and paged cases, their baseline and their PyTorch peers, on the host."""

from dataclasses import replace

import numpy as np
import pytest

from tests.attention_cases import Dense, Paged, make_inputs, reference
from warpmark_bench import workloads
from warpmark_bench.errors import compare, differing_bits, relative_error
from warpmark_bench.workloads.attention_seed import naive
from warpmark_bench.workloads.page_tables import as_arrays
from warpmark_bench.workloads.paged import KERNEL_CASES, PLANNING_CASES

EVERY_CASE = workloads.select([], compact=False)
BY_NAME = {case.name: case for case in EVERY_CASE}
UNMASKED = Dense(batch=2, key_heads=2, rows=30, length=30, value_width=40, causal=False, dtype="float32")


def test_no_two_cases_share_a_name():
    assert len(BY_NAME) == len(EVERY_CASE)


@pytest.mark.parametrize("case", KERNEL_CASES + PLANNING_CASES, ids=lambda case: case.name)
def test_a_paged_case_costs_what_its_plan_asks_for(case):
    plan, shapes = case.options()["plan"], case.input_shapes
    assert len(plan.positions) == shapes["query"][0]
    assert {shape[:2] for name, shape in shapes.items() if "cache" in name} == {(plan.page_count, plan.page_size)}
    scores = case.heads * (plan.positions + 1).sum(dtype=np.int64)
    assert case.cost("forward").tensor_flops == 2 * scores * (2 * case.width + case.rope_width)


@pytest.mark.parametrize("name", ["decode_uneven", "decode_page1", "prefill_page1", "prefill_shuffled"])
def test_a_variant_has_the_work_of_its_plain_case(name):
    cost, plain = (BY_NAME[case].cost("forward") for case in (name, name.partition("_")[0]))
    assert cost.tensor_flops == plain.tensor_flops
    assert cost.bytes_moved == plain.bytes_moved


def test_the_uneven_batch_is_very_uneven():
    lengths = BY_NAME["decode_uneven"].lengths
    assert 0 < 1000 * min(lengths) < max(lengths)


def test_a_float32_case_counts_three_products():
    assert BY_NAME["seed_f32"].cost("forward").tensor_flops == 3 * 4 * 12 * 7200**2 * 64


def test_the_backward_pass_counts_five_products_to_the_forward_pass_two():
    flops = {name: BY_NAME["prefill"].cost(name).tensor_flops for name in BY_NAME["prefill"].passes}
    shares = {name: 2 * count / flops["forward"] for name, count in flops.items()}
    assert shares == {"forward": 2, "forward_backward": 7, "backward": 5, "backward_unpruned": 5}


def test_32_sequences_share_4096_tokens():
    plan = BY_NAME["shared_prefix"].options()["plan"]
    users = np.bincount(np.concatenate([plan.slots(sequence) for sequence in range(len(plan.lengths))]))
    assert np.count_nonzero(users == 32) == np.count_nonzero(users > 1) == 4096


def test_a_commit_without_the_backward_functions_keeps_its_forward_pass(monkeypatch):
    monkeypatch.delattr("warpmark.paged_attention_backward", raising=False)
    inputs = make_inputs(Paged(lengths=(5,), rows=1))
    assert list(BY_NAME["prefill"].calls(inputs)) == ["forward"]
    assert BY_NAME["prefill"].differing_bits(inputs) is None
    assert not BY_NAME["prefill_shuffled"].is_implemented()


def test_differing_bits_count_the_sign_of_zero():
    zeros = {"key": np.zeros(3, np.float32), "value": np.zeros(2, np.float16)}
    assert differing_bits(zeros, zeros) == 0
    assert differing_bits(zeros, {"key": np.float32([0, -0.0, 1]), "value": np.float16([2, 0])}) == 1 + 7 + 1


def test_twice_the_plain_error_is_no_failure():
    case, inputs = replace(BY_NAME["seed_f32"], dtype="bfloat16"), make_inputs(UNMASKED.but(dtype="bfloat16", scale=2))
    exact = case.reference(inputs)
    errors = compare(case.plain_results(inputs), exact)
    assert errors["output"]["relative"] > 4e-3
    assert case.describe_failure(errors, inputs, exact) is None
    errors["output"]["relative"] *= 2.1
    assert "output" in case.describe_failure(errors, inputs, exact)


def test_the_naive_baseline_computes_the_same_function():
    inputs = make_inputs(UNMASKED)
    assert relative_error(naive(inputs), reference(inputs)["output"]) < 1e-6


@pytest.mark.parametrize("rows", [1, 5, 32])
def test_the_gathering_peer_computes_the_same_function(rows):
    torch = pytest.importorskip("torch")
    from warpmark_bench.workloads.attention_peers import SDPBackend, gather_and_attend

    inputs = make_inputs(Paged(heads=6, key_heads=2, lengths=(32, 32, 32), rows=rows, dtype="float32"))
    arrays = as_arrays(inputs["plan"]).tables, inputs["query"], inputs["key_cache"], inputs["value_cache"]
    output = gather_and_attend(SDPBackend.MATH, *map(torch.from_numpy, arrays))
    assert relative_error(output.numpy(), reference(inputs)["output"]) < 1e-6
