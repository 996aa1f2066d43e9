"""What the dense and the paged cases share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, ClassVar

import cupy
import numpy as np

import warpmark as wm
from warpmark_bench.arrays import TYPES, Array, Arrays, random_array
from warpmark_bench.errors import differing_bits
from warpmark_bench.workload import Cost, Workload, tensor_products
from warpmark_bench.workloads import attention_reference

TRAINING_PASSES = ("forward", "forward_backward")
PRUNING_PASSES = ("backward", "backward_unpruned")


@dataclass(frozen=True, kw_only=True)
class SoftmaxCase(Workload):
    heads: int
    width: int
    passes: tuple[str, ...] = ("forward",)

    need: ClassVar[tuple[str, ...] | None] = None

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

    @property
    def elements_read(self) -> int:
        return sum(map(prod, self.input_shapes.values()))

    @property
    def has_backward(self) -> bool:
        return self.passes != ("forward",)

    def is_implemented(self) -> bool:
        return bool(self._implemented_passes())

    def inputs(self) -> Arrays:
        random, shapes = cupy.random.RandomState(0), self.input_shapes
        if self._runs_backward():
            shapes = shapes | {"grad_output": shapes["query"]}
        return {
            name: random_array(random.standard_normal, shape, TYPES[self.dtype], self.layout)
            for name, shape in shapes.items()
        } | self.options()

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        arguments, passes = _arguments(inputs), self._implemented_passes()
        backward = partial(self._backward, inputs.get("grad_output"), arguments)

        def forward_backward() -> Arrays:
            results = self._forward(arguments)
            return results | backward(results)

        calls: dict[str, Callable[[], Arrays]] = {
            "forward": partial(self._forward, arguments),
            "forward_backward": forward_backward,
        }
        if "backward" in passes:
            results = self._forward(arguments)
            calls |= {
                "backward": partial(backward, results),
                "backward_unpruned": partial(backward, results, prune=False),
            }
        return {name: calls[name] for name in passes}

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        import warpmark.torch
        from warpmark_bench.torch_peer import autograd_calls, to_tensor

        options, operation = _arguments(inputs), getattr(warpmark.torch, self.operation)
        arrays = {name: options.pop(name) for name in self.input_shapes}
        if "key_range" in options:
            options["key_range"] = to_tensor(options["key_range"])

        def attend(*tensors: Any) -> Arrays:
            output, lse = operation(*tensors, **options)
            return {"output": output, "lse": lse}

        return autograd_calls(attend, arrays, inputs.get("grad_output"))

    def differing_bits(self, inputs: Arrays) -> int | None:
        if "plan" not in inputs or not self._runs_backward():
            return None
        arguments = _arguments(inputs)
        backward = partial(self._backward, inputs["grad_output"], arguments, self._forward(arguments))
        return differing_bits(backward(prune=True), backward(prune=False))

    def reference(self, inputs: Arrays) -> Arrays:
        results: Arrays = getattr(attention_reference, self.operation)(**_forward_inputs(inputs))
        if "grad_output" in inputs:
            results |= getattr(attention_reference, f"{self.operation}_backward")(**inputs)
        return results

    def plain_results(self, inputs: Arrays) -> Arrays:
        return self.reference(inputs | {"plain": True})

    def cost(self, pass_name: str) -> Cost:
        item_bytes = np.dtype(TYPES[self.dtype]).itemsize
        size = {name: prod(shape) * item_bytes for name, shape in self.input_shapes.items()}
        lse_bytes = 4 * prod(self.input_shapes["query"]) // self.width
        # The output is taken to be as large as the query.
        forward_bytes = self.elements_read * item_bytes + size["query"] + lse_bytes
        # Backward, all that is read again with the output's gradient, and each needed gradient is written.
        backward_bytes = forward_bytes + size["query"] + sum(size[name] for name in self.need or size)
        backward_products = 5 if "query" in (self.need or size) else 4
        has_forward, has_backward = "forward" in pass_name, "backward" in pass_name
        return Cost(
            has_forward * forward_bytes + has_backward * backward_bytes,
            (2 * has_forward + backward_products * has_backward)
            * self.forward_flops
            // 2
            * tensor_products(self.dtype),
        )

    def _implemented_passes(self) -> list[str]:
        return [name for name in self.passes if hasattr(wm, self.operation + "_backward" * (name != "forward"))]

    def _runs_backward(self) -> bool:
        return any(name != "forward" for name in self._implemented_passes())

    def _forward(self, arguments: Arrays) -> Arrays:
        output, lse = getattr(wm, self.operation)(**arguments)
        return {"output": output, "lse": lse}

    def _backward(self, grad_output: Array, arguments: Arrays, results: Arrays, **options: bool) -> Arrays:
        function = getattr(wm, f"{self.operation}_backward")
        grads = function(grad_output, **arguments, **results, need=self.need, **options)
        return {f"grad_{name}": grad for name, grad in grads._asdict().items() if grad is not None}


def with_pass(name: str, cases: Iterable[SoftmaxCase]) -> list[SoftmaxCase]:
    return [case for case in cases if name in case.passes]


def _forward_inputs(inputs: Arrays) -> Arrays:
    return {name: value for name, value in inputs.items() if name != "grad_output"}


def _arguments(inputs: Arrays) -> Arrays:
    """Of warpmark's forward function."""
    return _forward_inputs(inputs) | ({"plan": wm.PagePlan(*inputs["plan"])} if "plan" in inputs else {})
