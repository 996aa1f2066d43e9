"""softmax(scale · q kᵀ) v and its gradients on grouped heads, at one precision, a chunk of rows at a time.

Throughout, the query is [G,P,R,D], the key [G,S,D] and the value [G,S,Dv]. In each of the P heads of a group, row r
sees the first `seen_keys[r]` keys.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from warpmark_bench.arrays import Array, array_module

MOST_SCORES_AT_ONCE = 1 << 27
# A row counts as one-hot if one key has more than this share of its probability.
ONE_HOT_SHARE = 0.99


class Formula:
    """In float64; or, if `plain`, with each step's result rounded to the query's type and sums in float32."""

    def __init__(self, query: Array, scale: float | None, plain: bool) -> None:
        self._xp = array_module(query)
        self._sum_type: Any = np.float32 if plain else np.float64
        self._rounded_type = query.dtype if plain else np.float64
        self._scale = query.shape[-1] ** -0.5 if scale is None else float(scale)

    def widen(self, array: Array) -> Array:
        return array.astype(self._sum_type, order="C", copy=False)

    def narrow(self, array: Array) -> Array:
        return array.astype(self._rounded_type, copy=False)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self._xp.zeros(shape, self._sum_type)

    def unseeing_results(self, rows: tuple[int, ...], value_width: int) -> tuple[Array, Array]:
        """The output and lse of rows that see no key."""
        return self.zeros((*rows, value_width)), self._xp.full(rows, -np.inf, self._sum_type)

    def attend(self, query: Array, key: Array, value: Array, seen_keys: np.ndarray) -> tuple[Array, Array]:
        output, lse = self.unseeing_results(query.shape[:3], value.shape[2])
        for rows, probabilities, chunk_lse in self._softmax_chunks(query, key, seen_keys):
            output[:, :, rows] = _per_head(probabilities @ value[:, : probabilities.shape[2]], rows)
            lse[:, :, rows] = chunk_lse
        return output, lse

    def gradients(
        self,
        query: Array,
        key: Array,
        value: Array,
        seen_keys: np.ndarray,
        grad_output: Array,
        grad_lse: Array,
        one_hot_magnitudes: bool = False,
    ) -> tuple[Array, Array, Array]:
        """Of the query, the key and the value. `grad_lse` is [G,P,R,1].

        With `one_hot_magnitudes`, each is instead the sum of the magnitudes of the terms that cancel in it because
        their row is one-hot.
        """
        grad_query, grad_key, grad_value = (self.zeros(array.shape) for array in (query, key, value))
        for rows, probabilities, _ in self._softmax_chunks(query, key, seen_keys):
            seen = slice(probabilities.shape[2])
            own_query, own_key, incoming = _merge_heads(query, rows), key[:, seen], _merge_heads(grad_output, rows)
            grad_probabilities = self._round(incoming @ value[:, seen].swapaxes(1, 2))
            mean = (probabilities * grad_probabilities).sum(2, keepdims=True)
            if one_hot_magnitudes:
                is_one_hot = probabilities.max(2, keepdims=True) > ONE_HOT_SHARE
                grad_scores = probabilities * (abs(grad_probabilities) + abs(mean)) * is_one_hot * abs(self._scale)
                own_query, own_key = abs(own_query), abs(own_key)
            else:
                grad_scores = self._round(probabilities * (grad_probabilities - mean + _merge_heads(grad_lse, rows)))
                grad_scores = self._round(grad_scores * self._scale)
                grad_value[:, seen] += _transposed_product(probabilities, incoming)
            grad_query[:, :, rows] = _per_head(grad_scores @ own_key, rows)
            grad_key[:, seen] += _transposed_product(grad_scores, own_query)
        return grad_query, grad_key, grad_value

    def _softmax_chunks(self, query: Array, key: Array, seen_keys: np.ndarray) -> Iterator[tuple[Array, Array, Array]]:
        """Some of the rows that see a key; their probabilities [G, P·rows, most seen keys]; their lse [G,P,rows]."""
        xp, (groups, heads) = self._xp, query.shape[:2]
        seeing = np.flatnonzero(seen_keys > 0)
        step = max(1, MOST_SCORES_AT_ONCE // max(1, groups * heads * key.shape[1]))
        for first in range(0, len(seeing), step):
            chunk = seeing[first : first + step]
            rows, seen, keys = xp.asarray(chunk), seen_keys[chunk], int(seen_keys[chunk].max())
            scores = _merge_heads(query, rows) @ key[:, :keys].swapaxes(1, 2)
            scores = _per_head(self._round(self._round(scores) * self._scale), rows)
            if seen.min() < keys:
                is_seen = xp.asarray(np.arange(keys)) < xp.asarray(seen[:, None])
                scores = xp.where(is_seen, scores, self._sum_type(-np.inf))
            peak = scores.max(3, keepdims=True)
            weights = xp.exp(scores - peak)
            total = weights.sum(3, keepdims=True)
            yield rows, self._round(weights / total).reshape(groups, -1, keys), (peak + xp.log(total))[..., 0]

    def _round(self, array: Array) -> Array:
        return self.widen(self.narrow(array))


def _merge_heads(array: Array, rows: Array) -> Array:
    """[G,P,R,W] to [G, P·rows, W]."""
    return array[:, :, rows].reshape(array.shape[0], -1, array.shape[3])


def _per_head(array: Array, rows: Array) -> Array:
    """[G, P·rows, W] to [G,P,rows,W]."""
    return array.reshape(array.shape[0], -1, len(rows), array.shape[2])


def _transposed_product(large: Array, small: Array) -> Array:
    """largeᵀ small. CuPy copies a transposed operand, so the small one is transposed instead."""
    return (small.swapaxes(1, 2) @ large).swapaxes(1, 2)
