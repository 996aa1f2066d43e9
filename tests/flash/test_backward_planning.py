"""What the backward planner chooses for an H100, at sizes that no test could run on the CPU."""

import heapq

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpmark.flash.backward_planning import plan_dense_backward
from warpmark.flash.shares import ShareCosts, Shares, choose_shares
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES
from warpmark.runtime.views import FLOAT_TYPES, View

MULTIPROCESSORS = 132
ALONE = ShareCosts(company=1, stash=1)
NAMES = ("query", "key", "value")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def plan_and_array_bytes(dtype, batch, heads, rows, keys, width, causal=True, arch="sm_90a"):
    of_rows, of_keys = (batch, heads, rows, width), (batch, 1, keys, width)
    shapes = dict.fromkeys(("query", "output", "grad_output"), of_rows) | dict.fromkeys(NAMES[1:], of_keys)
    views = {name: View.contiguous(name, dtype, shape) for name, shape in shapes.items()}
    views["lse"] = View.contiguous("lse", "float32", of_rows[:3])
    plan = plan_dense_backward(Gpu(arch, MULTIPROCESSORS), views, causal, None, NAMES)
    return plan, sum(view.nbytes for view in (*views.values(), *plan.results))


def doubling(most_bits):
    return st.floats(0, most_bits).map(lambda bits: int(2**bits))


@seeded
@given(
    st.sampled_from(FLOAT_TYPES),
    *map(doubling, (5, 5, 16, 16, 10)),
    st.booleans(),
    st.sampled_from(["sm_90a", "sm_80"]),
)
def test_scratch_stays_within_its_allowance(dtype, batch, heads, rows, keys, width, causal, arch):
    plan, array_bytes = plan_and_array_bytes(dtype, batch, heads, rows, keys, width, causal, arch)
    assert plan.call_buffers()[1] < array_bytes + SCRATCH_ALLOWANCE_BYTES


@pytest.mark.parametrize(
    ("length", "width", "keeps"), [(8192, 256, True), (8192, 128, False), (512, 256, False), (81920, 256, False)]
)
def test_scores_are_kept_for_wide_heads_where_they_pay_and_fit(length, width, keeps):
    plan, _ = plan_and_array_bytes("bfloat16", 1, 2, length, length, width)
    assert (plan.launches[-1].kernel.name == "kept_gradient") == keeps


@pytest.mark.parametrize(("rows", "keys"), [(50000, 100), (100, 50000), (5000, 5000)])
def test_few_tiles_are_spread_over_many_blocks(rows, keys):
    plan, _ = plan_and_array_bytes("bfloat16", 2, 2, rows, keys, 128, causal=False)
    assert all(launch.blocks >= 48 for launch in plan.launches[1:])


def finish_time(blocks, shares):
    """With each run given to the multiprocessor that falls idle first."""
    first, tiles, each = shares
    shared = (-(-blocks[first : first + tiles] // each)).repeat(each) + ALONE.stash
    ends = [0] * MULTIPROCESSORS
    for cost in np.concatenate([blocks[:first], shared, blocks[first + tiles :]]) + 1:
        heapq.heapreplace(ends, ends[0] + cost)
    return max(ends)


@pytest.mark.parametrize(
    "blocks",
    [np.full(133, 500), np.full(40, 500), np.arange(1000, 0, -10), np.concatenate([[900], np.full(3000, 4)])],
    ids=["one_too_many", "too_few", "causal", "one_long"],
)
def test_shares_bring_the_end_near_an_even_spread(blocks):
    even_time = (blocks + 1).sum() / MULTIPROCESSORS
    shares = choose_shares(blocks, 1, MULTIPROCESSORS, ALONE)
    assert finish_time(blocks, shares) < 1.25 * even_time < finish_time(blocks, Shares())


@pytest.mark.parametrize("blocks", [np.full(132, 500), np.full(9000, 60), np.ones(7, int), np.zeros(0, int)])
def test_tiles_that_end_together_stay_whole(blocks):
    assert choose_shares(blocks, 1, MULTIPROCESSORS, ALONE) == Shares()
