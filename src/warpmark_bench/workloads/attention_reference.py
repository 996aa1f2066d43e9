"""Softmax attention and its gradients in plain array operations, on NumPy or CuPy arrays.

The functions take the arguments of their namesakes in warpmark, with `PlanArguments` for a plan, and return float64:
"output" and "lse", or "grad_NAME" for each differentiable argument. The backward ones take no output or lse.
With `plain` they run the formula in the input type instead: the scores, the scaled scores, the probabilities, the
output and the gradients of all these are each rounded to it, and sums and the lse are float32.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from warpmark_bench.arrays import Array, Arrays, array_module
from warpmark_bench.workloads.softmax_formula import Formula

Integers: TypeAlias = Sequence[int] | np.ndarray


class PlanArguments(NamedTuple):
    """What a `PagePlan` is built from. The references read these, so they share no code with the plan."""

    page_size: int
    page_count: int
    tables: Sequence[Integers] | np.ndarray
    lengths: Integers
    sequence_ids: Integers
    positions: Integers

    def slots(self, sequence: int) -> np.ndarray:
        """Where the sequence's tokens lie in a cache whose first two axes are flattened."""
        page, slot = np.divmod(np.arange(int(self.lengths[sequence])), self.page_size)
        slots: np.ndarray = np.asarray(self.tables[sequence], np.int64)[page] * self.page_size + slot
        return slots


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_range: Array | None = None,
    plain: bool = False,
) -> Arrays:
    return _forward(Formula(query, scale, plain), _dense_parts(query, key, causal, key_range), query, key, value)


def attention_backward(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_range: Array | None = None,
    plain: bool = False,
    **incoming: Any,
) -> Arrays:
    """`incoming` is `grad_output`, and optionally `grad_lse` and `Formula.gradients`' `one_hot_magnitudes`."""
    formula, parts = Formula(query, scale, plain), _dense_parts(query, key, causal, key_range)
    return _named(formula, ("query", "key", "value"), _backward(formula, parts, query, key, value, **incoming))


def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    plan: PlanArguments,
    *,
    causal: bool = True,
    scale: float | None = None,
    plain: bool = False,
) -> Arrays:
    return _forward(Formula(query, scale, plain), _sequences(key_cache, plan, causal), query, key_cache, value_cache)


def paged_attention_backward(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    plan: PlanArguments,
    *,
    causal: bool = True,
    scale: float | None = None,
    plain: bool = False,
    **incoming: Any,
) -> Arrays:
    formula, parts = Formula(query, scale, plain), _sequences(key_cache, plan, causal)
    grads = _backward(formula, parts, query, key_cache, value_cache, **incoming)
    return _named(formula, ("query", "key_cache", "value_cache"), grads)


def paged_mla(
    query: Array,
    query_rope: Array,
    latent_cache: Array,
    rope_cache: Array,
    plan: PlanArguments,
    *,
    scale: float,
    causal: bool = True,
    plain: bool = False,
) -> Arrays:
    formula, parts = Formula(query, scale, plain), _sequences(latent_cache, plan, causal)
    return _forward(formula, parts, *_as_gqa(formula, query, query_rope, latent_cache, rope_cache))


def paged_mla_backward(
    query: Array,
    query_rope: Array,
    latent_cache: Array,
    rope_cache: Array,
    plan: PlanArguments,
    *,
    scale: float,
    causal: bool = True,
    plain: bool = False,
    **incoming: Any,
) -> Arrays:
    formula, parts, width = Formula(query, scale, plain), _sequences(latent_cache, plan, causal), query.shape[2]
    arrays = _as_gqa(formula, query, query_rope, latent_cache, rope_cache)
    grad_query, grad_key, grad_value = _backward(formula, parts, *arrays, **incoming)
    grads = grad_query[..., :width], grad_query[..., width:], grad_key[..., :width] + grad_value, grad_key[..., width:]
    return _named(formula, ("query", "query_rope", "latent_cache", "rope_cache"), grads)


class _Batches(NamedTuple):
    """Dense batches with one key range. It and `_Sequence` move arrays to and from the layout that `Formula` takes."""

    batches: slice
    first_key: int
    key_heads: int
    seen_keys: np.ndarray

    def rows_of(self, array: Array) -> Array:
        own = array[self.batches]
        return own.reshape(len(own) * self.key_heads, -1, *own.shape[2:])

    def keys_of(self, array: Array) -> Array:
        own = array[self.batches]
        return own.reshape(len(own) * self.key_heads, *own.shape[2:])[:, self.first_key :]

    def set_rows(self, array: Array, values: Array) -> None:
        array[self.batches] = values.reshape(array[self.batches].shape)

    def add_to_keys(self, array: Array, values: Array) -> None:
        own = array[self.batches, :, self.first_key :]
        own += values.reshape(own.shape)


