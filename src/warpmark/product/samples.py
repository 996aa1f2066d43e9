"""Problems that between them reach each of this family's kernels."""

from collections.abc import Iterator

from warpmark.product.planning import plan_product
from warpmark.runtime.autotune import plans_of
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View

_SHAPES = [(65536, 256, 256), (4096, 4096, 4095), (16, 2048, 16383), (8, 8, 8)]  # M, N, K


def sample_plans(gpu: Gpu, dtype: str) -> Iterator[Plan]:
    for rows, columns, depth in _SHAPES:
        shapes = {"a": (rows, depth), "b": (depth, columns), "epilogue[1]": (columns,)}
        views = {name: View.contiguous(name, dtype, shape) for name, shape in shapes.items()}
        yield plans_of(plan_product(gpu, views, ("relu", None, "gelu"), "full"))[0]
