"""Compiles what the cases need side by side, before anything is timed.

On a new machine most of a short run goes to compiling and loading: warpmark's kernels, the many small ones that CuPy
makes for the references and the baselines, and PyTorch's libraries. Each would otherwise wait for the one before.
"""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module

from warpmark_bench.errors import compare
from warpmark_bench.memory import release_cached_memory
from warpmark_bench.timing import measuring_stream, synchronize
from warpmark_bench.workload import Workload

MOST_CASES_AT_ONCE = 16


def warm_up(cases: Collection[Workload], kinds: Collection[str], through_torch: bool = False) -> None:
    """For cases that fit in memory together. A fault shows again when its case is measured."""
    cases = [case for case in cases if case.is_implemented()]
    torch_kinds = [kind for kind in kinds if kind in ("torch", "fallback", "fla", "flashinfer")]
    with ThreadPoolExecutor(MOST_CASES_AT_ONCE + 1) as pool:
        # One task, because CuPy compiles one kernel at a time, and each thread would compile its own copy.
        pool.submit(_run_cupy, cases, "baseline" in kinds)
        for case in cases:
            pool.submit(_compile_own_kernels, case)
        for case in cases if torch_kinds else ():
            with measuring_stream(), suppress(Exception):  # here, because PyTorch keeps cuDNN's plans for each thread
                _run_rivals(case, torch_kinds)
        if through_torch:
            import_module("warpmark.torch")  # takes seconds
    synchronize()
    release_cached_memory()


def _run_cupy(cases: Collection[Workload], with_baselines: bool) -> None:
    for case in cases:
        with suppress(Exception):
            reference = case.reference(case.inputs())
            compare(reference, reference)
            if with_baselines:
                _run_rivals(case, ["baseline"])


def _compile_own_kernels(case: Workload) -> None:
    inputs = case.inputs()
    if case.is_tuned:  # tuning beside other work would keep a poor choice
        case.compile_candidates(inputs)
        return
    for call in case.calls(inputs).values():
        call()
    case.untimed_results(inputs)
    case.differing_bits(inputs)


def _run_rivals(case: Workload, kinds: Collection[str]) -> None:
    no_reference: dict[str, None] = defaultdict(lambda: None)
    with case.rivals(case.inputs(), no_reference, kinds) as rivals, ExitStack() as modes:
        if "fla" in kinds:
            modes.enter_context(import_module("warpmark_bench.triton_tuning").compiling_only())
        for rival in rivals:
            with suppress(Exception):
                for call in rival.calls.values():
                    call()
