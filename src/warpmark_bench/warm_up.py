"""Compiles what the cases need side by side, before anything is timed.

On a new machine most of a short run goes to compiling and loading: warpmark's kernels, the many small ones that CuPy
makes for the references and the baselines, and PyTorch's libraries. Each would otherwise wait for the one before.
"""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from warpmark_bench.errors import compare
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.timing import measuring_stream, synchronize
from warpmark_bench.workload import Workload


def warm_up(cases: Collection[Workload], kinds: Collection[str]) -> None:
    """Only the compact profile's cases, which fit in memory together. A fault shows again when its case is measured."""
    cases = [case for case in cases if case.in_compact_profile and case.is_implemented()]
    with ThreadPoolExecutor(len(cases) + 1) as pool:
        # One task, because CuPy compiles one kernel at a time, and each thread would compile its own copy.
        pool.submit(_run_cupy, cases, "baseline" in kinds)
        for case in cases:
            if not case.is_tuned:  # tuning beside other work would keep a poor choice
                pool.submit(_run_own_calls, case)
        for case in cases if "torch" in kinds else ():
            with measuring_stream(), suppress(Exception):  # here, because PyTorch keeps cuDNN's plans for each thread
                _run_rivals(case, "torch")
    synchronize()
    release_cached_memory()


def _run_cupy(cases: Collection[Workload], with_baselines: bool) -> None:
    for case in cases:
        reference = case.reference(case.inputs())
        compare(reference, reference)
        if with_baselines:
            _run_rivals(case, "baseline")


def _run_own_calls(case: Workload) -> None:
    for call in case.calls(case.inputs()).values():
        call()


def _run_rivals(case: Workload, kind: str) -> None:
    no_reference: dict[str, None] = defaultdict(lambda: None)
    with case.rivals(case.inputs(), no_reference, [kind]) as rivals:
        for rival in rivals:
            for call in rival.calls.values():
                call()
