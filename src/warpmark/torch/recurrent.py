"""Recurrent attention as an operator."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

import warpmark as wm
from warpmark.recurrent.kept import Kept, kept_bytes
from warpmark.runtime.device import on_forget
from warpmark.runtime.views import View
from warpmark.torch.operators import Operator
from warpmark.torch.tensors import (
    autocast,
    fake_gradients,
    fake_result,
    gradient_buffers,
    require_tensors,
    token_major_buffer,
    with_contiguous_rows,
)

_INPUTS = wm.RecurrentGradients._fields
_INPUT_SCHEMA = "Tensor query, Tensor value, Tensor? state, Tensor? decay, Tensor? key"


def recurrent_attention(
    query: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    *,
    key: Tensor | None = None,
    include_current: bool = False,
    return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`warpmark.recurrent_attention`, differentiable through the context and the final state."""
    require_tensors(_INPUTS[2:], query=query, value=value, state=state, decay=decay, key=key)
    query, value, key = autocast(query, value, key)
    inputs, options = (query, value, state, decay, key), (bool(include_current), bool(return_state))
    context, final_state, _ = _operator(*inputs, *options, _bytes_to_keep(inputs, options))
    return context, final_state


def _bytes_to_keep(inputs: Sequence[Any], options: tuple[bool, bool]) -> int:
    """A compiled graph must know the size beforehand, so with dynamic shapes the backward pass recomputes instead."""
    query, given = inputs[0], [tensor for tensor in inputs if tensor is not None]
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in given) or query.is_meta:
        return 0
    is_traced = torch.compiler.is_compiling() or type(query) is not Tensor
    if is_traced and not all(has_static_value(size) for tensor in given for size in tensor.shape):
        return 0
    forms = tuple([None if tensor is None else (tensor.dtype, tensor.shape) for tensor in inputs])
    return _constant_bytes(query.device.index or 0, forms, options)  # type: ignore[no-any-return]


@lru_cache(maxsize=512)
def _planned_bytes(device: int, forms: Sequence[Any], options: tuple[bool, bool]) -> int:
    views = {
        name: View.contiguous(name, str(form[0]).removeprefix("torch."), tuple(form[1]))
        for name, form in zip(_INPUTS, forms, strict=True)
        if form
    }
    return kept_bytes(device, views, *options)


on_forget.append(_planned_bytes.cache_clear)
_constant_bytes = torch.compiler.assume_constant_result(lambda *arguments: _planned_bytes(*arguments))


def _forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    query, value, state, decay, key, include_current, return_state, keep_bytes = arguments
    kept = Kept() if keep_bytes else None
    context, final_state = wm.recurrent_attention(
        *(query, value, state, decay),
        key=key,
        include_current=include_current,
        return_state=return_state,
        saved=kept,
        out=token_major_buffer(query, value),
    )
    return context, final_state, kept and kept.memory


def _fake_forward(query: Tensor, value: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    *_, return_state, keep_bytes = others
    state_shape = *query.shape[:2], query.shape[-1], value.shape[-1]
    return (
        fake_result(query, value),
        query.new_empty(state_shape, dtype=torch.float32) if return_state else None,
        query.new_empty(keep_bytes, dtype=torch.uint8) if keep_bytes else None,
    )


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    *inputs, kept, grad_context, grad_state, include_current, need = arguments
    return wm.recurrent_attention_backward(
        with_contiguous_rows(grad_context),
        *inputs[:4],
        key=inputs[4],
        include_current=include_current,
        grad_state=grad_state,
        saved=None if kept is None else Kept(kept.data_ptr()),
        need=compress(_INPUTS, need),
        out=gradient_buffers(inputs, need),
    )


def _save(ctx: Any, results: Sequence[Any], *arguments: Any) -> Sequence[Any]:
    *inputs, ctx.include_current, _, _ = arguments
    return *inputs, results[2]


def _gradients(ctx: Any, saved: Sequence[Any], grad_context: Any, grad_state: Any, _: None) -> Any:
    query, value, *_others = saved
    if grad_context is None:
        grad_context = query.new_zeros(*query.shape[:3], value.shape[3])
    return _backward_operator(*saved, grad_context, grad_state, ctx.include_current, ctx.needs_input_grad[:5])


_operator = Operator(
    f"recurrent_attention({_INPUT_SCHEMA}, bool include_current, bool return_state, int keep_bytes)"
    " -> (Tensor, Tensor?, Tensor?)",
    _forward,
    _fake_forward,
)
_backward_operator = Operator(
    f"recurrent_attention_backward({_INPUT_SCHEMA}, Tensor? kept, Tensor grad_context, Tensor? grad_state,"
    " bool include_current, bool[] need) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    lambda *arguments: fake_gradients(arguments[:5], arguments[-1]),
)
_operator.differentiate(_save, _gradients)
