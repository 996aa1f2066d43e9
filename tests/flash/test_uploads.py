"""Plans reach the device in order and stay there long enough. A mock driver queues its copies until told to run."""

import gc
import weakref

import numpy as np
import pytest

import warpmark as wm
from tests.flash.mock_gpu import step
from warpmark.flash.index import TABLES, TARGETS, WORK


def attend(plan):
    cache = np.zeros((9, 4, 1, 8), np.float32)
    return wm.paged_attention(np.zeros((2, 2, 8), np.float32), cache, cache, plan)


def append(plan):
    return wm.append_to_cache(np.zeros((9, 4, 1, 8), np.float32), np.zeros((2, 1, 8), np.float32), plan)


def test_new_plans_reuse_the_launches_and_never_wait_or_overwrite_a_pending_copy(gpu):
    plans = [step(length) for length in range(1, 13)]
    for plan in plans:
        attend(plan)
    gpu.run(1)
    assert [gpu.words(WORK, 16, launch)[5::8] for launch in range(12)] == [[length, 2] for length in range(1, 13)]
    assert gpu.words(TABLES, 17)[:3] == [3, 1, 4] and gpu.words(TABLES, 17)[16] == 5
    assert len(gpu.prepared) == 1 and not gpu.waits

    pinned = len(gpu.memory)
    attend(step(5))
    assert len(gpu.memory) == pinned


def test_a_plan_is_uploaded_once_for_each_stream(gpu):
    plan = step(6)
    for gpu.library.stream in (1, 2):
        append(plan)
        gpu.run(gpu.library.stream)
        append(plan)
        assert not gpu.queued
        assert gpu.words(TARGETS, 4) == [1, 1, 5, 1]
    assert len({launch[TARGETS] for launch in gpu.launches}) == 2


def test_a_graph_keeps_its_plan_and_replays_no_copy(gpu):
    gpu.capturing.add(1)
    append(step(6))
    gc.collect()
    append(step(9))
    assert gpu.words(TARGETS, 4, launch=0) == [1, 1, 5, 1]
    assert 1 not in gpu.waits
    owner = weakref.ref(gpu.held.pop(0))
    assert owner() is None
    append(step(7))
    assert gpu.launches[2][TARGETS] == gpu.launches[0][TARGETS]


def test_load_refills_what_the_warm_up_used_in_the_streams_order(gpu):
    buffer = wm.PlanBuffer(4, 9, max_rows=3, max_sequences=2, max_length=12)
    append(buffer)
    attend(buffer)
    gpu.waits.clear()
    gpu.library.stream = 2
    buffer.load(step(9))
    assert gpu.words(TARGETS, 6, launch=0) == [-1] * 6
    gpu.run(2)
    assert gpu.words(TARGETS, 6, launch=0) == [4, 0, 5, 1, -1, -1]
    assert gpu.words(WORK, 24)[5::8] == [9, 2, 0]
    assert gpu.words(TABLES, 3) == [3, 1, 4]
    assert not gpu.waits


def test_a_buffer_that_a_graph_appends_with_refuses_clashing_rows(gpu):
    buffer = wm.PlanBuffer(4, 9, 2, 2, 12)
    clashing = wm.PagePlan(4, 9, [[3]], [2], [0, 0], [1, 1])
    append(buffer)
    buffer.load(clashing)
    with pytest.raises(ValueError, match="rows 0 and 1"):
        append(buffer)
    buffer.load(step(6))
    gpu.run(1)
    gpu.capturing.add(1)
    append(buffer)
    with pytest.raises(RuntimeError, match="capture"):
        buffer.load(step(7))
    gpu.capturing.clear()
    with pytest.raises(ValueError, match="rows 0 and 1"):
        buffer.load(clashing)
    assert buffer.plan == step(6) and not gpu.queued


def test_only_a_plan_or_a_buffer_is_taken(gpu):
    with pytest.raises(TypeError, match="plan is a list"):
        attend([])
    assert not gpu.launches
