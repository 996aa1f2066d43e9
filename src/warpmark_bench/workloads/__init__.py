"""What is measured: for each kernel family, its cases, inputs, float64 reference, baseline and peers."""

import importlib
from collections.abc import Sequence

from warpmark_bench.workload import Workload

# Each is a module here that lists its `CASES`.
FAMILIES = ("recurrent", "attention", "paged", "matmul", "elementwise", "transfer", "pytorch")
BACKEND_COMPARISON = "backends"


def select(names: Sequence[str], compact: bool) -> list[Workload]:
    """The named cases, and the profile's cases of the named families, or of all families without any name.

    A named family with no case in the profile gives all its cases.
    """
    cases = [case for family in FAMILIES for case in importlib.import_module(f"{__name__}.{family}").CASES]
    in_profile = [case for case in cases if case.in_compact_profile or not compact]
    groups = {
        family: [case for case in in_profile if case.family == family]
        or [case for case in cases if case.family == family]
        for family in FAMILIES
    }
    groups[BACKEND_COMPARISON] = [case for case in cases if getattr(case, "calls_per_sample", 0)]
    groups |= {case.name: [case] for case in cases}
    if unknown := [name for name in names if name not in groups]:
        raise ValueError(
            f"no family or case is called {', '.join(map(repr, unknown))}; choose from {', '.join(groups)}"
        )
    return [case for case in cases if any(case in groups[name] for name in names)] if names else in_profile
