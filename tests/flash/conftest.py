import pytest

from tests.flash.mock_gpu import MockGpu
from warpmark.runtime.device import forget_gpus


@pytest.fixture
def gpu(monkeypatch):
    mock = MockGpu()
    mock.install(monkeypatch)
    yield mock
    forget_gpus()
