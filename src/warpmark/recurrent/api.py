"""The public functions of recurrent attention."""

from collections.abc import Iterable
from typing import NamedTuple

from warpmark.recurrent import planning
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import needed_gradients, output_buffers
from warpmark.runtime.operation import Operation, Saved


class RecurrentGradients(NamedTuple):
    """A gradient is None if its input was left out or `need` did not name it."""

    query: Array
    value: Array
    state: Array
    decay: Array
    key: Array


_INPUTS = RecurrentGradients._fields
_forward = Operation(
    _INPUTS,
    planning.FORWARD_OUTPUTS,
    planning.plan_forward,
    forward_inputs=len(_INPUTS),
    fills_saved=True,
    in_place=[(planning.FORWARD_OUTPUTS[1], "state")],
)
_backward = Operation(
    (*_INPUTS, "grad_context", "grad_state"),
    planning.BACKWARD_OUTPUTS,
    planning.plan_backward,
    forward_inputs=len(_INPUTS),
    fills_saved=False,
)
_ALL_GRADIENTS = frozenset(_INPUTS)


def recurrent_attention(
    query: Array,
    value: Array,
    state: Array = None,
    decay: Array = None,
    *,
    key: Array = None,
    include_current: bool = False,
    return_state: bool = False,
    saved: Saved | None = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """Linear attention over a decaying state. For each batch and head, with S the state:

        context_t = S_t' q_t        (plus (q_t . k_t) v_t with `include_current`)
        S_{t+1}   = decay (S_t + k_t v_t')

    Args:
        query: [B,H,T,L], float32, float16 or bfloat16, with L at most 65,536.
        value: [B,1,T,E] (shared by all heads) or [B,H,T,E], with E at most 1,024.
        state: [B,H,L,E], float32. Zeros if left out.
        decay: [H], float32. Ones if left out.
        key: like the query, which it defaults to.
        saved: keeps intermediates for a backward call that is given the same object.
        out: a buffer for the context, or buffers for (context, state). The second may be `state` itself.

    Returns:
        The context [B,H,T,E], and the final state or, without `return_state`, None.
    """
    buffers = (None, None) if out is None else output_buffers(out, 2)
    options = bool(include_current), bool(return_state)
    context, final_state = _forward((query, value, state, decay, key, *buffers), options, saved)
    return context, final_state


def recurrent_attention_backward(
    grad_context: Array,
    query: Array,
    value: Array,
    state: Array = None,
    decay: Array = None,
    *,
    key: Array = None,
    include_current: bool = False,
    grad_state: Array = None,
    saved: Saved | None = None,
    need: Iterable[str] | None = None,
    out: Array = None,
) -> RecurrentGradients:
    """The gradients of `recurrent_attention` with the same arguments.

    Args:
        grad_context: [B,H,T,E], the gradient of the context.
        grad_state: [B,H,L,E], float32, the gradient of the final state. Zeros if left out.
        need: the gradients to compute, among "query", "value", "state", "decay" and "key". All by default.
        out: buffers in that order, with None to allocate.

    Without `key`, the query's gradient covers both of its roles.
    """
    needed = _ALL_GRADIENTS if need is None else needed_gradients(need, _INPUTS)
    arrays = (query, value, state, decay, key, grad_context, grad_state, *output_buffers(out, len(_INPUTS)))
    return RecurrentGradients(*_backward(arrays, (bool(include_current), needed), saved))
