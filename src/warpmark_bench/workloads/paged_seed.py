"""The inputs of the paged seed workload, on the host: two sequences that share a page, and a third that no row uses."""

from math import prod
from typing import Any

import numpy as np

from warpmark_bench.workloads.attention_reference import PlanArguments

PAGE_SIZE, HEADS, KEY_WIDTH, SCALE = 16, 4, 5, 0.37
ORDERS = ("monotonic", "duplicates", "unsorted", "block_tail")
ROW_COUNTS = (0, 97, 129, 193)
# For each operation's arrays: the phase of the pattern, the heads and the width.
_ARRAYS = {
    "paged_attention": {"query": (1, HEADS, KEY_WIDTH), "key_cache": (3, 2, KEY_WIDTH), "value_cache": (5, 2, 7)},
    "paged_mla": {
        "query": (1, HEADS, KEY_WIDTH),
        "query_rope": (7, HEADS, 3),
        "latent_cache": (3, 1, KEY_WIDTH),
        "rope_cache": (11, 1, 3),
    },
}
_GRAD_OUTPUT_PHASE = 13
OPERATIONS = tuple(_ARRAYS)


def inputs(operation: str, order: str, rows: int, causal: bool, dtype: Any, length: int = 113) -> dict[str, Any]:
    """The keyword arguments of the operation's reference."""
    plan = _plan(order, rows, length)
    arrays = {}
    for name, (phase, heads, width) in _ARRAYS[operation].items():
        outer = (plan.page_count, PAGE_SIZE) if name.endswith("cache") else (rows,)
        arrays[name] = _pattern((*outer, heads, width), phase).astype(dtype)
    return arrays | {"plan": plan, "causal": causal, "scale": SCALE}


def grad_output(arguments: dict[str, Any]) -> np.ndarray:
    """For these `inputs`."""
    query, value = arguments["query"], arguments.get("value_cache", arguments["query"])
    return _pattern((*query.shape[:2], value.shape[-1]), _GRAD_OUTPUT_PHASE).astype(query.dtype)


def _pattern(shape: tuple[int, ...], phase: int) -> np.ndarray:
    return (((17 * np.arange(prod(shape)) + phase) % 97 - 48) / 128).reshape(shape)


def _plan(order: str, rows: int, length: int) -> PlanArguments:
    pages = -(-length // PAGE_SIZE)
    tables = [list(range(pages)), list(range(pages, 2 * pages)), [2 * pages]]
    tables[1][1] = 0
    row, last = np.arange(rows), length - 1
    positions = {
        "monotonic": np.minimum(row // 2, last),
        "duplicates": np.minimum(row // 6, last),
        "unsorted": 37 * row % length,
        "block_tail": np.where(row // 64 % 2 == 0, (31 - row // 2 % 32) % 17, last),
    }
    return PlanArguments(PAGE_SIZE, 2 * pages + 2, tables, [length, length, PAGE_SIZE], row % 2, positions[order])
