"""Softmax attention in plain array operations, on NumPy or CuPy arrays.

The three functions take the arguments of their namesakes in warpmark, with `PlanArguments` for a plan, and return
"output" and "lse" in float64. With `plain` they run the formula in the input type instead: the scores, the scaled
scores, the probabilities and the output are each rounded to it, and sums and the lse are float32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from warpmark_bench.arrays import Array, Arrays, array_module

MOST_SCORES_AT_ONCE = 1 << 27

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
    formula = _Formula(query, scale, plain)
    (batch, _, rows, _), (_, key_heads, length, _) = query.shape, key.shape
    output, lse = formula.unseeing_results(query.shape[:3], value.shape[3])
    if lse.size == 0:
        return formula.finish(output, lse)
    query, key, value = map(formula.widen, (query, key, value))
    ends = np.arange(rows) + 1 + length - rows if causal else np.full(rows, length)
    ranges = [(0, length)] if key_range is None else np.clip(cupy.asnumpy(key_range), 0, length).tolist()
    for index, (start, end) in enumerate(ranges):
        part = slice(0, batch) if key_range is None else slice(index, index + 1)
        groups = (part.stop - part.start) * key_heads
        part_output, part_lse = formula.attend(
            query[part].reshape(groups, query.shape[1] // key_heads, *query.shape[2:]),
            key[part].reshape(groups, *key.shape[2:])[:, start:],
            value[part].reshape(groups, *value.shape[2:])[:, start:],
            np.minimum(ends, end) - start,
        )
        output[part], lse[part] = part_output.reshape(output[part].shape), part_lse.reshape(lse[part].shape)
    return formula.finish(output, lse)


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
    formula = _Formula(query, scale, plain)
    return _paged(formula, formula.widen(query), formula.widen(key_cache), formula.widen(value_cache), plan, causal)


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
    formula, xp = _Formula(query, scale, plain), array_module(query)
    latent_cache = formula.widen(latent_cache)
    whole_query = xp.concatenate([formula.widen(query), formula.widen(query_rope)], axis=2)
    key_cache = xp.concatenate([latent_cache, formula.widen(rope_cache)], axis=3)
    return _paged(formula, whole_query, key_cache, latent_cache, plan, causal)


def _paged(
    formula: "_Formula", query: Array, key_cache: Array, value_cache: Array, plan: PlanArguments, causal: bool
) -> Arrays:
    xp = array_module(query)
    (_, heads, key_width), (_, _, key_heads, value_width) = query.shape, value_cache.shape
    output, lse = formula.unseeing_results(query.shape[:2], value_width)
    if lse.size == 0:
        return formula.finish(output, lse)
    sequence_ids, positions = np.asarray(plan.sequence_ids, np.int64), np.asarray(plan.positions, np.int64)
    by_sequence = np.argsort(sequence_ids, kind="stable")
    for own_rows in np.split(by_sequence, np.flatnonzero(np.diff(sequence_ids[by_sequence])) + 1):
        slots = xp.asarray(plan.slots(sequence_ids[own_rows[0]]))
        if slots.size == 0:
            continue
        rows, count = xp.asarray(own_rows), len(own_rows)
        own_output, own_lse = formula.attend(
            query[rows].swapaxes(0, 1).reshape(key_heads, heads // key_heads, count, key_width),
            key_cache.reshape(-1, key_heads, key_width)[slots].swapaxes(0, 1),
            value_cache.reshape(-1, key_heads, value_width)[slots].swapaxes(0, 1),
            positions[own_rows] + 1 if causal else np.full(count, slots.size),
        )
        output[rows] = own_output.reshape(heads, count, value_width).swapaxes(0, 1)
        lse[rows] = own_lse.reshape(heads, count).swapaxes(0, 1)
    return formula.finish(output, lse)


class _Formula:
    """softmax(scale · q kᵀ) v at one precision."""

    def __init__(self, query: Array, scale: float | None, plain: bool) -> None:
        self._xp = array_module(query)
        self._sum_type: Any = np.float32 if plain else np.float64
        self._rounded_type = query.dtype if plain else np.float64
        self._scale = query.shape[-1] ** -0.5 if scale is None else float(scale)

    def widen(self, array: Array) -> Array:
        return array.astype(self._sum_type, order="C", copy=False)

    def unseeing_results(self, rows: tuple[int, ...], value_width: int) -> tuple[Array, Array]:
        """The output and lse of rows that see no key."""
        return self._xp.zeros((*rows, value_width), self._sum_type), self._xp.full(rows, -np.inf, self._sum_type)

    def finish(self, output: Array, lse: Array) -> Arrays:
        return {"output": output.astype(self._rounded_type, copy=False), "lse": lse}

    def attend(self, query: Array, key: Array, value: Array, seen_keys: np.ndarray) -> tuple[Array, Array]:
        """query [G,P,R,D], key [G,S,D], value [G,S,Dv]. In each of the P heads, row r sees the first `seen_keys[r]`."""
        xp = self._xp
        groups, heads, _, key_width = query.shape
        output, lse = self.unseeing_results(query.shape[:3], value.shape[2])
        seeing = np.flatnonzero(seen_keys > 0)
        step = max(1, MOST_SCORES_AT_ONCE // max(1, groups * heads * key.shape[1]))
        for first in range(0, len(seeing), step):
            chunk = seeing[first : first + step]
            rows, seen, keys = xp.asarray(chunk), seen_keys[chunk], int(seen_keys[chunk].max())
            scores = query[:, :, rows].reshape(groups, -1, key_width) @ key[:, :keys].swapaxes(1, 2)
            scores = self._round(self._round(scores) * self._scale).reshape(groups, heads, len(chunk), keys)
            if seen.min() < keys:
                is_seen = xp.asarray(np.arange(keys)) < xp.asarray(seen[:, None])
                scores = xp.where(is_seen, scores, self._sum_type(-np.inf))
            peak = scores.max(3, keepdims=True)
            weights = xp.exp(scores - peak)
            total = weights.sum(3, keepdims=True)
            probabilities = self._round(weights / total).reshape(groups, -1, keys)
            output[:, :, rows] = (probabilities @ value[:, :keys]).reshape(groups, heads, len(chunk), -1)
            lse[:, :, rows] = (peak + xp.log(total))[..., 0]
        return output, lse

    def _round(self, array: Array) -> Array:
        return self.widen(array.astype(self._rounded_type, copy=False))
