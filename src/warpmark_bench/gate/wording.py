"""The gate's outcome in words, for the terminal and as Markdown. Names and subjects stay text in both."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from warpmark_bench.gate.checking import CANNOT_JUDGE, CLEAN, REGRESSION, Outcome
from warpmark_bench.gate.findings import Change, Event, Finding, Kind, Verdict
from warpmark_bench.gate.rules import Comparison
from warpmark_bench.gate.settings import REMOVED
from warpmark_bench.project import git
from warpmark_bench.selection import CASES_VARIABLE, pattern_for

MOST_LISTED = 25  # under one heading

_TITLES = {CLEAN: "No regression", REGRESSION: "Regression", CANNOT_JUDGE: "Cannot judge"}
_HEADINGS = {Verdict.REGRESSION: "Worse", Verdict.DOUBT: "Worse, but within the noise", Verdict.ACCEPTED: "Accepted"}


def as_text(root: Path, outcome: Outcome) -> str:
    return "\n".join([*_Wording(root, _printable).lines(outcome), "", _TITLES[outcome.status]]).strip()


def as_markdown(root: Path, outcome: Outcome) -> str:
    lines = _Wording(root, _code_span, is_markdown=True).lines(outcome)
    return "\n".join([f"## warpmark check: {_TITLES[outcome.status].lower()}", *lines, ""])


class _Wording:
    def __init__(self, root: Path, literal: Callable[[str], str], is_markdown: bool = False) -> None:
        self._root, self._literal, self._is_markdown = root, literal, is_markdown

    def lines(self, outcome: Outcome) -> Iterator[str]:
        for comparison in outcome.comparisons:
            yield from self._comparison(comparison)
        for label, messages in (("Cannot judge", outcome.obstacles), ("Note", outcome.notes)):
            for message in messages:
                yield from ("", f"{label}: {self._literal(message)}")

    def _comparison(self, comparison: Comparison) -> Iterator[str]:
        base, head = comparison.base, comparison.head
        title = f"{self._literal(head.gpu)}: {head.commit[:8]} against {base.commit[:8]}"
        card = f"{comparison.hardware.card - 1:+.1%}"
        allowance = "" if float(card[:-1]) == 0 else f", allowing {card} for the card"
        yield from ("", f"{title}, {len(comparison.compared):,} series compared{allowance}.")
        findings = sorted(comparison.findings, key=_gravity)
        groups: dict[tuple[Verdict, str, str], list[Finding]] = {}
        for finding in findings:
            groups.setdefault((finding.verdict, finding.good, finding.bad), []).append(finding)
        for (verdict, good, bad), group in groups.items():
            yield from ("", f"{'### ' * self._is_markdown}{_HEADINGS[verdict]} {self._place(good, bad)}")
            yield from self._findings(group, self._range(good, bad))
        acceptable = [
            item for item in findings if item.verdict is Verdict.REGRESSION and item.event is not Event.FAILED
        ]
        if acceptable:
            yield from ("", "If it is intended, add an entry such as this to pyproject.toml, with the reason:", "")
            yield from (f"    {line}" for line in _entry(acceptable[0]))

    def _findings(self, group: Sequence[Finding], commits: str) -> Iterator[str]:
        for finding in group[:MOST_LISTED]:
            yield f"- {self._literal(str(finding.series))} {_describe(finding)}"
            if finding.verdict is Verdict.ACCEPTED:
                yield f"  - {self._literal(finding.reason)}"
            else:
                yield f"  {'-' if self._is_markdown else ' '} {self._literal(_command(finding, commits))}"
        if len(group) > MOST_LISTED:
            yield f"- and {len(group) - MOST_LISTED} more"

    def _place(self, good: str, bad: str) -> str:
        count = int(git("rev-list", "--first-parent", "--count", f"{good}..{bad}", cwd=self._root))
        subject = git("rev-list", "-1", "--no-commit-header", "--format=%s", bad, cwd=self._root)
        commit = f"{bad[:8]} {self._literal(subject)}"
        return f"at {commit}" if count <= 1 else f"in the {count} commits after {good[:8]}, up to {commit}"

    def _range(self, good: str, bad: str) -> str:
        """A bisection needs the good commit too."""
        return f"{good[:8]}^..{bad[:8]}" if git("rev-parse", f"{good}^@", cwd=self._root) else bad[:8]


def _gravity(finding: Finding) -> tuple[int, bool, float]:
    rise = finding.change.rise if finding.change else math.inf
    return finding.verdict.value, finding.series.kind is Kind.HOST_TIME, -rise


def _describe(finding: Finding) -> str:
    change, unit = finding.change, "seconds" if finding.series.is_time else finding.series.unit
    if change is None:
        return finding.event.name.lower()
    size = "" if math.isinf(change.rise) else f" by {change.rise:.1%}"
    level = "its best sustained level of " if finding.event is Event.DRIFTED else ""
    values = f"from {level}{_amount(change.before, unit)} to {_amount(change.after, unit)}"
    return f"{finding.event.name.lower()}{size}, {values}{_noise(change)}"


def _noise(change: Change) -> str:
    if math.isinf(change.noise):
        return " (one sample each)"
    return f" (noise {change.noise:.1%})" if change.noise else ""


def _amount(value: float, unit: str) -> str:
    if unit == "seconds":
        return f"{value * 1e6:,.1f} µs"
    return f"{value:,.0f} {unit}" if unit in ("bytes", "bits") else f"{value:.2e}"


def _command(finding: Finding, commits: str) -> str:
    series = finding.series
    pattern = pattern_for(series.benchmark, series.key)
    if finding.change is None:  # `asv find` steps over the commits that have no value
        return shlex.join(["warpmark", "history", commits, "--bench", pattern])
    only = f"{CASES_VARIABLE}={shlex.quote(series.case)} " if series.case else ""
    return only + shlex.join(["asv", "find", "--skip-save", commits, pattern])


def _entry(finding: Finding) -> list[str]:
    change, size = finding.change, REMOVED
    if change:
        in_bytes = finding.series.unit == "bytes" or math.isinf(change.rise)
        size = f"{change.after - change.before:.0f} bytes" if in_bytes else f"{math.ceil(100 * change.rise)}%"
    series = _printable(json.dumps(str(finding.series), ensure_ascii=False))
    return ["[[tool.warpmark.accept]]", f"series = {series}", f'size = "{size}"', 'reason = ""']


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _code_span(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {_printable(text)} {fence}" if "`" in text or not text else f"`{_printable(text)}`"
