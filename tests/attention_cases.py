"""Dense, paged and MLA attention problems, their inputs and the accuracy rule, on NumPy arrays alone."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tests.recurrent_cases import DTYPES, _locate_fault
from warpmark_bench.errors import allowed_error, relative_error
from warpmark_bench.workloads import attention_reference
from warpmark_bench.workloads.attention_reference import PlanArguments
from warpmark_bench.workloads.page_tables import shuffled_plan, with_shuffled_rows

# Keyword arguments of the public function, except that "plan" holds what `wm.PagePlan(*plan)` is built from.
Inputs = dict[str, Any]
# "output" and "lse".
Results = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# A gradient has cancelled to nothing if it is under this share of the magnitudes of its one-hot rows' terms.
CANCELLED_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Problem:
    heads: int = 2
    key_heads: int = 1
    key_width: int = 40
    value_width: int = 56
    dtype: str = "bfloat16"
    causal: bool = True
    scale: float | None = None

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class Dense(Problem):
    batch: int = 1
    rows: int
    length: int
    key_range: tuple[tuple[int, int], ...] | None = None  # Keys and values outside it are NaN.

    def shapes(self) -> Shapes:
        keys = self.batch, self.key_heads, self.length
        return {
            "query": (self.batch, self.heads, self.rows, self.key_width),
            "key": (*keys, self.key_width),
            "value": (*keys, self.value_width),
        }

    def options(self) -> Inputs:
        key_range = None if self.key_range is None else np.array(self.key_range, np.int32).reshape(-1, 2)
        return {"causal": self.causal, "scale": self.scale, "key_range": key_range}


@dataclass(frozen=True, kw_only=True)
class Paged(Problem):
    """With a rope width it is MLA, which has one key head and the key's width for the value."""

    lengths: tuple[int, ...]
    rows: int | tuple[int, ...]  # Each sequence's rows are its last positions, which repeat if they are too few.
    page_size: int = 16
    shared_pages: int = 0  # Every sequence starts with the same ones.
    shuffled_rows: bool = False
    rope_width: int = 0

    def shapes(self, plan: PlanArguments) -> Shapes:
        rows, slots = (len(plan.positions), self.heads), (plan.page_count, plan.page_size)
        if self.rope_width:
            return {
                "query": (*rows, self.key_width),
                "query_rope": (*rows, self.rope_width),
                "latent_cache": (*slots, 1, self.key_width),
                "rope_cache": (*slots, 1, self.rope_width),
            }
        return {
            "query": (*rows, self.key_width),
            "key_cache": (*slots, self.key_heads, self.key_width),
            "value_cache": (*slots, self.key_heads, self.value_width),
        }

    def options(self) -> Inputs:
        needs_scale = self.rope_width and self.scale is None
        scale = (self.key_width + self.rope_width) ** -0.5 if needs_scale else self.scale
        return {"causal": self.causal, "scale": scale}


def make_inputs(problem: Dense | Paged, seed: int = 0) -> Inputs:
    """Normal inputs, so the scores have unit variance at the default scale."""
    if isinstance(problem, Paged):
        return make_paged_inputs(problem, make_plan(problem, seed), seed)
    generator = np.random.default_rng(seed)
    arrays = {name: _normal(generator, shape, problem) for name, shape in problem.shapes().items()}
    for index, (start, end) in enumerate(problem.key_range or ()):
        outside = (np.arange(problem.length) < start) | (np.arange(problem.length) >= end)
        arrays["key"][index, :, outside] = arrays["value"][index, :, outside] = np.nan
    return arrays | problem.options()


def make_plan(problem: Paged, seed: int = 0) -> PlanArguments:
    plan = shuffled_plan(problem.lengths, problem.rows, problem.page_size, problem.shared_pages, seed)
    return with_shuffled_rows(plan, seed) if problem.shuffled_rows else plan


