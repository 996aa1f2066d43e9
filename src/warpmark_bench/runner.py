"""Builds a commit and runs the asv suite on it, in a folder of its own. Nothing here touches `results/`."""

import contextlib
import copy
import json
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from asv.benchmarks import Benchmarks
from asv.console import log
from asv.environment import get_environments
from asv.plugin_manager import plugin_manager
from asv.repo import get_repo
from asv.results import Results
from asv.runner import run_benchmarks
from asv.util import ProcessError, UserError

from warpmark_bench import gpu
from warpmark_bench.project import CONFIG_NAME, ProjectError, load_config
from warpmark_bench.recorded import CARD_KEY, SELECTION_KEY, keys
from warpmark_bench.selection import CALIBRATION, CASES_VARIABLE

NO_GPU = "no GPU"


class BuildError(ProjectError):
    """The commit cannot be built or installed."""


def machine_name(gpu_name: str) -> str:
    """asv's machine is the GPU model, so that every host with that model adds to one graph."""
    return "-".join(re.findall(r"[a-z0-9]+", gpu_name.lower()))


def use_wheels(folder: Path) -> None:
    """Makes the builds take their back end from the folder, and ask no index."""
    if not any(folder.glob("*.whl")):
        raise ProjectError(f"{folder} holds no wheels")
    os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=folder.resolve().as_uri())


@contextlib.contextmanager
def open_runner(root: Path, gpu_name: str) -> Iterator["Runner"]:
    with contextlib.chdir(root):  # asv reads its paths from the current folder
        config = load_config(root)
        for plugin in config.plugins:
            plugin_manager.import_plugin(plugin)
        log.enable()
        os.makedirs(config.env_dir, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=config.env_dir) as folder:  # so that processes may share a checkout
            yield Runner(config, Path(folder).resolve(), gpu_name)


class Runner:
    def __init__(self, config: Any, folder: Path, gpu_name: str) -> None:
        self.results_dir = folder / "results"
        self._config, self._folder = config, folder
        self._machine = {"machine": machine_name(gpu_name), "gpu": gpu_name}
        self._environments: dict[str, Any] = {}
        self._declared: list[dict[str, Any]] = []

    def run(self, commit: str, patterns: Sequence[str], calibrate: bool = True, slot: str = "commit") -> Path:
        """Writes the commit's file, and asv's two index files, to `results_dir`. A slot keeps its last build."""
        try:
            return self._run(commit, patterns, calibrate, slot)
        except (UserError, ProcessError) as error:
            raise ProjectError(f"asv stopped at commit {commit[:8]}: {error}") from error
        finally:
            log.flush()

    def _run(self, commit: str, patterns: Sequence[str], calibrate: bool, slot: str) -> Path:
        repo, environment = get_repo(self._config), self._environment(slot)
        self._install(environment, repo, commit)
        if not self._declared:
            self._declared = list(Benchmarks.discover(self._config, repo, [environment], [commit]).values())
            self._install(environment, repo, commit)  # discovery may have had to try another commit
        benchmarks = self._select(patterns, calibrate)
        os.environ[CASES_VARIABLE] = "\n".join(self._cases(benchmarks)) if patterns else ""
        log.set_nitems(len(benchmarks) * max(benchmark.get("rounds", 1) for benchmark in benchmarks.values()))

        params = {**self._machine, "python": environment.python, **environment.requirements}
        identity = commit, repo.get_date(commit), environment.python, environment.name, environment.env_vars
        results = Results(params, environment.requirements, *identity)
        method = self._config.launch_method
        run_benchmarks(benchmarks, environment, results, show_stderr=True, record_samples=True, launch_method=method)
        return self._save(results, benchmarks, patterns)

    def _environment(self, slot: str) -> Any:
        if slot not in self._environments:
            config = copy.copy(self._config)
            config.env_dir = str(self._folder / slot)
            environments = list(get_environments(config, None))
            if len(environments) != 1:
                raise ProjectError(f"{CONFIG_NAME} must describe one usable environment, not {len(environments)}")
            environments[0].create()
            self._environments[slot] = environments[0]
        return self._environments[slot]

    def _install(self, environment: Any, repo: Any, commit: str) -> None:
        try:
            with log.set_level(logging.WARNING):
                environment.install_project(self._config, repo, commit)
        except ProcessError as error:
            raise BuildError(f"commit {commit[:8]} does not build; the reason is above") from error

    def _select(self, patterns: Sequence[str], calibrate: bool) -> Any:
        config = copy.copy(self._config)
        config.results_dir = str(self.results_dir)
        for pattern in patterns or [""]:
            if not Benchmarks(config, self._declared, pattern):
                raise ProjectError(f"no series in {config.benchmark_dir}/ matches {pattern!r}")
        benchmarks = Benchmarks(config, self._declared, [*patterns, f"^{CALIBRATION}"] if patterns else None)
        if not calibrate:
            for name in [name for name in benchmarks if name.startswith(CALIBRATION)]:
                del benchmarks[name]
        return benchmarks

    def _cases(self, benchmarks: Any) -> set[str]:
        """A selected series with no case among its parameters may draw on any case of its `setup_cache`."""
        whole = {entry.get("setup_cache_key") for entry in benchmarks.values() if entry["param_names"][:1] != ["case"]}
        return {
            key[0]
            for entry in self._declared
            if entry["param_names"][:1] == ["case"]
            for index, key in enumerate(keys(tuple(map(tuple, entry["params"]))))
            if entry.get("setup_cache_key") in whole or index in benchmarks.benchmark_selection[entry["name"]]
        }

    def _save(self, results: Any, benchmarks: Any, patterns: Sequence[str]) -> Path:
        folder = self.results_dir / self._machine["machine"]
        for earlier in folder.glob("*.json"):
            earlier.unlink()
        results.save(str(self.results_dir))
        (path,) = folder.glob("*.json")
        data = json.loads(path.read_bytes())
        for name, row in data["results"].items():
            if row[0] is None and row[1]:  # asv fails the points that were not selected too
                chosen, count = benchmarks.benchmark_selection[name], math.prod(map(len, row[1]))
                row[0] = [None if index in chosen else math.nan for index in range(count)]
        path.write_text(json.dumps(data | {SELECTION_KEY: list(patterns), CARD_KEY: gpu.card()}))
        (folder / "machine.json").write_text(json.dumps(self._machine | {"version": 1}, indent=4, sort_keys=True))
        benchmarks.save()
        return path
