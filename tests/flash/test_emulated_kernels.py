"""The real kernels and plans, run on the CPU. With few multiprocessors, small problems queue and split."""

import shutil

import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, assert_accurate, make_inputs
from tests.emulator.execute import execute, view_of
from warpmark.flash import planning
from warpmark.runtime.device import Gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

DENSE = Dense(rows=150, length=300, heads=4, key_heads=2, key_width=72, value_width=80)
PAGED = Paged(lengths=(300, 0, 37, 129), rows=(70, 2, 5, 1), heads=4, key_heads=2, shuffled_rows=True, key_width=72)
DECODE = Paged(lengths=(2100, 40), rows=1, heads=4, page_size=5)
MLA = Paged(lengths=(150, 70), rows=(20, 1), heads=4, key_width=512, rope_width=64)

# The problem, the multiprocessors, and a kernel that shows the schedule to be the one meant.
CASES = {
    "queued": (DENSE, 2, "reset_queue"),
    "brief": (DENSE, 132, "attend"),
    "float32": (DENSE.but(dtype="float32", causal=False, rows=70), 3, "attend"),
    "three_warpgroups": (DENSE.but(dtype="float16", key_width=40, value_width=56, length=100), 2, "reset_queue"),
    "split": (Dense(rows=3, length=1500, causal=False, batch=2, key_range=((70, 1333), (9, 2))), 8, "merge"),
    "wide": (Dense(rows=40, length=130, key_width=192, value_width=192, scale=-0.1), 2, "attend"),
    "sliced": (Dense(rows=40, length=70, key_width=600, value_width=264), 3, "attend"),
    "stashed": (Dense(rows=40, length=130, key_width=136, value_width=200, dtype="float32"), 2, "attend"),
    "stashed_split": (Dense(rows=3, length=700, key_width=40, value_width=136, dtype="float32"), 8, "merge"),
    "many_pieces": (Dense(rows=3, length=4800, heads=1), 64, "merge"),
    "unaligned": (DENSE.but(key_width=5, value_width=7, scale=0.0, rows=20), 3, "attend"),
    "huge_logits": (DENSE.but(scale=3000.0, rows=70), 3, "attend"),
    "paged": (PAGED, 2, "reset_queue"),
    "paged_float32": (PAGED.but(dtype="float32", key_width=5, value_width=7, causal=False), 2, "reset_queue"),
    "decode": (DECODE, 8, "merge"),
    "decode_float32": (DECODE.but(dtype="float32"), 8, "merge"),
    "mla": (MLA, 2, "latent_attend"),
    "mla_split": (MLA.but(lengths=(900,), rows=1, key_width=328), 4, "merge"),
    "mla_float32": (MLA.but(dtype="float32", key_width=136, rope_width=8), 2, "attend"),
    "narrow_mla": (MLA.but(key_width=40, rope_width=24), 2, "attend"),
}


def check(case, arch):
    problem, multiprocessors, telling_kernel = CASES[case]
    inputs, gpu = make_inputs(problem), Gpu(arch, multiprocessors)
    arrays = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
    views = {name: view_of(name, array) for name, array in arrays.items()}
    options = inputs["causal"], inputs["scale"]
    if "plan" in inputs:
        plan, index = planning.plan_paged_on_host(gpu, views, wm.PagePlan(*inputs["plan"]), *options)
    else:
        plan, index = planning.plan_dense(gpu, views, *options), {}
    assert telling_kernel in [launch.kernel.name for launch in plan.launches]
    output, lse = execute(plan, arrays | index, {})
    assert_accurate({"output": output, "lse": lse}, inputs)


@pytest.mark.parametrize("case", CASES)
def test_hopper_kernels_match_the_reference(case):
    check(case, "sm_90a")


@pytest.mark.parametrize("case", ["queued", "paged_float32", "narrow_mla", "stashed"])
def test_portable_kernels_match_the_reference(case):
    check(case, "sm_80")
