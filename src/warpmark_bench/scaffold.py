"""The files that set tracking up in another repository."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from warpmark_bench.project import CONFIG_NAME, git, load_config, read_pyproject


def contents(root: Path) -> dict[str, str]:
    """By path. They follow an asv configuration that is already there."""
    config = vars(load_config(root)) if (root / CONFIG_NAME).exists() else _new_config(root)
    benchmarks = config["benchmark_dir"]
    return {
        CONFIG_NAME: json.dumps(config, indent=2) + "\n",
        f"{benchmarks}/__init__.py": "",
        f"{benchmarks}/calibration.py": _template("calibration.py"),
        f"{benchmarks}/example.py": _template("example.py"),
        ".github/workflows/warpmark.yml": _template("workflow.yml").replace("@RESULTS@", config["results_dir"]),
        ".asv/.gitignore": "*\n!.gitignore\n",
    }


def _new_config(root: Path) -> dict[str, Any]:
    if "build-system" in read_pyproject(root) or (root / "setup.py").exists():
        build = ["python -m pip wheel --no-deps --wheel-dir {build_cache_dir} {build_dir}"]
        install = "python -m pip install --no-deps --no-index --target {env_dir}/site {wheel_file}"
    else:
        build, install = [], f"cp -R {{build_dir}}{'/src' if (root / 'src').is_dir() else ''} {{env_dir}}/site"
    branches = git("branch", "--format=%(refname:short)", "--list", "main", "master", cwd=root).split()
    return {
        "version": 1,
        "project": root.name,
        "repo": ".",
        "branches": branches[:1] or [git("branch", "--show-current", cwd=root) or "HEAD"],
        "plugins": [".warpmark_bench.asv_environment"],
        "environment_type": "shared",
        "build_command": build,
        "install_command": [install],
        "uninstall_command": ["rm -rf {env_dir}/site"],
        "launch_method": "forkserver",
        "default_benchmark_timeout": 600,
        "benchmark_dir": _free_folder(root, "benchmarks"),
        "results_dir": _free_folder(root, "results"),
        "env_dir": ".asv/env",
        "html_dir": ".asv/html",
    }


def _free_folder(root: Path, name: str) -> str:
    """asv would run every script that is already in `benchmarks/`, and read every file in `results/`."""
    return f"asv_{name}" if (root / name).exists() else name


def _template(name: str) -> str:
    return (files("warpmark_bench") / "templates" / f"{name}.in").read_text()
