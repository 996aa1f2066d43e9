"""Recurrent attention in plain array operations, on NumPy or CuPy arrays.

    context_t = S_tᵀ q_t        (plus (q_t·k_t) v_t with include_current)
    S_{t+1}   = γ (S_t + k_t v_tᵀ)

`step_loop` is that formula, a token a step. `reference` is the same in float64, a chunk a step, so that it is
quick on long sequences. Both return "context" and "state" and, given `grad_context`, also "grad_query",
"grad_value", "grad_state", "grad_decay", "grad_key" (only with a key) and "grad_decay_magnitude".
The last is Σ |⟨A_{t+1}, S_t + k_t v_tᵀ⟩| over batch and t, for each head, where A_t is the gradient of S_t:
the scale against which the decay's gradient, a sum that cancels, is judged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from warpmark_bench.arrays import Array, array_module, to_float64

CHUNK_LENGTH = 256


def reference(
    query: Array,
    value: Array,
    state: Array | None = None,
    decay: Array | None = None,
    *,
    key: Array | None = None,
    include_current: bool = False,
    grad_context: Array | None = None,
    grad_state: Array | None = None,
) -> dict[str, Array]:
    """Outputs and gradients in float64. Only non-negative powers of the decay are formed, so any decay works."""
    xp = array_module(query)
    state, decay = _state_and_decay(query, value, state, decay, np.float64)
    length = query.shape[2]
    spans = [slice(start, min(start + CHUNK_LENGTH, length)) for start in range(0, length, CHUNK_LENGTH)]
    powers = {size: _Powers.of(decay, size, include_current) for size in {span.stop - span.start for span in spans}}

    def chunk(span: slice) -> tuple[Array, Array, Array, _Powers]:
        q = to_float64(query[:, :, span])
        k = q if key is None else to_float64(key[:, :, span])
        return q, k, to_float64(value[:, :, span]), powers[span.stop - span.start]

    context = xp.empty((*query.shape[:3], value.shape[3]))
    entry_states = []
    for span in spans:
        q, k, v, power = chunk(span)
        if grad_context is not None:
            entry_states.append(state)
        context[:, :, span] = power.from_entry * (q @ state) + (power.within * (q @ _transpose(k))) @ v
        state = power.across * state + _transpose(k) @ (power.to_exit * v)
    results = {"context": context, "state": state}
    if grad_context is None:
        return results

    gradients = _Gradients(query, value, has_key=key is not None, dtype=np.float64)
    adjoint = _copy_or_zeros(grad_state, xp, state.shape, np.float64)
    for span in reversed(spans):
        q, k, v, power = chunk(span)
        g, entry = to_float64(grad_context[:, :, span]), entry_states.pop()
        scores, grad_scores = q @ _transpose(k), g @ _transpose(v)
        weighted = power.within * grad_scores
        entry_g, adjoint_v = g @ _transpose(entry), v @ _transpose(adjoint)

        # Step i's share of dγ comes from every path that starts at or before i and ends after it.
        running_sum = 1 - power.is_later
        entry_to_exit = power.across_less_one * (adjoint * entry).sum((2, 3))
        token_to_exit = (power.to_exit_less_one * (k * adjoint_v).sum(3)) @ running_sum
        paths_to_token = (power.within_less_one * scores * grad_scores) @ running_sum
        paths_to_token += (power.from_entry_less_one * (q * entry_g).sum(3))[..., None]
        gradients.store(
            span,
            query=power.from_entry * entry_g + weighted @ k,
            key=power.to_exit * adjoint_v + _transpose(weighted) @ q,
            value=power.to_exit * (k @ adjoint) + _transpose(power.within * scores) @ g,
            decay_terms=entry_to_exit[..., None] + token_to_exit + (power.is_later * paths_to_token).sum(2),
        )
        adjoint = power.across * adjoint + _transpose(q) @ (power.from_entry * g)
    return results | gradients.finish(adjoint, np.float64)


def step_loop(
    query: Array,
    value: Array,
    state: Array | None = None,
    decay: Array | None = None,
    *,
    key: Array | None = None,
    include_current: bool = False,
    grad_context: Array | None = None,
    grad_state: Array | None = None,
) -> dict[str, Array]:
    """Outputs and gradients by the plain formula: see `StepLoop`."""
    loop = StepLoop(query, value, state, decay, key=key, include_current=include_current)
    results = loop.forward(keep_states=grad_context is not None)
    return results if grad_context is None else results | loop.backward(grad_context, grad_state)


class StepLoop:
    """The plain formula, a token a step, with its two passes apart so that each can be timed.

    Products of two inputs and the results are rounded to the input type. Whatever touches the state is
    float32, or float64 for float64 inputs. The backward pass needs the state of every step in memory.
    """

    def __init__(
        self,
        query: Array,
        value: Array,
        state: Array | None = None,
        decay: Array | None = None,
        *,
        key: Array | None = None,
        include_current: bool = False,
    ) -> None:
        self._xp = array_module(query)
        self._input_type = query.dtype
        self._state_type = np.float64 if query.dtype == np.float64 else np.float32
        self._query, self._value = self._widen(query), self._widen(value)
        self._key = self._query if key is None else self._widen(key)
        self._has_key, self._include_current = key is not None, include_current
        self._state, decay = _state_and_decay(query, value, state, decay, self._state_type)
        self._decay = decay[:, None, None]
        self._states: list[Array] = []

    def forward(self, keep_states: bool = True) -> dict[str, Array]:
        context = self._xp.empty((*self._query.shape[:3], self._value.shape[3]), self._state_type)
        state = self._state
        self._states = []
        for t in range(context.shape[2]):
            q, k, v = self._token(t)
            if keep_states:
                self._states.append(state)
            updated = state + self._product(k, v)
            context[:, :, t] = ((updated if self._include_current else state) * q).sum(2)
            state = self._decay * updated
        return {"context": context.astype(self._input_type, copy=False), "state": state}

    def backward(self, grad_context: Array, grad_state: Array | None = None) -> dict[str, Array]:
        grad_context = self._widen(grad_context)
        gradients = _Gradients(self._query, self._value, self._has_key, self._state_type)
        adjoint = _copy_or_zeros(grad_state, self._xp, self._state.shape, self._state_type)
        for t in reversed(range(grad_context.shape[2])):
            q, k, v = self._token(t)
            g, state = grad_context[:, :, t, None, :], self._states[t]
            updated = state + self._product(k, v)
            decayed = self._decay * adjoint
            earlier_adjoint = decayed + self._product(q, g)
            read, grad_updated = (updated, earlier_adjoint) if self._include_current else (state, decayed)
            gradients.store(
                t,
                query=(read * g).sum(3),
                key=(grad_updated * v).sum(3),
                value=(grad_updated * k).sum(2),
                decay_terms=(adjoint * updated).sum((2, 3)),
            )
            adjoint = earlier_adjoint
        return gradients.finish(adjoint, self._input_type)

    def _token(self, t: int) -> tuple[Array, Array, Array]:
        """The query and key as columns, and the value as a row."""
        return self._query[:, :, t, :, None], self._key[:, :, t, :, None], self._value[:, :, t, None, :]

    def _product(self, column: Array, row: Array) -> Array:
        # Rounded by a cast, because CuPy has little bfloat16 arithmetic.
        return self._widen((column * row).astype(self._input_type, copy=False))

    def _widen(self, array: Array) -> Array:
        return array.astype(self._state_type, copy=False)


@dataclass(frozen=True)
class _Powers:
    """The decay between two points of a chunk, for each head. Those `less_one` leave out one step's factor."""

    across: Array  # [H,1,1] from the chunk's entry to its exit
    from_entry: Array  # [H,C,1]
    to_exit: Array  # [H,C,1]
    within: Array  # [H,C,C] from the column's token to the row's, and 0 where the row does not see it
    across_less_one: Array  # [H]
    from_entry_less_one: Array  # [H,C]
    to_exit_less_one: Array  # [H,C]
    within_less_one: Array  # [H,C,C]
    is_later: Array  # [C,C] 1 where the row comes after the column

    @classmethod
    def of(cls, decay: Array, size: int, include_current: bool) -> "_Powers":
        xp = array_module(decay)

        def power(exponents: Any) -> Array:
            """γ to each exponent, and 0 for a negative one, which stands for a path that does not exist."""
            exponents = np.asarray(exponents, np.float64)
            base = decay.reshape(decay.shape + (1,) * exponents.ndim)
            return base ** xp.asarray(np.maximum(exponents, 0)) * xp.asarray(1.0 * (exponents >= 0))

        step = np.arange(size)
        gap = step[:, None] - step
        return cls(
            across=power([[size]]),
            from_entry=power(step[:, None]),
            to_exit=power(size - step[:, None]),
            within=power(gap if include_current else np.where(gap > 0, gap, -1)),
            across_less_one=power([size - 1])[:, 0],
            from_entry_less_one=power(step - 1),
            to_exit_less_one=power(size - 1 - step),
            within_less_one=power(gap - 1),
            is_later=xp.asarray(1.0 * (gap > 0)),
        )


