import fcntl
from collections.abc import Iterator
from types import ModuleType

import cupy as cp
import pytest

from tests.gpu.allocators import MemoryMeter, metered_memory, poisoned
from tests.gpu.flash.schedules import tall_tiles
from tests.recurrent.schedules import by_sizes, preferring
from warpmark.runtime.device import forget_gpus

LARGE_GPU_GIB = 70


@pytest.fixture(scope="module", params=["native", "portable"])
def instruction_path(request: pytest.FixtureRequest) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WARPMARK_PORTABLE", raising=False)
        if request.param == "portable":
            patch.setenv("WARPMARK_PORTABLE", "1")
        forget_gpus()
        with preferring(by_sizes), tall_tiles():
            yield
    forget_gpus()


@pytest.fixture(autouse=True)
def poisoned_memory() -> Iterator[None]:
    """Results and scratch start as NaN. A recycled block could otherwise still hold the right answer."""
    with cp.cuda.using_allocator(poisoned(cp.get_default_memory_pool().malloc)):
        yield
    # A faulting kernel is charged to the test that launched it.
    cp.cuda.runtime.deviceSynchronize()


@pytest.fixture
def unpooled_memory(poisoned_memory: None) -> Iterator[None]:
    """An allocation for each array, so that compute-sanitizer knows where it ends."""

    def allocate(size: int) -> cp.cuda.MemoryPointer:
        return cp.cuda.MemoryPointer(cp.cuda.Memory(size), 0)

    with cp.cuda.using_allocator(poisoned(allocate)):
        yield


@pytest.fixture
def stream(poisoned_memory: None) -> Iterator[cp.cuda.Stream]:
    with cp.cuda.Stream(non_blocking=True) as stream:
        yield stream


# A fixture, because importing PyTorch takes seconds, and every parallel worker imports every test file.
@pytest.fixture(scope="module")
def torch() -> ModuleType:
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture
def second_gpu() -> cp.cuda.Device:
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return cp.cuda.Device(1)


@pytest.fixture
def large_gpu() -> None:
    if cp.cuda.runtime.memGetInfo()[1] < LARGE_GPU_GIB << 30:
        pytest.skip(f"needs a GPU with {LARGE_GPU_GIB} GiB")


@pytest.fixture
def meter(poisoned_memory: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[MemoryMeter]:
    """Most of the device's memory, for one test at a time among parallel workers."""
    with (tmp_path_factory.getbasetemp().parent / "warpmark-device-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with metered_memory() as meter:
            yield meter
