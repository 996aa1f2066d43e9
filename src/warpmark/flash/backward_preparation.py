"""Plans the launch of kernels/prepare_gradients.cuh."""

from math import prod

from warpmark.flash.work import Attention, Gradients, has_elements
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.params import Divisor, Int64, Struct
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import VECTOR_BYTES, View, divide_up

_THREADS, _DELTA_LANES, _RUN_LANES = 256, 8, 32
_RUN_BYTES = 16 << 10  # about what one warp zeroes


def prepare(
    plan: Plan, attention: Attention, grads: Gradients, deltas: View | None, covered: View | None, counters: View
) -> None:
    """With `covered`, the gradients of the keys and values are caches."""
    rows = prod(deltas.shape) if deltas else 0
    delta_blocks = divide_up(rows * _DELTA_LANES, _THREADS)

    caches = list(filter(has_elements, (grads.key, grads.key_rope, grads.value))) if covered else []
    pages, heads, page_size, _ = attention.key.shape
    run_slots = divide_up(_RUN_BYTES, max(1, heads * sum(cache.row_vectors for cache in caches) * VECTOR_BYTES))
    page_runs = divide_up(page_size, run_slots) if caches else 0
    zeroed: list[Struct] = [(cache, Divisor(cache.row_vectors), heads * cache.row_vectors) for cache in caches]
    zeroed += [(None, Divisor(1), 0)] * (2 - len(caches))
    config = template_config(element=attention.output.dtype)
    plan.launch(
        Kernel("flash", "prepare_gradients", _THREADS, 0, config, resident_blocks=4),
        max(delta_blocks + divide_up(pages * page_runs * _RUN_LANES, _THREADS), counters.nbytes > 0),
        (attention.output, grads.output, grads.lse, deltas, Int64(rows), attention.lse.shape[1]),
        (*zeroed, covered if caches else None, Divisor(max(page_runs, 1)), run_slots),
        *(counters, delta_blocks),
    )
