"""The cases of the matrix product."""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar

import numpy as np

from warpmark_bench.arrays import TYPES, Array, Arrays
from warpmark_bench.workload import Cost, tensor_products
from warpmark_bench.workloads.array_function import ArrayFunctionCase, Function, function_named

_TF32_BITS = np.uint32(0xFFFFE000)


@dataclass(frozen=True, kw_only=True)
class MatmulCase(ArrayFunctionCase):
    """With a third argument, the bias, it is gelu(relu(a @ b) + bias)."""

    operation: str = "matmul"
    precision: str = "full"

    is_tuned: ClassVar[bool] = True

    @property
    def shape(self) -> str:
        return super().shape + ", TF32" * (self.precision == "tf32")

    @property
    def is_fused(self) -> bool:
        return len(self.shapes) == 3

    def function(self, library: str) -> Function:
        if library == "warpmark":
            ours = partial(function_named(library, "matmul"), precision=self.precision)
            return (lambda a, b, bias: ours(a, b, epilogue=["relu", bias, "gelu"])) if self.is_fused else ours
        product = function_named(library, "matmul")
        if library == "torch" and self.precision == "tf32":
            from warpmark_bench.torch_peer import with_tf32

            product = with_tf32(product)
        if not self.is_fused:
            return product
        relu, gelu = function_named(library, "relu"), function_named(library, "gelu")
        return lambda a, b, bias: gelu(relu(product(a, b)) + bias)

    def suits(self, back_end: str) -> bool:
        if self.precision == "tf32":
            return back_end == "PyTorch"
        return super().suits(back_end) or (back_end == "torch.compile" and self.is_fused)

    def plain_results(self, inputs: Arrays) -> Arrays:
        """From cuBLAS in float32, rounded once."""
        a, b, *bias = (array.astype(np.float32, copy=False) for array in inputs.values())
        if self.precision == "tf32":
            a, b = _truncated_to_tf32(a), _truncated_to_tf32(b)
        return {"result": self.function("cupy")(a, b, *bias).astype(TYPES[self.dtype], copy=False)}

    def cost(self, pass_name: str) -> Cost:
        a, b, *_ = self.shapes
        products = 1 if self.precision == "tf32" else tensor_products(self.dtype)  # float16 has TF32's digits
        return Cost(self.nbytes(*self.shapes, (*a[:-1], b[-1])), 2 * prod(a) * b[-1] * products)


def _truncated_to_tf32(array: Array) -> Array:
    return (array.view(np.uint32) & _TF32_BITS).view(np.float32)


def _case(name: str, dtype: str, *shapes: tuple[int, ...], **more: Any) -> MatmulCase:
    return MatmulCase("matmul", name, dtype, name == "seed_fused_4096", shapes=shapes, **more)


def _square(name: str, dtype: str, size: int, **more: Any) -> MatmulCase:
    operands = 2 * [(_BATCH_OF_SIZE[size], size, size)]
    return _case(name, dtype, *operands, *([(size,)] if "fused" in name else []), **more)


_BATCH_OF_SIZE = {4096: 2, 2048: 32, 1024: 256, 256: 1024}
_TYPES = {"f32": "float32", "bf16": "bfloat16"}
CASES = (
    *(_square(f"fused_{size}_{short}", dtype, size) for short, dtype in _TYPES.items() for size in _BATCH_OF_SIZE),
    *(_square(f"plain_2048_{short}", dtype, 2048) for short, dtype in _TYPES.items()),
    _square("plain_2048_tf32", "float32", 2048, precision="tf32"),
    *(_square(f"seed_fused_{size}", "float32", size, is_uniform=True) for size in _BATCH_OF_SIZE),
    _case("seed_matmul", "float32", (3, 1024, 2048), (3, 2048, 1024), is_uniform=True, calls_per_sample=3),
)
