import json
from pathlib import Path

import cupy
import ml_dtypes
import numpy as np
import pytest

from warpmark_bench.errors import ERROR_BOUNDS, compare, relative_error
from warpmark_bench.workloads.recurrent import SEED_CASES
from warpmark_bench.workloads.recurrent_reference import CHUNK_LENGTH, reference, step_loop
from warpmark_bench.workloads.recurrent_seed import ramp

# Computed independently in float64: each result's L2 norm, and its "probe", Σ x[i] cos(i) over the flat index.
KNOWN_VALUES = json.loads(Path(__file__).with_name("recurrent_known_values.json").read_text())
DECAYS = np.array([0, 1e-30, 0.37, 1, -0.01, 1.01])


def random_inputs(batch=2, length=5, key_width=3, value_width=4, shared_value=True, has_key=False, dtype=np.float64):
    normal, heads = np.random.default_rng(0).standard_normal, len(DECAYS)
    tokens, state = (batch, heads, length), (batch, heads, key_width, value_width)
    inputs = {
        "query": normal((*tokens, key_width)).astype(dtype),
        "value": normal((batch, 1 if shared_value else heads, length, value_width)).astype(dtype),
        "grad_context": normal((*tokens, value_width)).astype(dtype),
        "state": normal(state),
        "grad_state": normal(state),
        "decay": DECAYS,
    }
    return inputs | ({"key": normal((*tokens, key_width)).astype(dtype)} if has_key else {})


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(results[name], expected[name], rtol=1e-10, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("case", SEED_CASES, ids=lambda case: case.name)
def test_reference_reproduces_the_known_values(case):
    results = reference(**{name: ramp(name, shape) for name, shape in case.input_shapes.items()})
    for name, known in KNOWN_VALUES[case.name].items():
        flat = results[name].ravel()
        found = {"norm": np.linalg.norm(flat), "probe": flat @ np.cos(np.arange(flat.size))}
        assert found == pytest.approx(known, rel=0, abs=1e-9 * known["norm"]), name


@pytest.mark.parametrize("length", [1, CHUNK_LENGTH, 2 * CHUNK_LENGTH + 3])
@pytest.mark.parametrize(("shared_value", "has_key"), [(True, False), (False, True)])
@pytest.mark.parametrize("include_current", [False, True])
def test_reference_equals_the_step_loop(length, shared_value, has_key, include_current):
    inputs = random_inputs(length=length, shared_value=shared_value, has_key=has_key)
    inputs["include_current"] = include_current
    assert_same(reference(**inputs), step_loop(**inputs))


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("include_current", [False, True])
def test_gradients_are_the_derivatives_of_the_outputs(has_key, include_current):
    inputs = random_inputs(has_key=has_key)
    gradients = reference(**inputs, include_current=include_current)
    grad_context, grad_state = inputs.pop("grad_context"), inputs.pop("grad_state")

    def loss(name, step):
        results = step_loop(**inputs | {name: inputs[name] + step}, include_current=include_current)
        return np.vdot(results["context"], grad_context) + np.vdot(results["state"], grad_state)

    for name, array in inputs.items():
        step = 1e-6 * np.random.default_rng(1).standard_normal(array.shape)
        change = (loss(name, step) - loss(name, -step)) / 2
        assert np.vdot(gradients[f"grad_{name}"], step) == pytest.approx(change, rel=1e-6), name


def test_the_decay_magnitude_adds_up_each_steps_term():
    # With these, A_1 = -3 and A_2 = 1, and S_t + k_t v_t is 1 and then 2.
    query, value, grad_context = (np.reshape(row, (1, 1, 2, 1)) for row in ([1.0, 1.0], [1.0, 1.0], [0.0, -4.0]))
    results = reference(query, value, grad_context=grad_context, grad_state=np.ones((1, 1, 1, 1)))
    assert (results["grad_decay"], results["grad_decay_magnitude"]) == (-3 + 2, 3 + 2)


@pytest.mark.parametrize("formula", [reference, step_loop])
def test_what_is_left_out_is_zeros_and_ones(formula):
    inputs = random_inputs()
    defaults = {"state": 0 * inputs["state"], "grad_state": 0 * inputs["state"], "decay": np.ones_like(DECAYS)}
    assert_same(
        formula(inputs["query"], inputs["value"], grad_context=inputs["grad_context"]), formula(**inputs | defaults)
    )


@pytest.mark.parametrize("empty", ["batch", "length", "key_width", "value_width"])
def test_empty_dimensions(empty):
    inputs = random_inputs(**{empty: 0})
    results = reference(**inputs)
    assert_same(results, step_loop(**inputs))
    assert not results["context"].any()
    assert not results["grad_decay"].any()
    np.testing.assert_array_equal(results["state"], inputs["state"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_step_loop_works_in_the_input_type(dtype):
    inputs = random_inputs(length=40, key_width=16, value_width=16, dtype=dtype)
    plain, exact = step_loop(**inputs), reference(**inputs)
    assert {plain[name].dtype for name in ("context", "grad_query", "grad_value")} == {np.dtype(dtype)}
    assert {plain[name].dtype for name in ("state", "grad_state", "grad_decay")} == {np.dtype(np.float32)}
    bound = ERROR_BOUNDS[np.dtype(dtype).name]
    assert bound / 50 < relative_error(plain["context"], exact["context"]) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("formula", [reference, step_loop])
@pytest.mark.parametrize("sizes", [{"length": CHUNK_LENGTH + 1}, {"batch": 0}, {"key_width": 0}], ids=str)
def test_cupy_agrees_with_numpy(formula, sizes):
    inputs = random_inputs(dtype=ml_dtypes.bfloat16, **sizes)
    results = formula(**{name: cupy.asarray(array) for name, array in inputs.items()})
    errors = compare({name: array.get() for name, array in results.items()}, formula(**inputs))
    # The loop's sums differ in order, which flips the rounding of a few bfloat16 results.
    assert all(error["relative"] < (1e-12 if formula is reference else 1e-3) for error in errors.values()), errors
