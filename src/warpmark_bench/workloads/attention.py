"""The cases of dense attention."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import cupy
import numpy as np

from warpmark_bench.arrays import Arrays
from warpmark_bench.workload import Rival
from warpmark_bench.workloads import attention_seed
from warpmark_bench.workloads.softmax_case import TRAINING_PASSES, SoftmaxCase


@dataclass(frozen=True, kw_only=True)
class DenseCase(SoftmaxCase):
    batch: int
    length: int
    rows: int  # a causal case's are the last ones
    key_heads: int
    key_ends: tuple[int, ...] = ()  # of each sequence, in a padded batch
    causal: bool = False
    is_seed: bool = False

    @property
    def shape(self) -> str:
        heads = f"H{self.heads}" + f" KH{self.key_heads}" * (self.key_heads != self.heads)
        lengths = f"Q{self.rows} " * (self.rows != self.length) + f"S{self.length}"
        padding = f", padded from {min(self.key_ends)}" if self.key_ends else ""
        return f"B{self.batch} {heads} {lengths} D{self.width}" + ", causal" * self.causal + padding

    @property
    def operation(self) -> str:
        return "attention"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        keys = dict.fromkeys(("key", "value"), (self.batch, self.key_heads, self.length, self.width))
        return {"query": (self.batch, self.heads, self.rows, self.width), **keys}

    @property
    def forward_flops(self) -> int:
        seen = self.length - np.arange(self.rows) * self.causal
        scores = sum(int(np.minimum(seen, end).sum()) for end in self.key_ends or self.batch * (self.length,))
        return 4 * self.heads * scores * self.width

    def options(self) -> dict[str, Any]:
        ranges = np.array([(0, end) for end in self.key_ends], np.int32)
        return {"causal": self.causal} | ({"key_range": cupy.asarray(ranges)} if self.key_ends else {})

    @contextmanager
    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> Iterator[list[Rival]]:
        baseline = [attention_seed.baseline(inputs, reference)] if self.is_seed and "baseline" in kinds else []
        if not {"torch", "fallback"} & set(kinds):
            yield baseline
            return
        from warpmark_bench.workloads.attention_peers import dense_peers  # imports PyTorch

        with dense_peers(inputs, reference["output"], kinds) as installed:
            yield baseline + installed

    def seed_figures(self, warmup: int, repetitions: int) -> dict[str, Any] | None:
        forward_only = replace(self, passes=("forward",))
        return attention_seed.figures(forward_only, warmup, repetitions) if self.is_seed else None


def _case(name: str, dtype: str, sizes: tuple[int, int, int, int], **options: Any) -> DenseCase:
    batch, heads, length, width = sizes
    is_compact, options = options.get("is_seed", False), {"passes": TRAINING_PASSES} | options
    options |= {"rows": length, "key_heads": heads}
    return DenseCase(
        "attention", name, dtype, is_compact, batch=batch, heads=heads, length=length, width=width, **options
    )


# Sizes are batch, heads, length and width.
CASES = (
    _case("seed_f16", "float16", (1, 12, 7200, 64), is_seed=True),
    _case("seed_f32", "float32", (1, 12, 7200, 64), is_seed=True),
    _case("long_full", "bfloat16", (4, 16, 8192, 128), passes=("forward",)),
    _case("long_causal", "bfloat16", (4, 16, 8192, 128), causal=True),
    _case("short_causal", "bfloat16", (16, 16, 1024, 128), causal=True),
)
SEED_CASES = tuple(case for case in CASES if case.is_seed)
