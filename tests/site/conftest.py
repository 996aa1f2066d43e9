import pytest

from tests.site.projects import Project


@pytest.fixture
def new_project(tmp_path, monkeypatch):
    """In the current folder."""
    monkeypatch.chdir(tmp_path)
    return lambda commit_count=3, **config: Project(tmp_path, [f"Change {i}" for i in range(commit_count)], **config)