def make_paged_inputs(problem: Paged, plan: PlanArguments, seed: int = 0) -> Inputs:
    """The problem's heads, widths and options on any plan, with NaN in every slot that holds no token."""
    generator, is_live = np.random.default_rng(seed), live_slots(plan)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not name.endswith("cache"):
            return _normal(generator, shape, problem)
        cache = np.full(shape, np.nan, DTYPES[problem.dtype])
        cache[is_live] = _normal(generator, (np.count_nonzero(is_live), *shape[2:]), problem)
        return cache

    return (
        {name: draw(name, shape) for name, shape in problem.shapes(plan).items()} | {"plan": plan} | problem.options()
    )


def live_slots(plan: PlanArguments) -> np.ndarray:
    """[pages, page_size]: whether some sequence has a token there."""
    is_live = np.zeros(plan.page_count * plan.page_size, bool)
    for sequence in range(len(plan.lengths)):
        is_live[plan.slots(sequence)] = True
    return is_live.reshape(plan.page_count, plan.page_size)


def operation_of(inputs: Inputs) -> str:
    """The name of the function that takes these inputs, in warpmark and among the references."""
    if "plan" not in inputs:
        return "attention"
    return "paged_mla" if "latent_cache" in inputs else "paged_attention"


def reference(inputs: Inputs, plain: bool = False) -> Results:
    return getattr(attention_reference, operation_of(inputs))(**inputs, plain=plain)


def assert_accurate(results: Results, inputs: Inputs) -> None:
    """Hold the output and the lse to their types, their shapes and the accuracy rule, and report every fault."""
    input_type, expected = inputs["query"].dtype.name, reference(inputs)
    forms = {name: (array.shape, array.dtype.name) for name, array in results.items()}
    expected_forms = {"output": (expected["output"].shape, input_type), "lse": (expected["lse"].shape, "float32")}
    assert forms == expected_forms, f"the results are {forms}, expected {expected_forms}"

    sees_nothing = np.isneginf(expected["lse"])
    unseeing_faults = {
        "an output other than zeros": (results["output"].astype(np.float32) != 0).any(-1) & sees_nothing,
        "an lse other than -inf": ~np.isneginf(results["lse"]) & sees_nothing,
    }
    faults = [
        f"{is_wrong.sum()} rows that see nothing have {what}, the first at {np.argwhere(is_wrong)[0].tolist()}"
        for what, is_wrong in unseeing_faults.items()
        if is_wrong.any()
    ]

    def comparable(arrays: Results) -> Results:
        return arrays | {"lse": np.where(sees_nothing, 0, arrays["lse"])}

    results, expected = comparable(results), comparable(expected)
    errors = {name: relative_error(results[name], expected[name]) for name in expected}
    if not faults and all(error < allowed_error(input_type) for error in errors.values()):
        return
    with np.errstate(all="ignore"):  # The plain formula may overflow, and then it earns no allowance.
        plain = comparable(reference(inputs, plain=True))
        plain_errors = {name: relative_error(plain[name], expected[name]) for name in expected}
    _report(faults, errors, plain_errors, results, expected, input_type)


def differentiable(inputs: Inputs) -> list[str]:
    """The fields of the backward function's result, in order."""
    return {
        "attention": ["query", "key", "value"],
        "paged_attention": ["query", "key_cache", "value_cache"],
        "paged_mla": ["query", "query_rope", "latent_cache", "rope_cache"],
    }[operation_of(inputs)]


def make_gradients(inputs: Inputs, seed: int = 0, with_lse: bool = False) -> Inputs:
    """Normal "grad_output" and "grad_lse", which is None without `with_lse`."""
    generator, query = np.random.default_rng([seed, 1]), inputs["query"]  # a stream that no input was drawn from
    rows, value_width = query.shape[:-1], inputs[differentiable(inputs)[2]].shape[-1]
    return {
        "grad_output": generator.standard_normal((*rows, value_width), np.float32).astype(query.dtype),
        "grad_lse": generator.standard_normal(rows, np.float32) if with_lse else None,
    }


def reference_gradients(inputs: Inputs, incoming: Inputs, **options: bool) -> Results:
    """By field name."""
    grads = getattr(attention_reference, f"{operation_of(inputs)}_backward")(**inputs, **incoming, **options)
    return {name.removeprefix("grad_"): grad for name, grad in grads.items()}


