"""Checks the arrays of one backward call, and gives them the four dimensions that kernels take."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from warpmark.flash.problem import checked_dense, checked_paged, pages_by_head, rows_by_head
from warpmark.flash.work import Attention, Gradients
from warpmark.runtime.checks import gradient_results, require, required
from warpmark.runtime.views import View

# Each function's differentiable arguments, in order.
DENSE_AXES = {"query": "B,H,Q,D", "key": "B,KH,S,D", "value": "B,KH,S,Dv"}
GROUPED_AXES = {"query": "N,H,D", "key_cache": "pages,page_size,KH,D", "value_cache": "pages,page_size,KH,Dv"}
MLA_AXES = {
    "query": "N,H,D",
    "query_rope": "N,H,R",
    "latent_cache": "pages,page_size,1,D",
    "rope_cache": "pages,page_size,1,R",
}
ROW_INPUTS = "output", "lse", "grad_output", "grad_lse"
_MOST_SLOTS = 2**31 - 1  # key tiles name a slot by one int32


class BackwardArrays(NamedTuple):
    attention: Attention
    grads: Gradients
    results: list[View | None]  # as the caller sees them


def _with_row_inputs(
    views: Mapping[str, View],
    attention: Attention,
    forward_results: tuple[View, View],
    row_axes: str,
    arranged: Callable[[View], View],
) -> tuple[Attention, View, View | None]:
    """Returns the attention with the given output and lse, and the gradients of those two."""
    output, lse, grad_output = (required(views, name) for name in ROW_INPUTS[:3])
    grad_lse = views.get("grad_lse")
    for given in (output, grad_output):
        require(given, attention.query.dtype, f"{row_axes},Dv", forward_results[0].shape)
    for given_lse in (lse, grad_lse):
        require(given_lse, "float32", row_axes, forward_results[1].shape)

    def as_column(view: View) -> View:
        return arranged(view.with_axes(*range(len(view.shape)), None))

    attention = attention._replace(output=arranged(output), lse=as_column(lse))
    return attention, arranged(grad_output), grad_lse and as_column(grad_lse)


def checked_dense_backward(
    views: Mapping[str, View], causal: bool, scale: float | None, need: Collection[str]
) -> tuple[BackwardArrays, View | None]:
    """Also returns the key range."""
    attention, key_range, forward_results = checked_dense(views, causal, scale)
    attention, grad_output, grad_lse = _with_row_inputs(views, attention, forward_results, "B,H,Q", lambda view: view)
    query, key, value = results = gradient_results(views, DENSE_AXES, need)
    return BackwardArrays(
        attention, Gradients(grad_output, grad_lse, query, None, key, None, value), results
    ), key_range


def checked_paged_backward(
    views: Mapping[str, View], causal: bool, scale: float | None, is_mla: bool, need: Collection[str]
) -> BackwardArrays:
    attention, forward_results = checked_paged(views, causal, scale, is_mla)
    page_count, _, page_size, _ = attention.key.shape
    if page_count * page_size > _MOST_SLOTS:
        raise ValueError(
            f"{attention.key.buffer} has {page_count:,} pages of {page_size:,} tokens; "
            "expected fewer than 2**31 tokens in all for the backward pass"
        )
    attention, grad_output, grad_lse = _with_row_inputs(views, attention, forward_results, "N,H", rows_by_head)
    results = gradient_results(views, MLA_AXES if is_mla else GROUPED_AXES, need)
    query, query_rope, key, key_rope, value = (
        (*results, None) if is_mla else (results[0], None, results[1], None, results[2])
    )
    query, query_rope = (view and rows_by_head(view) for view in (query, query_rope))
    key, key_rope, value = (view and pages_by_head(view) for view in (key, key_rope, value))
    return BackwardArrays(attention, Gradients(grad_output, grad_lse, query, query_rope, key, key_rope, value), results)
