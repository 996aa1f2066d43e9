"""Appends to a cache of poison, and what they must leave there."""

import cupy as cp
import numpy as np

import warpmark as wm
from tests.attention_cases import Inputs, Paged, make_inputs
from tests.gpu.calls import assert_same_bits
from tests.gpu.layouts import Layout, fenced, poison_array
from tests.gpu.transfers import Mirror
from warpmark_bench.workloads.attention_reference import PlanArguments

APPEND = Paged(heads=3, lengths=(70, 0, 1, 33), rows=(40, 2, 1, 0), shuffled_rows=True)


def append_inputs(problem: Paged, seed: int = 0) -> Inputs:
    """The problem's query serves as the rows."""
    inputs = make_inputs(problem, seed)
    rows, plan = inputs["query"], inputs["plan"]
    cache = poison_array((plan.page_count, plan.page_size, *rows.shape[1:]), rows.dtype)
    return {"cache": cache, "rows": rows, "plan": plan}


def appended(cache: np.ndarray, rows: np.ndarray, plan: PlanArguments) -> np.ndarray:
    cache = cache.copy()
    for row, sequence, position in zip(rows, plan.sequence_ids, plan.positions, strict=True):
        if plan.lengths[sequence]:
            cache[divmod(plan.slots(sequence)[position], plan.page_size)] = row
    return cache


def append(arrays: Inputs) -> Inputs:
    assert wm.append_to_cache(arrays["cache"], arrays["rows"], arrays["plan"]) is None
    return {"cache": arrays["cache"]}


def check_append(problem: Paged, layout: Layout = fenced) -> None:
    inputs = append_inputs(problem)
    cache, rows = Mirror(layout(inputs["cache"])), inputs["rows"]
    device_rows = Mirror(layout(rows)).device if rows.size else cp.empty(rows.shape, rows.dtype)
    append({"cache": cache.device, "rows": device_rows, "plan": wm.PagePlan(*inputs["plan"])})
    assert_same_bits({"cache": cache.read_inside_poison()}, {"cache": appended(**inputs)})
