"""What is measured: for each kernel family, its cases, inputs, float64 reference, baseline and peers."""

import importlib
from collections.abc import Sequence

from warpmark_bench.workload import Workload

FAMILIES = ("recurrent", "attention", "paged")  # each is a module here that lists its `CASES`


def select(names: Sequence[str], compact: bool) -> list[Workload]:
    """The named cases, and the profile's cases of the named families, or of all families without any name."""
    cases = [case for family in FAMILIES for case in importlib.import_module(f"{__name__}.{family}").CASES]
    known = [*FAMILIES, *(case.name for case in cases)]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no family or case is called {', '.join(map(repr, unknown))}; choose from {', '.join(known)}")
    return [
        case
        for case in cases
        if case.name in names or (case.family in (names or FAMILIES) and (case.in_compact_profile or not compact))
    ]
