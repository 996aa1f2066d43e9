"""The cases of recurrent attention."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import cupy
import numpy as np

import warpmark as wm
from warpmark_bench.arrays import TYPES, Arrays, random_array
from warpmark_bench.errors import relative_error
from warpmark_bench.workload import Cost, Rival, Workload, tensor_products
from warpmark_bench.workloads import recurrent_seed
from warpmark_bench.workloads.recurrent_reference import reference, step_loop

PASSES = ("forward", "forward_backward")
RESULTS = ("context", "state", "grad_query", "grad_value", "grad_state", "grad_decay")


@dataclass(frozen=True)
class RecurrentCase(Workload):
    batch: int
    heads: int
    value_heads: int
    length: int
    key_width: int
    value_width: int
    has_state_and_decay: bool = True
    is_seed: bool = False
    has_ramp_inputs: bool = False
    passes: tuple[str, ...] = PASSES

    @property
    def shape(self) -> str:
        sizes = f"B{self.batch} H{self.heads} VH{self.value_heads} T{self.length} L{self.key_width} E{self.value_width}"
        return sizes if self.has_state_and_decay else f"{sizes}, no state or decay"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "query": (self.batch, self.heads, self.length, self.key_width),
            "value": (self.batch, self.value_heads, self.length, self.value_width),
            "grad_context": (self.batch, self.heads, self.length, self.value_width),
        }
        if self.has_state_and_decay:
            shapes |= {"state": (self.batch, self.heads, self.key_width, self.value_width), "decay": (self.heads,)}
        return shapes

    def is_implemented(self) -> bool:
        return hasattr(wm, "recurrent_attention_backward")

    def inputs(self) -> Arrays:
        random = cupy.random.RandomState(0)
        inputs = {}
        for name, shape in self.input_shapes.items():
            if self.has_ramp_inputs or name == "decay":
                inputs[name] = cupy.asarray(recurrent_seed.ramp(name, shape)).astype(self._type_of(name), copy=False)
            else:
                layout = "contiguous" if name == "state" else self.layout
                inputs[name] = random_array(random.standard_normal, shape, self._type_of(name), layout)
        return inputs

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        arguments, grad_context = _arguments(inputs), inputs["grad_context"]

        def forward() -> Arrays:
            return {"context": wm.recurrent_attention(*arguments)[0]}

        def forward_backward() -> Arrays:
            saved = wm.Saved()
            context, _ = wm.recurrent_attention(*arguments, saved=saved)
            grads = wm.recurrent_attention_backward(grad_context, *arguments, saved=saved)
            results = {"context": context, "grad_query": grads.query, "grad_value": grads.value}
            if self.has_state_and_decay:
                results["grad_state"], results["grad_decay"] = grads.state, grads.decay
            return results

        calls = {"forward": forward, "forward_backward": forward_backward}
        return {name: calls[name] for name in self.passes}

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        from warpmark.torch import recurrent_attention
        from warpmark_bench.torch_peer import autograd_calls

        arrays = {name: array for name, array in inputs.items() if name != "grad_context"}
        return autograd_calls(
            lambda *leaves: {"context": recurrent_attention(*leaves)[0]}, arrays, inputs["grad_context"]
        )

    def untimed_results(self, inputs: Arrays) -> Arrays:
        if not self.has_state_and_decay:
            return {}
        return {"state": wm.recurrent_attention(*_arguments(inputs), return_state=True)[1]}

    def reference(self, inputs: Arrays) -> Arrays:
        return reference(**inputs)

    def cost(self, pass_name: str) -> Cost:
        size = {name: prod(shape) * np.dtype(self._type_of(name)).itemsize for name, shape in self.input_shapes.items()}
        context_bytes = size.pop("grad_context")
        forward_bytes = sum(size.values()) + context_bytes
        flops_per_token = 4 * self.key_width * self.value_width
        if not self.has_state_and_decay:  # the lower triangle of the quadratic form may be less work
            flops_per_token = min(flops_per_token, self.length * (self.key_width + self.value_width))
        flops = self.batch * self.heads * self.length * flops_per_token * tensor_products(self.dtype)
        if pass_name == "forward":
            return Cost(forward_bytes, flops)
        # Backward, the inputs are read again with the context's gradient, and each input's gradient is written.
        return Cost(2 * forward_bytes + sum(size.values()), 3 * flops)

    @contextmanager
    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> Iterator[list[Rival]]:
        # At the other cases' lengths the step loop would take seconds a call.
        baseline = [_step_loop(inputs, reference)] if self.is_seed and "baseline" in kinds else []
        if set(kinds) <= {"baseline", "flashinfer"}:
            yield baseline
            return
        from warpmark_bench.workloads.recurrent_peers import peers  # imports PyTorch

        with peers(inputs, reference["context"], kinds) as installed:
            yield baseline + installed

    def seed_figures(self, warmup: int, repetitions: int) -> dict[str, Any] | None:
        return recurrent_seed.figures(self.on_ramps().inputs(), warmup, repetitions) if self.is_seed else None

    def on_ramps(self) -> "RecurrentCase":
        """This case on the seed workload's own inputs instead of random ones."""
        return replace(self, name=f"{self.name}_ramps", has_ramp_inputs=True)

    def _type_of(self, name: str) -> Any:
        return np.float32 if name in ("state", "decay") else TYPES[self.dtype]


def _arguments(inputs: Arrays) -> tuple[Any, Any, Any, Any]:
    return inputs["query"], inputs["value"], inputs.get("state"), inputs.get("decay")


def _step_loop(inputs: Arrays, reference: Arrays) -> Rival:
    def forward() -> Arrays:
        return step_loop(*_arguments(inputs))

    return Rival(
        "step loop",
        calls={"forward": forward, "forward_backward": lambda: step_loop(**inputs)},
        error=lambda: relative_error(forward()["context"], reference["context"]),
        is_baseline=True,
    )


def _case(name: str, dtype: str, sizes: tuple[int, int, int, int, int, int], **options: Any) -> RecurrentCase:
    return RecurrentCase("recurrent", name, dtype, name == "seed64", *sizes, **options)


# Sizes are batch, heads, value heads, length, key width and value width.
CASES = (
    _case("seed64", "float32", (2, 8, 1, 64, 64, 128), is_seed=True),
    _case("seed128", "float32", (2, 8, 1, 128, 64, 128), is_seed=True),
    _case("train", "bfloat16", (8, 16, 1, 4096, 64, 128)),
    _case("train_heads", "bfloat16", (4, 16, 16, 8192, 128, 128)),
    _case("long", "bfloat16", (1, 8, 1, 65536, 64, 128)),
    _case("train_f32", "float32", (8, 16, 1, 4096, 64, 128)),
    _case("bdh", "bfloat16", (32, 4, 1, 512, 8192, 256), has_state_and_decay=False),
    _case("bdh_long", "bfloat16", (2, 4, 1, 8192, 2048, 256)),
)
SEED_CASES = tuple(case for case in CASES if case.is_seed)
RAMP_CASES = tuple(case.on_ramps() for case in SEED_CASES)
