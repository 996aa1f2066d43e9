"""Measuring some series only. asv does not tell a `setup_cache` what was selected, so a variable names the cases."""

import os
import re
from collections.abc import Iterable

from warpmark_bench.project import ProjectError

CASES_VARIABLE = "WARPMARK_CASES"  # one name a line
CALIBRATION = "calibration.Card."


def is_selected(case: str) -> bool:
    cases = os.environ.get(CASES_VARIABLE)
    return not cases or case in cases.split("\n")


def pattern_for(benchmark: str, key: tuple[str, ...]) -> str:
    """For `--bench`. asv writes quotes round the parameters that are strings."""
    parameters = ", ".join(rf"\W?{re.escape(value)}\W?" for value in key)
    return f"^{benchmark}" + (rf"\({parameters}\)" if key else "$")


def check_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ProjectError(f"--bench {pattern!r} is no regular expression: {error}") from error