class _Gradients:
    """Collects gradients a step or a chunk at a time, and adds up the roles that share an array."""

    def __init__(self, query: Array, value: Array, has_key: bool, dtype: Any) -> None:
        xp = array_module(query)
        self._query = xp.empty(query.shape, dtype)
        self._key = xp.empty(query.shape, dtype) if has_key else None
        self._value = xp.empty(value.shape, dtype)
        self._decay_terms = xp.empty(query.shape[:3], dtype)

    def store(self, time: int | slice, *, query: Array, key: Array, value: Array, decay_terms: Array) -> None:
        if self._key is None:
            self._query[:, :, time] = query + key
        else:
            self._query[:, :, time], self._key[:, :, time] = query, key
        self._value[:, :, time] = value.sum(1, keepdims=True) if self._value.shape[1] == 1 else value
        self._decay_terms[:, :, time] = decay_terms

    def finish(self, grad_state: Array, input_type: Any) -> dict[str, Array]:
        per_token = {"grad_query": self._query, "grad_value": self._value, "grad_key": self._key}
        return {
            name: array.astype(input_type, copy=False) for name, array in per_token.items() if array is not None
        } | {
            "grad_state": grad_state,
            "grad_decay": self._decay_terms.sum((0, 2)),
            "grad_decay_magnitude": abs(self._decay_terms).sum((0, 2)),
        }


def _state_and_decay(
    query: Array, value: Array, state: Array | None, decay: Array | None, dtype: Any
) -> tuple[Array, Array]:
    xp = array_module(query)
    batch, heads, _, key_width = query.shape
    return (
        _copy_or_zeros(state, xp, (batch, heads, key_width, value.shape[3]), dtype),
        xp.ones(heads, dtype) if decay is None else decay.astype(dtype),
    )


def _copy_or_zeros(array: Array | None, xp: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    return xp.zeros(shape, dtype) if array is None else array.astype(dtype, order="C")


def _transpose(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)
