"""The pinned pool and the copies through it, on a mock driver that queues its copies until told to run."""

import mmap
import os
import threading

import numpy as np
import pytest
from cuda.bindings import driver
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.flash.mock_gpu import MockGpu
from warpmark.runtime import pinned
from warpmark.transfer import copiers, forks, staging

MIB, STREAM = 1 << 20, 1


@pytest.fixture
def gpu(monkeypatch):
    mock = MockGpu()
    mock.install(monkeypatch)
    monkeypatch.setattr(pinned, "LIMIT_BYTES", 16 * MIB)
    monkeypatch.setattr(staging, "BLOCK_BYTES", MIB)
    monkeypatch.setattr(staging, "ONE_THREAD_BYTES", MIB // 4)
    monkeypatch.setattr(staging, "PIECE_BYTES", MIB // 8)
    monkeypatch.setattr(forks, "keep_private", lambda block: None)  # the mock's memory is not made of whole pages
    return mock


def test_live_blocks_never_overlap_and_free_ones_merge_again(gpu):
    @settings(derandomize=True, deadline=None, max_examples=50)
    @given(st.lists(st.one_of(st.integers(1, 9 * MIB), st.integers(1, 50_000), st.integers(-9, -1)), max_size=60))
    def check(steps):
        blocks = []
        for step in steps:
            if step < 0:
                del blocks[step : step + 1]
            elif (block := pinned.pool.take(step)) is not None:
                assert block.nbytes == step
                assert not any(np.may_share_memory(block, other) for other in blocks)
                assert any(np.may_share_memory(block[-1:], slab) for slab in gpu.memory)
                blocks.append(block)
        blocks = block = None
        whole_slabs = [pinned.pool.take(size * MIB) for size in (8, 4, 2, 1)]
        assert all(slab is not None for slab in whole_slabs)
        assert sum(slab.nbytes for slab in gpu.memory) == pinned.pool.pinned_bytes <= pinned.LIMIT_BYTES

    check()


def test_a_view_keeps_its_block(gpu):
    view = pinned.pool.take(8 * MIB)[5:].reshape(-1, 1).T
    assert pinned.pool.take(8 * MIB) is None
    del view
    assert pinned.pool.take(8 * MIB) is not None


def test_a_stalled_stream_keeps_only_its_own_blocks(gpu):
    pinned.pool.hold(pinned.pool.take(MIB), stream=2)
    pinned.pool.hold(pinned.pool.take(8 * MIB), STREAM)
    assert pinned.pool.take(8 * MIB) is None
    gpu.run(STREAM)
    assert pinned.pool.take(8 * MIB) is not None


def test_a_host_that_cannot_pin_more_gives_no_block(gpu, monkeypatch):
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda *_: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    assert pinned.pool.take(MIB) is None


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[::-1, :, ::2], lambda x: x.T, lambda x: x[:1, :1], lambda x: x.astype(">i4")[:, 1:]],
)
def test_an_upload_has_read_its_source_before_the_stream_runs(gpu, view):
    source = view(np.arange(3 * 7 * 50_001, dtype="i4").reshape(3, 7, 50_001))
    expected, device = source.copy(), np.zeros(source.shape, "i4")
    gpu.record("earlier work", STREAM)
    staging.upload(device.ctypes.data, source, device.dtype, STREAM)
    source[...] = 0
    pinned.pool.take(MIB)[:] = 0
    assert not gpu.waits
    gpu.run(STREAM)
    np.testing.assert_array_equal(device, expected)


def test_an_upload_with_no_staging_has_finished_when_it_returns(gpu):
    held = []
    for size in (MIB // 4, 3 * MIB):  # on an idle stream, and then with the pool full
        source, device = np.arange(size // 4, dtype=">i4")[::-1], np.zeros(size // 4, "i4")
        staging.upload(device.ctypes.data, source, device.dtype, STREAM)
        np.testing.assert_array_equal(device, source)
        held += [pinned.pool.take(MIB) for _ in range(16)]


def test_a_helpers_error_reaches_the_caller(gpu, monkeypatch):
    def copy():
        both_have_a_piece.wait(10)
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    both_have_a_piece = threading.Barrier(2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(copiers, "_helpers", copiers._helpers.__wrapped__)
    with pytest.raises(MemoryError):
        copiers.side_by_side(copy, [(), ()])


def test_held_results_stay_intact_and_leave_room_for_page_plans(gpu):
    device = np.random.default_rng(0).integers(0, 256, 3 * MIB, np.uint8)
    sizes = [*20 * [MIB - 1], 100, *20 * [100_000], 2 * MIB + 77]
    results = [staging.download(device.ctypes.data + index, size, STREAM) for index, size in enumerate(sizes)]
    for index, (result, size) in enumerate(zip(results, sizes, strict=True)):
        assert (result == device[index : index + size]).all()
    assert pinned.pool.take(2 * MIB) is not None


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_copy_of_shared_memory():
    block = np.frombuffer(mmap.mmap(-1, 5000), np.uint8)
    block[:] = 1
    forks.keep_private(block)
    if not (child := os.fork()):
        was_intact = (block == 1).all()
        block[:] = 2
        os._exit(int(not was_intact))
    assert os.waitpid(child, 0)[1] == 0
    assert (block == 1).all()
