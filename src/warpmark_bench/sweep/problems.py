"""Which problems a sweep has. A problem's name, FAMILY_SEED_INDEX, is all that it depends on."""

import re
from collections.abc import Sequence

from warpmark_bench.sweep.dice import Dice
from warpmark_bench.sweep.families import FAMILIES
from warpmark_bench.workload import Workload

USUAL_COUNT, MOST = 30, 1000
_MOST_TRIES = 100_000
_NAME = re.compile(rf"({'|'.join(FAMILIES)})_([0-9]+)_([0-9]+)")


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def draw(family: str, seed: int, index: int) -> Workload:
    dice, name = Dice(family, seed, index), f"{family}_{seed}_{index}"
    while dice.tries < _MOST_TRIES:
        if case := FAMILIES[family](dice, name):
            return case
        dice.tries += 1
    raise RuntimeError(f"no draw for {name} is small enough")


def select(names: Sequence[str], seed: int | None, count: int = USUAL_COUNT) -> list[Workload]:
    """The named problems, and `count` of each named family, or of all without any name.

    The families take turns, so that a sweep that is cut short has some of each.
    """
    chosen = []
    for name in names or FAMILIES:
        if match := _NAME.fullmatch(name):
            chosen.append((match[1], int(match[2]), int(match[3])))
        elif name not in FAMILIES:
            raise ValueError(f"a sweep takes {', '.join(FAMILIES)} and names such as matmul_7_12, not {name!r}")
        elif seed is None:
            raise ValueError(f"{name} needs --sweep SEED beside a drawn problem's name")
        else:
            chosen += [(name, seed, index) for index in range(count)]
    return [draw(*problem) for problem in sorted(dict.fromkeys(chosen), key=lambda problem: problem[2])]
