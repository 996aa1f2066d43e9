"""Every schedule, type, mask and head ratio against the float64 reference."""

import cupy as cp
import pytest

import warpmark as wm
from tests.attention_cases import assert_accurate, make_inputs, operation_of
from tests.gpu.calls import each, each_dtype, on_both_paths
from tests.gpu.flash.calls import check_each, check_layouts, check_problem, float_arrays, on_device
from tests.gpu.flash.schedules import (
    DECODE,
    DENSE,
    DENSE_DECODE,
    MLA,
    PREFILL,
    SCHEDULES,
    SPLIT,
    each_operation,
    with_key_ranges,
)
from tests.gpu.transfers import download

pytestmark = on_both_paths

FAMILIES = {
    family: {name: problem for name, problem in SCHEDULES.items() if name.startswith(prefixes)}
    for family, prefixes in {"dense": "dense", "paged": ("paged", "decode"), "mla": "mla"}.items()
}
# (heads, key heads). A ratio of 65 or 200 spreads one row over several tiles.
HEAD_COUNTS = [(1, 1), (3, 3), (6, 2), (7, 1), (24, 2), (65, 1), (400, 2)]


@each_dtype
@each("schedules", FAMILIES)
def test_every_schedule_causal_or_not(schedules, dtype):
    cases = {
        f"{name}, causal={causal}": problem.but(dtype=dtype, causal=causal)
        for name, problem in schedules.items()
        for causal in (True, False)
    }
    check_each(check_problem, cases)


@each_operation
def test_defaults_and_the_order_of_arguments(problem):
    inputs = make_inputs(problem.but(causal=problem is not DENSE))
    arrays = on_device(inputs)
    positional = [*float_arrays(arrays).values(), *([] if problem is DENSE else [arrays["plan"]])]
    output, lse = getattr(wm, operation_of(inputs))(
        *positional, **({"scale": inputs["scale"]} if problem is MLA else {})
    )
    assert (type(output), type(lse)) == (cp.ndarray, cp.ndarray)
    assert_accurate(download({"output": output, "lse": lse}), inputs)


@each(
    "problem",
    {
        "dense": DENSE.but(batch=1, rows=67, length=90),
        "dense_decode": DENSE_DECODE.but(rows=1, length=700),
        "paged": PREFILL.but(lengths=(90, 0, 40), rows=(67, 1, 3)),
        "decode": DECODE.but(lengths=(700, 0, 1, 40)),
        "mla": MLA.but(lengths=(90, 0, 40), rows=(67, 1, 3)),
    },
)
def test_head_ratios(problem):
    check_each(check_layouts, [problem.but(heads=heads, key_heads=key_heads) for heads, key_heads in HEAD_COUNTS])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("problem", {"whole": DENSE, "decode": DENSE_DECODE, "split": SPLIT["dense_split"].but(length=2100)})
def test_key_ranges_with_nan_outside_them(problem, dtype):
    check_each(check_layouts, with_key_ranges(problem.but(dtype=dtype)))


@each_dtype
def test_causal_with_more_queries_than_keys(dtype):
    sizes = [(150, 149), (400, 70), (300, 1), (20, 7)]
    check_each(check_layouts, [DENSE.but(dtype=dtype, rows=rows, length=length) for rows, length in sizes])
