"""`to_device` and `to_host`: types, layouts, streams, threads, forks and the pinned pool."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import ml_dtypes
import numpy as np
import pytest

import warpmark as wm
from tests.gpu import layouts
from tests.gpu.allocators import failing_after
from tests.gpu.calls import each
from tests.gpu.foreign import ForeignArray
from tests.gpu.gate import held_back
from tests.gpu.processes import in_fork, in_new_process
from tests.gpu.single_arrays import assert_same_bits, normal, on_device
from tests.gpu.transfers import ending_with
from warpmark.runtime import pinned

pytestmark = pytest.mark.gpu

TYPES = ["?", "i1", "u2", "f2", ml_dtypes.bfloat16, "f4", "i8", "c8", "c16", "M8[s]", "S3", "U5", "i1,f8"]
each_size = each("size", {"small": 100, "one_thread": 100_003, "threads": 3_000_017})


def random_bits(shape, dtype, seed=0):
    dtype, count = np.dtype(dtype), int(np.prod(shape))
    values = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count * dtype.itemsize, np.uint8)
    return values.view(dtype).reshape(shape)


def read(array):
    """Without CuPy's kernels, from an array with no gaps and no negative stride."""
    memory = cp.ndarray(array.nbytes, "u1", array.data).get()
    return np.ndarray(array.shape, array.dtype, memory, strides=array.strides)


def check_both_ways(host):
    uploaded = wm.to_device(host)
    downloaded = wm.to_host(on_device(host) if host.size else uploaded)
    assert (type(uploaded), type(downloaded)) == (cp.ndarray, np.ndarray)
    assert downloaded.flags.c_contiguous and downloaded.flags.writeable
    assert_same_bits(read(uploaded), host)
    assert_same_bits(downloaded, host)


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_type(dtype):
    for shape in ((), (0,), (3, 0, 2), (7, 5), (1201, 1000)):
        check_both_ways(random_bits(shape, dtype))
    check_both_ways(random_bits((70, 50), dtype)[::-3, 1::2].T)


@each("shape", {"small": (2, 3, 5, 8), "threads": (2, 3, 700, 801)})
def test_every_layout(shape):
    host = random_bits(shape, "f4")
    for layout in layouts.VIEWS:
        check_both_ways(layout(host))
    check_both_ways(np.broadcast_to(host[:, :1, :, :1], shape))


def test_a_field_that_is_not_aligned():
    check_both_ways(random_bits((100_000,), "i1,f8")["f1"])


def test_arrays_of_several_blocks():
    host = np.arange(3 * 7000 * 2003, dtype="i4").reshape(3, 7000, 2003)
    check_both_ways(host)
    check_both_ways(host[:, ::-1, 1:])


@each_size
def test_foreign_byte_order_keeps_the_values(size):
    for dtype in (">f4", ">c16", ">i2"):
        host = (np.arange(size) % 1000).astype(dtype)
        assert_same_bits(wm.to_device(host).get(), host.astype(dtype[1:]))


def test_an_upload_keeps_the_order_of_the_axes():
    assert wm.to_device(np.zeros((3, 4, 5), "f4").transpose(2, 0, 1)).strides == (4, 80, 20)


def test_lists_and_scalars():
    assert wm.to_device([[1, 2], [3, 4]]).get().tolist() == [[1, 2], [3, 4]]
    assert_same_bits(wm.to_host(wm.to_device(np.float16(1.5))), np.array(1.5, "f2"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wm.to_device(np.array([1, None])), "host holds Python objects"),
        (lambda: wm.to_device(np.zeros(2, "i4,O")), "host holds Python objects"),
        (lambda: wm.to_device(None), "host holds Python objects .NoneType"),
        (lambda: wm.to_device(np.ma.masked_array([1, 2], [0, 1])), "mask would be lost"),
        (lambda: wm.to_device(cp.empty(3)), "host is a CUDA array"),
        (lambda: wm.to_host(np.zeros(3)), "array is a host array"),
        (lambda: wm.to_host([1]), "array is not an array"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@each_size
@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
def test_upload_waits_in_the_streams_order_while_the_host_is_reused(size, is_pinned, stream):
    expected = [normal((size,), seed=seed) for seed in range(3)]
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(4 * size) if is_pinned else bytearray(4 * size), "f4", size)
    [wm.to_device(host) for _ in expected]  # The warm-up, which leaves the device's pool with the blocks.
    arrays = []
    with held_back(stream):
        for values in expected:
            host[:] = values
            arrays.append(wm.to_device(host))
        host[:] = 0
    for array, values in zip(arrays, expected, strict=True):
        assert_same_bits(array.get(), values)


@each_size
@pytest.mark.parametrize("library", ["cupy", "dlpack", "torch"])
def test_download_follows_the_stream_that_writes_the_array(size, library, request):
    host, stream = normal((size,)), cp.cuda.Stream(non_blocking=True)
    values, array = on_device(host), cp.zeros(size, "f4")
    torch = request.getfixturevalue("torch") if library == "torch" else None
    source = torch.from_dlpack(array) if torch else array if library == "cupy" else ForeignArray(array, 256, stream)
    current = torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)) if torch else stream
    cp.cuda.runtime.deviceSynchronize()

    def download():
        with cp.cuda.Stream(non_blocking=True) if library == "dlpack" else current:
            return wm.to_host(source)

    with ThreadPoolExecutor(1) as pool:
        with held_back(stream):
            array.data.copy_from_device_async(values.data, values.nbytes, stream)
            result = pool.submit(download)
            with pytest.raises(TimeoutError):
                result.result(timeout=0.1)
        assert_same_bits(result.result(), host)


