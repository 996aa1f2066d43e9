"""Problems that between them reach this family's kernels: by vectors, by single elements and by squares."""

from collections.abc import Iterator

from warpmark.elementwise.planning import plan_map
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View


def sample_plans(gpu: Gpu, dtype: str) -> Iterator[Plan]:
    x, y = View.contiguous("x", dtype, (4096, 1001)), View.contiguous("y", dtype, (1001,))
    yield plan_map(gpu, {"x": x}, "Tanh", ("x",))
    yield plan_map(gpu, {"x": x, "y": y}, "Multiply", ("x", "y"))
    yield plan_map(gpu, {"x": x, "y": x._replace(buffer="y", strides=(1, 4096))}, "Add", ("x", "y"))
