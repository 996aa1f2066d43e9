"""Dense, paged and MLA attention as operators."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

import warpmark as wm
from warpmark.flash.api import mla_options, score_options
from warpmark.flash.tickets import redeem
from warpmark.torch.operators import Operator
from warpmark.torch.plans import PAGED_TAGS, ticket_of
from warpmark.torch.tensors import (
    autocast,
    fake_gradients,
    fake_result,
    gradient_buffers,
    require_tensors,
    token_major_buffer,
    with_contiguous_rows,
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_range: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`warpmark.attention`, differentiable through the output and the lse."""
    require_tensors(("key_range",), query=query, key=key, value=value, key_range=key_range)
    output, lse = _dense(*autocast(query, key, value), key_range, *score_options(causal, scale))
    return output, lse


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    plan: wm.PagePlan | wm.PlanBuffer,
    *,
    causal: bool = True,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`warpmark.paged_attention`, differentiable through the output and the lse, to the caches too."""
    require_tensors(query=query, key_cache=key_cache, value_cache=value_cache)
    inputs = *autocast(query, cache=key_cache), key_cache, value_cache
    output, lse = _grouped(*inputs, ticket_of(plan, *inputs), *score_options(causal, scale))
    return output, lse


def paged_mla(
    query: Tensor,
    query_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    plan: wm.PagePlan | wm.PlanBuffer,
    *,
    scale: float,
    causal: bool = True,
) -> tuple[Tensor, Tensor]:
    """`warpmark.paged_mla`, differentiable through the output and the lse, to the caches too."""
    require_tensors(query=query, query_rope=query_rope, latent_cache=latent_cache, rope_cache=rope_cache)
    inputs = *autocast(query, query_rope, cache=latent_cache), latent_cache, rope_cache
    output, lse = _mla(*inputs, ticket_of(plan, *inputs), *mla_options(causal, scale))
    return output, lse


def _define(
    run: Callable[..., Any], run_backward: Callable[..., Any], names: Sequence[str], is_paged: bool
) -> Operator:
    """An operator takes the named inputs, what says which keys a row sees, `causal` and `scale`.

    The third input is the value.
    """
    count, tags = len(names), PAGED_TAGS if is_paged else ()
    schema = "".join(f"Tensor {name}, " for name in names) + ("Tensor plan" if is_paged else "Tensor? key_range")

    def options(keys: Any, causal: bool, scale: float | None) -> dict[str, Any]:
        return {"causal": causal, "scale": scale} | ({"plan": redeem(keys)} if is_paged else {"key_range": keys})

    def forward(*arguments: Any) -> Any:
        query, _, value, *_ = inputs = arguments[:count]
        return run(*inputs, **options(*arguments[count:]), out=token_major_buffer(query, value))

    def fake_forward(query: Tensor, _: Tensor, value: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
        return fake_result(query, value), query.new_empty(query.shape[:-1], dtype=torch.float32)

    def backward(*arguments: Any) -> Any:
        *inputs, keys, output, lse, grad_output, grad_lse, causal, scale, need = arguments
        return run_backward(
            *(with_contiguous_rows(grad_output), *inputs, output, lse),
            **options(keys, causal, scale),
            grad_lse=grad_lse,
            need=compress(names, need),
            out=gradient_buffers(inputs, need),
        )

    def save(ctx: Any, results: Sequence[Tensor], *arguments: Any) -> Sequence[Any]:
        ctx.options = arguments[-2:]
        ctx.ticket = arguments[-3] if is_paged else None  # a hook that offloads saved tensors keeps only a copy
        return *arguments[:-2], *results

    def gradients(ctx: Any, saved: Sequence[Any], grad_output: Tensor | None, grad_lse: Tensor | None) -> Any:
        if grad_output is None:
            grad_output = torch.zeros_like(saved[-2])
        return backward_operator(*saved, grad_output, grad_lse, *ctx.options, ctx.needs_input_grad[:count])

    operator = Operator(
        f"{run.__name__}({schema}, bool causal, float? scale) -> (Tensor, Tensor)", forward, fake_forward, tags
    )
    backward_operator = Operator(
        f"{run_backward.__name__}({schema}, Tensor output, Tensor lse, Tensor grad_output, Tensor? grad_lse,"
        f" bool causal, float? scale, bool[] need) -> ({', '.join(['Tensor?'] * count)})",
        backward,
        lambda *arguments: fake_gradients(arguments[:count], arguments[-1]),
        tags,
    )
    operator.differentiate(save, gradients)
    return operator


_dense = _define(wm.attention, wm.attention_backward, wm.AttentionGradients._fields, is_paged=False)
_grouped = _define(wm.paged_attention, wm.paged_attention_backward, wm.PagedGradients._fields, is_paged=True)
_mla = _define(wm.paged_mla, wm.paged_mla_backward, wm.MlaGradients._fields, is_paged=True)
