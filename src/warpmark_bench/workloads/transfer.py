"""The cases of `to_device` and `to_host`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import cupy
import numpy as np

from warpmark_bench.arrays import Array, Arrays, to_float64
from warpmark_bench.errors import Errors, describe_excess
from warpmark_bench.workload import Cost
from warpmark_bench.workloads.array_function import ArrayFunctionCase, Function, function_named
from warpmark_bench.workloads.back_ends import SHAPE

# NumPy has no device, so it stands for what a copy costs on the host.
_PEERS: dict[str, dict[str, Function]] = {
    "to_device": {
        "cupy": cupy.asarray,
        "torch": lambda host: function_named("torch", "from_numpy")(host).cuda(),
        "numpy": np.copy,
    },
    "to_host": {"cupy": cupy.asnumpy, "torch": lambda tensor: tensor.cpu(), "numpy": np.copy},
}


@dataclass(frozen=True, kw_only=True)
class TransferCase(ArrayFunctionCase):
    has_device_time: ClassVar[bool] = False

    def function(self, library: str) -> Function:
        return function_named(library, self.operation) if library == "warpmark" else _PEERS[self.operation][library]

    def arguments(self, library: str, inputs: Arrays) -> list[Array]:
        return super().arguments("numpy" if self.operation == "to_device" else library, inputs)

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        call = self.call("warpmark", inputs)

        def forward() -> Arrays:
            call()
            return {}

        return super().calls(inputs) if self.operation == "to_device" else {"forward": forward}

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        return super().torch_calls(inputs) if self.operation == "to_host" else {}

    def untimed_results(self, inputs: Arrays) -> Arrays:
        """A host array is compared on the device, where that is many times faster."""
        return {"result": cupy.asarray(self.call("warpmark", inputs)())}

    def reference(self, inputs: Arrays) -> Arrays:
        return {"result": to_float64(*inputs.values())}

    def describe_failure(self, errors: Errors, inputs: Arrays, reference: Arrays) -> str | None:
        return describe_excess(errors, bound=0)

    def cost(self, pass_name: str) -> Cost:
        return Cost(self.nbytes(*self.shapes), 0)


def _case(name: str, operation: str, shape: tuple[int, ...], **more: Any) -> TransferCase:
    return TransferCase(
        "transfer", name, "float32", False, operation=operation, shapes=(shape,), is_uniform=True, **more
    )


CASES = (
    *(_case(operation, operation, SHAPE, calls_per_sample=10) for operation in _PEERS),
    *(_case(f"{operation}_small", operation, (256,)) for operation in _PEERS),
)
