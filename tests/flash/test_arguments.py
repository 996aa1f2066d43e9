"""Bad arrays are refused by name while planning, and so before any launch."""

import math

import pytest

import warpmark as wm
from warpmark.flash.index import Limits
from warpmark.flash.planning import plan_append_on_host, plan_dense, plan_paged_on_host
from warpmark.flash.problem import LSE, OUTPUT
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import View

GPU = Gpu("sm_90a", 132)
PLAN = wm.PagePlan(4, 6, [[0, 1], [2]], [7, 3], [0, 1, 0], [6, 2, 5])
SHAPES = {
    "dense": {"query": (2, 4, 5, 8), "key": (2, 2, 7, 8), "value": (2, 2, 7, 16)},
    "paged": {"query": (3, 4, 8), "key_cache": (6, 4, 2, 8), "value_cache": (6, 4, 2, 16)},
    "mla": {"query": (3, 4, 16), "query_rope": (3, 4, 8), "latent_cache": (6, 4, 1, 16), "rope_cache": (6, 4, 1, 8)},
    "append": {"cache": (6, 4, 2, 8), "rows": (3, 2, 8)},
}


def planned(call, changes, scale=0.5, limits=None, page_plan=PLAN):
    """A change is a shape, a type for the usual shape, a whole view, or None."""
    views = {}
    for name, change in (SHAPES[call] | changes).items():
        if isinstance(change, str):
            views[name] = View.contiguous(name, change, SHAPES[call][name])
        elif change is not None:
            views[name] = change if isinstance(change, View) else View.contiguous(name, "float16", change)
    if call == "dense":
        return plan_dense(GPU, views, True, scale)
    if call == "append":
        return plan_append_on_host(GPU, views, page_plan, limits)[0]
    return plan_paged_on_host(GPU, views, page_plan, True, scale, limits)[0]


@pytest.mark.parametrize(
    ("call", "output_shape"), [("dense", (2, 4, 5, 16)), ("paged", (3, 4, 16)), ("mla", (3, 4, 16))]
)
def test_results_have_the_callers_axes(call, output_shape):
    results = [(view.dtype, view.shape) for view in planned(call, {}).results]
    assert results == [("float16", output_shape), ("float32", output_shape[:-1])]


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [
        ("dense", {"key": None}, TypeError, "key is None"),
        ("dense", {"query": "float64"}, TypeError, "query has type float64"),
        ("dense", {"query": "int32"}, TypeError, "query has type int32"),
        ("dense", {"value": "bfloat16"}, TypeError, "value has type bfloat16; expected float16"),
        ("dense", {"query": (4, 5, 8)}, ValueError, r"query has shape \(4, 5, 8\); expected \[B,H,Q,D\]"),
        ("dense", {"query": (2, 4, 5, 0)}, ValueError, "query has D = 0; expected 1 to 1,024"),
        ("dense", {"value": (2, 2, 7, 1025)}, ValueError, "value has Dv = 1,025"),
        ("dense", {"key": (1, 2, 7, 8)}, ValueError, "key has shape"),
        ("dense", {"value": (2, 2, 6, 16)}, ValueError, "value has shape"),
        ("dense", {"query": (2, 3, 5, 8)}, ValueError, "key has KH = 2; expected a divisor of the query's H = 3"),
        ("dense", {"key": (2, 0, 7, 8), "value": (2, 0, 7, 8)}, ValueError, "key has KH = 0"),
        ("dense", {"query": (2, 4, 2**30, 8)}, ValueError, "query has 1,073,741,824 rows of 2 heads"),
        ("dense", {"key_range": (2, 2)}, TypeError, "key_range has type float16; expected int32"),
        ("dense", {"key_range": View.contiguous("key_range", "int32", (2,))}, ValueError, "key_range has shape"),
        ("dense", {OUTPUT: (2, 4, 5, 8)}, ValueError, r"out\[0\] \(output\) has shape"),
        ("dense", {LSE: (2, 4, 5)}, TypeError, r"out\[1\] \(lse\) has type float16; expected float32"),
        ("paged", {"query": (2, 4, 8)}, ValueError, "query has N = 2 rows; expected the plan's 3"),
        ("paged", {"query": (4, 4, 8)}, ValueError, "query has N = 4 rows"),
        ("paged", {"key_cache": (6, 4, 2, 16)}, ValueError, "key_cache has shape"),
        ("paged", {"value_cache": (5, 4, 2, 16)}, ValueError, "value_cache has shape"),
        ("paged", {"key_cache": (6, 2, 2, 8), "value_cache": (6, 2, 2, 8)}, ValueError, "key_cache has 6 pages of 2"),
        ("paged", {"key_cache": (5, 4, 2, 8), "value_cache": (5, 4, 2, 8)}, ValueError, "key_cache has 5 pages of 4"),
        ("mla", {"latent_cache": (6, 4, 2, 16)}, ValueError, "latent_cache has shape"),
        ("mla", {"query_rope": (3, 4, 257)}, ValueError, "query_rope has R = 257; expected 1 to 256"),
        ("mla", {"query_rope": (3, 2, 8)}, ValueError, "query_rope has shape"),
        ("mla", {"rope_cache": "float32"}, TypeError, "rope_cache has type float32"),
        ("append", {"rows": "float32"}, TypeError, "rows has type float32"),
        ("append", {"rows": (3, 1, 8)}, ValueError, "rows has shape"),
        ("append", {"rows": (2, 2, 8)}, ValueError, "rows has N = 2 rows"),
        ("append", {"cache": (7, 4, 2, 8)}, ValueError, "cache has 7 pages"),
        ("append", {"cache": View("cache", "float16", (6, 4, 2, 8), (0, 16, 8, 1))}, ValueError, "overlaps itself"),
    ],
)
def test_a_bad_array_is_refused_by_name(call, changes, error, message):
    with pytest.raises(error, match=message):
        planned(call, changes)


