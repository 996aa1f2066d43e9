"""Measures a sweep's problems, one after another, and keeps the report up to date."""

import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import import_module
from queue import SimpleQueue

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
PROBLEM_SECONDS, COMPILING_PEER_SECONDS = 120, 1200
MOST_WORKERS = 12  # each holds a CUDA context, and one problem at a time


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

    with ExitStack() as cleanup:
        count = min(len(problems), MOST_WORKERS, os.cpu_count() or 1)
        workers = [cleanup.enter_context(closing(Worker(_check_health))) for _ in range(count)]
        progress(f"compiling for {len(problems)} problems in {count} processes")
        worker_of = _warm_side_by_side(workers, problems, settings, limit, progress)
        calibration = workers[0].run(limit, calibrate)
        result["calibration"] = report.calibration_entry(calibration)
        for case in problems:
            progress(case.name)
            try:
                result["cases"].append(worker_of[case.name].run(limit, _measure, case, settings, calibration))
            except CrashError as crash:
                result["crashes"].append({"case": case.name, "failure": str(crash)})
                progress(f"{case.name} crashed: {str(crash).splitlines()[-1]}")
            sweep["ranking"] = ranking(result["cases"])
            sweep["means"] = means(sweep["ranking"])
            save()


def _warm_side_by_side(
    workers: Sequence[Worker],
    problems: Sequence[Workload],
    settings: Profile,
    limit: float,
    note: Callable[[str], None],
) -> dict[str, Worker]:
    """Which worker took each problem. It must measure that one too, since peers keep their plans in memory."""
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm(case: Workload) -> tuple[str, Worker]:
        worker = idle.get()
        try:
            worker.run(limit, warm_up, [case], settings.rival_kinds, settings.through_torch)
        except CrashError as crash:
            note(f"{case.name} will compile when it is measured: {str(crash).splitlines()[-1]}")
        finally:
            idle.put(worker)
        return case.name, worker

    with ThreadPoolExecutor(len(workers)) as pool:
        return dict(pool.map(warm, problems))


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
