"""Problems that between them reach each of this family's kernels."""

from collections.abc import Iterator

import numpy as np

from warpmark.flash.backward_planning import plan_dense_backward, plan_paged_backward_on_host
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.planning import plan_append_on_host, plan_dense, plan_paged_on_host
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View

_PAGE_SIZE, _PAGES = 16, 256


def _last_rows(count: int) -> PagePlan:
    length = _PAGE_SIZE * _PAGES
    return PagePlan(
        _PAGE_SIZE, _PAGES, [range(_PAGES)], [length], np.zeros(count, int), np.arange(length - count, length)
    )


def sample_plans(gpu: Gpu, dtype: str) -> Iterator[Plan]:
    def views(**shapes: tuple[int, ...]) -> dict[str, View]:
        return {name: View.contiguous(name, dtype, shape) for name, shape in shapes.items()}

    def with_results(arrays: dict[str, View]) -> dict[str, View]:
        shape = arrays["query"].shape
        return arrays | views(output=shape, grad_output=shape) | {"lse": View.contiguous("lse", "float32", shape[:-1])}

    for depth in (64, 128, 256, 1024):
        shape = 1, 12, 7200, depth
        arrays = views(query=shape, key=shape, value=shape)
        yield plan_dense(gpu, arrays, False, None)
        yield plan_dense_backward(gpu, with_results(arrays), False, None, arrays)

    cache, latent, rope = ((_PAGES, _PAGE_SIZE, *sizes) for sizes in ((8, 128), (1, 512), (1, 64)))
    for arrays in (
        views(query=(1, 32, 128), key_cache=cache, value_cache=cache),
        views(query=(4096, 32, 128), key_cache=cache, value_cache=cache),
        views(query=(1, 16, 512), query_rope=(1, 16, 64), latent_cache=latent, rope_cache=rope),
    ):
        page_plan = _last_rows(arrays["query"].shape[0])
        yield plan_paged_on_host(gpu, arrays, page_plan, True, 0.04)[0]
        yield plan_paged_backward_on_host(gpu, with_results(arrays), page_plan, True, 0.04, arrays, True)[0]
    yield plan_append_on_host(gpu, views(cache=cache, rows=(1, 8, 128)), _last_rows(1))[0]