@pytest.mark.parametrize("call", ["dense", "paged"])
@pytest.mark.parametrize("scale", [math.nan, math.inf, -3e38, 10**400])
def test_a_scale_past_float32_is_refused(call, scale):
    with pytest.raises(ValueError, match="scale is"):
        planned(call, {}, scale)


@pytest.mark.parametrize("scale", [None, 0, -1, 1e-50, 2e38])
def test_any_other_scale_is_taken(scale):
    assert planned("dense", {}, scale).launches


def test_a_scale_must_be_a_number():
    with pytest.raises(TypeError, match="scale is a str"):
        wm.attention(None, None, None, scale="1")
    with pytest.raises(TypeError, match="scale is None"):
        wm.paged_mla(None, None, None, None, PLAN, scale=None)


def test_a_buffer_serves_from_its_plans_rows_up_to_its_limit():
    limits = Limits(max_rows=5, max_sequences=2, max_length=8)
    for rows in (3, 5):
        assert planned("paged", {"query": (rows, 4, 8)}, limits=limits).results[0].shape[0] == rows
    for rows in (2, 6):
        with pytest.raises(ValueError, match=f"N = {rows} rows; expected the loaded plan's 3 up to max_rows = 5"):
            planned("paged", {"query": (rows, 4, 8)}, limits=limits)


@pytest.mark.parametrize(
    ("call", "changes"),
    [
        ("dense", {"query": (2, 4, 0, 8)}),
        ("dense", {"query": (2, 0, 5, 8), "key": (2, 0, 7, 8), "value": (2, 0, 7, 8)}),
        ("paged", {"query": (0, 4, 8)}),
        ("append", {"rows": (0, 2, 8)}),
    ],
)
def test_empty_results_need_no_launch(call, changes):
    assert not planned(call, changes, page_plan=wm.PagePlan(4, 6, [], [], [], [])).launches
