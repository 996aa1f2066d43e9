"""The timed cases of the paged seed workload: the caches' gradients of causal float32 GQA, pruned and unpruned."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import cupy
import numpy as np

from warpmark_bench.arrays import TYPES, Arrays
from warpmark_bench.workloads import paged_seed, read_back
from warpmark_bench.workloads.softmax_case import PRUNING_PASSES, SoftmaxCase

WARMUP, REPETITIONS = 4, 7
IMPLEMENTATIONS = ("pruned", "unpruned")


@dataclass(frozen=True, kw_only=True)
class PagedSeedCase(SoftmaxCase):
    rows: int
    length: int
    order: str

    need: ClassVar[tuple[str, ...] | None] = ("key_cache", "value_cache")

    @property
    def shape(self) -> str:
        return f"{self.rows} rows in {self.order} order, 2 sequences of {self.length}"

    @property
    def operation(self) -> str:
        return "paged_attention"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self._host_inputs().items() if isinstance(array, np.ndarray)}

    @property
    def forward_flops(self) -> int:
        scores = self.heads * int((self.options()["plan"].positions + 1).sum())
        return 2 * scores * (self.width + self.input_shapes["value_cache"][3])

    def options(self) -> dict[str, Any]:
        return {name: option for name, option in self._host_inputs().items() if not isinstance(option, np.ndarray)}

    def inputs(self) -> Arrays:
        host = self._host_inputs()
        arrays = {name: host[name] for name in self.input_shapes} | {"grad_output": paged_seed.grad_output(host)}
        return {name: cupy.asarray(array) for name, array in arrays.items()} | self.options()

    def seed_figures(self, warmup: int, repetitions: int) -> dict[str, Any]:
        """The two counts can raise the protocol's own, and never lower them."""
        inputs = self.inputs()
        passes = zip(IMPLEMENTATIONS, self.calls(inputs).values(), strict=True)
        calls = {name: partial(_read_back, call) for name, call in passes}
        return read_back.figures(self, inputs, calls, max(warmup, WARMUP), max(repetitions, REPETITIONS))

    def _host_inputs(self) -> dict[str, Any]:
        return paged_seed.inputs(self.operation, self.order, self.rows, True, TYPES[self.dtype], self.length)


def _read_back(call: Callable[[], Arrays]) -> list[np.ndarray]:
    return [cupy.asnumpy(array) for array in call().values()]


SEED_CASES = tuple(
    PagedSeedCase(
        "paged",
        f"seed_{order}{rows}",
        "float32",
        True,
        heads=paged_seed.HEADS,
        width=paged_seed.KEY_WIDTH,
        passes=PRUNING_PASSES,
        rows=rows,
        length=length,
        order=order,
    )
    for rows, length, order in ((32, 128, "monotonic"), (256, 256, "monotonic"), (256, 256, "block_tail"))
)
