"""The cases of the elementwise operations."""

from dataclasses import dataclass
from typing import Any

from warpmark_bench.workload import Cost
from warpmark_bench.workloads.array_function import ArrayFunctionCase, Function, function_named
from warpmark_bench.workloads.back_ends import SHAPE


@dataclass(frozen=True, kw_only=True)
class ElementwiseCase(ArrayFunctionCase):
    """The result has the first argument's shape."""

    def function(self, library: str) -> Function:
        return function_named(library, self.operation)

    def cost(self, pass_name: str) -> Cost:
        return Cost(self.nbytes(*self.shapes, self.shapes[0]), 0)


def _case(name: str, operation: str, *shapes: tuple[int, ...], dtype: str = "float32", **more: Any) -> ElementwiseCase:
    return ElementwiseCase("elementwise", name, dtype, False, operation=operation, shapes=shapes, **more)


_SEED: dict[str, Any] = {"is_uniform": True, "calls_per_sample": 10}
CASES = (
    _case("tanh", "tanh", SHAPE, **_SEED),
    _case("add", "add", SHAPE, SHAPE, **_SEED),
    _case("multiply", "multiply", SHAPE, SHAPE, **_SEED),
    _case("add_row", "add", SHAPE, SHAPE[2:]),
    _case("gelu_bf16", "gelu", SHAPE, dtype="bfloat16"),
)
