"""Checks and plans the copy of new rows into a paged cache."""

from collections.abc import Mapping

from warpmark.flash.index import TARGETS, matrix_view
from warpmark.flash.problem import pages_by_head, rows_by_head
from warpmark.runtime.checks import require, require_float, require_rank, required, result
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Int64
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up

_THREADS = 256
_CACHE_AXES = "pages,page_size,KH,D"


class AppendProblem:
    def __init__(self, gpu: Gpu, views: Mapping[str, View]) -> None:
        cache, rows = required(views, "cache"), required(views, "rows")
        require_float(cache)
        require_rank(cache, _CACHE_AXES)
        require_rank(rows, "N,KH,D")
        require(rows, cache.dtype, "N,KH,D", (rows.shape[0], *cache.shape[2:]))
        result(cache, "cache", cache.dtype, _CACHE_AXES, cache.shape)
        self.gpu, self.rows, self.cache = gpu, rows_by_head(rows), pages_by_head(cache)

    def plan(self, targets_shape: tuple[int, int]) -> Plan:
        _, heads, row_count, _ = self.rows.shape
        head_vectors = self.rows.row_vectors
        vectors = row_count * heads * head_vectors
        plan = Plan(self.gpu)
        plan.launch(
            Kernel("flash", "append", _THREADS, 0, template_config(element=self.rows.dtype)),
            divide_up(vectors, _THREADS),
            *(self.rows, self.cache, matrix_view(TARGETS, targets_shape), Int64(vectors), heads, head_vectors),
        )
        return plan
