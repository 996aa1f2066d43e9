"""The public functions of dense and paged attention."""

from numbers import Real
from typing import Any

from warpmark.flash.append import AppendProblem
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.placement import place_plan
from warpmark.flash.plan_buffer import PlanBuffer
from warpmark.flash.planning import PagedProblem, plan_dense
from warpmark.flash.problem import OUTPUTS
from warpmark.runtime.arrays import Array
from warpmark.runtime.checks import output_buffers
from warpmark.runtime.operation import IndexedOperation, Operation

_dense = Operation(("query", "key", "value", "key_range"), OUTPUTS, plan_dense)
_grouped = IndexedOperation(("query", "key_cache", "value_cache"), OUTPUTS, PagedProblem, place_plan)
_mla = IndexedOperation(("query", "query_rope", "latent_cache", "rope_cache"), OUTPUTS, PagedProblem, place_plan)
_append = IndexedOperation(("rows",), ("cache",), AppendProblem, place_plan)


def score_options(causal: bool, scale: Any) -> tuple[bool, Any]:
    if scale is not None and type(scale) is not float and not isinstance(scale, Real):
        raise TypeError(f"scale is a {type(scale).__name__}; expected a real number")
    return bool(causal), scale


def mla_options(causal: bool, scale: Any) -> tuple[bool, Any]:
    if scale is None:
        raise TypeError("scale is None; expected a real number, since MLA's does not follow from its shapes")
    return score_options(causal, scale)


def _buffers(out: Array) -> tuple[Array, ...]:
    return (None, None) if out is None else output_buffers(out, 2)


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_range: Array = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """softmax(scale query key') value, where head h reads key head h // (H // KH).

    Args:
        query: [B,H,Q,D], float32, float16 or bfloat16, with D from 1 to 1,024.
        key: [B,KH,S,D], where KH divides H.
        value: [B,KH,S,Dv], with Dv from 1 to 1,024.
        causal: row i sees only the keys j <= i + S - Q.
        scale: D ** -0.5 by default.
        key_range: [B,2], int32, on the device. Each batch sees only the keys start <= j < end.
        out: a buffer for the output, or buffers for (output, lse).

    Returns:
        The output [B,H,Q,Dv] and the float32 natural log-sum-exp of the scores [B,H,Q]. A row that sees no key gives
        zeros and -inf.
    """
    output, lse = _dense((query, key, value, key_range, *_buffers(out)), score_options(causal, scale))
    return output, lse


def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    plan: PagePlan | PlanBuffer,
    *,
    causal: bool = True,
    scale: float | None = None,
    out: Array = None,
) -> tuple[Array, Array]:
    """Attention of each query row over its own sequence in a paged cache.

    Args:
        query: [N,H,D], float32, float16 or bfloat16, with D from 1 to 1,024.
        key_cache: [pages,page_size,KH,D], where KH divides H.
        value_cache: [pages,page_size,KH,Dv], with Dv from 1 to 1,024.
        causal: a row sees the tokens up to its position, and otherwise its whole sequence.
        scale: D ** -0.5 by default.
        out: a buffer for the output, or buffers for (output, lse).

    Returns:
        The output [N,H,Dv] and the float32 lse [N,H]. A row of an empty sequence gives zeros and -inf.
    """
    output, lse = _grouped(
        (query, key_cache, value_cache, *_buffers(out)), (*score_options(causal, scale), False), plan
    )
    return output, lse


def paged_mla(
    query: Array,
    query_rope: Array,
    latent_cache: Array,
    rope_cache: Array,
    plan: PagePlan | PlanBuffer,
    *,
    scale: float,
    causal: bool = True,
    out: Array = None,
) -> tuple[Array, Array]:
    """Multi-head latent attention: a score is scale (query . latent + query_rope . rope), and the value is the latent.

    Args:
        query: [N,H,D], with D from 1 to 1,024.
        query_rope: [N,H,R], with R from 1 to 256.
        latent_cache: [pages,page_size,1,D].
        rope_cache: [pages,page_size,1,R].

    The other arguments and the results are those of `paged_attention`, with Dv = D.
    """
    arrays = (query, query_rope, latent_cache, rope_cache, *_buffers(out))
    output, lse = _mla(arrays, (*mla_options(causal, scale), True), plan)
    return output, lse


def append_to_cache(cache: Array, rows: Array, plan: PagePlan | PlanBuffer) -> None:
    """Writes row i of `rows` [N,KH,D] in place, to its position's slot of `cache` [pages,page_size,KH,D].

    Rows of empty sequences are skipped. Two rows with one target, or a target in a page that another sequence uses,
    raise ValueError before anything is written.
    """
    _append((rows, cache), (), plan)
