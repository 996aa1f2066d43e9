"""The backward functions check their arguments before any launch, and share their index. The driver is a mock."""

import numpy as np
import pytest

import warpmark as wm
from tests.flash.mock_gpu import step
from warpmark.flash.backward_planning import plan_paged_backward_on_host
from warpmark.flash.index import KEY_TILES, TABLES
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import View

FUNCTIONS = {"dense": "attention_backward", "paged": "paged_attention_backward", "mla": "paged_mla_backward"}
SHAPES = {
    "dense": {"query": (2, 4, 5, 8), "key": (2, 2, 7, 8), "value": (2, 2, 7, 16)},
    "paged": {"query": (2, 4, 8), "key_cache": (9, 4, 2, 8), "value_cache": (9, 4, 2, 16)},
    "mla": {"query": (2, 4, 16), "query_rope": (2, 4, 8), "latent_cache": (9, 4, 1, 16), "rope_cache": (9, 4, 1, 8)},
}


def half(*shape):
    return np.zeros(shape, np.float16)


def arguments(call):
    rows = SHAPES[call]["query"][:-1]
    arrays = {name: half(*shape) for name, shape in SHAPES[call].items()}
    arrays |= {"grad_output": half(*rows, 16), "output": half(*rows, 16), "lse": np.zeros(rows, np.float32)}
    return arrays | {"scale": 0.5} | ({} if call == "dense" else {"plan": step(6)})


def backward(call, **changes):
    return getattr(wm, FUNCTIONS[call])(**arguments(call) | changes)


@pytest.mark.parametrize("call", SHAPES)
def test_gradients_are_named_and_shaped_like_their_arguments(gpu, call):
    grads = backward(call)
    assert [(name, grad.shape) for name, grad in grads._asdict().items()] == list(SHAPES[call].items())
    assert {grad.dtype.name for grad in grads} == {"float16"}


@pytest.mark.parametrize(("call", "name"), [(call, name) for call in SHAPES for name in SHAPES[call]])
def test_one_gradient_can_be_asked_for_in_the_callers_buffer(gpu, call, name):
    buffers = [half(*shape) if field == name else None for field, shape in SHAPES[call].items()]
    grads = backward(call, need=[name], out=buffers)
    assert list(map(id, grads)) == list(map(id, buffers))
    if call != "dense":
        is_query = name.startswith("query")
        assert (TABLES in gpu.launches[0], KEY_TILES in gpu.launches[0]) == (is_query, not is_query)


@pytest.mark.parametrize("call", SHAPES)
def test_needing_nothing_launches_nothing(gpu, call):
    assert set(backward(call, need=())) == {None}
    assert not gpu.prepared[0].launches


@pytest.mark.parametrize("call", SHAPES)
def test_incoming_gradients_may_be_broadcast(gpu, call):
    rows = SHAPES[call]["query"][:-1]
    ones = {
        "grad_output": np.broadcast_to(np.float16(1), (*rows, 16)),
        "grad_lse": np.broadcast_to(np.float32(1), rows),
    }
    assert backward(call, **ones).query.shape == SHAPES[call]["query"]


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [
        ("dense", {"grad_output": None}, TypeError, "grad_output is None"),
        ("dense", {"lse": None}, TypeError, "lse is None"),
        ("dense", {"output": half(2, 4, 5, 8)}, ValueError, r"^output has shape .*; expected \[B,H,Q,Dv\]"),
        ("dense", {"grad_lse": half(2, 4, 5)}, TypeError, "grad_lse has type float16; expected float32"),
        ("dense", {"key_range": half(2, 2)}, TypeError, "key_range has type float16"),
        ("dense", {"need": ["key_cache"]}, ValueError, "need names 'key_cache'"),
        ("dense", {"need": ["key"], "out": half(2, 4, 5, 8)}, ValueError, r"out\[0\] .* need does not name it"),
        ("dense", {"out": [None] * 4}, ValueError, "out has 4 entries"),
        ("paged", {"grad_output": np.zeros((2, 4, 16), np.float32)}, TypeError, "grad_output has type float32"),
        ("paged", {"lse": np.zeros((4, 2), np.float32)}, ValueError, r"lse has shape \(4, 2\); expected \[N,H\]"),
        ("paged", {"out": (None, half(8, 4, 2, 8))}, ValueError, r"out\[1\] \(gradient of key_cache\) has shape"),
        ("paged", {"plan": wm.PagePlan(4, 9, [[0]], [1], [0], [0])}, ValueError, "query has N = 2 rows"),
        ("paged", {"plan": wm.PagePlan(4, 8, [[0]], [1], [0, 0], [0, 0])}, ValueError, "key_cache has 9 pages"),
        ("paged", {"plan": wm.PlanBuffer(4, 9, 2, 2, 12)}, TypeError, "plan is a PlanBuffer"),
        ("paged", {"workspace": {}}, TypeError, "workspace is a dict"),
        ("mla", {"scale": None}, TypeError, "scale is None"),
        ("mla", {"out": (None, None, None, half(9, 4, 1, 16))}, ValueError, r"gradient of rope_cache\) has shape"),
    ],
)
def test_a_bad_argument_is_refused_by_name(gpu, call, changes, error, message):
    with pytest.raises(error, match=message):
        backward(call, **changes)
    assert not gpu.launches


