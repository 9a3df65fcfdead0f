"""The summary: how the tests of each cell ended."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from dy2st_pytest.options import IRS, MODES

Counts = dict[tuple[str, ...], Counter[str]]

# A test that has several reports counts under the first of these that it has.
_ENDINGS = ("failed", "error", "xpassed", "passed", "xfailed", "skipped")
_TIERS = ("replayed", "fused", "uncompiled")


def count(reports: Mapping[str, list[Any]]) -> Counts:
    counts: Counts = defaultdict(Counter)
    seen = set()
    for ending in _ENDINGS:
        for report in reports.get(ending, ()):
            if hasattr(report, "dy2st_cell") and report.nodeid not in seen:
                seen.add(report.nodeid)
                cell = counts[tuple(report.dy2st_cell)]
                cell[ending] += 1
                cell.update(report.dy2st_tiers if ending == "passed" else ())
    return counts


def _describe(cell: Counter[str]) -> str:
    tiers = ", ".join(f"{cell[t]} {t}" for t in _TIERS if cell[t])
    note = {"passed": f" ({tiers})"} if tiers else {}
    return ", ".join(f"{cell[e]} {e}{note.get(e, '')}" for e in _ENDINGS if cell[e]) or "-"


def render(counts: Counts) -> list[str]:
    rows = [["", *map(str.upper, IRS)]]
    for mode in MODES:
        rows.append([mode.upper(), *(_describe(counts.get((mode, ir), Counter())) for ir in IRS)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
