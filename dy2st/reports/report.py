"""The report, and how it is gathered from the cache."""

import linecache
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from dy2st.reports.hints import HINTS, REFUSAL_HINT
from sot.report import Place, Record, counters
from sot.runtime import cache
from sot.runtime.segment import Segment
from sot.trace import forms
from sot.trace.codegen import describe

_MOST_EFFECTS = 20
_HEADINGS = {
    "break": "Breaks",
    "fallback": "Fallbacks",
    "fault": "Faults in dy2st",
    "small": "Calls that run eagerly",
    "retrace": "Retraces",
    "refusal": "Why graphs do not replay",
}


@dataclass(frozen=True)
class Finding:
    """A break, fallback, retrace or refusal. `code` is stable; the rest is prose."""

    kind: str
    code: str
    reason: str
    hint: str
    place: Place | None

    def __str__(self) -> str:
        lines = [] if self.place is None else [str(self.place)]
        if self.place and (source := linecache.getline(self.place.file, self.place.line).strip()):
            lines.append(f"    {source}")
        return "\n".join([*lines, f"[{self.code}] {self.reason}.", self.hint])


@dataclass(frozen=True)
class SegmentReport:
    """One cached segment. Its position in `Report.segments` is what `following` refers to."""

    function: Place | None
    """The wrapped function."""
    graph: int | None
    """The number of its graph. None if it has none, or one under MIN_GRAPH_SIZE."""
    operations: int
    runs: int
    status: str
    places: tuple[Place, ...]
    """The lines that its operations come from."""
    effects: tuple[str, ...]
    end: str
    """The code of the break or fallback that it ends in, or "return"."""
    following: tuple[int, ...]


@dataclass(frozen=True)
class Report:
    """What became of the calls. Printing it gives the text; `as_dict` gives plain data."""

    segments: tuple[SegmentReport, ...]
    findings: tuple[Finding, ...]
    calls: int | None = None
    """How often `explain` called the target, its one eager call included."""
    share: float | None = None
    """The share of a call's tensor operations that are in compiled graphs."""

    @property
    def graphs(self) -> list[SegmentReport]:
        return [segment for segment in self.segments if segment.graph is not None]

    @property
    def breaks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == "break"]

    @property
    def fallbacks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == "fallback"]

    def as_dict(self) -> dict[str, Any]:
        return _plain(asdict(self))

    def summary(self) -> str:
        counts = (self.graphs, "graph"), (self.breaks, "break"), (self.fallbacks, "fallback")
        text = ", ".join(counted(len(items), noun) for items, noun in counts) + "."
        if self.share is not None and self.calls is not None:
            text += f" {self.share:.0%} of a call's tensor operations are in graphs."
        elif self.share is not None:
            text += f" {self.share:.0%} of the traced tensor operations ran in graphs."
        if self.calls is not None:
            text += f" The target was called {self.calls} times, the first of them eagerly."
        return text

    def __str__(self) -> str:
        parts = [self.summary()]
        working = [segment for segment in self.segments if segment.operations]
        parts += _section("Subgraphs", list(map(line_of, working)), "\n")
        for kind, heading in _HEADINGS.items():
            parts += _section(heading, [str(f) for f in self.findings if f.kind == kind], "\n\n")
        effects = dict.fromkeys(effect for segment in self.segments for effect in segment.effects)
        return "\n\n".join(parts + _section("Recorded side effects", list(effects), "\n"))


def line_of(segment: SegmentReport) -> str:
    name = "Small" if segment.graph is None else f"Graph {segment.graph}"
    start = f" from {segment.places[0]}" if segment.places else ""
    sizes = f"{counted(segment.operations, 'operation')}{start}, {counted(segment.runs, 'run')}"
    return f"{name}: {sizes}; {segment.status}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _section(heading: str, items: list[str], gap: str) -> list[str]:
    lines = gap.join(items).split("\n")
    return ["\n".join([heading, *[f"  {line}".rstrip() for line in lines]])] if items else []


def _plain(value: Any) -> Any:
    if isinstance(value, Place):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def cached_segments() -> dict[Segment, Place | None]:
    """Every cached segment in the order of tracing, with the function that it belongs to."""
    found = {
        segment: root.start.shape.place for root in cache.all_roots() for segment in root.segments()
    }
    return dict(sorted(found.items(), key=lambda item: item[0].serial))


def gather() -> Report:
    segments, records = cached_segments(), list(counters.records)
    positions = {segment: position for position, segment in enumerate(segments)}
    described = [_describe(s, function, positions, records) for s, function in segments.items()]
    executed: Counter[bool] = Counter()
    for segment in segments:
        executed[segment.is_large] += segment.size * segment.runs
    share = executed[True] / executed.total() if executed.total() else None
    return Report(tuple(described), tuple(map(_finding, records)), None, share)


def _finding(record: Record) -> Finding:
    hint = HINTS.get(record.code, REFUSAL_HINT if record.kind == "refusal" else "")
    return Finding(record.kind, record.code, record.reason, hint, record.place)


def _describe(
    segment: Segment, function: Place | None, positions: dict[Segment, int], records: list[Record]
) -> SegmentReport:
    recording = segment.recording
    places = tuple(dict.fromkeys(node.place for node in recording.graph.nodes if node.place))
    refusals = [r.code for r in records if r.kind == "refusal" and r.place in places]
    points = filter(None, segment.exit.targets) if segment.exit is not None else ()
    following = sorted({positions[s] for point in points for s in point.segments if s in positions})
    entries = [entry for entry in recording.effects if entry.form is not forms.ADVANCE]
    effects = [describe(entry)[:200] for entry in entries[:_MOST_EFFECTS]]
    if len(entries) > _MOST_EFFECTS:
        effects.append(f"... and {len(entries) - _MOST_EFFECTS} more")
    return SegmentReport(
        function,
        segment.number if segment.is_large else None,
        segment.size,
        segment.runs,
        _status(segment, list(dict.fromkeys(refusals))),
        places,
        tuple(effects),
        segment.end or "return",
        tuple(following),
    )


def _status(segment: Segment, refusals: list[str]) -> str:
    why = f" [{', '.join(refusals)}]" if refusals else ""
    if not segment.is_large:
        return f"under MIN_GRAPH_SIZE={segment.settings.min_graph_size}, so it runs eagerly"
    if segment.replays is None:
        return "traced, but not yet used again"
    if segment.replays:
        return f"replays in part{why}" if refusals else "replays"
    return (
        f"does not replay{why}"
        if refusals
        else "has not replayed: too few runs, or no replay backend"
    )
