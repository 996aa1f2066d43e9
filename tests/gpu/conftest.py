from collections.abc import Iterator

import cupy as cp
import pytest
from warpmark.runtime.device import forget_gpus

from tests.gpu.allocators import poisoned


@pytest.fixture(scope="module", params=["native", "portable"])
def instruction_path(request: pytest.FixtureRequest) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WARPMARK_PORTABLE", raising=False)
        if request.param == "portable":
            patch.setenv("WARPMARK_PORTABLE", "1")
        forget_gpus()
        yield
    forget_gpus()


@pytest.fixture(autouse=True)
def poisoned_memory() -> Iterator[None]:
    """Results and scratch start as NaN. A recycled block could otherwise still hold the right answer."""
    with cp.cuda.using_allocator(poisoned(cp.get_default_memory_pool().malloc)):
        yield
    # A faulting kernel is charged to the test that launched it.
    cp.cuda.runtime.deviceSynchronize()
