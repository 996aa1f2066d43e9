"""Gradients with scores, scales and values at the ends of their range, and with tokens that are not finite."""

import numpy as np
import pytest

from tests.attention_cases import Dense, differentiable, make_inputs, operation_of
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.backward_calls import (
    assert_right,
    check_after_forward,
    check_backward,
    check_both_passes,
    for_backward,
    run_backward,
)
from tests.gpu.flash.calls import KEY_OF, VALUE_OF, check_each, transformed
from tests.gpu.flash.schedules import DENSE, MLA, OPERATIONS, PREFILL, RANGED, each_operation

pytestmark = on_both_paths


def check_each_operation(check, dtype):
    check_each(check, {name: problem.but(dtype=dtype) for name, problem in OPERATIONS.items()})


@each_dtype
@each_operation
def test_scales_of_zero_below_zero_and_far_from_the_default(problem, dtype):
    check_each(check_both_passes, [problem.but(dtype=dtype, scale=scale) for scale in (0, -0.2, 1e-20, 0.5)])


@each_dtype
def test_one_hot_logits_of_ten_thousand(dtype):
    """The scores are exact in every type and far apart, so each row has one key, with a probability of 1."""

    def check(problem):
        inputs = make_inputs(problem.but(scale=96.0))
        key, ranks = inputs[KEY_OF[operation_of(inputs)]], np.arange(210) - 105
        if isinstance(problem, Dense):
            key[..., 0] = ranks
        else:
            for sequence, length in enumerate(problem.lengths):
                key.reshape(-1, *key.shape[2:])[inputs["plan"].slots(sequence), :, 0] = ranks[:length, None]
        signs = np.copysign(1, inputs["query"][..., 0].astype(np.float32))
        inputs |= {name: np.zeros_like(inputs[name]) for name in differentiable(inputs) if name.startswith("query")}
        inputs["query"][..., 0] = signs
        check_backward(for_backward(inputs, with_lse=False))

    check_each_operation(check, dtype)


def test_close_logits_near_ten_thousand():
    """The query holds the offset. One that all keys share would cancel to nothing in the query's gradient."""

    def check(problem):
        inputs = make_inputs(problem.but(scale=0.25))
        inputs[KEY_OF[operation_of(inputs)]][..., 0] = 1
        inputs["query"][..., 0] = np.copysign(40000, inputs["query"][..., 0])
        check_after_forward(inputs)

    check_each_operation(check, "float32")


@each("problem", {"dense": DENSE, "paged": PREFILL})
def test_float16_products_past_65504_whose_gradients_fit(problem):
    inputs = make_inputs(problem.but(dtype="float16", causal=False, scale=0.02))
    name = VALUE_OF[operation_of(inputs)]
    check_after_forward(inputs | {name: 16000 * inputs[name].clip(-4, 4)})


@each_operation
def test_float32_over_its_range(problem):
    def check(factors):
        """What a key or a value is multiplied with is scaled the other way, so the products stay as they were."""

        def scaled(array, power):
            return array * np.resize(np.float32(factors) ** power, array.shape[-1])

        inputs = make_inputs(problem.but(dtype="float32"))
        operation = operation_of(inputs)
        inputs |= {name: scaled(inputs[name], 1) for name in (KEY_OF[operation], VALUE_OF[operation])}
        inputs = for_backward(inputs | {"query": scaled(inputs["query"], -1)})
        check_backward(inputs | {"grad_output": scaled(inputs["grad_output"], -1)})

    check_each(check, [[1e20], [1e-20], [1e20, 1e-20], [1, 1, 1e-6]])


@each_dtype
def test_same_signed_sums_over_16384_rows_and_over_16384_keys(dtype):
    """Truncation adds up in the value's gradient, and with a loss on the lse alone, in the other two."""

    def check(case):
        rows, length, output_weight = case
        inputs = make_inputs(Dense(heads=1, rows=rows, length=length, dtype=dtype, causal=False))
        inputs = for_backward(transformed(inputs, lambda array: abs(array) / 2))
        incoming = abs(inputs["grad_output"].astype(np.float32)) * output_weight
        check_backward(
            inputs | {"grad_output": incoming.astype(inputs["query"].dtype), "grad_lse": abs(inputs["grad_lse"])}
        )

    check_each(check, [(16384, 35, 1), (16384, 35, 0), (35, 16384, 0)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_operation
def test_a_token_that_is_not_finite_spoils_no_other_sequence(problem, dtype):
    own_inputs = make_inputs(problem.but(dtype=dtype))
    clean = for_backward(own_inputs)
    clean_grads = run_backward(clean)
    if isinstance(problem, Dense):
        token, own_rows, own_keys = np.s_[0, :, 5], 0, 0
    else:
        own_rows, own_keys = clean["plan"].sequence_ids == 0, np.divmod(clean["plan"].slots(0), problem.page_size)
        token = own_keys[0][5], own_keys[1][5]

    def check(case):
        name, bad_value = case
        spoiled = clean[name].copy()
        spoiled[token] = bad_value
        grads = run_backward(for_backward(own_inputs | {name: spoiled}))
        for field, grad in grads.items():
            own = own_rows if field.startswith("query") else own_keys
            grad[own] = clean_grads[field][own]
        assert_right(grads, clean)

    tokens = [name for name in differentiable(clean) if not name.startswith("query")]
    check_each(check, [(name, bad_value) for name in tokens for bad_value in (np.nan, np.inf)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("problem", {"dense": RANGED, "paged": PREFILL, "mla": MLA})
def test_what_unused_slots_hold_changes_no_bit(problem, dtype):
    inputs = for_backward(make_inputs(problem.but(dtype=dtype)))
    expected = run_backward(inputs)

    def check(filler):
        filled = transformed(inputs, lambda array: np.where(np.isnan(array), filler, array))
        assert_same_bits(run_backward(filled), expected)

    check_each(check, [0, np.inf, -np.inf, 1e38])
