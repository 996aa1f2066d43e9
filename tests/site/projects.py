"""Small repositories with made-up results, which asv itself writes."""

import itertools
import json
import math
import subprocess

from asv.results import Results
from asv.runner import BenchmarkResult
from typer.testing import CliRunner

from warpmark_bench.cli import app

GPU, MACHINE = "Card One", "card-one"


def warpmark(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


class Project:
    """`values` is by benchmark, then by (case, pass or result). None has failed, and what is absent was skipped."""

    def __init__(self, root, subjects, gpu=GPU, **config):
        self.root, self.gpu, self.benchmarks = root, gpu, {}
        self.results = root / "results"
        self.git("init", "--quiet", "--initial-branch=main")
        script = "".join(
            f"commit refs/heads/main\ncommitter A <a@b> {1_700_000_000 + index} +0000\ndata <<END\n{subject}\nEND\n"
            for index, subject in enumerate(subjects)
        )
        self.git("fast-import", "--quiet", input=script)
        self.commits = self.git("rev-list", "--reverse", "main").split()
        self.write("asv.conf.json", {"version": 1, "project": "theirs", "repo": ".", "branches": ["main"]} | config)
        self.write(f"results/{MACHINE}/machine.json", {"version": 1, "machine": MACHINE, "gpu": gpu})

    def git(self, *arguments, **options):
        return subprocess.check_output(["git", *arguments], cwd=self.root, text=True, **options)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def record(self, commit, values, version="1", **attributes):
        date = 1_700_000_000_000
        results = Results({"machine": MACHINE, "gpu": self.gpu}, {}, commit, date, "3.12", "shared", {})
        for name, points in values.items():
            axes = [list(dict.fromkeys(axis)) for axis in zip(*points, strict=True)]
            self.benchmarks[name] = {
                "name": name,
                "version": version,
                "unit": "seconds",
                "code": "pass",
                "params": [list(map(repr, axis)) for axis in axes],
                "param_names": ["case", "result" if "error" in name else "pass"][: len(axes)],
            } | attributes
            found = [points.get(key, math.nan) for key in itertools.product(*axes)]
            nothing = [None] * len(found)
            results.add_result(self.benchmarks[name], BenchmarkResult(found, nothing, nothing, 0, "", None))
        results.save(str(self.results))
        self.write("results/benchmarks.json", self.benchmarks | {"version": 2})

    def write_report(self, commit, family, case, ours, rivals, is_dirty=False):
        """Device times of the forward pass, in microseconds."""
        forward = {"device_us": ours, "rivals": {name: {"device_us": time} for name, time in rivals.items()}}
        report = {
            "format_version": 1,
            "timestamp": "2024-01-02T03:04:05+00:00",
            "git_hash": commit,
            "git_dirty": is_dirty,
            "gpu": {"name": self.gpu, "driver": "580"},
            "calibration": {"copy_gb_per_second": 3000, "product_tflops": 700},
            "cases": [{"family": family, "case": case, "passes": {"forward": forward}}],
        }
        return self.write("peers/report.json", report)

    def write_table(self, lines, gpu=None):
        head = f"gpu = {json.dumps(gpu or self.gpu)}\nmethod = 'Timed alone.'"
        return self.write("peers/alone.toml", f"{head}\n[times]\n{lines}\n")
