"""The cases of the matrix product."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar

import numpy as np

from warpmark_bench.arrays import TYPES, Array, Arrays, to_float64
from warpmark_bench.workload import Cost, Rival, tensor_products
from warpmark_bench.workloads.array_function import ArrayFunctionCase, Function, function_named

_TF32_BITS = np.uint32(0xFFFFE000)


@dataclass(frozen=True, kw_only=True)
class MatmulCase(ArrayFunctionCase):
    """With a third argument, the bias, it is gelu(relu(a @ b) + bias)."""

    operation: str = "matmul"
    precision: str = "full"
    has_backward: bool = False  # for a plain product whose operands have the same batch

    is_tuned: ClassVar[bool] = True

    @property
    def shape(self) -> str:
        return super().shape + ", TF32" * (self.precision == "tf32")

    @property
    def is_fused(self) -> bool:
        return len(self.shapes) == 3

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.shapes[0][:-1], self.shapes[1][-1]

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().input_shapes | ({"grad_result": self.result_shape} if self.has_backward else {})

    def function(self, library: str) -> Function:
        if library in ("warpmark", "warpmark.torch"):
            ours = partial(function_named(library, "matmul"), precision=self.precision)
            return (lambda a, b, bias: ours(a, b, epilogue=_epilogue(bias))) if self.is_fused else ours
        product = function_named(library, "matmul")
        if library == "torch" and self.precision == "tf32":
            from warpmark_bench.torch_peer import with_tf32

            product = with_tf32(product)
        if not self.is_fused:
            return product
        relu, gelu = function_named(library, "relu"), function_named(library, "gelu")
        return lambda a, b, bias: gelu(relu(product(a, b)) + bias)

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        backward = {"forward_backward": partial(self._results, "warpmark", inputs)} if self.has_backward else {}
        return {**super().calls(inputs), **backward}

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        from warpmark_bench.torch_peer import autograd_calls

        function, arrays = self.function("warpmark.torch"), {name: inputs[name] for name in super().input_shapes}
        return autograd_calls(lambda *leaves: {"result": function(*leaves)}, arrays, inputs.get("grad_result"))

    def compile_candidates(self, inputs: Arrays) -> None:
        from warpmark_bench.workloads.matmul_candidates import compile_product  # old commits lack what it imports

        for a, b, *bias in self._products(inputs).values():
            compile_product(a, b, _epilogue(*bias) if bias else [], self.precision)

    def reference(self, inputs: Arrays) -> Arrays:
        return self._results("cupy", {name: to_float64(array) for name, array in inputs.items()})

    def suits(self, back_end: str) -> bool:
        if self.precision == "tf32":
            return back_end == "PyTorch"
        return super().suits(back_end) or (back_end == "torch.compile" and self.is_fused)

    def plain_results(self, inputs: Arrays) -> Arrays:
        """From cuBLAS in float32, rounded once."""
        wide = {name: array.astype(np.float32, copy=False) for name, array in inputs.items()}
        if self.precision == "tf32":
            wide |= {name: _truncated_to_tf32(array) for name, array in wide.items() if name != "c"}
        return {name: x.astype(TYPES[self.dtype], copy=False) for name, x in self._results("cupy", wide).items()}

    def cost(self, pass_name: str) -> Cost:
        a, b, *_ = self.shapes
        products = 1 if self.precision == "tf32" else tensor_products(self.dtype)  # float16 has TF32's digits
        count = 1 if pass_name == "forward" else 3
        return Cost(count * self.nbytes(*self.shapes, self.result_shape), count * 2 * prod(a) * b[-1] * products)

    def _products(self, inputs: Arrays) -> dict[str, list[Array]]:
        """The arguments that give each result."""
        products = {"result": self.arguments("cupy", inputs)}
        if self.has_backward:
            a, b, grad = inputs.values()
            products |= {"grad_a": [grad, b.swapaxes(-1, -2)], "grad_b": [a.swapaxes(-1, -2), grad]}
        return products

    def _results(self, library: str, inputs: Arrays) -> Arrays:
        function = self.function(library)
        return {name: function(*arguments) for name, arguments in self._products(inputs).items()}

    def _rival(self, name: str, inputs: Arrays, reference: Arrays) -> Rival:
        rival = super()._rival(name, inputs, reference)
        if not self.has_backward or name != "PyTorch":
            return rival
        from warpmark_bench.torch_peer import to_tensor, torch_rival

        *operands, grad = map(to_tensor, inputs.values())
        return torch_rival(name, self.function("torch"), operands, grad, lambda: reference["result"])


def _epilogue(bias: Array) -> list[Any]:
    return ["relu", bias, "gelu"]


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