def unseen(inputs: Inputs) -> Results:
    """For each gradient, a mask of its leading axes: the rows that see no key, or the keys that no row sees."""
    query, causal = inputs["query"], inputs["causal"]
    if plan := inputs.get("plan"):
        sequence_ids, positions = np.asarray(plan.sequence_ids, np.int64), np.asarray(plan.positions, np.int64)
        lengths = np.asarray(plan.lengths, np.int64)[sequence_ids]
        ends = np.minimum(positions + 1, lengths) if causal else lengths
        seen_lengths = np.zeros(len(plan.lengths), np.int64)
        np.maximum.at(seen_lengths, sequence_ids, ends)
        blind_rows, unseen_keys = ends == 0, ~live_slots(plan._replace(lengths=seen_lengths))
    else:
        (batch, _, rows, _), length = query.shape, inputs["key"].shape[2]
        keys, ranges = np.arange(length), inputs.get("key_range")
        ranges = np.tile([0, length], (batch, 1)) if ranges is None else ranges
        in_range = (ranges[:, :1] <= keys) & (keys < ranges[:, 1:])
        last_keys = np.arange(rows) + length - rows if causal else np.full(rows, length - 1)
        first_keys = np.where(in_range, keys, length).min(1, initial=length)
        blind_rows = np.broadcast_to(last_keys < first_keys[:, None, None], query.shape[:3])
        unseen_keys = np.broadcast_to(~in_range[:, None] | (rows == 0), inputs["key"].shape[:3])
    return {name: blind_rows if name.startswith("query") else unseen_keys for name in differentiable(inputs)}


def assert_gradients_accurate(grads: Results, inputs: Inputs, incoming: Inputs) -> None:
    """Hold each gradient that is not None to its type, its shape, the accuracy rule and +0 where nothing is seen."""
    grads, input_type = {name: grad for name, grad in grads.items() if grad is not None}, inputs["query"].dtype.name
    assert grads, "there is no gradient to compare"
    forms = {name: (grad.shape, grad.dtype.name) for name, grad in grads.items()}
    expected_forms = {name: (inputs[name].shape, input_type) for name in grads}
    assert forms == expected_forms, f"the gradients are {forms}, expected {expected_forms}"

    faults, masks = [], unseen(inputs)
    for name, grad in grads.items():
        is_wrong = grad.view(f"u{grad.itemsize}") != 0
        is_wrong[~masks[name]] = False
        if is_wrong.any():
            first = np.argwhere(is_wrong)[0].tolist()
            faults.append(f"{name} has {is_wrong.sum()} unseen elements other than +0, the first at {first}")

    expected = reference_gradients(inputs, incoming)

    def errors_of(arrays: Results, magnitudes: Results) -> dict[str, float]:
        return {name: relative_error(arrays[name], expected[name], magnitudes.get(name)) for name in grads}

    if not faults and all(error < allowed_error(input_type) for error in errors_of(grads, {}).values()):
        return
    cancelled = {
        name: magnitude
        for name, magnitude in reference_gradients(inputs, incoming, one_hot_magnitudes=True).items()
        if np.linalg.norm(expected[name]) < CANCELLED_SHARE * np.linalg.norm(magnitude)
    }
    with np.errstate(all="ignore"):
        plain_errors = errors_of(reference_gradients(inputs, incoming, plain=True), cancelled)
    _report(faults, errors_of(grads, cancelled), plain_errors, grads, expected, input_type)


def _report(
    faults: list[str],
    errors: dict[str, float],
    plain_errors: dict[str, float],
    results: Results,
    expected: Results,
    input_type: str,
) -> None:
    """Fail with these faults and with each error that is past the rule, if there are any."""
    table = []
    for name, error in errors.items():
        allowed = allowed_error(input_type, plain_errors[name])
        table.append(f"{name:12} error {error:.2e}  allowed {allowed:.2e}  plain {plain_errors[name]:.2e}")
        if not error <= allowed:
            faults.append(f"{name} is past the rule for {input_type}, {_locate_fault(results[name], expected[name])}")
    assert not faults, "\n".join([*faults, *table])


def _normal(generator: np.random.Generator, shape: tuple[int, ...], problem: Problem) -> np.ndarray:
    return generator.standard_normal(shape, np.float32).astype(DTYPES[problem.dtype])
