"""The five minutes of docs/tracking.md, followed word for word in a new repository."""

import re
import shlex
from pathlib import Path

import pytest

from tests.bench.repository import WARPMARK, Repository

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

PAGE = (Path(__file__).parents[2] / "docs/tracking.md").read_text()


def follow(repository, text):
    """Saves each Python block under the name in its first line, and runs each shell block. Returns all they printed."""
    pytest.importorskip("asv")
    repository.git("config", "user.name", "Test")
    repository.git("config", "user.email", "test@example.org")
    printed = ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            repository.write(block.split()[1], block)
        else:
            script = f'warpmark() {{ {shlex.join(WARPMARK)} "$@"; }}\n{block}'
            printed += repository.run("sh", "-ec", script, status=int("warpmark check" in block))
    return printed


def test_a_new_repository_goes_from_init_to_a_caught_regression(tmp_path):
    repository = Repository(tmp_path)
    printed = follow(repository, PAGE[: PAGE.index("### `Kernel`")])
    assert f"Worse at {repository.git('rev-parse', 'HEAD')[:8]} Spare the division" in printed
    assert "example.Scale.track_error(large, output) rose" in printed


def test_the_pytorch_example_records_its_gradients(tmp_path):
    pytest.importorskip("torch")
    repository = Repository(tmp_path)
    repository.run(*WARPMARK, "init")
    follow(repository, PAGE[PAGE.index("### `Kernel`") : PAGE.index("## History")])
    repository.commit()
    repository.run(*WARPMARK, "history")
    (series,) = repository.series().values()
    assert 1e-3 < series["gated.Gated.track_error"]["llama", "grad_gate"] < 4e-3
    assert series["gated.Gated.track_device_time"]["llama", "forward_backward"] > 0
    assert series["example.Softplus.track_error"]["large", "output"] < 1e-6
