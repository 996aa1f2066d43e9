"""Problems that between them reach each of this family's kernels."""

from collections.abc import Iterator

from warpmark.recurrent.planning import plan_backward, plan_forward
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View

# batch, heads, length, L, E, and whether there is a key
_SHAPES = [
    (2, 8, 64, 64, 128, False),
    (1, 8, 65536, 64, 128, False),
    (8, 16, 4096, 64, 128, False),
    (16, 16, 1024, 128, 128, True),
    (2, 4, 8192, 2048, 256, False),
    (16, 8, 32, 2048, 256, False),
    (64, 8, 1, 128, 128, False),
]


def sample_plans(gpu: Gpu, dtype: str) -> Iterator[Plan]:
    for batch, heads, length, latent, embedding, has_key in _SHAPES:
        layouts = {
            "query": (dtype, (batch, heads, length, latent)),
            "value": (dtype, (batch, 1, length, embedding)),
            "state": ("float32", (batch, heads, latent, embedding)),
            "decay": ("float32", (heads,)),
            "grad_context": (dtype, (batch, heads, length, embedding)),
        }
        if has_key:
            layouts["key"] = layouts["query"]
        views = {name: View.contiguous(name, *layout) for name, layout in layouts.items()}
        yield plan_forward(gpu, views, False, False, True)
        if length > 1:
            yield plan_backward(gpu, views, False, False, views)
