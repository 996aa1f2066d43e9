"""Small problems at the far end of arrays past 2³¹ elements, or of grids past 65,535 blocks."""

import cupy as cp

from tests.attention_cases import Dense
from tests.gpu.flash.calls import on_device
from tests.gpu.transfers import far_end, overwrite
from warpmark_bench.workloads.page_tables import as_arrays

FULL_WIDTH = {"key_width": 64, "value_width": 64}
# A small problem, and the sizes of the large one that ends with it.
DENSE_FAR_ENDS = {
    "batches": (Dense(heads=2, key_heads=2, rows=256, length=256, **FULL_WIDTH), {"batch": 2**16 + 1}),
    "rows": (Dense(heads=1, rows=70, length=64, **FULL_WIDTH), {"rows": 2**25 + 70}),
    "keys": (Dense(rows=70, length=200, **FULL_WIDTH), {"length": 2**25 + 200, "key_range": ((2**25, 2**26),)}),
    "heads": (Dense(heads=4, key_heads=4, rows=5, length=9), {"heads": 66000, "key_heads": 66000}),
    "head_ratio": (Dense(heads=16, rows=5, length=9), {"heads": 66000}),
}


def put_at_far_end(arrays, inputs):
    overwrite({name: far_end(arrays[name], host.shape) for name, host in inputs.items()}, inputs)


def with_pages_past_two_to_the_31(inputs):
    """Arguments whose caches are poison but for their last pages."""
    caches = {name: host for name, host in inputs.items() if name.endswith("cache")}
    skipped = 2**31 // next(iter(caches.values()))[0].size + 1
    plan = as_arrays(inputs["plan"])
    plan = plan._replace(page_count=plan.page_count + skipped, tables=plan.tables + skipped)
    large = {name: cp.empty((plan.page_count, *host.shape[1:]), host.dtype) for name, host in caches.items()}
    put_at_far_end(large, caches)
    return on_device(inputs | {"plan": plan}) | large
