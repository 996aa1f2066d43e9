"""Recurrent attention problems, their inputs and the accuracy rule, on NumPy arrays alone."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from warpmark_bench.errors import allowed_error, relative_error
from warpmark_bench.workloads.recurrent_reference import reference, step_loop

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# Keyword arguments of `reference`: the arrays, None for one left out, and include_current.
Inputs = dict[str, Any]
# Arrays under the names that `reference` gives them, None for the gradient of an input left out.
Results = dict[str, Any]

INPUT_OF_GRADIENT = {f"grad_{name}": name for name in ("query", "value", "state", "decay", "key")}
# The input whose shape each result has.
SHAPED_LIKE = {"context": "grad_context", "state": "grad_state"} | INPUT_OF_GRADIENT
ALWAYS_FLOAT32 = ("state", "decay", "grad_state", "grad_decay")
# In each, all inputs and results fit float16, while something between them does not.
FLOAT16_SCALES = {
    "state_overflows": {"key": 300, "value": 300, "state": 1e5, "query": 1e-3, "grad_context": 1e-3},
    "state_gradient_overflows": {"query": 300, "grad_context": 300, "grad_state": 1e5, "key": 1e-3, "value": 1e-3},
    "scores_overflow": {"query": 300, "key": 300, "value": 1e-3, "grad_context": 1e-3},
    "state_underflows": {"key": 1e-3, "value": 1e-3, "state": 1e-6, "query": 300, "grad_context": 300},
    "scores_underflow": {"query": 1e-3, "key": 1e-3, "value": 3e3, "state": 3, "grad_context": 300, "grad_state": 0.3},
}


@dataclass(frozen=True)
class Problem:
    batch: int
    heads: int
    value_heads: int
    length: int
    key_width: int
    value_width: int
    dtype: str = "bfloat16"
    has_key: bool = False
    has_state: bool = True
    has_decay: bool = True
    has_grad_state: bool = True
    include_current: bool = False

    def but(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    def as_retnet(self) -> "Problem":
        """The same sizes with the opposite of every default: a key, the current token, a value for each head."""
        return self.but(has_key=True, include_current=True, value_heads=self.heads)

    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every input, also of those left out."""
        query = (self.batch, self.heads, self.length, self.key_width)
        state = (self.batch, self.heads, self.key_width, self.value_width)
        return {
            "query": query,
            "value": (self.batch, self.value_heads, self.length, self.value_width),
            "state": state,
            "decay": (self.heads,),
            "key": query,
            "grad_context": (self.batch, self.heads, self.length, self.value_width),
            "grad_state": state,
        }

    def result_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.input_shapes()
        return {result: shapes[name] for result, name in SHAPED_LIKE.items()}

    def is_given(self, name: str) -> bool:
        return getattr(self, f"has_{name}", True)

    def has_result(self, name: str) -> bool:
        """The final state counts as a result when the loss depends on it."""
        return self.is_given(SHAPED_LIKE[name])

    def dtype_of(self, name: str) -> np.dtype:
        return np.dtype(np.float32 if name in ALWAYS_FLOAT32 else DTYPES[self.dtype])


def make_inputs(problem: Problem, seed: int = 0) -> Inputs:
    """Normal inputs, scaled so that the dot product of two rows has unit variance."""
    generator = np.random.default_rng(seed)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "decay":
            # The first head remembers the whole sequence, so that a state lost between two chunks shows.
            # The last forgets about as fast as any real model's.
            rates = np.geomspace(1 / (problem.length + 2), 1, problem.heads)
            return np.exp(-rates * generator.uniform(0.8, 1, shape))
        scale = 1 if name in ALWAYS_FLOAT32 else max(shape[-1], 1) ** -0.25
        return scale * generator.standard_normal(shape, np.float32)

    arrays = {
        name: draw(name, shape).astype(problem.dtype_of(name)) if problem.is_given(name) else None
        for name, shape in problem.input_shapes().items()
    }
    return arrays | {"include_current": problem.include_current}


def scaled(inputs: Inputs, **scales: float | np.ndarray) -> Inputs:
    return inputs | {
        name: (inputs[name].astype(np.float64) * scale).astype(inputs[name].dtype)
        for name, scale in scales.items()
        if inputs[name] is not None
    }


def with_faded_state(problem: Problem, zeros: str) -> Inputs:
    """float16 inputs whose last keys or values are zero, so that the final state is about 1e-27."""
    inputs = make_inputs(problem.but(dtype="float16").as_retnet())
    inputs["decay"][:] = 1e-3
    inputs[zeros][:, :, -8:] = 0
    return inputs


def assert_accurate(results: Results, inputs: Inputs) -> None:
    """Hold every entry of `results` to its type, its shape and the accuracy rule."""
    input_type = inputs["query"].dtype
    expected = reference(**inputs)
    left_out = {result for result, name in INPUT_OF_GRADIENT.items() if inputs[name] is None}
    compared = [name for name in results if name not in left_out]
    assert compared, "there is no result to compare"

    forms = {name: None if array is None else (array.shape, array.dtype.name) for name, array in results.items()}
    expected_forms = dict.fromkeys(results) | {
        name: (expected[name].shape, "float32" if name in ALWAYS_FLOAT32 else input_type.name) for name in compared
    }
    assert forms == expected_forms, f"the results are {forms}, expected {expected_forms}"

    def errors_of(arrays: Results) -> dict[str, float]:
        return {
            name: relative_error(arrays[name], expected[name], expected.get(f"{name}_magnitude")) for name in compared
        }

    errors = errors_of(results)
    if all(error < allowed_error(input_type.name) for error in errors.values()):
        return
    with np.errstate(all="ignore"):  # The plain formula may overflow, and then it earns no allowance.
        plain_errors = errors_of(step_loop(**inputs))
    allowed = {name: allowed_error(input_type.name, error) for name, error in plain_errors.items()}
    wrong = [name for name in compared if not errors[name] <= allowed[name]]
    table = [
        f"{name:12} error {errors[name]:.2e}  allowed {allowed[name]:.2e}  plain {plain_errors[name]:.2e}"
        + (f"  WRONG, {_locate_fault(results[name], expected[name])}" if name in wrong else "")
        for name in compared
    ]
    assert not wrong, "\n".join([f"{', '.join(wrong)} past the accuracy rule for {input_type.name}", *table])


def _locate_fault(result: np.ndarray, expected: np.ndarray) -> str:
    result = result.astype(np.float64)
    worst = tuple(map(int, np.unravel_index(np.argmax(abs(result - expected)), result.shape)))
    not_finite = np.count_nonzero(~np.isfinite(result))
    return f"worst at {worst} of {result.shape}: {result[worst]:.6g} for {expected[worst]:.6g}, {not_finite} not finite"
