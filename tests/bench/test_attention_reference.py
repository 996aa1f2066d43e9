import json
from pathlib import Path

import numpy as np
import pytest

from tests.attention_cases import (
    Dense,
    Paged,
    assert_accurate,
    assert_gradients_accurate,
    differentiable,
    make_gradients,
    make_inputs,
    reference,
    reference_gradients,
    unseen,
)
from tests.recurrent_cases import DTYPES
from warpmark_bench.errors import ERROR_BOUNDS, relative_error
from warpmark_bench.workloads import paged_seed, softmax_formula

# Computed independently in float64, at 193 rows: each result's L2 norm, and Σ x[i] cos(i) over the flat index.
KNOWN_VALUES = json.loads(Path(__file__).with_name("paged_known_values.json").read_text())
DENSE = Dense(batch=4, heads=6, key_heads=2, rows=9, length=7, key_range=((0, 7), (2, 5), (-3, 99), (4, 2)))
PAGED = Paged(heads=6, key_heads=2, lengths=(37, 0, 5, 16), rows=(9, 2, 7, 0), page_size=3, shuffled_rows=True)
PROBLEMS = {"dense": DENSE, "paged": PAGED.but(shared_pages=2), "mla": PAGED.but(rope_width=8)}
each_problem = pytest.mark.parametrize("problem", list(PROBLEMS.values()), ids=list(PROBLEMS))


@pytest.mark.parametrize("case", KNOWN_VALUES)
def test_reference_reproduces_the_known_values(case):
    operation, order, mask = case.split()
    inputs = paged_seed.inputs(operation, order, 193, mask == "causal", np.float32)
    results = reference(inputs) | reference_gradients(inputs, {"grad_output": paged_seed.grad_output(inputs)})
    for name, known in KNOWN_VALUES[case].items():
        flat = results[name.removeprefix("grad_")].ravel()
        found = {"norm": np.linalg.norm(flat), "probe": flat @ np.cos(np.arange(flat.size))}
        assert found == pytest.approx(known, rel=0, abs=1e-9 * known["norm"]), name


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_range", [None, DENSE.key_range])
def test_dense_reference_equals_the_formula_a_row_at_a_time(causal, key_range):
    inputs = make_inputs(DENSE.but(causal=causal, key_range=key_range))
    results = reference(inputs)
    query, key, value = (inputs[name].astype(np.float64) for name in ("query", "key", "value"))
    for batch, head, row in np.ndindex(query.shape[:3]):
        start, end = key_range[batch] if key_range else (0, DENSE.length)
        last = row + DENSE.length - DENSE.rows if causal else DENSE.length
        seen = [index for index in range(DENSE.length) if start <= index < end and index <= last]
        scores = key[batch, head // 3, seen] @ query[batch, head, row] / DENSE.key_width**0.5
        lse = np.logaddexp.reduce(scores)
        np.testing.assert_allclose(results["lse"][batch, head, row], lse, atol=1e-12)
        output = np.exp(scores - lse) @ value[batch, head // 3, seen]
        np.testing.assert_allclose(results["output"][batch, head, row], output, atol=1e-12)


@each_problem
def test_chunks_change_nothing(problem, monkeypatch):
    inputs = make_inputs(problem)
    incoming = make_gradients(inputs, with_lse=True)
    whole = reference(inputs) | reference_gradients(inputs, incoming)
    monkeypatch.setattr(softmax_formula, "MOST_SCORES_AT_ONCE", 100)
    for name, array in (reference(inputs) | reference_gradients(inputs, incoming)).items():
        np.testing.assert_allclose(array, whole[name], atol=1e-12, equal_nan=False)


@pytest.mark.parametrize(
    "problem",
    [
        *(DENSE.but(key_range=None, **{empty: 0}) for empty in ("batch", "heads", "rows", "length")),
        *(PAGED.but(**change) for change in ({"rows": 0}, {"lengths": (), "rows": ()}, {"lengths": (0,), "rows": 3})),
    ],
)
def test_empty_dimensions(problem):
    inputs = make_inputs(problem)
    results, grads = reference(inputs), reference_gradients(inputs, make_gradients(inputs))
    assert not any(grad.any() for grad in grads.values())
    assert not results["output"].any()
    assert np.isneginf(results["lse"]).all()


@each_problem
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_plain_formula_works_in_the_input_type(problem, dtype):
    inputs = make_inputs(problem.but(dtype=dtype))
    plain = reference(inputs, plain=True)
    assert_accurate(plain, inputs)
    assert 0.05 < relative_error(plain["output"], reference(inputs)["output"]) / ERROR_BOUNDS[dtype] < 2


def test_the_accuracy_check_reports_every_fault_at_once():
    inputs = make_inputs(DENSE)
    results = reference(inputs, plain=True)
    results["output"][0, 0, -1] = results["lse"][0, 0, -1] = 9
    results["output"][3, 0, 0, 0] = results["lse"][3, 0, 0] = 1e-30
    with pytest.raises(AssertionError, match=r"(?s)other than zeros.*other than -inf.*output is past.*lse is past"):
        assert_accurate(results, inputs)


@each_problem
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_are_the_slopes_of_the_reference(problem, causal):
    inputs = make_inputs(problem.but(causal=causal))
    incoming, generator, step = make_gradients(inputs, with_lse=True), np.random.default_rng(0), 1e-5

    def loss(name, change):
        results = reference(inputs | {name: inputs[name].astype(np.float64) + change})
        lse = np.nan_to_num(results["lse"], neginf=0)
        return (results["output"] * incoming["grad_output"].astype(np.float64)).sum() + (
            lse * incoming["grad_lse"]
        ).sum()

    for name, grad in reference_gradients(inputs, incoming).items():
        direction = generator.standard_normal(grad.shape)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        assert (grad * direction).sum() == pytest.approx(slope, rel=1e-6), name
        is_zero = ~grad.any(tuple(range(unseen(inputs)[name].ndim, grad.ndim)))
        np.testing.assert_array_equal(is_zero, unseen(inputs)[name], name)


@each_problem
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_plain_gradients_work_in_the_input_type(problem, dtype):
    inputs = make_inputs(problem.but(dtype=dtype))
    incoming = make_gradients(inputs)
    plain, exact = reference_gradients(inputs, incoming, plain=True), reference_gradients(inputs, incoming)
    assert list(plain) == differentiable(inputs)
    assert_gradients_accurate(plain, inputs, incoming)
    assert all(0.05 < relative_error(plain[name], exact[name]) / ERROR_BOUNDS[dtype] < 2 for name in exact)


def test_the_gradient_check_reports_every_fault_at_once():
    inputs = make_inputs(DENSE)
    incoming = make_gradients(inputs)
    grads = reference_gradients(inputs, incoming, plain=True)
    grads["query"][3, 0, 0, 0] = grads["key"][1, 0, 0, 0] = -0.0
    grads["value"][0, 0, 0] = 9
    with pytest.raises(AssertionError, match=r"(?s)query has 1 unseen.*key has 1 unseen.*value is past"):
        assert_gradients_accurate(grads, inputs, incoming)


def test_a_gradient_that_cancels_is_held_to_its_terms():
    inputs = make_inputs(Dense(rows=5, length=1, causal=False, dtype="float32"))
    incoming = make_gradients(inputs)
    assert not reference_gradients(inputs, incoming)["query"].any()
    assert_gradients_accurate({"query": np.full_like(inputs["query"], 1e-7)}, inputs, incoming)
    with pytest.raises(AssertionError, match="query is past"):
        assert_gradients_accurate({"query": np.full_like(inputs["query"], 1e-5)}, inputs, incoming)
