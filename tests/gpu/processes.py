"""Calls in other processes."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).parents[2]


def in_new_process(function: Callable[..., Any], *arguments: str) -> Any:
    """Call a test file's function, which returns plain data."""
    module, name = function.__module__, function.__name__
    program = f"import json; from {module} import {name}; print(json.dumps({name}(*{arguments!r})))"
    child = subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def in_fork(function: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()
