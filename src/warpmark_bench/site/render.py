"""Fills the templates, which escape all text."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2

from warpmark_bench.site.figures import TREND_COMMITS, Card, Series
from warpmark_bench.site.peers import Speedup

LEVEL_PERCENT = 3
LEVEL_PERCENT_ACROSS_RUNS = 5  # two cards of one model differ too
FLATTEST_TREND = 0.2  # the least height of a trend's box, over its highest value, so that noise looks flat


@dataclass(frozen=True)
class RatioAxis:
    """Logarithmic, so that a loss is as long as the same gain."""

    low: float  # as powers of two
    high: float

    @classmethod
    def covering(cls, speedups: list[Speedup]) -> "RatioAxis":
        powers = [math.log2(speedup.ratio) for speedup in speedups]
        return cls(min([-1, *powers]), max([1, *powers]))

    @property
    def ticks(self) -> list[float]:
        return [2.0**power for power in range(math.ceil(self.low), math.floor(self.high) + 1)]

    def place(self, ratio: float, length: float = 100) -> float:
        return round(length * (math.log2(ratio) - self.low) / (self.high - self.low), 1)


def overview(config: Any, cards: list[Card], asv_page: str) -> str:
    return _render("overview.html", config=config, cards=cards, asv_page=asv_page, trend_commits=TREND_COMMITS)


def chart(card: Card) -> str:
    lines = defaultdict(list)
    for family in card.families:
        for row in family.rows:
            if row.speedups:
                lines[family.name, "backward" in row.time.part, row.device is None].append(row.speedups[0])
    return _render("chart.svg", card=card, lines=lines)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warpmark_bench.site"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "change": _change,
        "date": _date,
        "duration": _duration,
        "percent": _percent,
        "span": _span,
        "times": _times,
        "trend_points": _trend_points,
        "verdict": _verdict,
    }
    environment.globals.update(
        axis_for=RatioAxis.covering, level_percent=LEVEL_PERCENT, level_percent_across_runs=LEVEL_PERCENT_ACROSS_RUNS
    )
    return environment.get_template(template).render(values)


def _verdict(speedup: Speedup) -> str:
    gain = round(100 * speedup.ratio) - 100  # as it is printed
    level = LEVEL_PERCENT if speedup.is_from_one_run else LEVEL_PERCENT_ACROSS_RUNS
    return "level" if abs(gain) <= level else "faster" if gain > 0 else "slower"


def _percent(share: float) -> str:
    return f"{100 * share:.0f}" if share >= 0.01 else f"{100 * share:.1g}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _span(texts: Iterable[str]) -> str:
    """From sorted figures."""
    ends = list(texts)
    return "–".join(dict.fromkeys((ends[0], ends[-1])))


def _duration(seconds: float) -> str:
    microseconds = seconds * 1e6
    return f"{microseconds:,.{1 if microseconds < 100 else 0}f} µs"


def _date(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d}"


def _change(series: Series) -> int | None:
    """In percent, over the trend."""
    first = next(filter(None, series.trend[:-1]), None)
    return round(100 * (series.value / first - 1)) if first and series.value else None


def _trend_points(series: Series, width: int, height: int) -> list[tuple[float, float | None]]:
    """The newest is at the right edge. A failure has no height."""
    values = [value for value in series.trend if value is not None] or [0]
    middle = (min(values) + max(values)) / 2
    span = max(max(values) - min(values), FLATTEST_TREND * max(values)) or 1
    step = width / max(len(series.trend) - 1, 1)
    return [
        (round(width - age * step, 1), None if value is None else round(height * (0.5 - (value - middle) / span), 1))
        for age, value in enumerate(reversed(series.trend))
    ]
