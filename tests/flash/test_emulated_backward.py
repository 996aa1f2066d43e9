"""The backward kernels and plans, run on the CPU."""

import shutil

import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import (
    Dense,
    Paged,
    assert_gradients_accurate,
    differentiable,
    make_gradients,
    make_inputs,
    reference,
)
from tests.emulator.execute import execute, view_of
from warpmark.flash import backward_planning
from warpmark.runtime.device import Gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

DENSE = Dense(rows=100, length=200, heads=4, key_heads=2, key_width=72, value_width=80)
PAGED = Paged(lengths=(200, 0, 37, 129), rows=(70, 2, 5, 1), key_width=72, shuffled_rows=True, shared_pages=2)
MLA = Paged(lengths=(100, 70), rows=(20, 1), heads=4, key_width=512, rope_width=64, shared_pages=1)

CASES = {
    "dense": DENSE,
    "float32": DENSE.but(dtype="float32", causal=False, key_width=40, value_width=56, rows=40),
    "key_range": Dense(rows=150, length=140, batch=2, key_range=((70, 133), (9, 2)), dtype="float16"),
    "wide": Dense(rows=40, length=70, key_width=192, value_width=136, scale=-0.1),
    "sliced": Dense(rows=20, length=70, key_width=264, value_width=400),
    "kept": Dense(rows=300, length=250, batch=2, key_range=((30, 213), (9, 2)), key_width=136, value_width=40),
    "kept_paged": PAGED.but(heads=16, key_width=200, value_width=8, dtype="float16"),
    "unaligned": DENSE.but(key_width=5, value_width=7, rows=20),
    "paged": PAGED,
    "paged_float32": PAGED.but(dtype="float32", key_width=5, value_width=7, causal=False, page_size=5),
    "mla": MLA,
    "narrow_mla": MLA.but(dtype="float32", key_width=5, rope_width=3),
    "float32_128": DENSE.but(dtype="float32", key_width=104, value_width=128, rows=20, length=100),
    "stashed": Dense(rows=40, length=130, key_width=136, value_width=200, dtype="float32"),
}
# Few tiles with long streams, for a GPU that they would leave idle.
FEW_ROWS, FEW_KEYS = DENSE.but(heads=1, key_heads=1, rows=9, length=1700), DENSE.but(rows=500, length=70, causal=False)
SHARED = {
    "few_rows": FEW_ROWS.but(key_range=((70, 1555),)),
    "few_keys": FEW_KEYS,
    "few_rows_float32": FEW_ROWS.but(dtype="float32", key_width=40, value_width=56, length=500),
    "few_keys_stashed": FEW_KEYS.but(dtype="float32", key_heads=1, key_width=136, rows=150, length=20),
    "paged": PAGED.but(heads=8, lengths=(1500, 0, 37, 129), rows=(3, 2, 37, 129)),
    "kept": FEW_ROWS.but(key_width=264, length=1100),
    "mla": MLA.but(heads=8, lengths=(70, 30), rows=(70, 9)),
}


def has_shares(launch):
    *_, slots = launch.params[8]
    return slots > 0


def gradients(inputs, incoming, arch="sm_90a", need=None, prune=True, must_share=False, must_keep=False):
    forward, names = reference(inputs), differentiable(inputs)
    results = {"output": forward["output"].astype(inputs["query"].dtype), "lse": forward["lse"].astype(np.float32)}
    arrays = {name: array for name, array in (inputs | incoming | results).items() if isinstance(array, np.ndarray)}
    problem = Gpu(arch, 32 if must_share else 2), {name: view_of(name, array) for name, array in arrays.items()}
    options = inputs["causal"], inputs["scale"], need or names
    if "plan" in inputs:
        plan, index = backward_planning.plan_paged_backward_on_host(
            *problem, wm.PagePlan(*inputs["plan"]), *options, prune
        )
    else:
        plan, index = backward_planning.plan_dense_backward(*problem, *options), {}
    assert not must_share or any(map(has_shares, plan.launches[1:]))
    assert not must_keep or plan.launches[-1].kernel.name == "kept_gradient"
    return dict(zip(names, execute(plan, arrays | index, {}), strict=True))


def check(case, **options):
    inputs = make_inputs((SHARED if options.get("must_share") else CASES)[case])
    incoming = make_gradients(inputs, with_lse=True)
    assert_gradients_accurate(gradients(inputs, incoming, must_keep="kept" in case, **options), inputs, incoming)


@pytest.mark.parametrize("case", CASES)
def test_hopper_kernels_match_the_reference(case):
    check(case)


@pytest.mark.parametrize("case", SHARED)
def test_shared_tiles_match_the_reference(case):
    check(case, must_share=True)


@pytest.mark.parametrize("case", ["dense", "narrow_mla"])
def test_portable_kernels_match_the_reference(case):
    check(case, arch="sm_80")


@pytest.mark.parametrize(
    ("case", "name"),
    [("dense", "value"), ("dense", "key"), ("narrow_mla", "rope_cache"), ("wide", "query"), ("mla", "query")],
)
def test_one_gradient_alone(case, name):
    check(case, need={name})


@pytest.mark.parametrize(("must_share", "key_width"), [(False, 72), (True, 72), (False, 264)])
def test_pruning_changes_no_bit(must_share, key_width):
    inputs = make_inputs(PAGED.but(key_width=key_width, heads=2 + 4 * must_share, rows=(200, 2, 5, 1)))
    incoming = make_gradients(inputs)
    pruned, unpruned = (gradients(inputs, incoming, prune=prune, must_share=must_share) for prune in (True, False))
    assert {name: grad.tobytes() for name, grad in pruned.items()} == {
        name: grad.tobytes() for name, grad in unpruned.items()
    }
