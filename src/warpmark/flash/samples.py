"""Problems that between them reach each of this family's kernels."""

from collections.abc import Iterator

import numpy as np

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

    for depth in (64, 128, 256, 1024):
        shape = 1, 12, 7200, depth
        yield plan_dense(gpu, views(query=shape, key=shape, value=shape), False, None)
    cache = _PAGES, _PAGE_SIZE, 8, 128
    for rows in (1, 4096):
        arrays = views(query=(rows, 32, 128), key_cache=cache, value_cache=cache)
        yield plan_paged_on_host(gpu, arrays, _last_rows(rows), True, None)[0]
    arrays = views(
        query=(1, 16, 512), query_rope=(1, 16, 64), latent_cache=(*cache[:2], 1, 512), rope_cache=(*cache[:2], 1, 64)
    )
    yield plan_paged_on_host(gpu, arrays, _last_rows(1), True, 0.04)[0]
    yield plan_append_on_host(gpu, views(cache=cache, rows=(1, 8, 128)), _last_rows(1))[0]
