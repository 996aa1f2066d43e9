"""The public functions of attention's backward pass."""

from collections.abc import Iterable
from typing import NamedTuple

from warpmark.flash.api import mla_options, score_options
from warpmark.flash.backward_planning import PagedBackwardProblem, plan_dense_backward
from warpmark.flash.backward_problem import ROW_INPUTS
from warpmark.flash.backward_workspace import BackwardWorkspace, place_backward_index
from warpmark.flash.page_plan import PagePlan
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import gradient_outputs, needed_gradients, output_buffers
from warpmark.runtime.operation import IndexedOperation, Operation


class AttentionGradients(NamedTuple):
    """A gradient is None if `need` did not name it."""

    query: Array
    key: Array
    value: Array


class PagedGradients(NamedTuple):
    """A gradient is None if `need` did not name it."""

    query: Array
    key_cache: Array
    value_cache: Array


class MlaGradients(NamedTuple):
    """A gradient is None if `need` did not name it."""

    query: Array
    query_rope: Array
    latent_cache: Array
    rope_cache: Array


_DENSE, _GROUPED, _MLA = AttentionGradients._fields, PagedGradients._fields, MlaGradients._fields
_dense = Operation((*_DENSE, *ROW_INPUTS, "key_range"), gradient_outputs(_DENSE), plan_dense_backward)
_grouped, _mla = (
    IndexedOperation((*names, *ROW_INPUTS), gradient_outputs(names), PagedBackwardProblem, place_backward_index)
    for names in (_GROUPED, _MLA)
)


def attention_backward(
    grad_output: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    lse: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_range: Array = None,
    grad_lse: Array = None,
    need: Iterable[str] | None = None,
    out: Array = None,
) -> AttentionGradients:
    """The gradients of `attention` with the same arguments. Every sum has a fixed order.

    Args:
        grad_output: [B,H,Q,Dv], the gradient of the output.
        output, lse: what `attention` returned.
        grad_lse: [B,H,Q], float32, the gradient of the lse. Zeros if left out.
        need: the gradients to compute, among "query", "key" and "value". All by default.
        out: buffers in that order, with None to allocate.
    """
    arrays = (query, key, value, output, lse, grad_output, grad_lse, key_range, *output_buffers(out, len(_DENSE)))
    return AttentionGradients(*_dense(arrays, (*score_options(causal, scale), needed_gradients(need, _DENSE))))


def paged_attention_backward(
    grad_output: Array,
    query: Array,
    key_cache: Array,
    value_cache: Array,
    output: Array,
    lse: Array,
    plan: PagePlan,
    *,
    causal: bool = True,
    scale: float | None = None,
    grad_lse: Array = None,
    prune: bool = True,
    workspace: BackwardWorkspace | None = None,
    need: Iterable[str] | None = None,
    out: Array = None,
) -> PagedGradients:
    """The gradients of `paged_attention` with the same arguments. Every sum has a fixed order.

    A shared page gets the sum over its users, and a slot that no row sees gets zero. The caches have fewer than 2**31
    slots.

    Args:
        grad_output: [N,H,Dv], the gradient of the output.
        output, lse: what `paged_attention` returned.
        grad_lse: [N,H], float32, the gradient of the lse. Zeros if left out.
        prune: skips the rows that cannot see a block of keys. On finite inputs it changes no bit.
        workspace: keeps the index between equal plans. One plan keeps its own.
        need: the gradients to compute, among "query", "key_cache" and "value_cache". All by default.
        out: buffers in that order, with None to allocate.
    """
    arrays = (query, key_cache, value_cache, output, lse, grad_output, grad_lse, *output_buffers(out, len(_GROUPED)))
    options = *score_options(causal, scale), False, needed_gradients(need, _GROUPED), bool(prune)
    return PagedGradients(*_grouped(arrays, options, (plan, workspace)))


def paged_mla_backward(
    grad_output: Array,
    query: Array,
    query_rope: Array,
    latent_cache: Array,
    rope_cache: Array,
    output: Array,
    lse: Array,
    plan: PagePlan,
    *,
    scale: float,
    causal: bool = True,
    grad_lse: Array = None,
    prune: bool = True,
    workspace: BackwardWorkspace | None = None,
    need: Iterable[str] | None = None,
    out: Array = None,
) -> MlaGradients:
    """The gradients of `paged_mla` with the same arguments. The latent's includes its part as the value.

    `need` and `out` are over "query", "query_rope", "latent_cache" and "rope_cache". The other arguments are those of
    `paged_attention_backward`.
    """
    inputs = query, query_rope, latent_cache, rope_cache, output, lse, grad_output, grad_lse
    options = *mla_options(causal, scale), True, needed_gradients(need, _MLA), bool(prune)
    return MlaGradients(*_mla((*inputs, *output_buffers(out, len(_MLA))), options, (plan, workspace)))