def test_transfers_refuse_a_capture_and_leave_it_whole(stream):
    array = cp.zeros(8, "f4")
    stream.begin_capture()
    try:
        for call in (lambda: wm.to_device(np.ones(8)), lambda: wm.to_host(array)):
            with pytest.raises(RuntimeError, match="cannot be captured"):
                call()
    finally:
        stream.end_capture()


def test_tensors(torch):
    floats = torch.arange(120_000.0, device="cuda").reshape(300, 400) % 64
    complexes = torch.complex(floats, floats + 1)
    views = floats.T, floats[:, :1].expand(-1, 7), floats[3, 4], floats[:0], floats.clone().requires_grad_()
    for tensor in (*views, floats > 9, floats.long(), complexes.conj(), complexes.conj().imag):
        expected = tensor.numpy(force=True)
        assert_same_bits(wm.to_host(tensor), expected)
        assert_same_bits(read(wm.to_device(tensor.cpu())), expected)
    for name in ("bfloat16", "float8_e4m3fn"):
        tensor, expected = floats.to(getattr(torch, name)).T, floats.cpu().numpy().astype(getattr(ml_dtypes, name)).T
        assert_same_bits(wm.to_host(tensor), expected)
        assert_same_bits(read(wm.to_device(tensor.cpu())), expected)
    with pytest.raises(TypeError, match="array is a host array"):
        wm.to_host(floats.cpu())
    with pytest.raises(TypeError, match="host is a CUDA array"):
        wm.to_device(floats)


def test_round_trips_from_several_threads():
    def work(seed):
        with cp.cuda.Stream(non_blocking=True) if seed % 2 else cp.cuda.Stream.null:
            hosts = [normal((size,), seed=seed) for size in (10, 30_000, 700_001, 3_000_000)]
            for host, result in [(host, wm.to_host(wm.to_device(host))) for host in 5 * hosts]:
                assert_same_bits(result, host)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_thousand_results_and_views_stay_intact_under_the_cap():
    size = 300_000  # 1.2 GB in all
    numbers = np.arange(size + 1000, dtype="i4")
    source = wm.to_device(numbers)
    held = [wm.to_host(source[index : index + size])[index % 2 :] for index in range(1000)]
    assert 0 < pinned.pool.pinned_bytes <= pinned.LIMIT_BYTES
    gc.collect()
    check_both_ways(random_bits((20_000_003,), "f4"))  # past the cap, and larger than a block
    assert all((view == numbers[index + index % 2 : index + size]).all() for index, view in enumerate(held))

    held.clear()
    assert cp.cuda.pinned_memory.is_memory_pinned(wm.to_host(cp.zeros(256 << 20, "u1")).ctypes.data)


@each_size
def test_with_no_pinned_memory_at_all(size, monkeypatch):
    monkeypatch.setattr(pinned.pool, "take", lambda nbytes, share: None)
    check_both_ways(normal((size,)))
    check_both_ways(normal((size,))[::-1])


@pytest.mark.usefixtures("meter")
def test_past_two_to_the_32_bytes():
    end = random_bits((1000,), "u1")
    host = wm.to_host(ending_with(end, (2**32 + 1000,)))
    assert_same_bits(host[-1000:], end)
    assert_same_bits(wm.to_device(host)[-2000:].get(), np.concatenate([0 * end, end]))


def test_a_failed_allocation_raises_cupys_error():
    host = normal((1000, 1000))
    with cp.cuda.using_allocator(failing_after(0)), pytest.raises(cp.cuda.memory.OutOfMemoryError):
        wm.to_device(host)
    check_both_ways(host)


def test_transfers_follow_the_arrays_gpu(second_gpu):
    host = normal((1000, 1000))
    with second_gpu:
        array = wm.to_device(host)
    assert array.device == second_gpu
    assert_same_bits(wm.to_host(array.T), host.T)


def round_trip():
    return int(wm.to_host(wm.to_device(np.arange(2_000_000))).sum())


def test_per_thread_default_streams(monkeypatch):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    assert in_new_process(round_trip) == sum(range(2_000_000))


def round_trip_in_a_fork():
    return in_fork(round_trip)


def test_a_fork_before_cuda_can_transfer():
    assert in_new_process(round_trip_in_a_fork) == sum(range(2_000_000))


def what_each_side_of_a_fork_sees():
    """The child changes one result, and the parent reuses the other's block."""
    kept, dropped = (wm.to_host(wm.to_device(np.full(1 << 20, value))) for value in (1, 2))
    context = multiprocessing.get_context("fork")
    reused, seen = context.Event(), context.SimpleQueue()
    results = [dropped]
    del dropped

    def child():
        kept[:] = 7
        reused.wait(60)
        seen.put(np.unique(results[0]).tolist())

    process = context.Process(target=child)
    process.start()
    results.pop()[:] = 3
    reused.set()
    process.join()
    return [np.unique(kept).tolist(), None if seen.empty() else seen.get()]


def test_a_forked_child_has_its_own_copy_of_a_result():
    assert in_new_process(what_each_side_of_a_fork_sees) == [[1], [2]]
