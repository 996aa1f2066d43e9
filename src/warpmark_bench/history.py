"""Runs the asv suite over a range of commits, so that an interruption loses at most the commit in hand."""

import contextlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from asv.commands.run import Run
from asv.console import log
from asv.machine import MachineCollection
from asv.plugin_manager import plugin_manager
from asv.util import ProcessError, UserError

from warpmark_bench.project import ProjectError, git, load_config
from warpmark_bench.recorded import load_run

NO_GPU = "no GPU"


class Outcome(StrEnum):
    RECORDED = "recorded"
    FAILED = "recorded, with failed series"
    KEPT = "already recorded"


@dataclass(frozen=True)
class Shard:
    """Every `count`-th commit of a range, from the `index`-th, counted from 1."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def pick(self, commits: list[str]) -> list[str]:
        return commits[self.index - 1 :: self.count]


def machine_name(gpu_name: str) -> str:
    """asv's machine is the GPU model, so that every host with that model adds to one graph."""
    return "-".join(re.findall(r"[a-z0-9]+", gpu_name.lower()))


def use_wheels(folder: Path) -> None:
    """Makes the builds take their back end from the folder, and ask no index."""
    if not any(folder.glob("*.whl")):
        raise ProjectError(f"{folder} holds no wheels")
    os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=folder.resolve().as_uri())


def record(root: Path, commit_range: str, gpu_name: str, shard: Shard, redo: bool) -> Iterator[tuple[str, Outcome]]:
    """Measures the commits, newest first."""
    with contextlib.chdir(root):  # asv reads its paths from the current folder
        commits = git("rev-list", "--first-parent", *shlex.split(commit_range), "--").split()
        if not commits:
            raise ProjectError(f"the range {commit_range!r} holds no commits")
        config = load_config(root)
        for plugin in config.plugins:
            plugin_manager.import_plugin(plugin)
        log.enable()
        results_dir = Path(config.results_dir)
        # Shards may share a checkout, but not a build folder.
        config.env_dir = os.path.join(config.env_dir, f"shard-{shard.index}")
        os.makedirs(config.env_dir, exist_ok=True)
        for commit in shard.pick(commits):
            existing = (results_dir / machine_name(gpu_name)).glob(f"{commit[:8]}-*.json")
            if not redo and commit in [load_run(path).commit for path in existing]:
                yield commit, Outcome.KEPT
            else:
                succeeded = _record_commit(config, commit, gpu_name, results_dir)
                yield commit, Outcome.RECORDED if succeeded else Outcome.FAILED


def _record_commit(config: Any, commit: str, gpu_name: str, results_dir: Path) -> bool:
    """asv writes its files in place, so it works in another folder, from which each arrives whole."""
    with tempfile.TemporaryDirectory(dir=config.env_dir) as folder:
        staged, machine_file = Path(folder, "results").resolve(), os.path.join(folder, "machines.json")
        machine = machine_name(gpu_name)
        MachineCollection.save(machine, {"machine": machine, "gpu": gpu_name}, _path=machine_file)
        config.results_dir = str(staged)
        try:
            status = Run.run(
                config, [commit], machine=machine, _machine_file=machine_file, record_samples=True, show_stderr=True
            )
        except (UserError, ProcessError) as error:
            raise ProjectError(f"asv stopped at commit {commit[:8]}: {error}") from error
        finally:
            log.flush()
        finished = list((staged / machine).glob(f"{commit[:8]}-*.json"))
        if not finished:
            raise ProjectError(f"asv measured nothing at commit {commit[:8]}; its reason is above")
        (results_dir / machine).mkdir(parents=True, exist_ok=True)
        for path in (staged / "benchmarks.json", staged / machine / "machine.json", *finished):
            path.replace(results_dir / path.relative_to(staged))
    return not status
