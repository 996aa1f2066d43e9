"""Scores, scales and values at the ends of their range, and tokens that are not finite."""

import numpy as np
import pytest

from tests.attention_cases import Dense, assert_accurate, make_inputs, operation_of
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.calls import (
    KEY_OF,
    VALUE_OF,
    check_each,
    check_inputs,
    check_problem,
    float_arrays,
    run,
    transformed,
)
from tests.gpu.flash.schedules import DECODE, DENSE, DENSE_DECODE, MLA, MLA_DECODE, PREFILL

pytestmark = on_both_paths

each_whole_or_split = each(
    "problem", {"dense": DENSE, "dense_decode": DENSE_DECODE, "paged": PREFILL, "decode": DECODE, "mla": MLA}
)


@each_dtype
@each_whole_or_split
def test_scales_of_zero_below_zero_and_far_from_the_default(problem, dtype):
    check_each(check_problem, [problem.but(dtype=dtype, scale=scale) for scale in (0, -0.0, -0.2, 1e-30, 0.5)])


@each_dtype
@each_whole_or_split
def test_logits_of_ten_thousand_and_more(problem, dtype):
    """Whole-number scores are exact in every type, so the plain formula earns no allowance."""
    inputs = transformed(make_inputs(problem.but(dtype=dtype)), np.rint)
    check_each(lambda scale: check_inputs(inputs | {"scale": scale}), [512.0, -512.0, 2.0**60])


@each_whole_or_split
def test_close_logits_near_ten_thousand(problem):
    inputs = make_inputs(problem.but(dtype="float32", scale=0.25))
    inputs[KEY_OF[operation_of(inputs)]][..., 0] = 200
    inputs["query"][..., 0] = 200 * np.sign(inputs["query"][..., 0])
    check_inputs(inputs)


@each_whole_or_split
def test_float16_products_and_sums_past_65504(problem):
    inputs = make_inputs(problem.but(dtype="float16", scale=0.15 / 16000**2))
    check_inputs(transformed(inputs, lambda array: 16000 * array.clip(-4, 4)))


@each_whole_or_split
def test_float32_over_its_range(problem):
    def check(factors):
        """The key's columns are scaled, and the query's the other way, so the scores stay as they were."""
        inputs = make_inputs(problem.but(dtype="float32"))
        operation = operation_of(inputs)
        for name in {KEY_OF[operation], VALUE_OF[operation]}:
            inputs[name] *= np.resize(np.float32(factors), inputs[name].shape[-1])
        inputs["query"] /= np.resize(np.float32(factors), problem.key_width)
        check_inputs(inputs)

    check_each(check, [[1e20], [1e-20], [1e20, 1e-20], [1, 1, 1e-6]])


@each_dtype
def test_same_signed_sums_over_16384_keys(dtype):
    """Nothing cancels, so truncation adds up. The copies give every block a tile, so that no keys need be split."""
    inputs = make_inputs(Dense(rows=35, length=16384, dtype=dtype, causal=False))
    inputs["value"] = abs(inputs["value"])
    copies = {name: np.broadcast_to(array, (264, *array.shape[1:])) for name, array in float_arrays(inputs).items()}
    results = run(inputs | copies)
    check_each(lambda index: assert_accurate({name: results[name][[index]] for name in results}, inputs), [0, -1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_whole_or_split
def test_a_token_that_is_not_finite_spoils_no_other_sequence(problem, dtype):
    clean = make_inputs(problem.but(dtype=dtype))
    clean_results = run(clean)
    if isinstance(problem, Dense):
        token, own_rows = np.s_[0, :, 5], 0
    else:
        token, own_rows = divmod(clean["plan"].slots(0)[5], problem.page_size), clean["plan"].sequence_ids == 0

    def check(case):
        name, bad_value = case
        spoiled = clean[name].copy()
        spoiled[token] = bad_value
        results = run(clean | {name: spoiled})
        for result, array in results.items():
            array[own_rows] = clean_results[result][own_rows]
        assert_accurate(results, clean)

    tokens = [name for name in float_arrays(clean) if not name.startswith("query")]
    check_each(check, [(name, bad_value) for name in tokens for bad_value in (np.nan, np.inf)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each(
    "problem",
    {"dense": DENSE.but(key_range=((3, 200), (70, 131))), "paged": PREFILL, "decode": DECODE, "mla": MLA_DECODE},
)
def test_what_unused_slots_hold_changes_no_bit(problem, dtype):
    inputs = make_inputs(problem.but(dtype=dtype))
    expected = run(inputs)

    def check(filler):
        assert_same_bits(run(transformed(inputs, lambda array: np.where(np.isnan(array), filler, array))), expected)

    check_each(check, [0, np.inf, -np.inf, 1e38])
