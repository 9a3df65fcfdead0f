"""The report as one self-contained HTML page. Everything from the program is escaped."""

import linecache
import re
from collections import defaultdict
from html import escape
from importlib.resources import files

from dy2st.reports.report import Finding, Report, SegmentReport, counted, line_of

_CONTEXT = 3
"""How many lines around each marked one are shown."""
_COLOURS = 8
_WIDTH, _HEIGHT, _STEP, _MOST_BOXES = 300, 44, 68, 200
START = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>dy2st: """


def render(report: Report, title: str) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    subgraphs = [
        f"<li>{_chip(s)} {escape(line_of(s))}</li>" for s in report.segments if s.operations
    ]
    effects = dict.fromkeys(effect for segment in report.segments for effect in segment.effects)
    sections = {
        "Source": _sources(report),
        "Segments": _picture(report.segments[:_MOST_BOXES]) if report.segments else "",
        "Subgraphs": _listed(subgraphs),
        "Other findings": "".join(_note(f) for f in report.findings if not _has_source(f)),
        "Recorded side effects": _listed([f"<li><code>{escape(e)}</code></li>" for e in effects]),
    }
    body = "".join(f"<h2>{name}</h2>{html}" for name, html in sections.items() if html)
    return f"""{START}{escape(title)}</title><style>{style}</style></head>
<body><h1>{escape(title)}</h1><p id="summary">{escape(report.summary())}</p>{body}</body></html>
"""


def _listed(items: list[str]) -> str:
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _colour(segment: SegmentReport) -> str:
    return "small" if segment.graph is None else f"g{segment.graph % _COLOURS}"


def _chip(segment: SegmentReport) -> str:
    return f'<span class="chip {_colour(segment)}">{segment.graph or "s"}</span>'


def _has_source(finding: Finding) -> bool:
    return finding.place is not None and bool(linecache.getline(*finding.place[:2]))


def _note(finding: Finding) -> str:
    heading = escape(f"{finding.kind} [{finding.code}]")
    hint = re.sub("`(.*?)`", r"<code>\1</code>", escape(finding.hint))
    text = f"{escape(finding.reason)}. {hint}"
    return f'<div class="note {escape(finding.kind)}"><b>{heading}</b> {text}</div>'


def _sources(report: Report) -> str:
    owners: defaultdict[tuple[str, int], list[SegmentReport]] = defaultdict(list)
    notes: defaultdict[tuple[str, int], list[Finding]] = defaultdict(list)
    for segment in report.segments:
        for file, line in dict.fromkeys(place[:2] for place in segment.places):
            owners[file, line].append(segment)
    for finding in filter(_has_source, report.findings):
        assert finding.place is not None
        notes[finding.place[:2]].append(finding)
    shown: defaultdict[str, set[int]] = defaultdict(set)
    for file, line in (*notes, *owners):
        shown[file].update(range(max(line - _CONTEXT, 1), line + _CONTEXT + 1))
    parts = []
    for file, lines in shown.items():
        rows: list[str] = []
        for line in sorted(line for line in lines if linecache.getline(file, line)):
            if rows and line - 1 not in lines:
                rows.append('<div class="gap">⋯</div>')
            rows.append(_row(file, line, owners.get((file, line), [])))
            rows += map(_note, notes.get((file, line), []))
        if rows:
            parts.append(f'<h3>{escape(file)}</h3><div class="source">{"".join(rows)}</div>')
    return "".join(parts)


def _row(file: str, line: int, segments: list[SegmentReport]) -> str:
    colour = _colour(max(segments, key=lambda s: s.runs * s.operations)) if segments else ""
    chips = "".join(dict.fromkeys(map(_chip, segments[:6])))
    text = escape(linecache.getline(file, line).rstrip())
    return f'<div class="line {colour}"><i>{line}</i><code>{text}</code>{chips}</div>'


def _picture(segments: tuple[SegmentReport, ...]) -> str:
    """One box for each segment, and an arc to each that can follow it."""
    shapes = []
    for position, segment in enumerate(segments):
        top = 8 + position * _STEP
        name = "No graph" if segment.graph is None else f"Graph {segment.graph}"
        owner = segment.function.function if segment.function else "a callable"
        label = (
            f"{name}: {counted(segment.operations, 'operation')}, {counted(segment.runs, 'run')}"
        )
        box = f'x="8" y="{top}" width="{_WIDTH}" height="{_HEIGHT}"'
        ending = escape(f"{owner[-24:]} → {segment.end}")
        shapes += [
            f'<rect class="{_colour(segment)}" {box}/>',
            f'<text x="18" y="{top + 18}">{label}</text>',
            f'<text class="end" x="18" y="{top + 35}">{ending}</text>',
        ]
        for target in (target for target in segment.following if target < len(segments)):
            edge, reach = _WIDTH + 8, _WIDTH + 50 + 18 * min(abs(target - position), 12)
            start, end = top + 32, 8 + target * _STEP + 12
            shapes.append(
                f'<path d="M{edge} {start} C{reach} {start} {reach} {end} {edge + 3} {end}"/>'
            )
    arrow = (
        '<marker id="arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="7" markerHeight="7"'
        ' orient="auto"><polygon points="0,0 8,4 0,8"/></marker>'
    )
    size = f'width="{_WIDTH + 280}" height="{len(segments) * _STEP}"'
    return f'<svg {size} role="img" aria-label="The segments">{arrow}{"".join(shapes)}</svg>'
