"""What the dense and the paged cases share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np

import warpmark as wm
from warpmark_bench.arrays import TYPES, Arrays
from warpmark_bench.workload import Cost, Workload, tensor_products
from warpmark_bench.workloads import attention_reference

PASSES = ("forward",)
RESULTS = ("output", "lse")


@dataclass(frozen=True, kw_only=True)
class SoftmaxCase(Workload):
    heads: int
    width: int

    @property
    @abstractmethod
    def operation(self) -> str:
        """The function's name, in warpmark and among the references."""

    @property
    @abstractmethod
    def input_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @property
    @abstractmethod
    def forward_flops(self) -> int:
        """Of both products, over the scores that the mask leaves."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The reference's other arguments."""

    def is_implemented(self) -> bool:
        return hasattr(wm, self.operation)

    def inputs(self) -> Arrays:
        random = cupy.random.RandomState(0)
        return {
            name: random.standard_normal(shape, dtype=np.float32).astype(TYPES[self.dtype], copy=False)
            for name, shape in self.input_shapes.items()
        } | self.options()

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        if "plan" in inputs:
            inputs = inputs | {"plan": wm.PagePlan(*inputs["plan"])}
        return {"forward": partial(self._forward, inputs)}

    def reference(self, inputs: Arrays) -> Arrays:
        results: Arrays = getattr(attention_reference, self.operation)(**inputs)
        return results

    def plain_results(self, inputs: Arrays) -> Arrays:
        return self.reference(inputs | {"plain": True})

    def cost(self, pass_name: str) -> Cost:
        query_elements = prod(self.input_shapes["query"])  # the output has as many
        elements = query_elements + sum(map(prod, self.input_shapes.values()))
        lse_bytes = 4 * query_elements // self.width
        return Cost(
            elements * np.dtype(TYPES[self.dtype]).itemsize + lse_bytes,
            self.forward_flops * tensor_products(self.dtype),
        )

    def _forward(self, arguments: Arrays) -> Arrays:
        output, lse = getattr(wm, self.operation)(**arguments)
        return {"output": output, "lse": lse}