def test_a_gradient_may_not_overwrite_an_input(gpu):
    cache = half(9, 4, 2, 8)
    with pytest.raises(ValueError, match=r"gradient of key_cache\) overlaps key_cache"):
        backward("paged", key_cache=cache, out=(None, cache))
    assert not gpu.launches


def test_a_cache_of_more_slots_than_int32_counts_is_refused():
    cache = 2**16, 2**15, 1, 8
    shapes = {"query": (0, 1, 8), "key_cache": cache, "value_cache": cache}
    views = {name: View.contiguous(name, "float16", shape) for name, shape in shapes.items()}
    plan = wm.PagePlan(2**15, 2**16, [], [], [], [])
    with pytest.raises(ValueError, match=r"key_cache has 65,536 pages of 32,768 tokens; expected fewer than 2\*\*31"):
        plan_paged_backward_on_host(Gpu("sm_90a", 132), views, plan, True, None, set(shapes), True)


def test_equal_plans_share_a_workspaces_index(gpu):
    workspace = wm.BackwardWorkspace(step(6), half(2, 4, 8))
    assert workspace.matches(step(6), half(8, 4, 2).T)
    backward("paged", workspace=workspace)
    gpu.run(1)
    backward("paged", workspace=workspace)
    assert not gpu.queued
    assert gpu.launches[0][KEY_TILES] == gpu.launches[1][KEY_TILES]


@pytest.mark.parametrize(
    ("plan", "query", "message"),
    [
        (step(7), half(2, 4, 8), "workspace was made for another plan"),
        (step(6), half(2, 2, 8), r"workspace was made for a float16 query of shape \(2, 2, 8\)"),
        (step(6), np.zeros((2, 4, 8), np.float32), "workspace was made for a float32 query"),
    ],
)
def test_a_workspace_that_does_not_match_is_refused_before_any_write(gpu, plan, query, message):
    workspace = wm.BackwardWorkspace(plan, query)
    assert not workspace.matches(step(6), half(2, 4, 8))
    with pytest.raises(ValueError, match=message):
        backward("paged", workspace=workspace)
    assert not gpu.launches and not gpu.queued


@pytest.mark.parametrize(
    ("plan", "query", "error", "message"),
    [
        (None, half(2, 4, 8), TypeError, "plan is a NoneType"),
        (step(6), None, TypeError, "query is None"),
        (step(6), half(2, 8), ValueError, r"query has shape \(2, 8\); expected \[N,H,D\]"),
        (step(6), half(3, 4, 8), ValueError, r"query has shape \(3, 4, 8\); expected \[N,H,D\] = \(2, 4, 8\)"),
    ],
)
def test_a_workspace_needs_a_plan_and_its_query(gpu, plan, query, error, message):
    with pytest.raises(error, match=message):
        wm.BackwardWorkspace(plan, query)


def test_new_plans_reuse_the_launches_and_never_wait(gpu):
    for length in range(1, 13):
        backward("paged", plan=step(length))
    assert len(gpu.prepared) == 1 and not gpu.waits


@pytest.mark.parametrize(("rows", "heads"), [(0, 4), (2, 0)])
def test_caches_that_no_row_reads_still_get_their_zeros(gpu, rows, heads):
    plan = wm.PagePlan(4, 9, [[3]], [2], [0] * rows, [1] * rows)
    arrays = {"query": half(rows, heads, 8), "lse": np.zeros((rows, heads), np.float32)}
    backward("paged", plan=plan, output=half(rows, heads, 16), grad_output=half(rows, heads, 16), **arrays)
    _, (key_cache, value_cache, *_), *_ = gpu.prepared[0].launches[0].params
    assert key_cache[0].shape[0] == value_cache[0].shape[0] == 9
