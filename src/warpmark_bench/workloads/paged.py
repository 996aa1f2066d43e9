"""The cases of paged attention. All are causal, on shuffled pages."""

import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

import warpmark as wm
from warpmark_bench.arrays import Arrays
from warpmark_bench.workload import Rival
from warpmark_bench.workloads.page_tables import SPARE_PAGES, as_arrays, shuffled_plan, with_shuffled_rows
from warpmark_bench.workloads.paged_seed_case import SEED_CASES
from warpmark_bench.workloads.softmax_case import PRUNING_PASSES, TRAINING_PASSES, SoftmaxCase


@dataclass(frozen=True, kw_only=True)
class PagedCase(SoftmaxCase):
    """With a rope width it is MLA."""

    lengths: tuple[int, ...]
    rows: int | tuple[int, ...]  # each sequence's last ones
    key_heads: int
    rope_width: int = 0
    page_size: int = 16
    shared_pages: int = 0  # every sequence starts with the same ones
    shuffled_rows: bool = False

    @property
    def row_counts(self) -> tuple[int, ...]:
        return len(self.lengths) * (self.rows,) if isinstance(self.rows, int) else self.rows

    @property
    def shape(self) -> str:
        rows, lengths = (" to ".join(map(str, sorted({min(of), max(of)}))) for of in (self.row_counts, self.lengths))
        heads = f"D{self.width} R{self.rope_width}" if self.rope_width else f"KH{self.key_heads} D{self.width}"
        sizes = f"B{len(self.lengths)} Q{rows} S{lengths} H{self.heads} {heads}, pages of {self.page_size}"
        return (
            sizes + f", {self.shared_pages} shared" * bool(self.shared_pages) + ", shuffled rows" * self.shuffled_rows
        )

    @property
    def operation(self) -> str:
        return "paged_mla" if self.rope_width else "paged_attention"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        own_pages = sum(-(-length // self.page_size) - self.shared_pages for length in self.lengths)
        pages = self.shared_pages + own_pages + SPARE_PAGES
        rows, slots = (sum(self.row_counts), self.heads), (pages, self.page_size, self.key_heads)
        if not self.rope_width:
            return {"query": (*rows, self.width)} | dict.fromkeys(("key_cache", "value_cache"), (*slots, self.width))
        return {
            "query": (*rows, self.width),
            "query_rope": (*rows, self.rope_width),
            "latent_cache": (*slots, self.width),
            "rope_cache": (*slots, self.rope_width),
        }

    @property
    def elements_read(self) -> int:
        """Of the caches, only the slots that hold a token."""
        tokens = sum(self.lengths) - (len(self.lengths) - 1) * self.shared_pages * self.page_size
        shapes = self.input_shapes.items()
        return sum(tokens * prod(shape[2:]) if name.endswith("cache") else prod(shape) for name, shape in shapes)

    @property
    def forward_flops(self) -> int:
        scores = sum(
            rows * length - rows * (rows - 1) // 2 for rows, length in zip(self.row_counts, self.lengths, strict=True)
        )
        return 2 * self.heads * scores * (2 * self.width + self.rope_width)

    def options(self) -> dict[str, Any]:
        plan = shuffled_plan(self.lengths, self.rows, self.page_size, self.shared_pages)
        plan = as_arrays(with_shuffled_rows(plan) if self.shuffled_rows else plan)
        return {"plan": plan, "scale": (self.width + self.rope_width) ** -0.5}

    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> AbstractContextManager[list[Rival]]:
        if self.shuffled_rows or not {"torch", "fallback", "flashinfer"} & set(kinds):
            return nullcontext([])
        from warpmark_bench.workloads.attention_peers import paged_peers  # imports PyTorch

        return paged_peers(inputs, reference["output"], kinds)


@dataclass(frozen=True, kw_only=True)
class PlanningCase(PagedCase):
    """A server's work before each step: it builds a plan from arrays and loads it into its buffer."""

    has_device_time: ClassVar[bool] = False

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        plan, buffer = inputs["plan"], self._buffer(inputs)
        # No two steps have the same plan, so that nothing can be reused.
        steps_back = itertools.cycle(range(min(self.lengths)))

        def plan_step() -> Arrays:
            buffer.load(wm.PagePlan(*plan._replace(positions=plan.positions - next(steps_back))))
            return {}

        return {"forward": plan_step}

    def untimed_results(self, inputs: Arrays) -> Arrays:
        buffer = self._buffer(inputs)
        buffer.load(wm.PagePlan(*inputs["plan"]))
        return self._forward(inputs | {"plan": buffer})

    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> AbstractContextManager[list[Rival]]:
        return nullcontext([])

    def _buffer(self, inputs: Arrays) -> Any:
        plan = inputs["plan"]
        return wm.PlanBuffer(plan.page_size, plan.page_count, len(plan.positions), len(self.lengths), max(self.lengths))


def _uneven(sequences: int, tokens: int) -> tuple[int, ...]:
    """Lengths that span a factor of 2,048 in equal ratios, in no order, with exactly this many tokens in all."""
    shares = np.random.default_rng(0).permutation(np.geomspace(1, 2048, sequences))
    ends = np.rint(tokens * np.cumsum(shares) / shares.sum()).astype(int)
    return tuple(np.diff(ends, prepend=0).tolist())


def _case(name: str, lengths: tuple[int, ...], rows: int, **sizes: Any) -> PagedCase:
    sizes = {"heads": 32, "key_heads": 8, "width": 128} | sizes
    return PagedCase("paged", name, "bfloat16", name == "decode_long", lengths=lengths, rows=rows, **sizes)


_MLA: dict[str, Any] = {"key_heads": 1, "width": 512, "rope_width": 64}
KERNEL_CASES = (
    _case("prefill", 8 * (4096,), rows=4096, passes=TRAINING_PASSES + PRUNING_PASSES),
    _case("prefill_shuffled", 8 * (4096,), rows=4096, shuffled_rows=True, passes=PRUNING_PASSES),
    _case("history", 16 * (8192,), rows=512, passes=TRAINING_PASSES),
    _case("shared_prefix", 32 * (4096 + 256,), rows=256, shared_pages=4096 // 16, passes=TRAINING_PASSES),
    _case("mla_prefill", 4 * (4096,), rows=1024, heads=16, passes=TRAINING_PASSES, **_MLA),
    _case("decode", 64 * (4096,), rows=1),
    _case("decode_long", (32768,), rows=1),
    _case("decode_short", 256 * (512,), rows=1),
    _case("mla_decode", 64 * (4096,), rows=1, heads=16, **_MLA),
    _case("mla_decode_wide", 64 * (4096,), rows=1, heads=128, **_MLA),
    _case("prefill_page1", 8 * (4096,), rows=4096, page_size=1),
    _case("decode_page1", 64 * (4096,), rows=1, page_size=1),
    _case("decode_uneven", _uneven(64, 64 * 4096), rows=1),
)
PLANNING_CASES = (
    PlanningCase("paged", "plan", "bfloat16", False, lengths=256 * (4096,), rows=1, heads=4, key_heads=1, width=128),
)
CASES = (*KERNEL_CASES, *SEED_CASES, *PLANNING_CASES)