class _Sequence(NamedTuple):
    rows: Array
    slots: Array
    key_heads: int
    seen_keys: np.ndarray

    def rows_of(self, array: Array) -> Array:
        return array[self.rows].swapaxes(0, 1).reshape(self.key_heads, -1, len(self.rows), array.shape[2])

    def keys_of(self, cache: Array) -> Array:
        return cache.reshape(-1, *cache.shape[2:])[self.slots].swapaxes(0, 1)

    def set_rows(self, array: Array, values: Array) -> None:
        array[self.rows] = values.reshape(-1, *values.shape[2:]).swapaxes(0, 1)

    def add_to_keys(self, cache: Array, values: Array) -> None:
        cache.reshape(-1, *cache.shape[2:])[self.slots] += values.swapaxes(0, 1)  # no sequence has a slot twice


_Parts: TypeAlias = Iterator[_Batches] | Iterator[_Sequence]


def _dense_parts(query: Array, key: Array, causal: bool, key_range: Array | None) -> Iterator[_Batches]:
    rows, (batch, key_heads, length, _) = query.shape[2], key.shape
    ends = np.arange(rows) + 1 + length - rows if causal else np.full(rows, length)
    if key_range is None:
        yield _Batches(slice(batch), 0, key_heads, ends)
        return
    for index, (start, end) in enumerate(np.clip(cupy.asnumpy(key_range), 0, length).tolist()):
        yield _Batches(slice(index, index + 1), start, key_heads, np.minimum(ends, end) - start)


def _sequences(cache: Array, plan: PlanArguments, causal: bool) -> Iterator[_Sequence]:
    """Those that have rows and tokens."""
    xp = array_module(cache)
    sequence_ids, positions = np.asarray(plan.sequence_ids, np.int64), np.asarray(plan.positions, np.int64)
    by_sequence = np.argsort(sequence_ids, kind="stable")
    for rows in np.split(by_sequence, np.flatnonzero(np.diff(sequence_ids[by_sequence])) + 1):
        slots = plan.slots(sequence_ids[rows[0]])
        if slots.size:
            seen_keys = positions[rows] + 1 if causal else np.full(len(rows), slots.size)
            yield _Sequence(xp.asarray(rows), xp.asarray(slots), cache.shape[2], seen_keys)


def _as_gqa(formula: Formula, *arrays: Array) -> tuple[Array, Array, Array]:
    """MLA's query, key and value."""
    query, query_rope, latent, rope = map(formula.widen, arrays)
    xp = array_module(query)
    return xp.concatenate([query, query_rope], axis=2), xp.concatenate([latent, rope], axis=3), latent


def _forward(formula: Formula, parts: _Parts, query: Array, key: Array, value: Array) -> Arrays:
    output, lse = formula.unseeing_results(query.shape[:-1], value.shape[-1])
    query, key, value = map(formula.widen, (query, key, value))
    for part in parts if lse.size else ():
        results = formula.attend(part.rows_of(query), part.keys_of(key), part.keys_of(value), part.seen_keys)
        part.set_rows(output, results[0])
        part.set_rows(lse, results[1])
    return {"output": formula.narrow(output), "lse": lse}


def _backward(
    formula: Formula,
    parts: _Parts,
    query: Array,
    key: Array,
    value: Array,
    *,
    grad_output: Array,
    grad_lse: Array | None = None,
    one_hot_magnitudes: bool = False,
) -> tuple[Array, Array, Array]:
    grad_query, grad_key, grad_value = (formula.zeros(array.shape) for array in (query, key, value))
    grad_lse = formula.zeros(query.shape[:-1]) if grad_lse is None else grad_lse
    query, key, value, *incoming = map(formula.widen, (query, key, value, grad_output, grad_lse[..., None]))
    for part in parts if query.size else ():
        arrays = part.rows_of(query), part.keys_of(key), part.keys_of(value)
        grads = formula.gradients(
            *arrays, part.seen_keys, part.rows_of(incoming[0]), part.rows_of(incoming[1]), one_hot_magnitudes
        )
        part.set_rows(grad_query, grads[0])
        part.add_to_keys(grad_key, grads[1])
        part.add_to_keys(grad_value, grads[2])
    return grad_query, grad_key, grad_value


def _named(formula: Formula, names: Sequence[str], grads: Sequence[Array]) -> Arrays:
    return {f"grad_{name}": formula.narrow(grad) for name, grad in zip(names, grads, strict=True)}
