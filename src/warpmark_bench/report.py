"""The report of `warpmark bench`, as plain JSON values. docs/benchmarks.md describes the format."""

import json
import math
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

from warpmark_bench import gpu
from warpmark_bench.calibration import Calibration
from warpmark_bench.measure import CaseResult, PassResult, Timing
from warpmark_bench.project import ProjectError, git

FORMAT_VERSION = 1
FILE_NAME = "report.json"

Json = dict[str, Any]


def new_report(profile: str, identity: gpu.Identity | None) -> Json:
    try:
        git_hash, is_dirty = git("rev-parse", "HEAD"), bool(git("status", "--porcelain", "--untracked-files=no"))
    except ProjectError:  # not run in a checkout
        git_hash, is_dirty = None, None
    return {
        "format_version": FORMAT_VERSION,
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "git_hash": git_hash,
        "git_dirty": is_dirty,
        "profile": profile,
        "gpu": identity and asdict(identity),
        "calibration": None,
        "cases": [],
    }


def calibration_entry(calibration: Calibration) -> Json:
    return {
        "copy_gb_per_second": calibration.bytes_per_second / 1e9,
        "product_tflops": calibration.flops_per_second / 1e12,
        "clocks": asdict(calibration.clocks),
    }


def case_entry(result: CaseResult, calibration: Calibration, seed_figures: Json | None) -> Json:
    workload = result.workload
    return {
        "family": workload.family,
        "case": workload.name,
        "dtype": workload.dtype,
        "shape": workload.shape,
        "passes": {
            name: _pass_entry(measured, calibration.roofline_seconds(workload.cost(name)))
            for name, measured in result.passes.items()
        },
        "errors": result.errors,
        "differing_bits": result.differing_bits,
        "seed": seed_figures,
    }


def failures(report: Json) -> list[str]:
    """What warpmark got wrong. A peer's failure is not among them."""
    wrong_parts = [
        f"{case['case']} {name}: {part['failure']}"
        for case in report["cases"]
        for name, part in (
            *case["passes"].items(),
            *((f"{name} through PyTorch", entry.get("through_torch")) for name, entry in case["passes"].items()),
            ("seed workload", case["seed"]),
        )
        if part and part["failure"]
    ]
    wrong_parts += [f"{crash['case']} crashed: {crash['failure']}" for crash in report.get("crashes", ())]
    return wrong_parts + [
        f"{case['case']}: pruning changes {case['differing_bits']:,} bits"
        for case in report["cases"]
        if case["differing_bits"]
    ]


def to_json(value: object) -> str:
    """Strict JSON, in which what is not finite becomes null."""
    return json.dumps(_finite(value), indent=2, allow_nan=False)


def save(report: Json, folder: Path) -> None:
    partial = folder / f"{FILE_NAME}.partial"
    partial.write_text(to_json(report) + "\n")
    partial.replace(folder / FILE_NAME)


def _pass_entry(result: PassResult, roofline_seconds: float) -> Json:
    ours = _timing_entry(result.timing)
    rivals = {}
    for name, rival in result.rivals.items():
        theirs = _timing_entry(rival.timing)
        rivals[name] = theirs | {
            "is_baseline": rival.is_baseline,
            "error": rival.error,
            "device_speedup": _ratio(theirs["device_us"], ours["device_us"]),
            "call_speedup": _ratio(theirs["call_us"], ours["call_us"]),
        }
    return ours | {
        "roofline_share": _ratio(roofline_seconds * 1e6, ours["device_us"]),
        "scratch_bytes": result.scratch_bytes,
        "clocks": result.clocks and asdict(result.clocks),
        "rivals": rivals,
        "through_torch": result.through_torch and _timing_entry(result.through_torch),
    }


def _timing_entry(timing: Timing) -> Json:
    return {
        "device_us": round(median(timing.device) * 1e6, 3) if timing.device else None,
        "call_us": round(median(timing.call) * 1e6, 3) if timing.call else None,
        "failure": timing.failure,
    }


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
