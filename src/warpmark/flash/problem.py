"""Checks the arrays of one attention call, and gives them the four dimensions that kernels take."""

import math
from collections.abc import Mapping

import numpy as np

from warpmark.flash.work import Attention
from warpmark.runtime.checks import MAX_EXTENT, require, require_float, require_rank, required, result
from warpmark.runtime.views import View

MAX_DEPTH = 1_024
MAX_ROPE_DEPTH = 256
OUTPUT, LSE = OUTPUTS = "out[0] (output)", "out[1] (lse)"
_MAX_SCALE = float(np.finfo(np.float32).max) / math.log2(math.e)  # kernels take exponentials in base 2


def rows_by_head(view: View) -> View:
    return view.with_axes(None, 1, 0, 2)


def pages_by_head(cache: View) -> View:
    return cache.with_axes(0, 2, 1, 3)


def head_counts(attention: Attention) -> tuple[int, int]:
    """The key heads and the heads to each, as a schedule counts them: at least one."""
    key_heads = max(attention.key.shape[1], 1)
    return key_heads, max(attention.query.shape[1] // key_heads, 1)


def _operand(views: Mapping[str, View], name: str, axes: str, max_depth: int = MAX_DEPTH) -> View:
    view = required(views, name)
    require_float(view)
    require_rank(view, axes)
    if not 1 <= view.shape[-1] <= max_depth:
        raise ValueError(f"{name} has {axes.rpartition(',')[2]} = {view.shape[-1]:,}; expected 1 to {max_depth:,}")
    return view


def _require_groups(query: View, key: View, key_heads: int, query_rows: int) -> None:
    heads = query.shape[1]
    if heads and (not key_heads or heads % key_heads):
        raise ValueError(f"{key.buffer} has KH = {key_heads}; expected a divisor of the query's H = {heads}")
    require_packable("query", query_rows, heads and heads // key_heads)


def require_packable(name: str, rows: int, group: int) -> None:
    if rows * group > MAX_EXTENT:
        raise ValueError(
            f"{name} has {rows:,} rows of {group:,} heads to a key head; expected a product of at most {MAX_EXTENT:,}"
        )


def _results(views: Mapping[str, View], query: View, row_axes: str, value_depth: int) -> tuple[View, View]:
    rows = query.shape[:-1]
    return (
        result(views.get(OUTPUT), OUTPUT, query.dtype, f"{row_axes},Dv", (*rows, value_depth)),
        result(views.get(LSE), LSE, "float32", row_axes, rows),
    )


def _scale(scale: float | None, query: View) -> float:
    if scale is None:
        return float(query.shape[-1] ** -0.5)
    if not abs(scale) <= _MAX_SCALE:
        raise ValueError(f"scale is {scale}; expected a finite number of magnitude at most {_MAX_SCALE:.3g}")
    return float(scale)


def checked_dense(
    views: Mapping[str, View], causal: bool, scale: float | None
) -> tuple[Attention, View | None, tuple[View, View]]:
    """Returns the kernel's arrays, the key range, and the results as the caller sees them."""
    query = _operand(views, "query", "B,H,Q,D")
    key, value = _operand(views, "key", "B,KH,S,D"), _operand(views, "value", "B,KH,S,Dv")
    (batch, _, query_rows, depth), (_, key_heads, keys, _) = query.shape, key.shape
    require(key, query.dtype, "B,KH,S,D", (batch, key_heads, keys, depth))
    require(value, query.dtype, "B,KH,S,Dv", (batch, key_heads, keys, value.shape[3]))
    _require_groups(query, key, key_heads, query_rows)
    key_range = views.get("key_range")
    require(key_range, "int32", "B,2", (batch, 2))
    output, lse = _results(views, query, "B,H,Q", value.shape[3])
    attention = Attention(
        query, None, key, None, value, output, lse.with_axes(0, 1, 2, None), causal, _scale(scale, query)
    )
    return attention, key_range and key_range.with_axes(0, None, None, 1), (output, lse)


def checked_paged(
    views: Mapping[str, View], causal: bool, scale: float | None, is_mla: bool
) -> tuple[Attention, tuple[View, View]]:
    """Returns the kernel's arrays, and the results as the caller sees them."""
    query = _operand(views, "query", "N,H,D")
    if is_mla:
        key = value = _operand(views, "latent_cache", "pages,page_size,1,D")
        require(key, query.dtype, "pages,page_size,1,D", (*key.shape[:2], 1, query.shape[2]))
        query_rope, key_rope = _checked_ropes(views, query, key)
    else:
        key = _operand(views, "key_cache", "pages,page_size,KH,D")
        value = _operand(views, "value_cache", "pages,page_size,KH,Dv")
        require(key, query.dtype, "pages,page_size,KH,D", (*key.shape[:3], query.shape[2]))
        require(value, query.dtype, "pages,page_size,KH,Dv", (*key.shape[:3], value.shape[3]))
        query_rope = key_rope = None
    _require_groups(query, key, key.shape[2], query.shape[0])
    output, lse = _results(views, query, "N,H", value.shape[3])
    attention = Attention(
        *(rows_by_head(query), query_rope, pages_by_head(key), key_rope, pages_by_head(value)),
        *(rows_by_head(output), lse.with_axes(None, 1, 0, None), causal, _scale(scale, query)),
    )
    return attention, (output, lse)


def _checked_ropes(views: Mapping[str, View], query: View, latent: View) -> tuple[View | None, View | None]:
    query_rope, key_rope = _operand(views, "query_rope", "N,H,R", MAX_ROPE_DEPTH), required(views, "rope_cache")
    rope_depth = query_rope.shape[2]
    require(query_rope, query.dtype, "N,H,R", (*query.shape[:2], rope_depth))
    require(key_rope, query.dtype, "pages,page_size,1,R", (*latent.shape[:3], rope_depth))
    return rows_by_head(query_rope), pages_by_head(key_rope)
