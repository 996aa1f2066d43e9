"""Measures a sweep's problems, one after another, and keeps the report up to date."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module

from warpmark_bench import report
from warpmark_bench.calibration import Calibration, calibrate
from warpmark_bench.measure import measure
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.profiles import SLOW_TO_COMPILE, Profile
from warpmark_bench.report import Json
from warpmark_bench.sweep.ranking import means, ranking
from warpmark_bench.sweep.worker import CrashError, Worker
from warpmark_bench.timing import measuring_stream, synchronize
from warpmark_bench.warm_up import warm_up
from warpmark_bench.workload import Workload

# Past these, a problem is taken to hang.
PROBLEM_SECONDS, COMPILING_PEER_SECONDS, WARM_UP_SECONDS_EACH = 120, 1200, 5


def new_entries(seed: int | None, problems: Sequence[Workload]) -> Json:
    drawn = {case.name: case.description for case in problems}
    return {"sweep": {"seed": seed, "problems": drawn, "ranking": [], "means": []}, "crashes": []}


def measure_problems(
    result: Json, problems: Sequence[Workload], settings: Profile, save: Callable[[], None], note: Callable[[str], None]
) -> None:
    limit = COMPILING_PEER_SECONDS if set(settings.rival_kinds) & set(SLOW_TO_COMPILE) else PROBLEM_SECONDS
    start, sweep = time.monotonic(), result["sweep"]

    def progress(message: str) -> None:
        note(f"{time.monotonic() - start:4.0f} s  {message}")

    with closing(Worker(_check_health)) as worker:
        progress(f"compiling for {len(problems)} problems")
        try:
            worker.run(
                limit + WARM_UP_SECONDS_EACH * len(problems),
                warm_up,
                problems,
                settings.rival_kinds,
                settings.through_torch,
            )
        except CrashError as crash:
            progress(f"compiling stopped, so each problem compiles for itself: {crash}")
        calibration = worker.run(limit, calibrate)
        result["calibration"] = report.calibration_entry(calibration)
        for case in problems:
            progress(case.name)
            try:
                result["cases"].append(worker.run(limit, _measure, case, settings, calibration))
            except CrashError as crash:
                result["crashes"].append({"case": case.name, "failure": str(crash)})
                progress(f"{case.name} crashed: {str(crash).splitlines()[-1]}")
            sweep["ranking"] = ranking(result["cases"])
            sweep["means"] = means(sweep["ranking"])
            save()


def _measure(case: Workload, settings: Profile, calibration: Calibration) -> Json:
    return report.case_entry(measure(case, settings.rival_kinds, settings), calibration, None)


def _check_health() -> None:
    """Also frees what the crashed problem held. A failed capture can leave PyTorch unable to."""
    gc.collect()
    with measuring_stream():
        synchronize()
        release_cached_memory()
    if "torch" in sys.modules:
        import_module("torch").cuda.empty_cache()
