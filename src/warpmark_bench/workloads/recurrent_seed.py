"""The recurrent seed workload: ramp inputs, the loss Σ context · weights, and mean wall times beside the step loop."""

from math import prod
from statistics import fmean
from typing import Any

import numpy as np

import warpmark as wm
from warpmark_bench.arrays import Array, Arrays
from warpmark_bench.errors import ERROR_BOUNDS, compare, describe_excess, elementwise_errors
from warpmark_bench.timing import call_times
from warpmark_bench.workloads.recurrent_reference import StepLoop, reference

GRADIENTS = ("query", "value", "state", "decay")
# Slope and start. The loss's weights are the context's gradient.
_RAMPS = {
    "query": (0.0007, -0.2),
    "value": (0.0009, -0.15),
    "state": (0.0003, -0.05),
    "grad_context": (0.0005, -0.1),
    "decay": (-0.01, 0.95),
}


def ramp(name: str, shape: tuple[int, ...]) -> Array:
    """An input of the seed workload, on the host, with the multiply and the add each rounded to float32."""
    slope, start = _RAMPS[name]
    return (np.arange(prod(shape), dtype=np.float32) * np.float32(slope) + np.float32(start)).reshape(shape)


def figures(inputs: Arrays, warmup: int, repetitions: int) -> dict[str, Any]:
    fused, loop, exact = _Fused(inputs), _Loop(inputs), reference(**inputs)
    results, loop_results = fused.forward() | fused.backward(), loop.forward() | loop.backward()
    report: dict[str, Any] = {
        "warmup": warmup,
        "repetitions": repetitions,
        "failure": describe_excess(compare(results, exact), ERROR_BOUNDS["float32"]),
        "gradient_errors": {
            against: {name: elementwise_errors(results[f"grad_{name}"], other[f"grad_{name}"]) for name in GRADIENTS}
            for against, other in (("step_loop", loop_results), ("float64", exact))
        },
    }
    if report["failure"]:
        return report

    forward = call_times({"warpmark": fused.forward, "step_loop": loop.forward}, repetitions, warmup)
    backward = call_times({"warpmark": fused.backward, "step_loop": loop.backward}, repetitions, warmup)
    batch, _, length, _ = inputs["query"].shape
    for name in forward:
        report[name] = {
            "forward_ms": 1e3 * fmean(forward[name]),
            "backward_ms": 1e3 * fmean(backward[name]),
            "tokens_per_second": batch * length / (fmean(forward[name]) + fmean(backward[name])),
        }
    for direction in ("forward", "backward"):
        report[f"{direction}_speedup"] = report["step_loop"][f"{direction}_ms"] / report["warpmark"][f"{direction}_ms"]
    return report


class _TrainingStep:
    """Subclasses' `backward` uses what their last `forward` kept."""

    def __init__(self, inputs: Arrays) -> None:
        self._arguments = inputs["query"], inputs["value"], inputs["state"], inputs["decay"]
        self._weights = inputs["grad_context"]

    def _with_loss(self, context: Array) -> Arrays:
        self.loss = (context * self._weights).sum()
        return {"context": context}


class _Fused(_TrainingStep):
    def forward(self) -> Arrays:
        self._saved = wm.Saved()
        return self._with_loss(wm.recurrent_attention(*self._arguments, saved=self._saved)[0])

    def backward(self) -> Arrays:
        grads = wm.recurrent_attention_backward(self._weights, *self._arguments, saved=self._saved)
        return {f"grad_{name}": getattr(grads, name) for name in GRADIENTS}


class _Loop(_TrainingStep):
    def forward(self) -> Arrays:
        self._loop = StepLoop(*self._arguments)
        return self._with_loss(self._loop.forward()["context"])

    def backward(self) -> Arrays:
        return self._loop.backward(self._weights)
