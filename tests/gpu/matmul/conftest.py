import pytest


@pytest.fixture(autouse=True)
def no_tuning(monkeypatch: pytest.MonkeyPatch) -> None:
    """Tuning compiles every candidate. test_tuning.py shows that it changes no bit."""
    monkeypatch.setenv("WARPMARK_AUTOTUNE", "0")
