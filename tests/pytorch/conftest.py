"""Each test runs on the GPU, and on the emulator, so that a machine without a GPU tests this layer too."""

import shutil

import pytest

from tests.recurrent.schedules import blocked, preferring
from warpmark.runtime.device import forget_gpus

torch = pytest.importorskip("torch")


@pytest.fixture
def emulator(monkeypatch):
    from tests.pytorch.emulated_gpu import EmulatedGpu

    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    forget_gpus()
    gpu = EmulatedGpu()
    gpu.install(monkeypatch)
    yield gpu
    forget_gpus()


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield "cuda"
    torch.cuda.synchronize()


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    request.getfixturevalue(request.param)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.set_num_threads(1)  # the tests already run side by side
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def stateless_in_blocks():
    """The small `bdh` case then keeps its scores for the backward pass, as a real one does."""
    with preferring(lambda sizes, option: sizes.has_state or blocked(sizes, option)):
        yield
