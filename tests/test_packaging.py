"""The package works when installed by itself, outside the checkout. This needs the package index."""

import filecmp
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Compiles one kernel, and lists the CUDA libraries and headers that it and CuPy would take.
TOOLS_IN_USE = """
import json, cuda.pathfinder as finder, warpmark.catalog as catalog
from warpmark.runtime.compiler import compile_count, compile_kernel
from warpmark.runtime.device import Gpu
gpu = Gpu("sm_90a", 132)
compile_kernel(next(kernel for _, kernel in catalog.sample_kernels(gpu) if kernel.name == "append"), gpu)
assert compile_count() == 1
libraries = [finder.load_nvidia_dynamic_lib(name).abs_path for name in ("nvrtc", "cublas", "curand")]
print(json.dumps([catalog.__file__, *libraries, finder.find_nvidia_header_directory("cudart")]))
"""


def run(folder, *command, **variables):
    """With no path that leads to the checkout or to a CUDA toolkit."""
    hidden = "PYTHONPATH", "CUDA_HOME", "CUDA_PATH"
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    environment["PATH"] = os.pathsep.join(part for part in os.get_exec_path() if "cuda" not in part)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, *arguments):
    pip = sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"
    run(folder, *pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *arguments)


def assert_bench_runs(folder):
    report = json.loads(run(folder, folder / "venv/bin/warpmark", "bench", "--json"))
    assert report["cases"] or report["kernels"]


def files_in(folder):
    found = (
        path.relative_to(folder) for package in ("warpmark", "warpmark_bench") for path in (folder / package).rglob("*")
    )
    return {path for path in found if (folder / path).is_file() and path.suffix != ".pyc"}


@pytest.mark.packaging
def test_wheel_sdist_and_git_url_each_run_the_bench(tmp_path):
    run(tmp_path, sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # the wheel is built from the sdist
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "venv")
    install(tmp_path, *tmp_path.glob("dist/*.whl"))
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    sources = files_in(ROOT / "src")
    assert files_in(site) == sources
    assert all(filecmp.cmp(site / path, ROOT / "src" / path, shallow=False) for path in sources)
    tools = run(tmp_path, tmp_path / "venv/bin/python", "-c", TOOLS_IN_USE, WARPMARK_CACHE_DIR=str(tmp_path / "cache"))
    assert [path for path in json.loads(tools) if not Path(path).is_relative_to(site)] == []
    assert_bench_runs(tmp_path)

    urls = [f"git+{ROOT.as_uri()}"] if (ROOT / ".git").exists() else []
    for source in *tmp_path.glob("dist/*.tar.gz"), *urls:
        install(tmp_path, "--force-reinstall", "--no-deps", source)
        assert_bench_runs(tmp_path)
